"""Batching: computes what varies with a loop's step for all the steps at once, along a new first axis.

    %3 = step(%count, length=9)
    %4: [4] = gather(%xs, %3)              rows(%4) is  %xs: [9, 4]
    %5: [8] = contract(%4, %w)             rows(%5) is  contract(%xs, %w): [9, 8]
    %6: [4, 8] = contract(%4, %5)          total(%6) is contract(%xs, rows(%5)): [4, 8]

`vmap` is this and no more, and the compiler moves work out of loops with it. `RULES` is the one table.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node, enclosing, loops_around
from schuss.ir.loops import CARRY, FINAL, LOOP, STACK, STEP
from schuss.ir.nesting import carries_of
from schuss.ir.primitives import OpKind, Primitive, Region, Shape, Window
from schuss.ir.sorting import ARGSORT, CUMSUM


class Batching:
    """Adds to `graph`. For the nodes in `stacked`, rows come from the loop itself, which must be closed."""

    def __init__(self, graph: Graph, step: Node, stacked: Container[Node] = ()) -> None:
        self.graph, self.step, self.stacked = graph, step, stacked
        self.length = step.attrs["length"]
        self._batched = {step: graph.apply(p.ARANGE, length=self.length, dtype=p.INT64)}
        self._totals: dict[Node, Node] = {}

    def varies(self, node: Node) -> bool:
        return node.step is self.step or self.step in loops_around(node)

    def of(self, node: Node) -> Node:
        """What stands for `node` outside the loop. It has the new axis only if its rows may differ."""
        if not self.varies(node):
            return node
        for each in in_order([node], self._operands, self._batched):
            self._batched[each] = self._batch(each)
        return self._batched[node]

    def has_rows(self, node: Node) -> bool:
        return len(self.of(node).shape) > len(node.shape)

    def rows(self, node: Node) -> Node:
        """Row `t` is the node's value at step `t`. Those from the loop's count on hold anything at all."""
        if self.has_rows(node):
            return self.of(node)
        return self.graph.apply(p.BROADCAST, self.of(node), shape=(self.length, *node.shape))

    def valid_rows(self, node: Node, filling: int = 0) -> Node:
        """`rows`, with `filling` in those from the count on."""
        graph, count, rows = self.graph, self.step.args[0], self.rows(node)
        if count.op is p.CONSTANT and count.attrs["value"] == self.length:
            return rows
        valid = graph.apply(p.LESS, self._batched[self.step], count)
        valid = graph.reshape(valid, (self.length,) + (1,) * len(node.shape))
        return graph.apply(p.WHERE, valid, rows, graph.constant(filling, node.dtype))

    def total(self, node: Node) -> Node:
        """The sum over the steps. It is taken as early as it can be, so that no large rows are made."""
        for each in in_order([node], self._summands, self._totals):
            self._totals[each] = self._total(each)
        return self._totals[node]

    def keep_checks(self, nodes: Iterable[Node]) -> None:
        """Have the batch run those of `nodes` that are checks, even if nothing reads their values."""
        for node in nodes:
            if node.op is p.CHECK and all(step in self.graph.ends for step in self._within(node)):
                for each in (node, *map(self.graph.ends.__getitem__, self._within(node))):
                    self.of(each)

    def depends(self, node: Node) -> bool:
        """Whether the step's value reaches `node`, also by way of the carries of inner loops."""

        def sources(each: Node) -> list[Node]:
            if each.op in (STEP, LOOP):
                return []
            later = [carries_of(self.graph.ends[each.args[0]])[each]] if each.op is CARRY else []
            return [arg for arg in (*each.args, *later) if self.varies(arg)]

        return self.step in in_order([node], sources, ())

    def _within(self, node: Node) -> list[Node]:
        """The steps of the inner loops around `node`."""
        steps = loops_around(node)
        return steps[: steps.index(self.step)] if self.step in steps else []

    def _operands(self, node: Node) -> list[Node]:
        return [] if node in self.stacked else [arg for arg in node.args if self.varies(arg)]

    def _batch(self, node: Node) -> Node:
        if node in self.stacked:
            return self.graph.apply(STACK, self.graph.ends[self.step], node)
        if node.op.kind is not OpKind.LOOP and not any(map(self.has_rows, node.args)):
            return self.like(node, *map(self.of, node.args))
        if (rule := rule_for(node.op)) is None:
            raise NotImplementedError(f"The operation `{node.op}` cannot be vectorised.")
        return rule(self, node)

    def _summands(self, node: Node) -> list[Node]:
        return [] if node in self.stacked else summands(node, self.step)

    def _total(self, node: Node) -> Node:
        if terms := self._summands(node):
            return self.like(node, *(self._totals[arg] if arg in terms else arg for arg in node.args))
        if node.step is self.step and node not in self.stacked and absorbs_sum(node):
            return _TOTALS[node.op](self, node)
        return self.graph.apply(p.SUM, self.valid_rows(node), axes=(0,))

    def like(self, node: Node, *args: Node, **attrs: Any) -> Node:
        """The operation of `node` on other operands, with some attributes replaced."""
        return self.graph.apply(node.op, *args, **node.attrs | attrs)

    def moved(self, node: Node, source: int, target: int) -> Node:
        """With one axis in another place."""
        order = [axis for axis in range(len(node.shape)) if axis != source]
        order.insert(target, source)
        return node if source == target else self.graph.apply(p.PERMUTE, node, order=tuple(order))


