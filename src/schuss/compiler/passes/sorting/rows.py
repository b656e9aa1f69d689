"""Builds operations on a matrix whose rows are each sorted or summed."""

from dataclasses import dataclass

from schuss.compiler.intmath import round_up
from schuss.compiler.passes.builders import placed, region_of
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import INT64, DType, Primitive, Shape


@dataclass
class RowBuilder:
    graph: Graph

    def do(self, op: Primitive, *operands: Node | int) -> Node:
        """An elementwise operation. Numbers take the type of the last node."""
        dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Node))
        nodes = (x if isinstance(x, Node) else self.graph.constant(x, dtype) for x in operands)
        return self.graph.apply(op, *nodes)

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype == dtype else self.graph.apply(p.CAST, x, dtype=dtype)

    def filled(self, value: int, shape: Shape, dtype: DType) -> Node:
        return self.graph.broadcast(self.graph.constant(value, dtype), shape)

    def positions(self, length: int, dtype: DType, after: int = 0) -> Node:
        """0 to `length`, followed by `after` axes of length 1."""
        return self.graph.reshape(
            self.graph.apply(p.ARANGE, length=length, dtype=dtype), (length, *[1] * after)
        )

    def indices(self, columns: Node) -> tuple[Node, Node]:
        """With which a gather or a scatter finds `columns` in each one's own row."""
        rows = self.positions(columns.shape[0], INT64, after=1)
        return self.graph.broadcast(rows, columns.shape), self.cast(columns, INT64)

    def taken(self, x: Node, columns: Node) -> Node:
        return self.graph.apply(p.GATHER, x, *self.indices(columns))

    def joined(self, left: Node, right: Node) -> Node:
        (rows, start), end = left.shape, left.shape[1] + right.shape[1]
        spans = [(left, range(start)), (right, range(start, end))]
        return placed(self.graph, [(x, region_of((rows, end), {1: span})) for x, span in spans], (rows, end))

    def padded(self, x: Node, multiple: int, value: int) -> Node:
        rows, length = x.shape
        missing = round_up(length, multiple) - length
        return self.joined(x, self.filled(value, (rows, missing), x.dtype)) if missing else x

    def grouped(self, x: Node, size: int, value: int) -> Node:
        """Each row in groups of `size`, along a third axis. `value` fills up the last."""
        x = self.padded(x, size, value)
        return self.graph.reshape(x, (x.shape[0], x.shape[1] // size, size))
