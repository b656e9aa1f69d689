"""Views cost nothing: each only turns an index into its result into an index into its operand."""

from dataclasses import dataclass

from schuss.compiler.loopir.kernel import Axis, Index, within
from schuss.ir import primitives as p
from schuss.ir.graph import Node
from schuss.ir.primitives import Shape, Window

Indices = tuple[Index, ...]


@dataclass
class NeedsSplit(Exception):
    """The index would be linear if `axis` were two nested loops, the inner one of extent `inner`."""

    axis: Axis
    inner: int


class NotLinear(Exception):
    """No splitting of the loops makes the index linear."""


def through_view(view: Node, indices: Indices) -> Indices:
    shape = view.args[0].shape
    if view.op is p.PERMUTE:
        return tuple(indices[view.attrs["order"].index(axis)] for axis in range(len(shape)))
    if view.op is p.BROADCAST:
        trailing = indices[len(indices) - len(shape) :]
        return tuple(index if length > 1 else Index() for index, length in zip(trailing, shape, strict=True))
    if view.op is p.SLICE:
        return within(view.attrs["region"], indices)
    if view.op is p.UNFOLD:
        return through_windows(view.attrs["windows"], indices)
    return reshaped(indices, view.shape, shape)


def reshaped(indices: Indices, shape: Shape, new_shape: Shape) -> Indices:
    return _unflattened(flattened(indices, shape), new_shape)


def through_windows(windows: tuple[Window, ...], indices: Indices) -> Indices:
    result = list(indices[: -len(windows)])
    for window, tap in zip(windows, indices[-len(windows) :], strict=True):
        result[window.axis] = Index.sum([(result[window.axis], window.step), (tap, window.dilation)])
    return tuple(result)


def dense_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return tuple(strides)


def flattened(indices: Indices, shape: Shape) -> Index:
    return Index.sum(zip(indices, dense_strides(shape), strict=True))


def _unflattened(flat: Index, shape: Shape) -> Indices:
    indices = []
    for length in reversed(shape[1:]):
        flat, remainder = _divided(flat, length)
        indices.append(remainder)
    return (flat, *reversed(indices)) if shape else ()


def _divided(index: Index, divisor: int) -> tuple[Index, Index]:
    """Quotient and remainder."""
    whole, left = divmod(index.constant, divisor)
    quotient = Index(tuple((term, f // divisor) for term, f in index.terms if f % divisor == 0), whole)
    remainder = Index(tuple((term, f) for term, f in index.terms if f % divisor), left)
    least, greatest = remainder.bounds
    if least >= 0 and greatest < divisor:
        return quotient, remainder
    for term, factor in remainder.terms:
        inner, uneven = divmod(divisor, abs(factor))
        if type(term) is Axis and not uneven and term.extent > inner and term.extent % inner == 0:
            raise NeedsSplit(term, inner)
    raise NotLinear
