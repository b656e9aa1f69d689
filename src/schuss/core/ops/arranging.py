"""More ways to view, join, split and pick from tensors."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from schuss.core import arithmetic, dispatch, shapes
from schuss.core.base import Operand, Size, TensorBase
from schuss.core.creation import arange, as_tensor, meshgrid
from schuss.core.dispatch import clone, common_shape, ensure_tensor, insist
from schuss.core.dtypes import uint8
from schuss.core.indexing import gather, index_select, nonzero
from schuss.core.ops.routines import beside, values_of
from schuss.core.shapes import (
    Dims,
    axes_of,
    axis_of,
    cat,
    expand,
    flatten,
    integers,
    stack,
    view,
    with_length,
)
from schuss.ir.primitives import Window

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = [
    "adjoint", "argwhere", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_shapes", "cartesian_prod",
    "column_stack", "combinations", "detach", "diagonal", "dsplit", "dstack", "fliplr", "flipud", "hsplit",
    "masked_scatter", "masked_select", "numel", "ravel", "repeat_interleave", "rot90", "t", "take",
    "take_along_dim", "tensor_split", "tile", "unravel_index", "vsplit", "where",
]  # fmt: skip

detach = dispatch.detach


def numel(x: Tensor) -> int:
    return math.prod(x.storage.shape)


def broadcast_shapes(*sizes: Dims) -> Size:
    return Size(common_shape((), *map(integers, sizes)))


# Views


def t(x: Tensor) -> Tensor:
    """The axes in reverse order."""
    return shapes.permute(x, range(x.ndim)[::-1])


def adjoint(x: Tensor) -> Tensor:
    return shapes.transpose(x, -2, -1)


def ravel(x: Tensor) -> Tensor:
    return flatten(x)


def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of a diagonal of the matrices over `dim1` and `dim2`. It becomes the last axis."""
    if x.ndim < 2:
        raise ValueError(f"A diagonal needs at least two dimensions, but the shape is {x.shape}.")
    block = shapes.movedim(x, (dim1, dim2), (-2, -1))
    *batch, rows, columns = block.shape
    length = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = offset if offset > 0 else -offset * columns
    return view(block, *batch, rows * columns)[..., start : start + length * (columns + 1) : columns + 1]


