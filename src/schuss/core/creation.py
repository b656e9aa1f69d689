"""New tensors."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np
from numpy.typing import DTypeLike

from schuss.core import dtypes
from schuss.core.arithmetic import where
from schuss.core.base import Operand, TensorBase, wrap
from schuss.core.dispatch import NUMBERS, apply, cast, clone, constant, detach, ensure_tensor, move
from schuss.core.memory import devices
from schuss.core.memory.buffers import TensorStorage
from schuss.core.modes import modes
from schuss.core.shapes import (
    Dims,
    broadcast_tensors,
    expand,
    has_negative,
    integers,
    stack,
    view,
    with_length,
)
from schuss.ir import primitives as p
from schuss.ir.arrays import is_array
from schuss.ir.host_memory import require_memory
from schuss.ir.primitives import DType, Shape
from schuss.ir.sizes import same

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = [
    "arange", "as_tensor", "empty", "empty_like", "eye", "full", "full_like", "linspace", "meshgrid", "ones",
    "ones_like", "tensor", "tril", "triu", "zeros", "zeros_like",
]  # fmt: skip


def dtype_or(dtype: DTypeLike | None, default: DType) -> DType:
    return default if dtype is None else dtypes.as_dtype(dtype)


def shape_of(*size: Dims) -> Shape:
    shape = integers(*size)
    if has_negative(shape):
        raise ValueError(f"A shape cannot have a negative length, as {shape} does.")
    return shape


def require_room(shape: Shape, dtype: DType, copies: int = 1) -> None:
    if modes.trace is None:
        size = copies * math.prod(shape) * dtype.itemsize
        require_memory(size, f"Making a tensor of shape {shape}", "Use a smaller model, or less data.")


class Leaf(TypedDict, total=False):
    """The options of every function that makes a new tensor."""

    device: str | None
    requires_grad: bool


def leaf(x: Tensor, device: str | None = None, requires_grad: bool = False) -> Tensor:
    if device is not None:
        x = move(x, devices.device(device))
    return x.requires_grad_() if requires_grad else x


def tensor(data: Any, dtype: DTypeLike | None = None, **options: Unpack[Leaf]) -> Tensor:
    """A copy of `data`. Arrays and tensors keep their type and device; Python floats become float32."""
    if dtype is None and type(data) is np.ndarray and data.dtype in dtypes.SUPPORTED and modes.trace is None:
        return leaf(wrap(TensorStorage(data.copy())), **options)
    if isinstance(data, TensorBase) or is_array(data):
        source = detach(ensure_tensor(data))
    elif isinstance(data, NUMBERS):
        own = dtypes.holding(data.dtype) if isinstance(data, np.generic) else dtypes.of_number(data)
        source = constant(data, dtype_or(dtype, own))
    elif _holds_tensors(data):
        source = stack([tensor(view(item, ()) if _is_single(item) else item, dtype) for item in data])
    else:
        array = np.asarray(data)
        own = dtypes.holding(array.dtype)
        if own == dtypes.float64 and not _holds_float64(data):
            own = dtypes.float32
        source = wrap(TensorStorage(modes.quietly(array.astype, dtype_or(dtype, own))))
        if modes.trace is None:  # the array is new already
            return leaf(source, **options)
    converted = cast(source, dtype_or(dtype, source.dtype))
    return leaf(clone(source) if converted is source else converted, **options)


def _is_single(item: Any) -> bool:
    """In a list, a tensor of one element stands for a number."""
    return isinstance(item, TensorBase) and math.prod(item.shape) == 1


def _are_numbers(items: list[Any] | tuple[Any, ...]) -> bool:
    return {int, float, bool}.issuperset(map(type, items))


def _holds_tensors(data: Any) -> bool:
    """Whether it holds any that NumPy cannot read, or would read otherwise."""
    if isinstance(data, TensorBase):
        return modes.trace is not None or data.device == "cuda" or (data.ndim > 0 and _is_single(data))
    return isinstance(data, list | tuple) and not _are_numbers(data) and any(map(_holds_tensors, data))


def _holds_float64(data: Any) -> bool:
    """Python's own floats do not count."""
    if isinstance(data, list | tuple):
        return not _are_numbers(data) and any(map(_holds_float64, data))
    return type(data) not in (float, int) and np.asarray(data).dtype == dtypes.float64


def as_tensor(data: Any, dtype: DTypeLike | None = None, device: str | None = None) -> Tensor:
    """Like `tensor`, but shares the memory and history of `data` where it can."""
    if isinstance(data, TensorBase) or is_array(data):
        result = ensure_tensor(data)
        return leaf(cast(result, dtype_or(dtype, result.dtype)), device)
    return tensor(data, dtype, device=device)


