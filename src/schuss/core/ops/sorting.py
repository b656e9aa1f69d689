"""Order and running sums: sorting, the largest few, and searches in sorted values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from schuss.core import dtypes
from schuss.core.arithmetic import minimum, where
from schuss.core.base import Operand
from schuss.core.creation import positions, zeros_like
from schuss.core.dispatch import apply, cast, clone, custom_gradient, detach, ensure_tensor, promote
from schuss.core.indexing import gather
from schuss.core.reductions import Selection, widened
from schuss.core.shapes import axis_of, expand, movedim, narrow, reshaped
from schuss.ir import primitives as p
from schuss.ir.sizes import is_symbolic
from schuss.ir.sorting import ARGSORT, CUMSUM

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = ["argsort", "bucketize", "cumsum", "searchsorted", "sort", "topk"]


@custom_gradient(lambda g, y, x: g.flip(-1).cumsum(-1).flip(-1))
def _running_sums(x: Tensor) -> Tensor:
    return apply(CUMSUM, x)


def cumsum(x: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    x = widened(x, dtype)
    lines, axis = _lines(x, dim)
    return _restored(_running_sums(lines), x, axis)


def _lines(x: Tensor, dim: int) -> tuple[Tensor, int]:
    """With `dim` last. A single number is a line of one."""
    axis = axis_of(x, dim)
    return (x if axis == x.ndim - 1 else movedim(x, axis, -1)) if x.ndim else reshaped(x, (1,)), axis


def _restored(lines: Tensor, x: Tensor, axis: int) -> Tensor:
    if axis == x.ndim - 1:
        return lines
    return clone(movedim(lines, -1, axis) if x.ndim else reshaped(lines, ()))


def _taken(lines: Tensor, index: Tensor) -> Tensor:
    """`gather` along the last axis, of indices that need no check."""
    leading = (expand(positions(index.shape, axis), index.shape) for axis in range(lines.ndim - 1))
    return apply(p.GATHER, lines, *leading, index)


def _first(x: Tensor, dim: int, descending: bool, count: int | None) -> Selection:
    lines, axis = _lines(x, dim)
    order = apply(ARGSORT, detach(lines), descending=bool(descending), count=count)
    return Selection(_restored(_taken(lines, order), x, axis), _restored(order, x, axis))


def argsort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Tensor:
    """The order is always stable, and NaN is largest."""
    lines, axis = _lines(detach(x), dim)
    return _restored(apply(ARGSORT, lines, descending=bool(descending), count=None), x, axis)


def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Selection:
    """The order is always stable, and NaN is largest."""
    return _first(x, dim, descending, None)


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Selection:
    """The results are always sorted. Of equal elements, the earlier comes first."""
    length = x.shape[axis_of(x, dim)] if x.ndim else 1
    if not 0 <= k <= length:
        raise ValueError(f"k is {k}, but dimension {dim} of shape {x.shape} has {length} elements.")
    if x.ndim and is_symbolic(k):
        return Selection(*(narrow(each, dim, 0, k) for each in sort(x, dim, largest)))
    return _first(x, dim, largest, operator.index(k) if x.ndim else None)


def searchsorted(
    sorted_sequence: Tensor,
    values: Operand,
    *,
    out_int32: bool = False,
    right: bool | None = None,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go in the last axis: before its equals, or on the `right` after them."""
    if side not in (None, "left", "right") or (side == "left" and right):
        raise ValueError(f"`side` is 'left' or 'right', and agrees with `right`, unlike {side!r}.")
    edges, values = map(detach, promote(ensure_tensor(sorted_sequence), values))
    if edges.ndim != 1 and (
        not edges.ndim or edges.ndim != values.ndim or edges.shape[:-1] != values.shape[:-1]
    ):
        raise ValueError(
            f"The sorted sequence has shape {edges.shape} and the values {values.shape}. "
            "It must be a vector, or differ from them only in the last dimension."
        )
    if sorter is not None:
        if sorter.shape != edges.shape:
            raise ValueError(f"The sorter has shape {sorter.shape}, but the sequence {edges.shape}.")
        edges = gather(edges, -1, sorter)
    places = _bisected(edges, values, operator.gt if right or side == "right" else operator.ge)
    return cast(places, dtypes.int32 if out_int32 else dtypes.int64)


def _bisected(edges: Tensor, values: Tensor, is_after: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """All the values' binary searches in step. One that has ended early repeats its last comparison."""
    length = edges.shape[-1]
    low = zeros_like(values, dtype=dtypes.int64)
    high, reach = low + length, 1
    while reach <= length:
        middle = (low + high) >> 1
        after = is_after(_taken(edges, minimum(middle, length - 1)), values)
        low, high = where(after, low, minimum(middle + 1, high)), where(after, middle, high)
        reach *= 2
    return low


def bucketize(x: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """`searchsorted` with its operands the other way round."""
    if boundaries.ndim != 1:
        raise ValueError(f"The boundaries must be a vector, not of shape {boundaries.shape}.")
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)