def in_order(
    roots: Iterable[Node], operands: Callable[[Node], Iterable[Node]], done: Container[Node]
) -> list[Node]:
    """The roots and all that `operands` leads to, oldest first, short of what is `done`."""
    found: set[Node] = set()
    waiting = list(roots)
    while waiting:
        if (node := waiting.pop()) not in found and node not in done:
            found.add(node)
            waiting += operands(node)
    return sorted(found, key=lambda node: node.number)


# The rules. Each has an operand with rows, unless it belongs to an inner loop.

Rule = Callable[[Batching, Node], Node]


def _after_batch(axes: Shape) -> Shape:
    return tuple(axis + 1 for axis in axes)


def _windows(node: Node) -> tuple[Window, ...]:
    return tuple(window._replace(axis=window.axis + 1) for window in node.attrs["windows"])


def _region(region: Region) -> Region:
    return Region((0, *region.starts), (1, *region.steps))


def _with(**changes: Callable[[Node], Any]) -> Rule:
    """The same operation on rows, with these attributes changed, and the `shape` if it has one."""

    def rule(batch: Batching, node: Node) -> Node:
        attrs = {name: change(node) for name, change in changes.items()}
        if "shape" in node.attrs:
            attrs["shape"] = (batch.length, *node.shape)
        return batch.like(node, *map(batch.rows, node.args), **attrs)

    return rule


def _broadcast(batch: Batching, node: Node) -> Node:
    (x,), graph = node.args, batch.graph
    shape = (batch.length,) + (1,) * (len(node.shape) - len(x.shape)) + x.shape
    return graph.broadcast(graph.reshape(batch.rows(x), shape), (batch.length, *node.shape))


def _labels(node: Node) -> tuple[int, Shape, Shape]:
    """A new label for a contraction, and those that it has for its operands."""
    left, right = node.attrs["left"], node.attrs["right"]
    return max(left + right, default=-1) + 1, left, right


def _contract(batch: Batching, node: Node) -> Node:
    new, *labels = _labels(node)
    left, right = ((new,) * batch.has_rows(x) + own for x, own in zip(node.args, labels, strict=True))
    return batch.like(node, *map(batch.of, node.args), left=left, right=right, out=(new, *node.attrs["out"]))


def _indices(batch: Batching, given: Sequence[Node], numbered: bool) -> list[Node]:
    """The rows of a gather's or scatter's indices, after each row's own number if `numbered`."""
    rank, graph = len(given[0].shape), batch.graph
    indices = list(map(batch.valid_rows, given))
    numbers = graph.reshape(batch.of(batch.step), (batch.length,) + (1,) * rank)
    return [graph.broadcast(numbers, indices[0].shape)] * numbered + indices


def _gather(batch: Batching, node: Node) -> Node:
    x, *indices = node.args
    if indices == [batch.step] and not batch.has_rows(x) and x.shape[0] == batch.length:
        return batch.of(x)
    if any(map(batch.has_rows, indices)):
        return batch.like(node, batch.of(x), *_indices(batch, indices, batch.has_rows(x)))
    gathered = batch.like(node, batch.moved(batch.of(x), 0, len(indices)), *map(batch.of, indices))
    return batch.moved(gathered, len(indices[0].shape), 0)


def _scatter(batch: Batching, node: Node) -> Node:
    indices = _indices(batch, node.args[1:], numbered=True)
    return batch.like(node, batch.rows(node.args[0]), *indices, shape=(batch.length, *node.shape))


