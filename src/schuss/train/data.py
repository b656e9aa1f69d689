"""The user's data as arrays that a program can read, and the checks on it."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from schuss.core import Tensor, dtypes
from schuss.ir.primitives import Array, DType

_CHUNK = 1 << 18  # elements checked at a time: they stay in the cache


@dataclass(frozen=True)
class Examples:
    """Rows of inputs and targets. If `subset` is given only those rows count, so a split copies nothing."""

    inputs: tuple[Array, ...]
    target: Array
    weights: Array | None = None
    subset: Array | None = None

    def __len__(self) -> int:
        return len(self.target if self.subset is None else self.subset)

    def arrays(self) -> list[Array]:
        return [*self.inputs, self.target] + ([] if self.weights is None else [self.weights])

    def rows(self) -> Array:
        return np.arange(len(self)) if self.subset is None else self.subset

    def part(self, start: int, stop: int) -> Self:
        rows = slice(start, stop) if self.subset is None else self.subset[start:stop]
        weights = None if self.weights is None else self.weights[rows]
        return type(self)(tuple(each[rows] for each in self.inputs), self.target[rows], weights)


def checked_examples(x: Any, y: Any, float_type: DType, prefix: str = "") -> Examples:
    """`prefix` goes before "x" and "y" in messages."""
    inputs, target = as_inputs(x, f"{prefix}x"), as_rows(y, f"{prefix}y")
    if len(target) != len(inputs[0]):
        raise ValueError(f"{prefix}x has {len(inputs[0])} rows, but {prefix}y has {len(target)}.")
    if not len(target):
        raise ValueError(f"{prefix}x has no rows.")
    for number, array in enumerate(inputs):
        check_finite(array, f"{prefix}x[{number}]" if len(inputs) > 1 else f"{prefix}x", float_type)
    check_finite(target, f"{prefix}y", float_type)
    return Examples(inputs, target)


def as_inputs(x: Any, name: str = "x") -> tuple[Array, ...]:
    """One array for each of the model's arguments."""
    if not isinstance(x, tuple):
        return (as_rows(x, name),)
    inputs = tuple(as_rows(each, f"{name}[{number}]") for number, each in enumerate(x))
    if len(set(lengths := [len(each) for each in inputs])) != 1:
        raise ValueError(f"The arrays in {name} must have one number of rows, but they have {lengths}.")
    return inputs


def as_rows(data: Any, name: str) -> Array:
    """A contiguous array of a type that tensors hold. One that is so already is not copied."""
    if hasattr(data, "toarray"):
        raise TypeError(f"{name} is a sparse matrix. Make it dense with .toarray().")
    try:
        array = np.asarray(data.detach().numpy() if isinstance(data, Tensor) else data)
        if hasattr(data, "filled") and data.mask.any():  # the gaps of a masked array
            array = np.where(data.mask, np.nan, array)
        if array.dtype == object and array.ndim:  # a dataframe with columns of several types
            array = array.astype(np.float64)
        dtype = dtypes.holding(array.dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be an array of numbers, with rows of one shape. Encode text and categories as "
            f"numbers first. ({error})"
        ) from None
    if not array.ndim:
        raise ValueError(f"{name} must have one entry per row, but it is a single number.")
    flags = array.flags
    return (
        array if flags.c_contiguous and flags.aligned and array.dtype == dtype else array.astype(dtype, "C")
    )


def check_finite(array: Array, name: str, float_type: DType) -> None:
    if (position := first_not_finite(array, float_type)) is None:
        return
    row, *rest = position
    column = "" if not rest else f", column {rest[0] if len(rest) == 1 else tuple(rest)}"
    value = float(array[position])
    what = (
        f"{value}, too large for {float_type}," if math.isfinite(value) else str(value).replace("nan", "NaN")
    )
    raise ValueError(
        f"{name} has {what} at row {row}{column}, counting from 0. It would spread to every weight: "
        "replace the value or drop the row."
    )


def first_not_finite(array: Array, float_type: DType) -> tuple[int, ...] | None:
    """The position of the first element that is not finite once cast to `float_type`."""
    if array.dtype.kind != "f":
        return None
    rows = max(1, _CHUNK // max(1, math.prod(array.shape[1:])))
    with np.errstate(over="ignore"):
        for start in range(0, len(array), rows):
            chunk = array[start : start + rows]
            finite = np.isfinite(chunk.astype(float_type) if chunk.itemsize > float_type.itemsize else chunk)
            if not finite.all():
                row, *rest = map(int, np.unravel_index(finite.argmin(), finite.shape))
                return start + row, *rest
    return None