def windows(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of windows of `size` elements, `step` apart, along a dimension. They become the last axis."""
    if not x.ndim:
        return view(x, 1)[:size]
    return shapes.unfold(x, [Window(axis_of(x, dimension), size, step)])


def sum_to_size(x: Tensor, *size: Dims) -> Tensor:
    """Undoes a broadcast from this size."""
    shape = integers(*size)
    if common_shape(shape, x.shape) != x.shape:
        raise ValueError(f"Shape {shape} does not broadcast to {x.shape}.")
    own = (1,) * (x.ndim - len(shape)) + shape
    axes = [axis for axis, length in enumerate(own) if length != x.shape[axis]]
    return view(x.sum(axes) if axes or not shape else x, shape)


def _at_least(ndim: int, tensors: Sequence[Any]) -> Any:
    if len(tensors) == 1 and isinstance(tensors[0], TensorBase):
        x: Any = tensors[0]
        shape = (1,) * (min(ndim, 2) - x.ndim) + x.shape
        return view(x, shape + (1,) * (ndim - len(shape)))
    return tuple(_at_least(ndim, [x]) for x in (tensors[0] if len(tensors) == 1 else tensors))


def atleast_1d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    return _at_least(1, tensors)


def atleast_2d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    return _at_least(2, tensors)


def atleast_3d(*tensors: Tensor | Sequence[Tensor]) -> Any:
    return _at_least(3, tensors)


# Copies in another order


def fliplr(x: Tensor) -> Tensor:
    return shapes.flip(x, 1)


def flipud(x: Tensor) -> Tensor:
    return shapes.flip(x, 0)


def rot90(x: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Turned `k` times, from the first of `dims` towards the second."""
    first, second = axes_of(x, dims)
    flipped = shapes.flip(x, [(), (second,), (first, second), (first,)][k % 4])
    return shapes.transpose(flipped, first, second) if k % 2 else flipped


def tile(x: Tensor, *dims: Dims) -> Tensor:
    """`repeat`, whose leading counts may be left out."""
    counts = integers(*dims)
    return shapes.repeat(x, (1,) * (x.ndim - len(counts)) + counts)


def repeat_interleave(
    x: Tensor, repeats: Tensor | int | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Each slice along `dim`, `repeats` times or each as often as its own count. These need an `output_size`
    to compile."""
    if repeats is None:
        x, repeats = arange(len(x), dtype=x.dtype, device=x.device), x
    x, dim = (flatten(x), 0) if dim is None else (x, dim)
    if not isinstance(repeats, TensorBase):
        return shapes.repeat_interleave(x, repeats, dim)
    counts = expand(flatten(repeats), x.shape[axis_of(x, dim)])
    insist(counts >= 0, "`repeat_interleave` got a negative count.")
    if output_size is None:
        values = values_of(counts, "Repeating by a tensor of counts", "Pass their sum as `output_size`.")
        return index_select(x, dim, beside(x, np.repeat(np.arange(len(values)), values)))
    insist(counts.sum() == output_size, "The counts of `repeat_interleave` do not add up to `output_size`.")
    ends = counts.cumsum(0)
    passed = ends.new_zeros(output_size + 1).scatter_add(0, ends, 1).cumsum(0)
    return index_select(x, dim, passed[:-1])


def cartesian_prod(*tensors: Tensor) -> Tensor:
    return tensors[0] if len(tensors) == 1 else stack([flatten(grid) for grid in meshgrid(*tensors)], 1)


def combinations(x: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    choose: Any = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    return x[np.array(list(choose(range(len(x)), r)), np.int64).reshape(-1, r)] if r else x[:0]


# Parts


def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(atleast_3d(tensors), 2)


def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([x if x.ndim > 1 else view(x, numel(x), 1) for x in tensors], 1)


def tensor_split(x: Tensor, indices_or_sections: Tensor | Dims, dim: int = 0) -> tuple[Tensor, ...]:
    """Into a number of parts that differ in length by at most 1, or at these positions."""
    axis, cuts = axis_of(x, dim), indices_or_sections
    if isinstance(cuts, TensorBase):
        cuts = cuts.tolist()
    if not isinstance(cuts, Sequence):
        if (parts := operator.index(cuts)) < 1:
            raise ValueError(f"Cannot split a tensor into {parts} parts.")
        size, spare = divmod(x.shape[axis], parts)
        cuts = [part * size + min(part, spare) for part in range(1, parts)]
    return tuple(
        x[(slice(None),) * axis + (slice(*ends),)] for ends in itertools.pairwise([None, *cuts, None])
    )


def _evenly(dim: Callable[[Tensor], int]) -> Callable[[Tensor, Dims], tuple[Tensor, ...]]:
    def split(x: Tensor, indices_or_sections: Dims) -> tuple[Tensor, ...]:
        parts = tensor_split(x, indices_or_sections, dim(x))
        if not isinstance(indices_or_sections, Sequence) and parts[0].shape != parts[-1].shape:
            raise ValueError(f"Shape {x.shape} has no {len(parts)} equal parts along dimension {dim(x)}.")
        return parts

    return split


vsplit, hsplit, dsplit = _evenly(lambda x: 0), _evenly(lambda x: min(x.ndim - 1, 1)), _evenly(lambda x: 2)


# Picking


def take(x: Tensor, index: Tensor) -> Tensor:
    """The elements at these positions of the flattened tensor."""
    return view(index_select(flatten(x), 0, index), index.shape)


def take_along_dim(x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, in which the other dimensions broadcast."""
    if dim is None:
        return take(x, flatten(indices))
    if x.ndim != indices.ndim:
        raise ValueError(f"Indices of shape {indices.shape} do not fit a tensor of shape {x.shape}.")
    axis = axis_of(x, dim)
    shape = common_shape(with_length(x.shape, axis, 1), with_length(indices.shape, axis, 1))
    x, indices = (expand(each, with_length(shape, axis, each.shape[axis])) for each in (x, indices))
    return gather(x, axis, indices)


def unravel_index(indices: Tensor, shape: Dims) -> tuple[Tensor, ...]:
    lengths = integers(shape)
    return tuple(indices.long() // math.prod(lengths[a + 1 :]) % n for a, n in enumerate(lengths))


def argwhere(x: Tensor) -> Tensor:
    found: Tensor = nonzero(x)
    return found


@overload
def where(condition: Operand) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Operand, x: Operand, y: Operand) -> Tensor: ...
def where(condition: Operand, x: Operand | None = None, y: Operand | None = None) -> Any:
    """`x` where the condition holds and `y` elsewhere. Without them, the positions at which it holds."""
    if x is not None and y is not None:
        if isinstance(condition, TensorBase) and condition.storage.dtype == uint8:  # PyTorch's older masks
            condition = condition != 0
        return arithmetic.where(condition, x, y)
    if x is not y:
        raise TypeError("`where` takes both values to choose from, or neither.")
    return nonzero(ensure_tensor(condition), as_tuple=True)


def kept_where(x: Tensor, condition: Operand, other: Operand) -> Tensor:
    """`x` where the condition holds, and `other` elsewhere."""
    return arithmetic.where(condition, x, other)


def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = shapes.broadcast_tensors(x, mask)
    return flatten(x)[flatten(arithmetic.truth(mask))]


def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A copy of `x`, with the first elements of `source` in turn where the mask holds."""
    x, mask = shapes.broadcast_tensors(x, mask)
    insist(mask.sum() <= numel(source), "`masked_scatter` has fewer elements than places for them.")
    if not numel(source):
        return clone(x)
    turns = arithmetic.maximum(flatten(mask).cumsum(0) - 1, 0)
    return arithmetic.where(mask, view(take(as_tensor(source, x.dtype), turns), x.shape), x)
