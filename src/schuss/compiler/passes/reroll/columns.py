"""An operand, seen across all the iterations of a loop, is a *column* of nodes. Each becomes one node:

w, w, w, ...             w itself
h0, h1, h2, ...          a carry, if each is the last iteration's result
x[0], x[1], x[2], ...    a row of a view of x
3, 5, 7, ...             3 + 2 * step
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise

from schuss.compiler.passes.builders import placed, region_of, replaced
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.loops import CARRY
from schuss.ir.primitives import INT64, OpKind, Region, Window

Column = tuple[Node, ...]

_MOST_LAG = 4  # steps, over which a chain of carries may hand a value on


class Irregular(Exception):
    """Only the first `count` iterations are alike."""

    def __init__(self, count: int) -> None:
        self.count = count


def require_alike(keys: Iterable[Hashable]) -> None:
    first, *others = keys
    for count, key in enumerate(others, 1):
        if key != first:
            raise Irregular(count)


def is_alias(node: Node) -> bool:
    """Whether it only names a value that exists anyway: a view, or an entry of the table of constants."""
    if node.op is p.CAST and not node.shape:
        return aliased(node.args[0]).op is p.INPUT
    return node.op.kind is OpKind.VIEW


def aliased(node: Node) -> Node:
    while is_alias(node):
        node = node.args[0]
    return node


class LoopBuilder:
    """Makes a loop in `graph` from `iterations`, which list the operations of each in an older graph."""

    def __init__(
        self, graph: Graph, iterations: Sequence[Sequence[Node]], copy: Callable[[Node], Node]
    ) -> None:
        self.graph, self.copy, self.count = graph, copy, len(iterations)
        self.step = graph.loop(None, self.count)
        self.turns = {node: turn for turn, nodes in enumerate(iterations) for node in nodes}
        self.offsets = {node: offset for nodes in iterations for offset, node in enumerate(nodes)}
        self.body: list[Node] = []
        self._known: dict[Column, Node] = {}
        self._open: list[tuple[Node, Column]] = []  # the carries, each with the column of its next value
        for alike in zip(*iterations, strict=True):
            operands = map(self.node_of, zip(*(node.args for node in alike), strict=True))
            self.body.append(graph.apply(alike[0].op, *operands, **alike[0].attrs))

    def carries(self) -> dict[Node, Node]:
        """Each with its next value. A value from two steps back brings a second carry to light."""
        return {carry: self.node_of(column) for carry, column in self._open}

    def node_of(self, column: Column) -> Node:
        """A carry's next value has a shorter column, since nothing reads the last one."""
        if column not in self._known:
            turns = [self.turns.get(aliased(node)) for node in column]
            outside = all(turn is None for turn in turns)
            self._known[column] = (
                self._outer(tuple(map(self.copy, column))) if outside else self._inner(column, turns)
            )
        return self._known[column]

    def _inner(self, column: Column, turns: list[int | None]) -> Node:
        first = column[0]
        if first.op.kind is OpKind.VIEW and len(set(map(_form, column))) == 1:
            return self._view(column, self.node_of)
        if turns[0] == 0:  # of the same step
            lags = (None if turn is None else own - turn for own, turn in enumerate(turns))
            require_alike(zip(lags, map(self.offsets.get, column), map(_form, column), strict=True))
            return self.body[self.offsets[first]]
        lag = next(own for own, turn in enumerate(turns) if turn is not None)
        if not 0 < lag <= _MOST_LAG:
            raise Irregular(lag)
        self._open.append((carry := self.graph.apply(CARRY, self.step, self.copy(first)), column[1:]))
        return carry

    def _outer(self, column: Column) -> Node:
        """Of nodes that are in the new graph already."""
        first = column[0]
        if len(set(column)) == 1:
            return first
        if first.op is p.CONSTANT and first.dtype == INT64 and (line := self._line(column)):
            return line
        try:
            if column[1] is first or not is_alias(first):
                require_alike(column)
            require_alike(map(_form, column))
            return self._view(column, self._outer)
        except Irregular:
            if first.shape:
                raise
        return self._listed(column)

    def _view(self, column: Column, node_of: Callable[[Column], Node]) -> Node:
        first, source = column[0], node_of(tuple(node.args[0] for node in column))
        if first.op is not p.SLICE or all(node.attrs == first.attrs for node in column):
            return self.graph.apply(first.op, source, **first.attrs)
        if len(column) < self.count:  # the last step would slice past the end
            raise Irregular(0)
        return self._moving_slice(source, [node.attrs["region"] for node in column], first.shape)

    def _moving_slice(self, source: Node, regions: list[Region], shape: p.Shape) -> Node:
        axis, distance = even_motion(regions)
        (starts, steps), length, graph = regions[0], shape[axis], self.graph
        if steps[axis] != 1 and length > 1:
            raise Irregular(0)
        lowest = min(starts[axis], regions[-1].starts[axis])
        swept = Region(replaced(starts, axis, lowest), replaced(steps, axis, 1))
        span = abs(distance) * (self.count - 1) + length
        rows = graph.apply(p.SLICE, source, region=swept, shape=replaced(shape, axis, span))
        rows = graph.apply(p.UNFOLD, rows, windows=(Window(axis, length, abs(distance)),))
        rows = graph.apply(
            p.PERMUTE, rows, order=(axis, *replaced(tuple(range(len(shape))), axis, len(shape)))
        )
        if distance < 0:
            backward = region_of(rows.shape, {0: range(self.count)[::-1]})
            rows = graph.apply(p.SLICE, rows, region=backward, shape=rows.shape)
        return graph.apply(p.GATHER, rows, self.step)

    def _line(self, column: Column) -> Node | None:
        values = [node.attrs["value"] for node in column if node.op is p.CONSTANT]
        if len(values) < len(column) or len({b - a for a, b in pairwise(values)}) > 1:
            return None
        start, slope = (self.graph.constant(value, INT64) for value in (values[0], values[1] - values[0]))
        return self.graph.apply(p.ADD, start, self.graph.apply(p.MUL, slope, self.step))

    def _listed(self, column: Column) -> Node:
        """Scalars in no order, such as the times at which a solver looks."""
        parts = [(self.graph.reshape(node, (1,)), Region((at,), (1,))) for at, node in enumerate(column)]
        return self.graph.apply(p.GATHER, placed(self.graph, parts, (self.count,)), self.step)


def even_motion(regions: Sequence[Region]) -> tuple[int, int]:
    """The one axis along which they move, and how far each is from the last."""
    moves = [
        tuple(b - a for a, b in zip(old.starts, new.starts, strict=True)) for old, new in pairwise(regions)
    ]
    require_alike([moves[0], *moves])
    require_alike(region.steps for region in regions)
    axes = [axis for axis, distance in enumerate(moves[0]) if distance]
    if len(axes) != 1:
        raise Irregular(1)
    return axes[0], moves[0][axes[0]]


def _form(node: Node) -> Hashable:
    """All that two aliases must share, which leaves out where a slice lies."""
    if not is_alias(node):
        return None
    source = node.args[0]
    return (
        node.op,
        node.shape,
        source.shape,
        source.dtype,
        *(() if node.op is p.SLICE else node.attrs.items()),
    )
