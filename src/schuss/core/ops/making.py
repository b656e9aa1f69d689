"""More kinds of new tensors, and the methods that make one like their own."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Unpack

import numpy as np
from numpy.typing import DTypeLike

from schuss.core import dtypes
from schuss.core.base import Operand, Size
from schuss.core.creation import Leaf, arange, dtype_or, full, leaf, linspace, tensor, zeros
from schuss.core.dispatch import cast, from_numpy, promote
from schuss.ir.primitives import DType

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = [
    "frombuffer", "hamming_window", "hann_window", "logspace", "promote_types", "result_type",
    "scalar_tensor", "tril_indices", "triu_indices",
]  # fmt: skip

P = ParamSpec("P")


def promote_types(type1: DType, type2: DType) -> DType:
    return dtypes.promoted(frozenset((dtypes.as_dtype(each), 2) for each in (type1, type2)))


def result_type(x: Operand, other: Operand) -> DType:
    return promote(x, other)[0].dtype


def frombuffer(buffer: Any, *, dtype: DTypeLike, count: int = -1, offset: int = 0) -> Tensor:
    """A vector that shares the memory of the bytes."""
    return from_numpy(np.frombuffer(buffer, dtype, count, offset))


def scalar_tensor(s: Operand, *, dtype: DTypeLike | None = None, **options: Unpack[Leaf]) -> Tensor:
    return full((), s, dtype=dtype_or(dtype, dtypes.float32), **options)


def logspace(
    start: float,
    end: float,
    steps: int,
    base: float = 10.0,
    *,
    dtype: DTypeLike | None = None,
    **options: Unpack[Leaf],
) -> Tensor:
    """`base` to the power of `linspace`."""
    dtype = dtype_or(dtype, dtypes.float32)
    first, last = ((float if dtype.kind == "f" else int)(exponent) for exponent in (start, end))
    return leaf(cast(base ** linspace(first, last, steps, dtype=dtypes.float64), dtype), **options)


def tril_indices(
    row: int, col: int, offset: int = 0, *, dtype: DTypeLike = dtypes.int64, device: str | None = None
) -> Tensor:
    """The rows and the columns of what `tril` keeps."""
    return tensor(np.array(np.tril_indices(row, offset, col)), dtype, device=device)


def triu_indices(
    row: int, col: int, offset: int = 0, *, dtype: DTypeLike = dtypes.int64, device: str | None = None
) -> Tensor:
    return tensor(np.array(np.triu_indices(row, offset, col)), dtype, device=device)


def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    *,
    dtype: DTypeLike | None = None,
    **options: Unpack[Leaf],
) -> Tensor:
    turns = arange(window_length, dtype=dtypes.float64) / (window_length - (not periodic))
    window = alpha - beta * (2 * math.pi * turns).cos() if window_length != 1 else full(1, 1.0)
    return leaf(cast(window, dtype_or(dtype, dtypes.float32)), **options)


def hann_window(
    window_length: int, periodic: bool = True, *, dtype: DTypeLike | None = None, **options: Unpack[Leaf]
) -> Tensor:
    return hamming_window(window_length, periodic, 0.5, 0.5, dtype=dtype, **options)


def alike(make: Callable[P, Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The method that calls `make`, by default with the type and the device of its tensor."""

    def method(x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        for name, own in (("dtype", x.dtype), ("device", x.device)):
            if kwargs.get(name) is None:
                kwargs[name] = own
        return make(*args, **kwargs)

    method.__doc__ = f"`{make.__name__}`, by default with the type and the device of this tensor."
    return method


def new(x: Tensor, *args: Any, device: str | None = None) -> Tensor:
    """Zeros of these lengths, or a tensor of this data, with the type and the device of `x`."""
    if all(isinstance(each, int | np.integer | Size) for each in args):
        return zeros(*args or (0,), dtype=x.dtype, device=device or x.device)
    (data,) = args
    return tensor(data, x.dtype, device=device or x.device)
