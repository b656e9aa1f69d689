"""Loop rerolling: the iterations that tracing a Python loop has left become a loop again, compiled once.

    h1 = tanh(h0 + x[0]); h2 = tanh(h1 + x[1]); ...    →    for t: h = tanh(h + x[t])

What is read after the loop becomes a row of a stack. So the backward pass reads moving slices, and rolls up
too. Iterations that differ from the rest, as the first and the last often do, stay as they are.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import groupby
from typing import TypeVar

from schuss.compiler.passes.builders import parts_of, placed, replaced, sliced
from schuss.compiler.passes.reroll.columns import Irregular, LoopBuilder, aliased, even_motion, is_alias
from schuss.compiler.passes.reroll.periods import Repetition, repetitions
from schuss.ir import primitives as p
from schuss.ir.collectives import ALL_REDUCE
from schuss.ir.graph import Graph, Node
from schuss.ir.loops import CARRY, FINAL, STACK
from schuss.ir.primitives import OpKind, Region

T = TypeVar("T")
Part = tuple[Node, Region]

_LEAST_OPERATIONS = 400  # that repeat, in all. Fewer compile quickly as they are
_LEAST_STEPS = 6
_LONGEST_PERIOD = 4096  # operations
_MOST_UNREAD_BYTES = 16 << 20


def reroll(graph: Graph) -> Graph:
    # Iterations share aliases and constants at random, so those have no part in the period.
    operations = [node for node in graph.live() if node.args and not is_alias(node)]
    if len(operations) < _LEAST_OPERATIONS:
        return graph
    found = repetitions(list(map(_signature, operations)), _LEAST_STEPS, _LONGEST_PERIOD)
    if sum(each.stop - each.start for each in found) < _LEAST_OPERATIONS:
        return graph
    return _Copier(graph, operations).copied(found)


def _signature(node: Node) -> Hashable:
    """It names the inputs, so that layers which differ only in their weights are no repetition."""
    if node.step or node.op.kind is OpKind.LOOP or node.op is ALL_REDUCE:
        return node
    inputs = (base if base.op is p.INPUT else None for base in map(aliased, node.args))
    operands = ((arg.shape, arg.dtype) for arg in node.args)
    return node.op, node.shape, node.dtype, *node.attrs.items(), *inputs, *operands


def _longest(attempt: Callable[[int], T], most: int) -> tuple[int, T] | None:
    """The most iterations that `attempt` takes, and its result. A short trial goes first, to fail fast."""
    least, count = _LEAST_STEPS, most
    if most < least:
        return None
    try:
        attempt(least)
    except Irregular:
        return None
    while count >= least:
        try:
            return count, attempt(count)
        except Irregular as irregular:
            count = min(irregular.count, count - 1)
    return None


class _Copier:
    """Builds the new graph. An attempt that fails leaves only dead nodes in it."""

    def __init__(self, graph: Graph, operations: list[Node]) -> None:
        self.old, self.operations, self.graph = graph, operations, Graph()
        self.last_uses = {aliased(arg): place for place, node in enumerate(operations) for arg in node.args}
        self.last_uses |= dict.fromkeys(map(aliased, graph.results()), len(operations))
        self.copies = {node: self.graph.argument(node.shape, node.dtype) for node in graph.inputs}
        self.done = 0  # operations

    def copied(self, found: list[Repetition]) -> Graph:
        for start, stop, period in found:
            while start < stop:
                self._copy_up_to(start)
                # Operations may look alike at a shorter period than their operands do.
                any(self._roll(stop, period * multiple) for multiple in range(1, 5))
                start = max(self.done, start + period)
        self._copy_up_to(len(self.operations))
        self.graph.outputs = list(map(self.copy, self.old.outputs))
        self.graph.updates = {self.copy(old): self.copy(new) for old, new in self.old.updates.items()}
        return self.graph

    def copy(self, node: Node) -> Node:
        if node not in self.copies:
            self.graph.origin = node.origin or self.graph.origin
            if node.op is p.PLACE:
                self.copies[node] = placed(self.graph, list(self._joined(parts_of(node))), node.shape)
            else:
                self.copies[node] = self.graph.apply(node.op, *map(self.copy, node.args), **node.attrs)
        return self.copies[node]

    def _copy_up_to(self, stop: int) -> None:
        for node in self.operations[self.done : stop]:
            self.copy(node)
        self.done = stop

    def _roll(self, stop: int, period: int) -> bool:
        """Make a loop of as many as possible of the iterations that come next."""
        start = self.done

        def attempt(count: int) -> tuple[LoopBuilder, dict[Node, Node], list[list[Node]]]:
            iterations = [
                self.operations[at : at + period] for at in range(start, start + count * period, period)
            ]
            loop = LoopBuilder(self.graph, iterations, self.copy)
            return loop, loop.carries(), iterations

        if not (longest := _longest(attempt, (stop - start) // period)):
            return False
        count, (loop, carries, iterations) = longest
        after = start + count * period
        wanted = [
            {turn: node for turn, node in enumerate(alike) if self.last_uses.get(node, 0) >= after}
            for alike in zip(*iterations, strict=True)
        ]
        if any(
            _is_wasteful(new, len(rows), count)
            for new, rows in zip(loop.body, wanted, strict=True)
            if rows and list(rows) != [count - 1]
        ):
            return False
        self._export(loop, carries, wanted)
        self.done = after
        return True

    def _export(self, loop: LoopBuilder, carries: dict[Node, Node], wanted: list[dict[int, Node]]) -> None:
        """Close the loop, and give its values to the old nodes that are read later."""
        graph, holders = self.graph, {new: carry for carry, new in carries.items()}
        finals = {new for new, rows in zip(loop.body, wanted, strict=True) if list(rows) == [loop.count - 1]}
        for new in (new for new in loop.body if new in finals and new not in holders):
            zeros = graph.broadcast(graph.constant(0, new.dtype), new.shape)
            holders[new] = graph.apply(CARRY, loop.step, zeros)
            carries[holders[new]] = new
        end = graph.close(loop.step, carries)
        for new, rows in zip(loop.body, wanted, strict=True):
            for turn, old in rows.items():
                if list(rows) == [loop.count - 1]:
                    self.copies[old] = graph.apply(FINAL, end, holders[new])
                else:
                    row = sliced(graph, graph.apply(STACK, end, new), {0: range(turn, turn + 1)})
                    self.copies[old] = graph.apply(p.RESHAPE, row, shape=old.shape)

    def _joined(self, parts: list[Part]) -> Iterator[Part]:
        """A stack of many results is one part, and not one for each."""
        for _, alike in groupby(sorted(parts, key=lambda part: part[1]), lambda part: part[0].shape):
            rest = list(alike)
            while rest:
                count, part = _longest(partial(self._block, rest), len(rest)) or (1, None)
                yield part or (self.copy(rest[0][0]), rest[0][1])
                del rest[:count]

    def _block(self, parts: list[Part], count: int) -> Part:
        nodes, regions = zip(*parts[:count], strict=True)
        (axis, distance), shape, graph = even_motion(regions), nodes[0].shape, self.graph
        if (
            distance != shape[axis]
            or regions[0].steps[axis] != 1
            or any(self.copy(node).step for node in nodes)
        ):
            raise Irregular(0)
        loop = LoopBuilder(graph, [()] * count, self.copy)
        rows = graph.apply(STACK, graph.close(loop.step, {}), loop.node_of(nodes))
        order = (*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1))
        block = graph.reshape(
            graph.apply(p.PERMUTE, rows, order=order), replaced(shape, axis, count * distance)
        )
        return block, regions[0]


def _is_wasteful(value: Node, rows_read: int, rows: int) -> bool:
    """Whether its stack would be large and mostly unread, as when every hundredth state is kept."""
    unread = (rows - rows_read) * math.prod(value.shape) * value.dtype.itemsize
    return rows_read < rows / 2 and unread > _MOST_UNREAD_BYTES
