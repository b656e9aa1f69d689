"""Gives a graph with symbolic lengths the fixed shapes of one bucket.

    %0: float32[n] = input                  %0: float32[64] = input;  %1: int64[1] = input  # n
    %1 = sum(exp(%0)) / n        becomes    %2 = sum(where(arange(64) < %1[0], exp(%0), 0)) / %1[0]

Padding may hold anything, NaN too. It is computed with like the rest, and masked wherever it could reach a
valid element or an address. A primitive without a rule here needs a program for each size.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from schuss.compiler.buckets import moves
from schuss.compiler.buckets.bounds import Bounds
from schuss.compiler.buckets.builder import Builder
from schuss.compiler.passes.builders import constant_of, replaced
from schuss.compiler.unit import is_data
from schuss.ir import loops
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import DType, OpKind, Primitive, Region, Shape, Window
from schuss.ir.sizes import any_symbolic, is_symbolic, mapped, same
from schuss.ir.sorting import ARGSORT, CUMSUM, sorts_last


def pad_graph(graph: Graph, bounds: Bounds, shares: bool) -> Builder:
    """If it `shares` its program with graphs that differ in their floats, each call supplies those too."""
    nodes = graph.live()
    padding = _Padding(bounds, graph, _factors(nodes), shares)
    for node in nodes:
        padding.add(node)
    result, copies = padding.graph, padding.copies
    result.states = {storage: copies[node] for storage, node in graph.states.items()}
    result.outputs = [copies[node] for node in graph.outputs]
    result.updates = {copies[old]: padding.fitted(new, old.shape) for old, new in graph.updates.items()}
    return padding


class _Padding(Builder):
    def __init__(self, bounds: Bounds, graph: Graph, factors: set[Node], shares: bool) -> None:
        super().__init__(bounds, graph.inputs)
        self.copies = dict(zip(graph.inputs, self.graph.inputs, strict=False))
        for node, copy in self.copies.items():
            copy.origin = node.origin
        self._unmasked, self._factors, self._shares = dict(self.copies), factors, shares

    def add(self, node: Node) -> None:
        self.graph.origin = node.origin
        rule = _RULES.get(node.op) or _BY_KIND.get(node.op.kind, _Padding.exactly)
        if node.op.kind in (OpKind.VIEW, OpKind.MOVEMENT) and _is_fixed(node):
            rule = _Padding.unchanged
        elif node.op.kind is OpKind.VIEW and any(same(n, 0) for n in node.shape + node.args[0].shape):
            rule = _Padding.empty
        copy = self._unmasked[node] = rule(self, node, *node.args, **node.attrs)
        if node in self._factors and not _keeps_zeros(node):
            copy = self.where(self.valid(node.shape), copy, 0)
        self.copies[node] = copy

    def fitted(self, x: Node, shape: Shape) -> Node:
        return self.resized(self.copies[x], self.room(shape))

    def masked(self, x: Node, axes: Shape | None = None, value: Any = 0) -> Node:
        if value == 0 and x in self._factors:
            return self.copies[x]
        return self.where(self.valid(x.shape, axes), self.copies[x], value)

    # The rules. Each gets a node, its operands and its attributes, and gives the padded node.

    def exactly(self, node: Node, *operands: Node, **attrs: Any) -> Node:
        exact = [self.resized(self.copies[x], self.bounds.fixed(x.shape)) for x in operands]
        copy = self.graph.apply(node.op, *exact, **{name: self.bounds.fixed(attrs[name]) for name in attrs})
        return self.resized(copy, self.room(node.shape))

    def unchanged(self, node: Node, *operands: Node, **attrs: Any) -> Node:
        return self.graph.apply(node.op, *[self.copies[x] for x in operands], **attrs)

    def empty(self, node: Node, *_: Node, **__: Any) -> Node:
        return self.graph.broadcast(self.number(0, node.dtype), self.room(node.shape))

    def input(self, node: Node, **_: Any) -> Node:
        return self.copies[node]

    def constant(self, node: Node, value: Any, dtype: DType) -> Node:
        return self.looked_up(value, dtype) if self._shares and is_data(node) else self.number(value, dtype)

    def arange(self, node: Node, length: Any, dtype: DType) -> Node:
        return self.positions(self.room(node.shape)[0], dtype)

    def elementwise(self, node: Node, *operands: Node, **attrs: Any) -> Node:
        attrs = {name: self.bounds.fixed(attrs[name]) for name in attrs}
        return self.graph.apply(node.op, *[self.fitted(x, node.shape) for x in operands], **attrs)

    def check(self, node: Node, x: Node, low: Any, high: Any, message: str) -> Node:
        copy, valid = self.copies[x], self.valid(x.shape)
        if not (any_symbolic((low, high)) and self.bounds.assume("{} <= 0 < {}", low, high)):
            low, high = self.bounds.fixed(low), self.bounds.fixed(high)
            return self.graph.apply(
                p.CHECK, self.where(valid, copy, low), low=low, high=high, message=message
            )
        above, below = self.compute(p.LESS, self.number(low - 1), copy), self.compute(p.LESS, copy, high)
        inside = self.compute(p.AND, above, below)
        refused = self.where(valid, self.graph.apply(p.WHERE, inside, self.number(0), copy), 0)
        self.graph.apply(p.CHECK, refused, low=0, high=1, message=message)
        return self.where(inside, copy, 0)

    def broadcast(self, node: Node, x: Node, shape: Shape) -> Node:
        pairs = zip(x.shape, shape[len(shape) - len(x.shape) :], strict=True)
        own = tuple(
            want if not same(have, 1) and self.bounds.assume("{} == {}", have, want) else 1
            for have, want in pairs
        )
        return self.graph.broadcast(self.fitted(x, own), self.room(shape))

    def reshape(self, node: Node, x: Node, shape: Shape) -> Node:
        if x.op is p.ARANGE and not _keeps_zeros(node):  # a random draw's counter
            return self.flat_positions(shape, x.dtype)
        return moves.reshape(self, self.copies[x], x.shape, shape)

    def slice(self, node: Node, x: Node, region: Region, shape: Shape) -> Node:
        return moves.slice_of(self, self.copies[x], region, shape)

    def place(self, node: Node, *parts: Node, regions: tuple[Region, ...], shape: Shape) -> Node:
        pairs = zip(parts, regions, strict=True)
        return moves.place(self, [(self.copies[x], x.shape, region) for x, region in pairs], shape)

    def unfold(self, node: Node, x: Node, windows: tuple[Window, ...]) -> Node:
        fixed, covered = self._windows(windows, node.shape)
        return self.graph.apply(p.UNFOLD, self.resized(self.copies[x], covered), windows=fixed)

    def col2im(self, node: Node, x: Node, windows: tuple[Window, ...], shape: Shape) -> Node:
        fixed, covered = self._windows(windows, x.shape)
        taps = range(len(shape), len(x.shape))
        copy = self.masked(x, (*[window.axis for window in windows], *taps))
        return self.resized(self.graph.apply(p.COL2IM, copy, windows=fixed, shape=covered), self.room(shape))

    def _windows(self, windows: tuple[Window, ...], unfolded: Shape) -> tuple[tuple[Window, ...], Shape]:
        """The windows in fixed sizes, and the shape of the array that they run over."""
        room, fixed = self.room(unfolded), []
        covered = room[: -len(windows)]
        for (axis, _, step, dilation), size in zip(windows, room[len(covered) :], strict=True):
            alone = is_symbolic(step) and self.bounds.assume("{} == 1", unfolded[axis])  # global pooling
            step = 1 if alone else self.bounds.fixed(step)
            fixed.append(window := Window(axis, size, step, self.bounds.fixed(dilation)))
            reach = (room[axis] - 1) * window.step + (size - 1) * window.dilation + 1
            covered = replaced(covered, axis, reach)
        return tuple(fixed), covered

    def reduction(self, node: Node, x: Node, axes: Shape) -> Node:
        return self.graph.apply(node.op, self.masked(x, axes, _identity(node.op, x.dtype)), axes=axes)

    def argsort(self, node: Node, x: Node, descending: bool, count: int | None) -> Node:
        keys = self.where(
            self.valid(x.shape, [len(x.shape) - 1]), self.copies[x], sorts_last(x.dtype, descending)
        )
        return self.graph.apply(ARGSORT, keys, **node.attrs)

    def contract(self, node: Node, a: Node, b: Node, left: Shape, right: Shape, out: Shape) -> Node:
        lengths = dict(zip(left + right + out, a.shape + b.shape + node.shape, strict=True))
        sides, operands = ((a, left), (b, right)), []
        for x, labels in sides:
            summed = tuple(axis for axis, label in enumerate(labels) if label not in out)
            copy = self.copies[x] if _is_harmless(x, node) else self.masked(x, summed)
            operands.append(self.resized(copy, self.room(tuple(lengths[label] for label in labels))))
        return self.graph.apply(p.CONTRACT, *operands, **node.attrs)

    def _indices(self, indices: tuple[Node, ...]) -> list[Node]:
        shape = indices[0].shape
        return [self.where(self.valid(shape), self.fitted(x, shape), 0) for x in indices]

    def gather(self, node: Node, x: Node, *indices: Node) -> Node:
        return self.graph.apply(p.GATHER, self.copies[x], *self._indices(indices))

    def scatter(self, node: Node, x: Node, *indices: Node, shape: Shape, add: bool) -> Node:
        """Padding adds zeros to the first row, or writes again what the last valid index does."""
        lengths, room = indices[0].shape, self.room(shape)
        if add:
            operands = [self._terms(node, x, indices, p.SUM), *self._indices(indices)]
        elif any_symbolic(lengths) and not self.bounds.assume("{} > 0", math.prod(lengths)):
            return self.empty(node)
        else:
            values = self.fitted(x, lengths + shape[len(indices) :])
            operands = [
                self._repeating(y, lengths) for y in (values, *(self.fitted(i, lengths) for i in indices))
            ]
        return self.graph.apply(p.SCATTER, *operands, shape=room, add=add)

    def scatter_onto(
        self, node: Node, base: Node, x: Node, *indices: Node, axes: Shape, combine: Primitive
    ) -> Node:
        terms = self._terms(node, x, indices, {p.MAXIMUM: p.MAX, p.MINIMUM: p.MIN, p.MUL: p.PROD}[combine])
        return self.graph.apply(
            node.op, self.fitted(base, node.shape), terms, *self._indices(indices), **node.attrs
        )

    def _terms(self, node: Node, x: Node, indices: tuple[Node, ...], reduction: Primitive) -> Node:
        own = indices[0].shape + node.shape[len(indices) :]
        valid = self.valid(own, range(len(indices[0].shape)))
        return self.where(valid, self.fitted(x, own), _identity(reduction, x.dtype))

    def _repeating(self, x: Node, lengths: Shape) -> Node:
        """With its last valid part along the leading axes, which have `lengths`, in all their padding."""
        if not any_symbolic(lengths) or constant_of(x) is not None:
            return x
        last = self.graph.apply(p.GATHER, x, *(self.number(length - 1) for length in lengths))
        return self.where(self.valid(lengths + x.shape[len(lengths) :]), x, last)

    def step(self, node: Node, *operands: Node, length: Any, reverse: bool) -> Node:
        return self.unchanged(node, *operands, length=self.room((length,))[0], reverse=reverse)

    def loop(self, node: Node, step: Node, *values: Node) -> Node:
        pairs = zip(values, values[len(values) // 2 :], strict=False)
        carries = {self._unmasked[carry]: self.fitted(value, carry.shape) for carry, value in pairs}
        return self.graph.close(self.copies[step], carries)

    def final(self, node: Node, end: Node, carry: Node) -> Node:
        return self.graph.apply(loops.FINAL, self.copies[end], self._unmasked[carry])


_BY_KIND: dict[OpKind, Callable[..., Node]] = {OpKind.ELEMENTWISE: _Padding.elementwise}
_RULES: dict[Primitive, Callable[..., Node]] = {
    p.INPUT: _Padding.input,
    p.CONSTANT: _Padding.constant,
    p.ARANGE: _Padding.arange,
    p.CHECK: _Padding.check,
    p.BROADCAST: _Padding.broadcast,
    p.RESHAPE: _Padding.reshape,
    p.SLICE: _Padding.slice,
    p.PLACE: _Padding.place,
    p.UNFOLD: _Padding.unfold,
    p.COL2IM: _Padding.col2im,
    p.CONTRACT: _Padding.contract,
    ARGSORT: _Padding.argsort,
    p.GATHER: _Padding.gather,
    p.SCATTER: _Padding.scatter,
    p.SCATTER_ONTO: _Padding.scatter_onto,
    loops.STEP: _Padding.step,
    loops.LOOP: _Padding.loop,
    loops.FINAL: _Padding.final,
    **dict.fromkeys((p.SUM, p.PROD, p.MAX, p.MIN), _Padding.reduction),
    **dict.fromkeys((p.PERMUTE, CUMSUM, loops.CARRY, loops.STACK), _Padding.unchanged),
}


def _is_fixed(node: Node) -> bool:
    if any_symbolic(node.shape + node.args[0].shape):  # most are settled here, and quickly
        return False
    found: list[Any] = []
    mapped(found.append, (*node.attrs.values(), *[x.shape for x in node.args]))
    return not found


def _identity(op: Primitive, dtype: DType) -> Any:
    if op in (p.SUM, p.PROD):
        return int(op is p.PROD)
    if dtype.kind == "f":
        return -math.inf if op is p.MAX else math.inf
    if dtype.kind == "b":
        return op is p.MIN
    return int(np.iinfo(dtype).min if op is p.MAX else np.iinfo(dtype).max)


def _factors(nodes: list[Node]) -> set[Node]:
    """What products sum along a symbolic axis, and the arrays of which those are views.

    Each of those arrays is masked where it is made, and for all its readers. So it is stored only once.
    """
    found = set()
    for node in reversed(nodes):
        if node.op is p.CONTRACT:
            for x, labels in zip(node.args, (node.attrs["left"], node.attrs["right"]), strict=True):
                summed = (
                    n for n, label in zip(x.shape, labels, strict=True) if label not in node.attrs["out"]
                )
                if any_symbolic(summed):
                    found.add(_unfolded(x) if _is_harmless(x, node) else x)
        elif node in found and _keeps_zeros(node):
            found.add(node.args[0])
    return found


def _keeps_zeros(node: Node) -> bool:
    """Whether it is a view whose padding is all its operand's."""
    if node.op is p.RESHAPE:
        return all(moves.keeps_order(*group) for group in moves.groups(node.args[0].shape, node.shape))
    if node.op is p.SLICE:
        axes = moves.partial_axes(node.shape, node.attrs["region"], node.args[0].shape)
        return not any_symbolic(node.shape[axis] for axis in axes)
    return node.op is p.PERMUTE


def _unfolded(x: Node) -> Node:
    """The array whose windows `x` shows, or else `x`."""
    view = x
    while _keeps_zeros(view):
        view = view.args[0]
    return view.args[0] if view.op is p.UNFOLD else x


def _is_harmless(x: Node, product: Node) -> bool:
    """Whether a factor can go unmasked. Masking windows would store them, and the other's zeros do."""
    a, b = product.args
    other = b if x is a else a
    return _unfolded(x) is not x and _unfolded(other) is other
