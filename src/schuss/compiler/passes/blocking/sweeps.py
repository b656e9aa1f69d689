"""Writes a sweep into a graph: a loop over the whole blocks, and the same operations again for the rest."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from schuss.compiler.passes.blocking.cuts import Cut, Piece
from schuss.compiler.passes.blocking.plans import Plan
from schuss.compiler.passes.blocking.regions import Sweep, shifted_exponent
from schuss.compiler.passes.builders import placed, region_of, replaced, sliced, spread
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.loops import CARRY, FINAL, STACK
from schuss.ir.primitives import DType, Primitive, Shape

Total = tuple[Node, ...]  # what a sink has gathered so far. An online softmax also has its maximum.
Totals = dict[Node, Total]

_COMBINE = {p.MAX: p.MAXIMUM, p.MIN: p.MINIMUM, p.PROD: p.MUL}  # all others add


def emit_sweep(graph: Graph, plan: Plan, sweep: Sweep, copies: Mapping[Node, Node]) -> Totals:
    """Gives what `finished` needs for each sink. `copies` are the nodes of `graph`, by their originals."""
    count, rest = divmod(plan.length, plan.block)
    step = graph.loop(None, count, within=copies[plan.seed.step] if plan.seed.step else None)
    carries = {
        node: tuple(graph.apply(CARRY, step, start) for start in _starts(graph, node))
        for node in sweep.accumulated
    }
    blocks, totals = _Block(graph, plan.length, 0, plan.block, step).run(sweep, copies, carries)
    end = graph.close(step, {c: new for n in carries for c, new in zip(carries[n], totals[n], strict=True)})
    totals = {node: tuple(graph.apply(FINAL, end, carry) for carry in own) for node, own in carries.items()}
    last: dict[Piece, Node] = {}
    if rest:
        last, totals = _Block(graph, plan.length, count * plan.block, rest, None).run(sweep, copies, totals)
    for piece in sweep.stacked:
        stack = graph.apply(STACK, end, blocks[piece])
        totals[piece.node] = (_joined(graph, piece, stack, last.get(piece), plan),)
    return totals


def finished(graph: Graph, sink: Node, total: Total, copies: Mapping[Node, Node]) -> Node:
    """The sink's value. An online softmax trades its maximum for the shift that was asked for."""
    if len(total) == 1 or not (exponent := shifted_exponent(sink)):
        return total[0]
    shift = sliced(graph, copies[exponent[1]], dict.fromkeys(sink.attrs["axes"], range(1)))
    return _rescaled(graph, total[0], total[1], graph.reshape(shift, sink.shape))


