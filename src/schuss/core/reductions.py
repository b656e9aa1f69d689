"""Operations along axes: sums, extremes and statistics."""

from __future__ import annotations

import builtins
import math
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from numpy.typing import DTypeLike

from schuss.core import dtypes
from schuss.core.arithmetic import floating, isclose, isnan, maximum, minimum, sqrt, square, truth, where
from schuss.core.base import Operand, TensorBase
from schuss.core.creation import dtype_or, positions
from schuss.core.dispatch import apply, cast, clone, custom_gradient, detach, ensure_tensor
from schuss.core.shapes import Dims, axes_of, axis_of, flatten, reshaped, view
from schuss.ir import primitives as p
from schuss.ir.primitives import Primitive, Shape

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = [
    "all", "allclose", "amax", "amin", "any", "argmax", "argmin", "equal", "max", "mean", "min", "prod",
    "std", "sum", "var",
]  # fmt: skip


class Selection(NamedTuple):
    values: Tensor
    indices: Tensor


def _axes(x: Tensor, dim: Dims | None) -> Shape:
    if type(dim) is int and x.ndim:
        return (axis_of(x, dim),)
    return tuple(range(x.ndim)) if dim is None or dim in ((), []) else tuple(sorted(axes_of(x, dim)))


def _count(x: Tensor, dim: Dims | None) -> int:
    return math.prod(x.storage.shape[axis] for axis in _axes(x, dim))


def kept(reduced: Tensor, shape: Shape, axes: Shape) -> Tensor:
    """The result of reducing `shape` over `axes`, with those axes back at length 1."""
    return reshaped(reduced, tuple([1 if axis in axes else length for axis, length in enumerate(shape)]))


def _reduce(op: Primitive, x: Tensor, dim: Dims | None, keepdim: bool) -> Tensor:
    axes, shape = _axes(x, dim), x.storage.shape
    if 0 in shape and op in (p.MAX, p.MIN) and not _count(x, dim):
        raise ValueError(f"There is no {op} of no elements: the shape is {shape}.")
    result = apply(op, x, axes=axes) if axes else clone(x)
    return kept(result, shape, axes) if keepdim else result


def widened(x: Operand, dtype: DTypeLike | None) -> Tensor:
    x = ensure_tensor(x)
    return x if dtype is None and x.dtype.kind == "f" else cast(x, dtype_or(dtype, dtypes.int64))


def sum(
    x: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
) -> Tensor:
    return _reduce(p.SUM, widened(x, dtype), dim, keepdim)


def prod(
    x: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
) -> Tensor:
    return _reduce(p.PROD, widened(x, dtype), dim, keepdim)


def mean(
    x: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
) -> Tensor:
    x = ensure_tensor(x)
    return sum(x, dim, keepdim, dtype=dtype) / _count(x, dim)


def var(
    x: Tensor,
    dim: Dims | None = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The squared deviations' sum over `n − correction`. The correction is 1 if `unbiased`, else 0."""
    if isinstance(dim, bool):  # PyTorch's `var(x, unbiased)`
        return var(x, None, dim, keepdim, correction=correction)
    freedom = _count(x, dim) - (unbiased if correction is None else correction)
    return sum(square(x - mean(x, dim, keepdim=True)), dim, keepdim) / builtins.max(freedom, 0)


def std(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The root of `var`, whose arguments it takes."""
    return root(var(x, *args, **kwargs), 2)


@custom_gradient(lambda g, y, x, degree: where(x == 0, 0, g * y / where(x == 0, 1, degree * x)))
def root(x: Tensor, degree: float) -> Tensor:
    """Its gradient at 0 is 0, the smallest subgradient of a norm there."""
    return sqrt(x) if degree == 2 else x ** (1 / degree)


def norm(x: Tensor, p: float | str = 2, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """The vector p-norm over `dim`."""
    x = floating(x)
    if p in (2, "fro"):
        return root(sum(square(x), dim, keepdim), 2)
    if isinstance(p, str):
        raise ValueError(f"`p` is a number or 'fro', not {p!r}.")
    if math.isinf(p):
        return (amax if p > 0 else amin)(abs(x), dim, keepdim)
    if p == 0:
        return sum(x != 0, dim, keepdim, dtype=x.dtype)
    sizes = where(x == 0, 0, abs(x)) if p < 1 else abs(x)  # a zero gets no gradient, rather than 0·∞
    return root(sum(sizes**p, dim, keepdim), p)


def _count_true(x: Tensor, dim: Dims | None, keepdim: bool) -> Tensor:
    """Unlike in `sum`, no axes do not stand for all."""
    return x if dim in ((), []) else sum(x, dim, keepdim)


def _verdict(holds: Tensor, x: Operand) -> Tensor:
    """PyTorch's older masks, of bytes, give bytes."""
    return cast(holds, dtypes.uint8) if ensure_tensor(x).dtype == dtypes.uint8 else holds


def any(x: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    return _verdict(_count_true(truth(x), dim, keepdim) > 0, x)


def all(x: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    return _verdict(_count_true(~truth(x), dim, keepdim) == 0, x)


def equal(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and bool(all(x == y))


def allclose(x: Tensor, y: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    return bool(all(isclose(x, y, rtol, atol, equal_nan)))


def amax(x: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """Equal maxima share the gradient."""
    return _reduce(p.MAX, ensure_tensor(x), dim, keepdim)


def amin(x: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """Equal minima share the gradient."""
    return _reduce(p.MIN, ensure_tensor(x), dim, keepdim)


def _first(op: Primitive, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    """Where the extreme first occurs. NaN counts as one."""
    x = detach(ensure_tensor(x))
    if dim is None or not x.ndim:
        return view(_first(op, flatten(x), 0, False), (1,) * x.ndim if keepdim else ())
    found = (x == _reduce(op, x, dim, keepdim=True)) | isnan(x)
    return amin(where(found, positions(x.shape, dim), x.shape[dim] - 1), dim, keepdim)


def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _first(p.MAX, x, dim, keepdim)


def argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _first(p.MIN, x, dim, keepdim)


@custom_gradient(lambda g, y, x, index, op, axis: where(positions(x.shape, axis) == index, g, 0))
def _extreme(x: Tensor, index: Tensor, op: Primitive, axis: int) -> Tensor:
    return _reduce(op, x, axis, keepdim=True)


def _select(op: Primitive, x: Tensor, dim: Any, keepdim: bool) -> Tensor | Selection:
    if isinstance(dim, TensorBase.public):
        return maximum(x, dim) if op is p.MAX else minimum(x, dim)
    if dim is None:
        return _reduce(op, ensure_tensor(x), None, keepdim)
    index = _first(op, x, dim, keepdim=True)
    value = _extreme(x, index, op, dim) if x.ndim else clone(x)
    return Selection(value, index) if keepdim else Selection(value.squeeze(dim), index.squeeze(dim))


@overload
def max(x: Tensor, dim: Tensor | None = None) -> Tensor: ...
@overload
def max(x: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
def max(x: Tensor, dim: Tensor | int | None = None, keepdim: bool = False) -> Tensor | Selection:
    """The largest element; along `dim`, the values and first indices; against a tensor, `maximum`."""
    return _select(p.MAX, x, dim, keepdim)


@overload
def min(x: Tensor, dim: Tensor | None = None) -> Tensor: ...
@overload
def min(x: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
def min(x: Tensor, dim: Tensor | int | None = None, keepdim: bool = False) -> Tensor | Selection:
    """The smallest element; along `dim`, the values and first indices; against a tensor, `minimum`."""
    return _select(p.MIN, x, dim, keepdim)
