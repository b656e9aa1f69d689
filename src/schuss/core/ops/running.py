"""Running products and extremes, differences, and the trapezoid rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from schuss.core import dtypes
from schuss.core.arithmetic import floating, isnan, maximum, minimum, mul, where
from schuss.core.base import Operand
from schuss.core.creation import positions, zeros_like
from schuss.core.dispatch import as_type, cast, clone, custom_gradient
from schuss.core.indexing import gather
from schuss.core.modes import modes
from schuss.core.ops.elementwise import logaddexp
from schuss.core.ops.routines import eagerly
from schuss.core.reductions import Selection, widened
from schuss.core.shapes import Dims, axes_of, axis_of, cat, movedim, narrow, view, with_length

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = [
    "cummax",
    "cummin",
    "cumprod",
    "cumulative_trapezoid",
    "diff",
    "gradient",
    "logcumsumexp",
    "trapezoid",
]


def _running(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """Each element takes in the one 1 place before it, then 2, then 4: Hillis and Steele's scan."""
    axis, reach = axis_of(x, dim), 1
    length = x.shape[axis] if x.ndim else 1
    while reach < length:
        later = combine(narrow(x, axis, 0, length - reach), narrow(x, axis, reach, length - reach))
        x, reach = cat([narrow(x, axis, 0, reach), later], axis), 2 * reach
    return x if reach > 1 else clone(x)


def _running_product(x: Tensor, axis: int) -> Tensor:
    return _running(mul, x, axis)


# Quicker than the scan's own gradient, but only for factors that can be divided out.
_product_of_nonzeros = custom_gradient(lambda g, y, x, axis: (g * y).flip(axis).cumsum(axis).flip(axis) / x)(
    eagerly(np.cumprod)(_running_product)
)


def cumprod(x: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    x = widened(x, dtype)
    wide = cast(x, dtypes.float64) if x.dtype.kind == "f" else x  # a part may overflow where no prefix does
    is_quick = x.ndim and modes.trace is None and (not wide.requires_grad or wide.all())
    return cast((_product_of_nonzeros if is_quick else _running_product)(wide, axis_of(x, dim)), x.dtype)


def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _running(logaddexp, floating(x), dim)


@eagerly(np.maximum.accumulate)
def running_maximum(x: Tensor, axis: int) -> Tensor:
    return _running(maximum, x, axis)


@eagerly(np.minimum.accumulate)
def _running_minimum(x: Tensor, axis: int) -> Tensor:
    return _running(minimum, x, axis)


def _records(running: Callable[[Tensor, int], Tensor], x: Tensor, dim: int) -> Selection:
    axis, values = axis_of(x, dim), x.detach()
    if not x.ndim:
        return Selection(clone(x), zeros_like(x, dtype=dtypes.int64))
    records = running(values, axis)
    is_record = (values == records) | isnan(values)
    index = running_maximum(where(is_record, positions(x.shape, axis), 0), axis)
    return Selection(gather(x, axis, index) if x.requires_grad else records, index)


def cummax(x: Tensor, dim: int) -> Selection:
    """The largest element so far, and the last place that had it."""
    return _records(running_maximum, x, dim)


def cummin(x: Tensor, dim: int) -> Selection:
    return _records(_running_minimum, x, dim)


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """All but the last along `dim`, and all but the first."""
    if not x.ndim:
        raise ValueError("A tensor without dimensions has no neighbouring elements.")
    lead = (slice(None),) * axis_of(x, dim)
    return x[*lead, :-1], x[*lead, 1:]


def diff(
    x: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """The differences of neighbours, taken `n` times."""
    if n < 0:
        raise ValueError(f"The order of `diff` is at least 0, not {n}.")
    if not n:
        return clone(x)
    if prepend is not None or append is not None:
        x = cat([part for part in (prepend, x, append) if part is not None], dim)
    for _ in range(n):
        before, after = _neighbours(x, dim)
        x = after ^ before if x.dtype.kind == "b" else after - before
    return x


def _slopes(y: Tensor, spacing: Operand, axis: int, edge_order: int) -> Tensor:
    """Those of the parabola through each sample and its neighbours, from divided differences."""
    y, spacing = movedim(y, axis, -1), as_type(spacing, y.dtype)
    if y.shape[-1] <= edge_order:
        raise ValueError(f"A gradient of order {edge_order} needs more than {y.shape[-1]} samples.")
    steps = diff(spacing) if spacing.ndim else spacing.expand(y.shape[-1] - 1)
    chords = diff(y) / steps
    bends = diff(chords) / (steps[:-1] + steps[1:])
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * steps[0], last + bends[..., -1:] * steps[-1]
    return movedim(cat([first, chords[..., :-1] + bends * steps[:-1], last], -1), -1, axis)


def gradient(
    x: Tensor, *, spacing: Any = None, dim: Dims | None = None, edge_order: int = 1
) -> tuple[Tensor, ...]:
    """Finite differences along each of `dim`. `spacing` has a distance, or the coordinates, for each."""
    if edge_order not in (1, 2):
        raise ValueError(f"`edge_order` is 1 or 2, not {edge_order}.")
    axes = range(x.ndim) if dim is None else axes_of(x, dim)
    spacings = spacing if isinstance(spacing, Sequence) else [1 if spacing is None else spacing] * len(axes)
    return tuple(
        _slopes(floating(x), each, axis, edge_order) for axis, each in zip(axes, spacings, strict=True)
    )


def _trapezoids(y: Tensor, x: Tensor | None, dx: float, dim: int) -> tuple[Tensor, int]:
    """Their areas, and the axis along which they lie."""
    axis = axis_of(y, dim) - y.ndim
    before, after = _neighbours(y, axis)
    if x is None:
        return (before + after) * (dx / 2), axis
    if x.ndim == 1:
        x = view(x, with_length((1,) * y.ndim, y.ndim + axis, math.prod(x.shape)))
    return (before + after) * diff(view(x, (1,) * (y.ndim - x.ndim) + x.shape), dim=axis) / 2, axis


def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1, dim: int = -1) -> Tensor:
    """The integral of the samples `y`, which were taken at `x` or else `dx` apart."""
    areas, axis = _trapezoids(y, x, dx, dim)
    return areas.sum(axis)


def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1, dim: int = -1) -> Tensor:
    areas, axis = _trapezoids(y, x, dx, dim)
    return areas.cumsum(axis)
