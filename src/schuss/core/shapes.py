"""Operations that rearrange elements. Those that PyTorch gives as views are views here too."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from schuss.core.dispatch import apply, clone, common_shape, ensure_tensor, promote
from schuss.core.memory.buffers import TensorStorage, View
from schuss.core.modes import modes
from schuss.ir import primitives as p
from schuss.ir import sizes as symbolic
from schuss.ir.primitives import Region, Shape, Window
from schuss.ir.sizes import any_symbolic, is_symbolic, same

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = [
    "broadcast_tensors", "broadcast_to", "cat", "chunk", "flatten", "flip", "fold", "hstack", "movedim",
    "narrow", "pad", "permute", "reshape", "roll", "select", "split", "squeeze", "stack", "transpose",
    "unbind", "unflatten", "unfold", "unsqueeze", "vstack",
]  # fmt: skip

Dims = int | Sequence[int]


def integers(*values: Any) -> Shape:
    """Accepts both `f(2, 3)` and `f((2, 3))`."""
    if len(values) == 1 and isinstance(values[0], (tuple, list, range)):
        values = tuple(values[0])
    return tuple(map(operator.index if modes.trace is None else symbolic.length, values))


def axis_of(x: Tensor, dim: int, extra: int = 0) -> int:
    """`dim` counted from the front, among the axes of `x` and `extra` more."""
    count = len(x.storage.shape) + extra or 1
    if not -count <= dim < count:
        raise IndexError(f"A tensor of shape {x.shape} has no dimension {dim}.")
    return operator.index(dim) % count


def axes_of(x: Tensor, dims: Dims) -> Shape:
    axes = tuple(axis_of(x, dim) for dim in integers(dims))
    if len(set(axes)) < len(axes):
        raise ValueError(f"The dimensions {dims} name one axis twice.")
    return axes if x.ndim else ()


def with_length(shape: Shape, axis: int, *lengths: int) -> Shape:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def has_negative(shape: Shape) -> bool:
    """`min` would compare symbolic lengths with the others, and the trace would hold only in that order."""
    return any(length < 0 for length in shape) if modes.trace else min(shape, default=0) < 0


def _resolved(x: Tensor, asked: Shape) -> Shape:
    size, shape = math.prod(x.storage.shape), asked
    if asked.count(-1) == 1 and (rest := -math.prod(asked)) > 0:
        shape = with_length(asked, asked.index(-1), size // rest)
    if math.prod(shape) != size or has_negative(shape):
        raise ValueError(f"A tensor of shape {x.shape} cannot be reshaped to {asked}.")
    return shape


def view(x: Tensor, *shape: Dims) -> Tensor:
    """The same elements in another shape. It always shares them with `x`."""
    return reshaped(x, _resolved(x, integers(*shape)))


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    """`view`, for a shape that is known to fit."""
    return x if shape == x.storage.shape else apply(p.RESHAPE, x, shape=shape)


def reshape(x: Tensor, *shape: Dims) -> Tensor:
    """A view if the strides of `x` allow one, and otherwise a copy."""
    x = ensure_tensor(x)
    storage, asked = x.storage, _resolved(x, integers(*shape))
    is_view = _is_whole(storage) or _restrided(storage.shape, _strides(storage), asked) is not None
    return reshaped(x if is_view else clone(x), asked)


def is_contiguous(x: Tensor) -> bool:
    """Whether the views that made `x` kept its elements together and in order, whatever their layout."""
    own, size = x.storage, x.numel()
    return _is_whole(own) or size < 2 or _restrided(own.shape, _strides(own), (size,)) == (1,)


def _is_whole(storage: TensorStorage) -> bool:
    return storage.root is None and not storage.borrowed


def _strides(storage: TensorStorage) -> Shape | None:
    """In elements, with our own memory taken to be row-major. None if the view may repeat elements."""
    if storage.borrowed and not storage.padded:
        return tuple([stride // storage.dtype.itemsize for stride in storage.array.strides])
    if not isinstance(storage, View):
        return _restrided((math.prod(storage.shape),), (1,), storage.shape)
    if (strides := _strides(storage.base)) is None:
        return None
    if storage.op is p.SLICE:
        return tuple(map(operator.mul, strides, storage.attrs["region"].steps))
    if storage.op is p.PERMUTE:
        return tuple([strides[axis] for axis in storage.attrs["order"]])
    return _restrided(storage.base.shape, strides, storage.shape) if storage.op is p.RESHAPE else None


@functools.lru_cache(maxsize=1024)
def _restrided(shape: Shape, strides: Shape | None, asked: Shape) -> Shape | None:
    """The strides that show the same elements in the shape `asked`, if there are any."""
    if strides is None or 0 in shape:
        return strides and (0,) * len(asked)
    axes = [(length, stride) for length, stride in zip(shape, strides, strict=True) if length > 1]
    result, room, step = [], 1, 0  # `room` elements, `step` apart, have yet to be handed out
    for length in reversed(asked):
        while room % length:
            more, stride = axes.pop()
            if room > 1 and stride != room * step:
                return None
            room, step = room * more, step if room > 1 else stride
        result.append(step)
        room, step = room // length, step * length
    return tuple(reversed(result))


def contiguous(x: Tensor) -> Tensor:
    return x if is_contiguous(x) else clone(x)


def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, stop = axis_of(x, start_dim), axis_of(x, end_dim) + 1
    if start >= stop:
        raise ValueError(f"Cannot flatten shape {x.shape} from dimension {start_dim} back to {end_dim}.")
    return reshape(x, *x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])


def unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    return view(x, with_length(x.shape, axis_of(x, dim), *sizes))


def squeeze(x: Tensor, dim: Dims | None = None) -> Tensor:
    axes = range(x.ndim) if dim is None else axes_of(x, dim)
    return view(x, [length for axis, length in enumerate(x.shape) if length != 1 or axis not in axes])


def unsqueeze(x: Tensor, dim: int) -> Tensor:
    axis, shape = axis_of(x, dim, extra=1), x.storage.shape
    return reshaped(x, (*shape[:axis], 1, *shape[axis:]))


def permute(x: Tensor, *dims: Dims) -> Tensor:
    order = axes_of(x, integers(*dims))
    if len(order) != x.ndim:
        raise ValueError(f"{integers(*dims)} is not an order of the dimensions of shape {x.shape}.")
    return x if order == tuple(range(x.ndim)) else apply(p.PERMUTE, x, order=order)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    a, b = axis_of(x, dim0), axis_of(x, dim1)
    return permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def movedim(x: Tensor, source: Dims, destination: Dims) -> Tensor:
    moved = dict(zip(axes_of(x, destination), axes_of(x, source), strict=True))
    others = (axis for axis in range(x.ndim) if axis not in moved.values())
    return permute(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


def expand(x: Tensor, *sizes: Dims) -> Tensor:
    """Broadcast to a shape, in which -1 keeps a length."""
    asked = integers(*sizes)
    return x if asked == x.shape else apply(p.BROADCAST, x, shape=_expanded(x.shape, asked))


@functools.lru_cache(maxsize=1024)
def _expanded(given: Shape, asked: Shape) -> Shape:
    own = (1,) * (len(asked) - len(given)) + given
    shape = tuple(have if want == -1 else want for have, want in zip(own, asked, strict=False))
    if len(own) > len(asked) or any(b < 0 or a not in (1, b) for a, b in zip(own, shape, strict=True)):
        raise ValueError(f"A tensor of shape {given} cannot be broadcast to {asked}.")
    return shape


broadcast_to = expand


def broadcast_tensors(*tensors: Tensor) -> list[Tensor]:
    shape = common_shape(*(x.shape for x in tensors))
    return [expand(x, shape) for x in tensors]


def repeat(x: Tensor, *sizes: Dims) -> Tensor:
    counts = integers(*sizes)
    if len(counts) < x.ndim:
        raise ValueError(f"Repeating shape {x.shape} takes a count for each dimension, not {counts}.")
    pairs = list(zip(counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    spread = expand(view(x, [n for _, length in pairs for n in (1, length)]), *itertools.chain(*pairs))
    return view(clone(spread), [count * length for count, length in pairs])


def repeat_interleave(x: Tensor, repeats: int, dim: int | None = None) -> Tensor:
    x, axis = (flatten(x), 0) if dim is None else (x, axis_of(x, dim))
    spread = expand(unsqueeze(x, axis + 1), with_length(x.shape, axis, x.shape[axis], repeats))
    return flatten(clone(spread), axis, axis + 1)


class Span(NamedTuple):
    """Positions along an axis. Unlike a `range`, it can hold symbolic numbers."""

    start: int
    length: int
    step: int = 1

    @staticmethod
    def of(item: slice, length: int) -> Span:
        """What a slice takes from an axis of that length."""
        parts = item.start, item.stop, item.step
        if modes.trace is None or not any_symbolic((length, *parts)):
            taken = range(length)[item]
            return Span(taken.start, len(taken), taken.step)
        start, stop, step = (None if part is None else symbolic.length(part) for part in parts)
        if (step := 1 if step is None else step) == 0:
            raise ValueError("slice step cannot be zero")
        low, high = (0, length) if step > 0 else (-1, length - 1)

        def clipped(end: int | None, default: int) -> int:
            if end is None:
                return default
            return max(end + length, low) if end < 0 else min(end, high)

        first, last = (low, high) if step > 0 else (high, low)
        start, stop = clipped(start, first), clipped(stop, last)
        return Span(start, max((stop - start + step + (-1 if step > 0 else 1)) // step, 0), step)


def sliced(x: Tensor, spans: dict[int, Span]) -> Tensor:
    """The view that keeps a span of some of the axes."""
    whole = x.storage.shape
    starts, shape, steps = [0] * len(whole), list(whole), [1] * len(whole)
    for axis, (start, length, step) in spans.items():
        shape[axis] = length
        if is_symbolic(length) or length > 0:
            starts[axis], steps[axis] = start, step if is_symbolic(length) or length > 1 else 1
    if all(same(shape[axis], whole[axis]) and same(steps[axis], 1) for axis in spans):
        return x
    return apply(p.SLICE, x, region=Region(tuple(starts), tuple(steps)), shape=tuple(shape))


def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    axis = axis_of(x, dim)
    start, length = integers(start, length)
    first = start + x.shape[axis] if start < 0 else start
    if not 0 <= first <= first + length <= x.shape[axis]:
        raise IndexError(f"Dimension {dim} of shape {x.shape} has no {length} elements from {start} on.")
    return sliced(x, {axis: Span(first, length)})


def select(x: Tensor, dim: int, index: int) -> Tensor:
    return squeeze(narrow(x, dim, index, 1), dim)


def flip(x: Tensor, dims: Dims, *more: int) -> Tensor:
    axes, shape = axes_of(x, integers(dims, *more)), x.storage.shape
    return clone(sliced(x, {axis: Span(shape[axis] - 1, shape[axis], -1) for axis in axes}))


def roll(x: Tensor, shifts: Dims, dims: Dims | None = None) -> Tensor:
    if dims is None:
        return view(roll(flatten(x), shifts, 0), x.shape)
    for shift, axis in zip(integers(shifts), axes_of(x, dims), strict=True):
        length = x.shape[axis]
        tail = shift % max(length, 1)
        x = cat(split(x, [length - tail, tail], axis)[::-1], axis)
    return x


def split(x: Tensor, split_size_or_sections: Dims, dim: int = 0) -> tuple[Tensor, ...]:
    length, sizes = x.shape[axis_of(x, dim)], split_size_or_sections
    if not isinstance(sizes, Sequence):
        if sizes < 1:
            raise ValueError(f"Cannot split a tensor into pieces of size {sizes}.")
        whole = max(length - 1, 0) // sizes
        sizes = [*[sizes] * whole, length - sizes * int(whole)]
    if sum(sizes) != length:
        raise ValueError(f"The sizes {sizes} do not add up to dimension {dim} of shape {x.shape}.")
    ends = itertools.accumulate(sizes)
    return tuple(narrow(x, dim, end - size, size) for end, size in zip(ends, sizes, strict=True))


def chunk(x: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    if chunks < 1:
        raise ValueError(f"Cannot split a tensor into {chunks} chunks.")
    return split(x, max((x.shape[axis_of(x, dim)] + chunks - 1) // chunks, 1), dim)


def unbind(x: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(select(x, dim, index) for index in range(x.shape[axis_of(x, dim)]))


def cat(tensors: Iterable[Tensor], dim: int = 0) -> Tensor:
    given = list(tensors)
    if not given:
        raise ValueError("There are no tensors to join.")
    parts = promote(*given)
    if len({part.ndim for part in parts}) > 1 or (parts[0].ndim == 1 and dim not in (0, -1)):
        # An empty vector joins with anything, and programs start a collection with one.
        if not (others := [part for part in parts if part.ndim != 1 or part.shape[0]]):
            return clone(parts[0])
        parts = others
    first = parts[0].storage.shape
    if not first:
        raise ValueError("Tensors without dimensions cannot be concatenated. Use `stack`.")
    axis, regions, length = axis_of(parts[0], dim), [], 0
    for part in parts:
        shape = part.storage.shape
        if len(shape) != len(first) or with_length(shape, axis) != with_length(first, axis):
            raise ValueError(f"Shapes {first} and {shape} cannot be joined along dimension {dim}.")
        regions.append(Region(with_length((0,) * len(first), axis, length), (1,) * len(first)))
        length += shape[axis]
    return apply(p.PLACE, *parts, regions=tuple(regions), shape=with_length(first, axis, length))


def stack(tensors: Iterable[Tensor], dim: int = 0) -> Tensor:
    parts = [ensure_tensor(part) for part in tensors]
    for part in parts:
        if part.shape != parts[0].shape:
            raise ValueError(f"Shapes {parts[0].shape} and {part.shape} cannot be stacked.")
    return cat([unsqueeze(part, dim) for part in parts], dim)


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    parts = [x if x.ndim else view(x, 1) for x in tensors]
    return cat(parts, 1 if parts and parts[0].ndim > 1 else 0)


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(x if x.ndim > 1 else view(x, 1, -1) for x in tensors)


def pad(x: Tensor, widths: Sequence[tuple[int, int]]) -> Tensor:
    """Surround with zeros. `widths` has one (before, after) pair for each axis."""
    if len(widths) != x.ndim or any(map(has_negative, widths)):
        raise ValueError(f"Shape {x.shape} takes {x.ndim} pairs of widths of at least 0, not {widths}.")
    shape = tuple(length + sum(pair) for length, pair in zip(x.shape, widths, strict=True))
    if all(map(same, shape, x.shape)):
        return clone(x)
    region = Region(tuple(before for before, _ in widths), (1,) * x.ndim)
    return apply(p.PLACE, x, regions=(region,), shape=shape)


def _check_windows(shape: Shape, windows: Sequence[Window]) -> None:
    axes = [window.axis for window in windows]
    for window in windows:
        valid = window.axis in range(len(shape)) and axes.count(window.axis) == 1
        if not valid or any(n < 1 for n in window[1:]) or window.positions(shape[window.axis]) < 1:
            raise ValueError(f"{window} does not fit shape {shape}.")


def unfold(x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Sliding windows over distinct axes, as a view. Each window's taps become a new last axis."""
    _check_windows(x.shape, windows)
    return apply(p.UNFOLD, x, windows=tuple(windows))


def fold(x: Tensor, windows: Sequence[Window], shape: Sequence[int]) -> Tensor:
    """The transpose of `unfold`: each tap is added to the element of `shape` that it lies on."""
    shape, windows = tuple(shape), tuple(windows)
    _check_windows(shape, windows)
    expected = list(shape) + [window.size for window in windows]
    for window in windows:
        expected[window.axis] = window.positions(shape[window.axis])
    if x.shape != tuple(expected):
        raise ValueError(f"Folding into shape {shape} takes shape {tuple(expected)}, not {x.shape}.")
    return apply(p.COL2IM, x, windows=windows, shape=shape)
