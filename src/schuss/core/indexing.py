"""Reading and writing elements by their positions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from schuss.core import dtypes
from schuss.core.arithmetic import where
from schuss.core.base import Operand, TensorBase, wrap
from schuss.core.creation import as_tensor, positions
from schuss.core.dispatch import NUMBERS, apply, cast, ensure_tensor
from schuss.core.memory.buffers import TensorStorage
from schuss.core.memory.inplace import copy_, put_
from schuss.core.memory.places import Places, expanded_axes, misfit
from schuss.core.memory.selections import linked
from schuss.core.modes import modes
from schuss.core.shapes import Span, axis_of, expand, movedim, sliced, view, with_length
from schuss.core.tracing import refusal
from schuss.ir import primitives as p
from schuss.ir.primitives import Region, Shape
from schuss.ir.sizes import SymInt, quoted

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = ["checked", "gather", "index_select", "nonzero", "scatter_add", "take_rows"]


def checked(integers: Tensor, low: int, high: int, message: str) -> Tensor:
    """`integers` as int64. One outside [low, high) raises `IndexError(message.format(it))`, compiled too."""
    return apply(p.CHECK, _integers(integers), low=low, high=high, message=message)


def _integers(indices: Tensor) -> Tensor:
    if indices.dtype.kind not in "iu":
        raise TypeError(f"Indices must be integers, not {indices.dtype}. Call `.long()` first.")
    return cast(indices, dtypes.int64)


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]`, for rows that are known to be in range."""
    return apply(p.GATHER, x, cast(rows, dtypes.int64))


def _out_of_range(length: int) -> str:
    return f"Index {{}} is out of range for a dimension of length {quoted(length)}."


def _in_range(index: Tensor, length: int) -> Tensor:
    index = checked(index, -length, length, _out_of_range(length))
    return where(index < 0, index + length, index)


def nonzero(x: Tensor, *, as_tuple: bool = False) -> Any:
    """The positions of the elements that are not zero: one row for each, or one tensor for each axis."""
    if modes.trace is not None:
        raise refusal(
            "Selecting by a boolean mask, which makes a shape depend on values,",
            "Keep the shape with `where(mask, x, 0)` or `masked_fill`.",
        )
    found = wrap(TensorStorage(np.argwhere(x.storage.array)))
    if as_tuple:
        return found.unbind(1) if x.ndim else (found.sum(1),)
    return found


def _is_mask(item: Any) -> bool:
    return isinstance(item, TensorBase) and item.dtype.kind == "b"


def _parsed(item: Any) -> Any:
    """One part of a key as None, `...`, a slice, an integer or a tensor."""
    if item is None or item is ... or type(item) in (slice, int, SymInt):
        return item
    if isinstance(item, np.ndarray) and not item.shape and item.dtype.kind in "iu" and item.dtype != "uint8":
        return operator.index(item)  # which is known in traced code too
    if isinstance(item, list | tuple | range):
        item = as_tensor(item, None if item else dtypes.int64)
    elif isinstance(item, np.ndarray | bool | np.bool_):
        item = ensure_tensor(item)
    if not isinstance(item, TensorBase.public):
        if not hasattr(item, "__index__"):
            raise TypeError(f"A tensor cannot be indexed with a {type(item).__name__}.")
        return operator.index(item)
    if item.dtype == dtypes.uint8:  # PyTorch's older form of a mask
        return item != 0
    return int(item) if not item.ndim and item.dtype.kind in "iu" and modes.trace is None else item


def _parts(key: Any) -> Sequence[Any]:
    """As in PyTorch, a short list that holds more than numbers is read as a tuple."""
    if isinstance(key, list) and len(key) < 32 and not all(isinstance(item, NUMBERS) for item in key):
        return key
    return key if isinstance(key, tuple) else (key,)


def _basic(x: Tensor, key: Any) -> tuple[Tensor, dict[int, Tensor]]:
    """The view that the integers and slices of `key` select, and the tensors that index its axes."""
    items = [_parsed(item) for item in _parts(key)]
    spare = x.ndim - sum(
        item.ndim if _is_mask(item) else item is not None and item is not ... for item in items
    )
    ellipses = [place for place, item in enumerate(items) if item is ...]
    if spare < 0 or len(ellipses) > 1:
        raise IndexError(f"There are too many indices for a tensor of shape {x.shape}.")
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * spare

    spans: dict[int, Span] = {}
    indices: dict[int, Tensor] = {}
    shape: list[int] = []
    axis = 0
    for item in items:
        if item is None:
            shape.append(1)
        elif isinstance(item, TensorBase.public):
            lengths = x.storage.shape[axis : axis + (item.ndim if _is_mask(item) else 1)]
            if _is_mask(item) and item.shape != lengths:
                raise IndexError(f"A mask of shape {item.shape} does not fit a tensor of shape {x.shape}.")
            indices[len(shape)] = item
            shape += lengths or (1,)
            axis += len(lengths)
        else:
            length = x.storage.shape[axis]
            if isinstance(item, slice):
                spans[axis] = Span.of(item, length)
                shape.append(spans[axis].length)
            elif -length <= item < length:
                spans[axis] = Span(item + length if item < 0 else item, 1)
            else:
                raise IndexError(_out_of_range(length).format(item))
            axis += 1
    part = view(sliced(x, spans), shape)
    for axis, index in reversed(indices.items()):
        if not index.ndim and not _is_mask(index):  # a traced integer
            part = _selected(part, axis, index.clone())
            indices = {a - (a > axis): other for a, other in indices.items() if a != axis}
    return part, indices


