"""The user's data as arrays that a program can read, and the checks on it."""

import math
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np

from schuss.core import Tensor, dtypes
from schuss.core.base import raw_array
from schuss.ir.arrays import cupy, explaining_memory, on_cuda, to_cuda, to_host
from schuss.ir.primitives import Array, DType, Spec
from schuss.train.data.sequences import Sequences, is_ragged, lengths_of

_CHUNK = 1 << 18  # elements handled at a time: they stay in the cache
NO_LABEL = -100  # which the losses and metrics leave out
_FRACTION_OF_GPU = 0.5  # of its free memory, which data may take


class BatchSignature(NamedTuple):
    """The shapes and types of a batch's arrays, which is all that a program knows of them."""

    inputs: int  # how many of the arrays are inputs. The target follows, and then any weights
    specs: tuple[Spec, ...]  # of one row of each


@dataclass(frozen=True)
class Examples:
    """Rows of inputs and targets. If `subset` is given only those rows count, so a split copies nothing.

    The inputs may be on the GPU. A mapped array stays as it is in its file, which may not be `readable`.
    Inputs may be `Sequences`. Targets of unequal length are padded, and come with `target_lengths`.
    """

    inputs: tuple[Array, ...]
    target: Array
    weights: Array | None = None
    subset: Array | None = None
    target_lengths: Array | None = None
    may_pad: bool = False  # whether rows of unequal length may share a batch

    def __len__(self) -> int:
        return len(self.target if self.subset is None else self.subset)

    def arrays(self) -> list[Array]:
        return [*self.inputs, self.target] + ([] if self.weights is None else [self.weights])

    def lengths(self) -> list[Array]:
        """Of the rows of each array in which they differ."""
        return lengths_of(self.inputs) + ([] if self.target_lengths is None else [self.target_lengths])

    def contents(self) -> list[Array]:
        """Plain arrays that say all about the rows."""
        return [
            each.steps if isinstance(each, Sequences) else each for each in self.arrays()
        ] + self.lengths()

    def signature(self) -> BatchSignature:
        specs = tuple((array.shape[1:], dtypes.holding(array.dtype)) for array in self.arrays())
        return BatchSignature(len(self.inputs), specs)

    @property
    def nbytes(self) -> int:
        """Once they are readable."""
        return sum(map(_readable_bytes, self.arrays()))

    def rows(self) -> Array:
        return np.arange(len(self)) if self.subset is None else self.subset

    def part(self, start: int, stop: int) -> Self:
        return self.take(slice(start, stop) if self.subset is None else self.subset[start:stop])

    def take(self, rows: Array | slice) -> Self:
        """`rows` count in the arrays, whatever the subset."""
        arrays, count = [array[rows] for array in self.arrays()], len(self.inputs)
        if self.target_lengths is not None:  # the weights have one column, or one for each label
            arrays[count:] = [array[:, : self.target_lengths[rows].max()] for array in arrays[count:]]
        return self._like(list(map(readable, arrays)))

    def copy(self) -> Self:
        return self._like([readable(array).copy() for array in self.arrays()])

    @staticmethod
    def joined(parts: Sequence["Examples"]) -> "Examples":
        """For parts of one signature, without subsets."""
        if len(parts) == 1:
            return parts[0]
        return parts[0]._like(list(map(np.concatenate, zip(*map(Examples.arrays, parts), strict=True))))

    def _like(self, arrays: Sequence[Array]) -> Self:
        count = len(self.inputs)
        target, *weights = arrays[count:]
        return type(self)(tuple(arrays[:count]), target, weights[0] if weights else None)


def checked_examples(x: Any, y: Any, float_type: DType, prefix: str = "", device: str = "cpu") -> Examples:
    """`prefix` goes before "x" and "y" in messages. The inputs go to `device` if they fit there."""
    return _checked(as_inputs(x, f"{prefix}x"), y, float_type, prefix, device)


def _checked(inputs: tuple[Array, ...], y: Any, float_type: DType, prefix: str, device: str) -> Examples:
    target = to_host(as_rows(y, f"{prefix}y"))
    if len(target) != len(inputs[0]):
        raise ValueError(f"{prefix}x has {len(inputs[0])} rows, but {prefix}y has {len(target)}.")
    if not len(target):
        raise ValueError(f"{prefix}x has no rows.")
    moves = device == "cuda" and _fit_on_gpu([*inputs, target])
    inputs = tuple(map(uploaded if moves else to_host, inputs))
    for number, array in enumerate(inputs):
        check_finite(array, f"{prefix}x[{number}]" if len(inputs) > 1 else f"{prefix}x", float_type)
    check_finite(target, f"{prefix}y", float_type)
    return Examples(inputs, target)


def checked_sequences(x: Any, y: Any, float_type: DType, prefix: str = "", device: str = "cpu") -> Examples:
    """As `checked_examples`, but the rows of any array may differ in length."""
    if not any(map(is_ragged, (*x, y) if isinstance(x, tuple) else (x, y))):
        return checked_examples(x, y, float_type, prefix, device)
    lengths = None
    if is_ragged(y):
        target = as_sequences(y, f"{prefix}y")
        y, lengths = target.padded(slice(None), NO_LABEL if target.dtype.kind == "i" else 0), target.lengths
    examples = _checked(as_inputs(x, f"{prefix}x", ragged=True), y, float_type, prefix, "cpu")
    return replace(examples, target_lengths=lengths)


def _readable_bytes(array: Array) -> int:
    return array.size * dtypes.holding(array.dtype).itemsize