def _scatter_onto(batch: Batching, node: Node) -> Node:
    axes, operands = (0, *_after_batch(node.attrs["axes"])), map(batch.rows, node.args[:2])
    return batch.like(node, *operands, *_indices(batch, node.args[2:], numbered=True), axes=axes)


def _step(batch: Batching, node: Node) -> Node:
    count, outer = node.args
    within = enclosing(outer) if outer is batch.step else batch.of(outer)
    return batch.graph.loop(batch.of(count), within=within, **node.attrs)


def _carry(batch: Batching, node: Node) -> Node:
    step, initial = node.args
    return batch.like(node, batch.of(step), batch.rows(initial) if batch.depends(node) else batch.of(initial))


def _loop(batch: Batching, node: Node) -> Node:
    nexts = {
        batch.of(carry): batch.rows(new) if batch.has_rows(carry) else batch.of(new)
        for carry, new in carries_of(node).items()
    }
    return batch.graph.close(batch.of(node.args[0]), nexts)


def _stack(batch: Batching, node: Node) -> Node:
    stack = batch.like(node, *map(batch.of, node.args))
    return batch.moved(stack, 1, 0) if batch.has_rows(node.args[1]) else stack


_along_axes = _with(axes=lambda node: _after_batch(node.attrs["axes"]))

RULES: dict[Primitive | OpKind, Rule] = {
    OpKind.ELEMENTWISE: _with(),
    p.CHECK: lambda batch, node: batch.like(node, batch.valid_rows(node.args[0], node.attrs["low"])),
    p.RESHAPE: _with(),
    p.BROADCAST: _broadcast,
    p.PERMUTE: _with(order=lambda node: (0, *_after_batch(node.attrs["order"]))),
    p.SLICE: _with(region=lambda node: _region(node.attrs["region"])),
    p.UNFOLD: _with(windows=_windows),
    **dict.fromkeys((p.SUM, p.PROD, p.MAX, p.MIN), _along_axes),
    **dict.fromkeys((ARGSORT, CUMSUM), _with()),
    p.CONTRACT: _contract,
    p.PLACE: _with(regions=lambda node: tuple(map(_region, node.attrs["regions"]))),
    p.COL2IM: _with(windows=_windows),
    p.GATHER: _gather,
    p.SCATTER: _scatter,
    p.SCATTER_ONTO: _scatter_onto,
    STEP: _step,
    CARRY: _carry,
    LOOP: _loop,
    FINAL: lambda batch, node: batch.like(node, *map(batch.of, node.args)),
    STACK: _stack,
}


def rule_for(op: Primitive) -> Rule | None:
    return RULES.get(op) or RULES.get(op.kind)


# Sums over the steps

# The operands in each of which an operation is linear, while the others stand still.
_LINEAR = {p.MUL: (0, 1), p.CONTRACT: (0, 1), p.DIV: (0,), p.NEG: (0,), p.COL2IM: (0,), p.GATHER: (0,)}


def summands(node: Node, step: Node) -> list[Node]:
    """The operands whose sums over the steps give that of `node`, by the same operation, if any do."""
    if node.step is not step or node.dtype.kind != "f":
        return []
    if node.op in (p.ADD, p.SUB, p.PLACE) or node.op.kind is OpKind.VIEW:
        return list(node.args)
    varying = [place for place, arg in enumerate(node.args) if arg.step is step]
    if node.op is p.WHERE and 0 not in varying:
        return list(node.args[1:])
    return [node.args[varying[0]]] if len(varying) == 1 and varying[0] in _LINEAR.get(node.op, ()) else []


def absorbs_sum(node: Node) -> bool:
    """Whether its sum over the steps is one operation of the same kind, on its operands' rows."""
    return node.op in _TOTALS and node.attrs.get("add", True)


def _contract_total(batch: Batching, node: Node) -> Node:
    new, left, right = _labels(node)
    return batch.like(node, *map(batch.valid_rows, node.args), left=(new, *left), right=(new, *right))


_TOTALS: dict[Primitive, Rule] = {
    p.CONTRACT: _contract_total,
    p.SUM: lambda batch, node: batch.like(
        node, batch.valid_rows(node.args[0]), axes=(0, *_after_batch(node.attrs["axes"]))
    ),
    p.SCATTER: lambda batch, node: batch.like(node, *map(batch.valid_rows, node.args)),
}