def _selected(x: Tensor, axis: int, index: Tensor) -> Tensor:
    def gathering() -> _Gathering:
        return _Gathering(x, {axis: index})

    return linked(x, lambda: gathering().read(), lambda value: copy_(x, gathering().written(value)))


class _Gathering(Places):
    """Indexing with tensors and masks, whose result has its axes in NumPy's order."""

    def __init__(self, x: Tensor, given: dict[int, Tensor]) -> None:
        indices: dict[int, Tensor] = {}
        for axis, index in given.items():
            if _is_mask(index):
                indices.update(enumerate(nonzero(view(index, index.shape or 1), as_tuple=True), axis))
            else:
                indices[axis] = _in_range(index, x.storage.shape[axis])
        super().__init__(x, indices)
        axes = list(indices)
        # Where the indices' axes are in the user's result: in place if the indexed axes are adjacent.
        start = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        self.leading = range(self.indices[0].ndim)
        self.shown = range(start, start + len(self.leading))

    def read(self) -> Tensor:
        gathered = apply(p.GATHER, self.source, *self.indices)
        return movedim(gathered, self.leading, self.shown) if self.shown.start else gathered

    def aligned(self, values: Operand) -> Tensor:
        rest, start = self.shape[len(self.leading) :], self.shown.start
        values = _fitted(ensure_tensor(values), rest[:start] + self.indices[0].shape + rest[start:])
        return movedim(values, self.shown, self.leading)


def _fitted(value: Tensor, shape: Shape) -> Tensor:
    """Broadcast an assigned value, which may also have spare leading axes of length 1."""
    return expand(value.squeeze(range(value.ndim - len(shape))) if value.ndim > len(shape) else value, shape)


@functools.lru_cache(maxsize=1024)
def _row(shape: Shape, index: int) -> tuple[Region, Shape]:
    return Region((index,) + (0,) * len(shape[1:]), (1,) * len(shape)), (1, *shape[1:])


def getitem(x: Tensor, key: Any) -> Tensor:
    whole = x.storage.shape
    if type(key) is int and whole and 0 <= key < whole[0]:  # iteration's case, without the parsing
        region, shape = _row(whole, key)
        return apply(p.RESHAPE, apply(p.SLICE, x, region=region, shape=shape), shape=shape[1:])
    part, indices = _basic(x, key)
    return _Gathering(part, indices).read() if indices else part


def setitem(x: Tensor, key: Any, value: Any, add: bool = False) -> None:
    part, indices = _basic(x, key)
    value = as_tensor(value, x.dtype)
    if not indices:
        copy_(part, part + value if add else _fitted(value, part.shape))
        return
    (axis, first), *others = indices.items()
    if not others and _is_mask(first) and value.numel() == 1 and not add:
        mask = view(first, first.shape + (1,) * (part.ndim - axis - first.ndim))
        copy_(part, where(mask, view(value, ()), part))
        return
    target = _Gathering(part, indices)
    if not put_(target.source, target.indices, target.aligned(value), add):
        copy_(part, target.written(value, add))


def rows(x: Tensor, dim: int, index: Tensor, source: Operand = 0) -> Places:
    """The slices along `dim` that `index` names. A `source` for them is a number, or fits exactly."""
    axis, shape = axis_of(x, dim), x.storage.shape or (1,)
    if np.shape(source) not in ((), wanted := with_length(shape, axis, index.numel())):
        raise misfit(wanted, np.shape(source))
    return Places(x, {axis: _in_range(index.flatten(), shape[axis])})


def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    selected = rows(x, dim, index).read()
    return selected if x.ndim else view(selected, ())


def along(x: Tensor, dim: int, index: Tensor) -> Places:
    """Each element of `index` names a position along `dim`, and stands at its own along the other axes.

    An axis along which it was merely expanded needs no index: there it names whole rows.
    """
    axis, shape, index = axis_of(x, dim), x.storage.shape or (1,), index if index.ndim else view(index, 1)
    if not index.numel() and index.ndim != len(shape):
        index = view(index, (0,) * len(shape))
    longer = [a for a, (own, most) in enumerate(zip(index.shape, shape, strict=False)) if own > most]
    if index.ndim != len(shape) or set(longer) - {axis}:
        raise ValueError(f"Indices of shape {index.shape} do not fit dimension {dim} of shape {x.shape}.")
    whole = [a for a in expanded_axes(index) if a != axis and 0 < index.shape[a] == shape[a]]
    axes = [a for a in range(len(shape)) if a not in whole]
    index = view(sliced(index, dict.fromkeys(whole, Span(0, 1))), [index.shape[a] for a in axes])
    index = _in_range(index, shape[axis])
    return Places(x, {a: index if a == axis else positions(index.shape, n) for n, a in enumerate(axes)})


def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """For `dim=1`, `result[i, j] = x[i, index[i, j]]`."""
    return view(along(x, dim, index).read(), index.shape)


def scatter(x: Tensor, dim: int, index: Tensor, src: Operand) -> Tensor:
    """A copy of `x` in which, for `dim=1`, `result[i, index[i, j]] = src[i, j]`."""
    return along(x, dim, index).written(src)


def scatter_add(x: Tensor, dim: int, index: Tensor, src: Operand) -> Tensor:
    """Like `scatter`, but adds."""
    return along(x, dim, index).written(src, add=True)
