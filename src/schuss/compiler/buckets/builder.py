"""Builds a graph of fixed shapes, whose arrays hold their valid elements at the start of each axis."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from schuss.compiler.buckets.bounds import Bounds
from schuss.compiler.passes.builders import padded, replaced, sliced, spread
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import DType, Primitive, Region, Shape
from schuss.ir.sizes import is_symbolic, source_of

TABLE_TYPES = p.INT64, np.dtype(np.float64)
_INT32 = np.dtype(np.int32)


class Builder:
    """Lengths and shapes that are given to it may be symbolic. Those of its nodes are capacities."""

    def __init__(self, bounds: Bounds, inputs: Iterable[Node]) -> None:
        self.bounds, self.graph = bounds, Graph()
        self._masks: dict[object, Node | None] = {}
        for node in inputs:
            self.graph.argument(self.room(node.shape), node.dtype)
        # The last two inputs, with the formula of each element. They grow as they are read.
        self.tables: dict[Node, dict[str, int]] = {
            self.graph.argument((0,), dtype): {} for dtype in TABLE_TYPES
        }

    def room(self, shape: Shape) -> Shape:
        return tuple([self.bounds.capacity(n) if is_symbolic(n) else n for n in shape])

    def number(self, value: Any, dtype: DType = p.INT64) -> Node:
        return self.looked_up(value, dtype) if is_symbolic(value) else self.graph.constant(value, dtype)

    def looked_up(self, value: Any, dtype: DType) -> Node:
        """A number that each call supplies."""
        table = list(self.tables)[isinstance(value, float)]
        place = self.tables[table].setdefault(source_of(value), len(self.tables[table]))
        table.shape = table.attrs["shape"] = (len(self.tables[table]),)
        element = self.graph.apply(p.SLICE, table, region=Region((place,), (1,)), shape=(1,))
        return self.graph.apply(p.CAST, self.graph.reshape(element, ()), dtype=dtype)

    def compute(self, op: Primitive, first: Node, *others: Any) -> Node:
        """An elementwise operation on a node, and on nodes or numbers of its type."""
        operands = (x if isinstance(x, Node) else self.number(x, first.dtype) for x in others)
        return self.graph.apply(op, first, *operands)

    def where(self, condition: Node | None, x: Node, other: Any) -> Node:
        if condition is None:
            return x
        return self.graph.apply(
            p.WHERE, condition, x, other if type(other) is Node else self.number(other, x.dtype)
        )

    def all_of(self, conditions: Iterable[Node]) -> Node | None:
        listed = list(conditions)
        return functools.reduce(functools.partial(self.graph.apply, p.AND), listed) if listed else None

    def positions(self, length: int, dtype: DType = p.INT64) -> Node:
        return self.graph.apply(p.ARANGE, length=length, dtype=dtype)

    def flat_positions(self, shape: Shape, dtype: DType = p.INT64) -> Node:
        """Each valid element's place in row-major order, were there no padding."""
        room, stride = self.room(shape), 1
        total = self.graph.broadcast(self.number(0, dtype), room)
        for axis in reversed(range(len(shape))):
            term = self.compute(p.MUL, self.positions(room[axis], dtype), stride)
            total, stride = (
                self.compute(p.ADD, total, spread(self.graph, term, room, axis)),
                stride * shape[axis],
            )
        return total

    def valid(self, shape: tuple[Any, ...], axes: Iterable[int] | None = None) -> Node | None:
        """Where an array of `shape` has no padding along `axes`, or along any. None means everywhere."""
        room = self.room(shape)
        padded_axes = [
            axis for axis in (range(len(shape)) if axes is None else axes) if is_symbolic(shape[axis])
        ]

        def along(axis: int) -> Node:
            narrow = _INT32 if room[axis] < 2**31 else p.INT64  # fills a vector as float32 does
            inside = self.compute(p.LESS, self.positions(room[axis], narrow), shape[axis])
            return spread(self.graph, inside, room, axis)

        if (key := (room, *[(axis, shape[axis].source) for axis in padded_axes])) not in self._masks:
            self._masks[key] = self.all_of(map(along, padded_axes))
        return self._masks[key]

    def resized(self, x: Node, shape: Shape) -> Node:
        """Cut, or padded with zeros. Lengths that are equal but have other formulas need that."""
        if x.shape == shape:
            return x
        x = sliced(self.graph, x, {axis: range(min(n, x.shape[axis])) for axis, n in enumerate(shape)})
        return padded(self.graph, x, {axis: [range(n)] for axis, n in enumerate(shape)})[0]

    def resized_along(self, x: Node, axis: int, length: int) -> Node:
        return self.resized(x, replaced(x.shape, axis, length))

    def taken(self, x: Node, axis: int, indices: Sequence[Node]) -> Node:
        """`x[..., *indices]`, with `axis` axes before them. An index that is out of range reads the edge."""
        count, rank = len(indices), len(indices[0].shape)
        clamped = [
            self.compute(p.MINIMUM, self.compute(p.MAXIMUM, index, 0), length - 1)
            for index, length in zip(indices, x.shape[axis:], strict=False)
        ]
        x = self.graph.apply(p.GATHER, self._swapped(x, axis, count), *clamped)
        return self._swapped(x, rank, axis)

    def _swapped(self, x: Node, first: int, second: int) -> Node:
        """With its `first` leading axes behind the `second` that follow."""
        order = (*range(first, first + second), *range(first), *range(first + second, len(x.shape)))
        return self.graph.apply(p.PERMUTE, x, order=order) if first and second else x