def full(
    size: Dims, fill_value: Operand, *, dtype: DTypeLike | None = None, **options: Unpack[Leaf]
) -> Tensor:
    fill_value = fill_value.item() if isinstance(fill_value, np.generic) else fill_value
    value, shape = tensor(fill_value, dtype, device=options.get("device")), shape_of(size)
    if value.device == "cpu":
        require_room(shape, value.dtype)
        if modes.trace is None and not value.storage.shape:
            return leaf(wrap(TensorStorage(np.full(shape, value.storage.array))), **options)
    return leaf(clone(expand(value, shape)), **options)


def zeros(*size: Dims, dtype: DTypeLike | None = None, **options: Unpack[Leaf]) -> Tensor:
    return full(integers(*size), 0.0, dtype=dtype, **options)


def ones(*size: Dims, dtype: DTypeLike | None = None, **options: Unpack[Leaf]) -> Tensor:
    return full(integers(*size), 1.0, dtype=dtype, **options)


def full_like(
    x: Tensor, fill_value: Operand, *, dtype: DTypeLike | None = None, **options: Unpack[Leaf]
) -> Tensor:
    options["device"] = options.get("device") or x.device
    return full(x.shape, fill_value, dtype=dtype_or(dtype, x.dtype), **options)


def zeros_like(x: Tensor, *, dtype: DTypeLike | None = None, **options: Unpack[Leaf]) -> Tensor:
    return full_like(x, 0, dtype=dtype, **options)


def ones_like(x: Tensor, *, dtype: DTypeLike | None = None, **options: Unpack[Leaf]) -> Tensor:
    return full_like(x, 1, dtype=dtype, **options)


empty, empty_like = zeros, zeros_like


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, TensorBase.public | np.ndarray | np.generic) else value


def _is_whole(dtype: DTypeLike | None) -> bool:
    """PyTorch cuts the ends of a range of integers first, and spaces its elements after."""
    return dtype_or(dtype, dtypes.float32).kind in "iu"


def _count(start: Any, end: Any, step: Any) -> Any:
    is_whole = all(isinstance(number, int) for number in (start, end, step))
    return -((start - end) // step) if is_whole else math.ceil((end - start) / step)


def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    **options: Unpack[Leaf],
) -> Tensor:
    """From `start` up to but not including `end`; with one argument, from 0 up to it."""
    if end is None:
        start, end = 0, start
    start, end, step = map(_number, (start, end, step))
    if _is_whole(dtype):
        if dtype != dtypes.int64 and step:  # only there does PyTorch count the elements before it cuts
            end = math.trunc(start) + math.trunc(step) * _count(start, end, step)
        start, end, step = map(math.trunc, (start, end, step))
    if step == 0 or (end - start) * step < 0:
        raise ValueError(f"Steps of {step} do not lead from {start} to {end}.")
    whole = all(isinstance(number, int) for number in (start, end, step))
    values = apply(p.ARANGE, length=integers(_count(start, end, step))[0], dtype=dtypes.int64)
    if not (same(start, 0) and same(step, 1)):
        values = (values if whole else cast(values, dtypes.float64)) * step + start
    return leaf(cast(values, dtype_or(dtype, dtypes.int64 if whole else dtypes.float32)), **options)


def linspace(
    start: float, end: float, steps: int, *, dtype: DTypeLike | None = None, **options: Unpack[Leaf]
) -> Tensor:
    if _is_whole(dtype):
        start, end = int(start), int(end)
    last = max(steps - 1, 1)
    index = arange(steps, dtype=dtypes.float64)
    step = (end - start) / last
    values = where(index < max(steps // 2, 1), start + index * step, end - (last - index) * step)
    return leaf(cast(values, dtype_or(dtype, dtypes.float32)), **options)


def positions(shape: Shape, axis: int) -> Tensor:
    """0, 1, 2, … along `axis`, shaped to broadcast against `shape`."""
    return view(arange(shape[axis]), with_length((1,) * len(shape), axis % len(shape), shape[axis]))


def eye(n: int, m: int | None = None, *, dtype: DTypeLike | None = None, **options: Unpack[Leaf]) -> Tensor:
    shape = shape_of(n, n if m is None else m)
    return leaf(cast(positions(shape, 0) == positions(shape, 1), dtype_or(dtype, dtypes.float32)), **options)


def meshgrid(*given: Any, indexing: str = "ij") -> tuple[Tensor, ...]:
    """The vectors may also come as one list."""
    tensors = given[0] if isinstance(given[0], list | tuple) else given
    if indexing not in ("ij", "xy"):
        raise ValueError(f"`indexing` is 'ij' or 'xy', not {indexing!r}.")
    lines = [view(x, with_length((1,) * len(tensors), axis, -1)) for axis, x in enumerate(tensors)]
    grids = broadcast_tensors(*lines)
    return tuple(grid.transpose(0, 1) if indexing == "xy" and len(grids) > 1 else grid for grid in grids)


def _diagonals(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise ValueError(f"A triangle needs at least two dimensions, but the shape is {x.shape}.")
    return positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0)


def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    return where(_diagonals(x) <= diagonal, x, False)


def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    return where(_diagonals(x) >= diagonal, x, False)
