"""The elements that tensors of indices name, and how to read, replace and add to them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from schuss.core.arithmetic import where
from schuss.core.base import Operand
from schuss.core.dispatch import apply, as_type, custom_gradient, ensure_tensor
from schuss.core.modes import modes
from schuss.core.shapes import Span, broadcast_tensors, expand, inverse, permute, reshaped, sliced, view
from schuss.ir import primitives as p
from schuss.ir.graph import Node
from schuss.ir.primitives import Shape
from schuss.ir.sizes import same

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor


class Places:
    """`indices` are by axis, and in range. Those axes come first in `source`, as GATHER and SCATTER want."""

    def __init__(self, x: Tensor, indices: dict[int, Tensor]) -> None:
        self._whole, x = x.storage.shape, x if x.ndim else view(x, 1)
        self.order = [*indices, *(axis for axis in range(x.ndim) if axis not in indices)]
        self.source, self.indices = permute(x, self.order), broadcast_tensors(*indices.values())
        self.shape = self.indices[0].storage.shape + self.source.storage.shape[len(indices) :]

    def read(self) -> Tensor:
        return permute(apply(p.GATHER, self.source, *self.indices), inverse(self.order))

    def aligned(self, values: Operand) -> Tensor:
        """A number, or the leading corner of a tensor like that which `read` gives, in `shape`."""
        values = as_type(values, self.source.dtype)
        if not values.ndim:
            return expand(values, self.shape)
        wanted = tuple(self.shape[axis] for axis in inverse(self.order))
        if values.ndim != len(wanted) or any(a < b for a, b in zip(values.shape, wanted, strict=True)):
            raise misfit(wanted, values.shape)
        return permute(sliced(values, {axis: Span(0, n) for axis, n in enumerate(wanted)}), self.order)

    def written(self, values: Operand, add: bool = False) -> Tensor:
        """The indexed tensor, with `values` in place of what `read` gives or added to it."""
        placed = apply(
            p.SCATTER, self.aligned(values), *self.indices, shape=self.source.storage.shape, add=add
        )
        if add:
            return self.restored(self.source + placed)
        return self.restored(_overlaid(placed, self.source, *self.indices))

    def restored(self, x: Tensor) -> Tensor:
        """From the form of `source` to that of the indexed tensor."""
        return reshaped(permute(x, inverse(self.order)), self._whole)


def _overlay_gradient(g: Tensor, y: Tensor, placed: Operand, x: Tensor, *indices: Tensor) -> Any:
    """That of `placed` is read only at the indices. And a loop need keep only those, not a mask a step."""
    return g, lambda: _overlaid(0, g, *indices)


@custom_gradient(_overlay_gradient)
def _overlaid(placed: Operand, x: Tensor, *indices: Tensor) -> Tensor:
    return where(reached(indices, x.shape), placed, x)


def misfit(wanted: Shape, given: Shape) -> ValueError:
    return ValueError(f"The indices name places of shape {wanted}, but the source has shape {given}.")


def reached(indices: Sequence[Tensor], shape: Shape) -> Tensor:
    """Whether `indices` name each row of an array of `shape`, in a form that broadcasts against it."""
    marks, lengths = expand(ensure_tensor(1), indices[0].shape), tuple(shape[: len(indices)])
    hit = apply(p.SCATTER, marks, *indices, shape=lengths, add=False) > 0
    return view(hit, lengths + (1,) * (len(shape) - len(indices)))


def expanded_axes(index: Tensor) -> list[int]:
    """Those along which it is known to repeat, without a look at its values."""
    if modes.trace is None:
        return [axis for axis, stride in enumerate(index.storage.array.strides) if stride == 0]
    varying = _varying_axes(modes.trace.read(index.storage))
    return [axis for axis in range(index.ndim) if axis not in varying]


def _varying_axes(node: Node) -> set[int]:
    """At least those along which its elements differ."""
    if node.op in (p.CAST, p.SLICE):
        return _varying_axes(node.args[0])
    if node.op not in (p.BROADCAST, p.PERMUTE, p.RESHAPE):
        return {axis for axis, length in enumerate(node.shape) if not same(length, 1)}
    shape, varying = node.args[0].shape, _varying_axes(node.args[0])
    if node.op is p.BROADCAST:
        return {axis + len(node.shape) - len(shape) for axis in varying}
    if node.op is p.PERMUTE:
        return {node.attrs["order"].index(axis) for axis in varying}
    old, new = (
        [axis for axis, length in enumerate(each) if not same(length, 1)] for each in (shape, node.shape)
    )
    if len(old) == len(new) and all(same(shape[a], node.shape[b]) for a, b in zip(old, new, strict=True)):
        return {b for a, b in zip(old, new, strict=True) if a in varying}
    spans = [_span(shape, axis) for axis in varying]
    own = {axis: _span(node.shape, axis) for axis in range(len(node.shape))}
    # Two axes are independent only if one begins at a multiple of where the other ends.
    return {a for a, (low, high) in own.items() if any(low % end and start % high for start, end in spans)}


def _span(shape: Shape, axis: int) -> tuple[int, int]:
    return math.prod(shape[:axis]) or 1, math.prod(shape[: axis + 1]) or 1