def _fit_on_gpu(arrays: Sequence[Array]) -> bool:
    needed = sum(_readable_bytes(each) for each in arrays if not on_cuda(each))
    free: int = cupy().cuda.runtime.memGetInfo()[0] + cupy().get_default_memory_pool().free_bytes()
    return needed <= _FRACTION_OF_GPU * free


def uploaded(array: Array) -> Array:
    """Readable, on the GPU. No whole copy is made on the host."""
    if is_readable(array):
        return to_cuda(array)
    with explaining_memory():
        result = cupy().empty(array.shape, dtypes.holding(array.dtype))
    for start, chunk in chunks(array):
        result[start : start + len(chunk)].set(readable(chunk))
    return result  # type: ignore[no-any-return]


def as_inputs(x: Any, name: str = "x", ragged: bool = False) -> tuple[Array, ...]:
    """One array for each of the model's arguments. If `ragged`, some may be `Sequences`."""

    def converted(data: Any, name: str) -> Any:
        return as_sequences(data, name) if ragged and is_ragged(data) else as_rows(data, name)

    if not isinstance(x, tuple):
        return (converted(x, name),)
    inputs = tuple(
        converted(each, f"{name}[{number}]" if len(x) > 1 else name) for number, each in enumerate(x)
    )
    if len(set(lengths := [len(each) for each in inputs])) != 1:
        raise ValueError(f"The arrays in {name} must have one number of rows, but they have {lengths}.")
    return inputs


def as_sequences(data: Any, name: str) -> Sequences:
    rows = {n: to_host(as_rows(row, f"Row {n} of {name}")) for n, row in enumerate(data) if len(row)}
    first = next(iter(rows.values())).shape
    for number, row in rows.items():
        if row.shape[1:] != first[1:]:
            raise ValueError(
                f"Only the first axis of a row of {name} may vary, but row {number} has shape {row.shape} "
                f"and an earlier one {first}."
            )
    return Sequences(np.concatenate(list(rows.values())), np.array(list(map(len, data)), np.int64))


def as_rows(data: Any, name: str) -> Array:
    """A `readable` array, or a mapped one as it is. Nothing is copied that need not be."""
    kind = type(data)  # since a dataframe has an attribute for each of its columns
    if hasattr(kind, "toarray"):
        raise TypeError(f"{name} is a sparse matrix. Make it dense with .toarray().")
    try:
        if isinstance(data, Tensor):
            data = raw_array(data) if data.is_cuda else data.detach().numpy()
        elif hasattr(kind, "is_cuda"):  # PyTorch's, which NumPy refuses if it is on a GPU or has a gradient
            data = data.numpy(force=True)
        array = data if on_cuda(data) else np.asarray(data)
        if hasattr(kind, "filled") and data.mask.any():  # the gaps of a masked array
            array = np.where(data.mask, np.nan, array)
        if array.dtype == object and array.ndim:  # a dataframe with columns of several types
            whole = all(issubclass(kind, Integral | np.bool_) for kind in set(map(type, array.flat)))
            array = array.astype(np.int64 if whole else np.float64)
        dtypes.holding(array.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            f"{name} must be an array of numbers, with rows of one shape. Encode text and categories as "
            f"numbers first. ({error})"
        ) from None
    if not array.ndim:
        raise ValueError(f"{name} must have one entry per row, but it is a single number.")
    return array if is_readable(array) or is_mapped(array) else readable(array)


def is_readable(array: Array) -> bool:
    """Whether a program can read it where it is: contiguous, and of a type that tensors hold."""
    flags = array.flags
    return flags.c_contiguous and array.dtype in dtypes.SUPPORTED and getattr(flags, "aligned", True)


def readable(array: Array) -> Array:
    return array if is_readable(array) else array.astype(dtypes.holding(array.dtype), "C")


def is_mapped(array: Array) -> bool:
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, mmap.mmap)


def chunks(array: Array) -> Iterator[tuple[int, Array]]:
    """A few rows at a time, on the host, each time with the number of the first."""
    rows = max(1, _CHUNK // max(1, math.prod(array.shape[1:])))
    for start in range(0, len(array), rows):
        yield start, to_host(array[start : start + rows])


def check_finite(array: Array | Sequences, name: str, float_type: DType) -> None:
    values = array.steps if isinstance(array, Sequences) else array
    if (position := first_not_finite(values, float_type)) is None:
        return
    row, *rest = (*array.position(position[0]), *position[1:]) if isinstance(array, Sequences) else position
    column = "" if not rest else f", column {rest[0] if len(rest) == 1 else tuple(rest)}"
    value = float(values[position])
    what = (
        f"{value}, too large for {float_type}," if math.isfinite(value) else str(value).replace("nan", "NaN")
    )
    raise ValueError(
        f"{name} has {what} at row {row}{column}, counting from 0. It would spread to every weight: "
        "replace the value or drop the row."
    )


def first_not_finite(array: Array, float_type: DType) -> tuple[int, ...] | None:
    """The position of the first element that is not finite once cast to `float_type`."""
    if array.dtype.kind != "f" or (on_cuda(array) and surely_finite(array, float_type)):
        return None
    for start, chunk in chunks(array):
        if chunk.itemsize > float_type.itemsize:
            with np.errstate(over="ignore"):
                chunk = chunk.astype(float_type)
        if not (finite := np.isfinite(chunk)).all():
            row, *rest = map(int, np.unravel_index(finite.argmin(), finite.shape))
            return start + row, *rest
    return None


def surely_finite(array: Array, float_type: DType) -> bool:
    """A test that suits a GPU: few calls, and no copy. It fails on finite values only if their sum is not."""
    if array.itemsize <= float_type.itemsize or not array.size:
        return math.isfinite(float(array.sum()))
    return all(abs(float(extreme)) <= dtypes.largest(float_type) for extreme in (array.min(), array.max()))