@dataclass
class _Block:
    """`size` positions of an axis of `length`: those from `start` on, or those of a loop's `step`."""

    graph: Graph
    length: int
    start: int
    size: int
    step: Node | None

    def run(
        self, sweep: Sweep, copies: Mapping[Node, Node], totals: Totals
    ) -> tuple[dict[Piece, Node], Totals]:
        values = {piece: self._read(copies[piece.node], piece.cut) for piece in sweep.read}
        for piece, operands in sweep.computed.items():
            values[piece] = self._computed(piece, [values[operand] for operand in operands])
        return values, {
            node: self._added(node, totals[node], [values[piece] for piece in operands], operands[0].cut)
            for node, operands in sweep.accumulated.items()
        }

    def _read(self, node: Node, cut: Cut | None) -> Node:
        if cut is None:
            return node
        graph, shape, axis = self.graph, node.shape, cut.axis + 1
        count = self.length // self.size if self.step else 1
        node = graph.reshape(node, cut.exposed(shape, self.length))
        node = sliced(graph, node, {axis: range(self.start, self.start + count * self.size)})
        if self.step:
            node = graph.reshape(node, cut.exposed(shape, count, self.size))
            node = graph.apply(p.GATHER, _moved(graph, node, axis, 0), self.step)
        return graph.reshape(node, cut.shortened(shape, self.size))

    def _computed(self, piece: Piece, operands: list[Node]) -> Node:
        node, cut = piece
        assert cut is not None
        shape = cut.shortened(node.shape, self.size)
        if node.op is p.ARANGE:
            return self.graph.reshape(self._positions(cut, node.dtype), shape)
        if node.op is p.SCATTER and cut.axis < len(node.args) - 1:
            inside, indices = self._localised(operands[1:], cut.axis, operands[0].shape)
            zero = self.graph.constant(0, node.dtype)
            operands = [self.graph.apply(p.WHERE, inside, operands[0], zero), *indices]
        attrs = node.attrs | ({"shape": shape} if "shape" in node.attrs else {})
        return self.graph.apply(node.op, *operands, **attrs)

    def _first(self) -> Node:
        if self.step:
            return self.graph.apply(p.MUL, self.step, self.graph.constant(self.size, p.INT64))
        return self.graph.constant(self.start, p.INT64)

    def _localised(self, indices: list[Node], axis: int, shape: Shape) -> tuple[Node, tuple[Node, ...]]:
        """Which of the elements of `shape` that `indices` pick lie in this block, and where they do."""
        graph = self.graph
        index = graph.apply(p.SUB, indices[axis], self._first())
        clamped = graph.apply(p.MAXIMUM, index, graph.constant(0, p.INT64))
        clamped = graph.apply(p.MINIMUM, clamped, graph.constant(self.size - 1, p.INT64))
        inside = spread(graph, graph.apply(p.EQUAL, index, clamped), shape, 0)
        return inside, replaced(tuple(indices), axis, clamped)

    def _positions(self, cut: Cut, dtype: DType) -> Node:
        """The block of an `arange`, such as dropout hashes."""
        graph, whole = self.graph, dtype if dtype.kind in "iu" and dtype.itemsize >= 4 else p.INT64

        def times(x: Node, factor: int) -> Node:
            return graph.apply(p.MUL, graph.apply(p.CAST, x, dtype=whole), graph.constant(factor, whole))

        first = times(self._first(), cut.inner)
        if cut.outer > 1:
            rows = graph.reshape(graph.apply(p.ARANGE, length=cut.outer, dtype=whole), (cut.outer, 1))
            first = graph.apply(p.ADD, first, times(rows, self.length * cut.inner))
        within = graph.apply(p.ARANGE, length=self.size * cut.inner, dtype=whole)
        return graph.apply(p.CAST, graph.apply(p.ADD, first, within), dtype=dtype)

    def _added(self, sink: Node, total: Total, operands: list[Node], cut: Cut | None) -> Total:
        graph = self.graph
        if sink.op is p.GATHER and cut:
            inside, indices = self._localised(operands[1:], cut.axis, sink.shape)
            return (graph.apply(p.WHERE, inside, graph.apply(p.GATHER, operands[0], *indices), total[0]),)
        if not shifted_exponent(sink):
            own = graph.apply(sink.op, *operands, **sink.attrs)
            return (graph.apply(_COMBINE.get(sink.op, p.ADD), total[0], own),)
        (x,), axes = operands, sink.attrs["axes"]
        top = graph.apply(p.MAXIMUM, total[1], graph.apply(p.MAX, x, axes=axes))
        top = graph.apply(p.MINIMUM, top, graph.constant(np.finfo(x.dtype).max, x.dtype))  # no ∞ - ∞
        kept = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
        own = graph.apply(
            p.SUM, graph.apply(p.EXP, graph.apply(p.SUB, x, graph.reshape(top, kept))), axes=axes
        )
        return graph.apply(p.ADD, _rescaled(graph, total[0], total[1], top), own), top


def _rescaled(graph: Graph, total: Node, old: Node, new: Node) -> Node:
    """`Σ exp(x - new)` from `Σ exp(x - old)`."""
    return graph.apply(p.MUL, total, graph.apply(p.EXP, graph.apply(p.SUB, old, new)))


def _starts(graph: Graph, sink: Node) -> list[Node]:
    values = [0, np.finfo(sink.dtype).min] if shifted_exponent(sink) else [_identity(sink.op, sink.dtype)]
    return [graph.broadcast(graph.constant(value, sink.dtype), sink.shape) for value in values]


def _identity(op: Primitive, dtype: DType) -> float:
    if op not in (p.MAX, p.MIN):
        return int(op is p.PROD)
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if op is p.MAX else np.iinfo(dtype).max
    least, greatest = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return least if op is p.MAX else greatest


def _joined(graph: Graph, piece: Piece, stack: Node, rest: Node | None, plan: Plan) -> Node:
    (node, cut), count = piece, stack.shape[0]
    assert cut is not None
    axis, covered = cut.axis + 1, count * plan.block

    def shape(length: int) -> Shape:
        return cut.exposed(node.shape, length)

    joined = _moved(graph, graph.reshape(stack, (count, *shape(plan.block))), 0, axis)
    if rest:
        spans = {joined: range(covered), rest: range(covered, plan.length)}
        parts = [
            (graph.reshape(part, shape(len(span))), region_of(shape(plan.length), {axis: span}))
            for part, span in spans.items()
        ]
        joined = placed(graph, parts, shape(plan.length))
    return graph.reshape(joined, node.shape)


def _moved(graph: Graph, node: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(len(node.shape)) if axis != source]
    order.insert(destination, source)
    return graph.apply(p.PERMUTE, node, order=tuple(order))
