"""Moves out of loops the products that do not need the carry, or that the carry does not need.

One large product replaces a small one at each step, before the loop or after it:

    for t:                              u = xs @ w
        h = tanh(xs[t] @ w + h @ r)     for t:
        ys[t] = h @ v                       hs[t] = h = tanh(u[t] + h @ r)
        total += outer(h, h)            ys = hs @ v;  total += hs.T @ hs

The last is how weight gradients come to run once. A loop that is left without a carry vanishes whole.
Nothing moves whose rows would take too much memory, since a loop may be there just to save that.
"""

import math
from collections import Counter, defaultdict

import numpy as np

from schuss.compiler.cost_model import SHARED_COSTS
from schuss.compiler.passes.builders import base_of
from schuss.compiler.passes.simplify import rewrite
from schuss.ir import primitives as p
from schuss.ir.batching import Batching, absorbs_sum, in_order, rule_for, summands
from schuss.ir.collectives import ALL_REDUCE
from schuss.ir.graph import Graph, Node, loops_around, step_of
from schuss.ir.loops import FINAL, LOOP, STACK
from schuss.ir.nesting import carries_of
from schuss.ir.primitives import OpKind


def hoist(graph: Graph) -> Graph:
    """Inner loops come first, so that what leaves one may go on to leave the next."""
    if not graph.ends:
        return graph
    graph = _without_needless_carries(graph)
    for depth in range(max((len(loops_around(step)) for step in graph.ends), default=0), 0, -1):
        graph = _hoisted(graph, depth)
    return graph


def _without_needless_carries(graph: Graph) -> Graph:
    """Drops those that nothing reads, and computes from the step those that only count, or stand still."""
    nexts = {carry: new for end in graph.ends.values() for carry, new in carries_of(end).items()}
    effects = [node for node in graph.live() if node.op in (p.CHECK, ALL_REDUCE)]

    def operands(node: Node) -> list[Node]:
        return [node.args[0]] if node.op is LOOP else [*node.args, *([nexts[node]] if node in nexts else [])]

    read = set(in_order([*graph.results(), *effects], operands, ()))
    strides = {carry: stride for carry, new in nexts.items() if (stride := _stride(carry, new)) is not None}
    starts: dict[Node, Node] = {}

    def after(result: Graph, carry: Node, steps: Node) -> Node:
        if not strides[carry]:
            return starts[carry]
        steps = result.apply(p.CAST, steps, dtype=carry.dtype)
        return result.apply(
            p.ADD, starts[carry], result.apply(p.MUL, steps, result.constant(strides[carry], carry.dtype))
        )

    def visit(result: Graph, node: Node, copy: Node) -> Node:
        if node.op is LOOP:
            pairs = zip(node.args[1:], copy.args[1:], copy.args[1 + len(copy.args) // 2 :], strict=False)
            kept = {
                new: later for old, new, later in pairs if old in read and old in nexts and old not in strides
            }
            return result.close(copy.args[0], kept)
        if node.op is FINAL and node.args[1] in strides:
            return after(result, node.args[1], step_of(copy).args[0])
        if node not in strides:
            return copy
        step, starts[node] = copy.args
        last = result.apply(p.SUB, step.args[0], result.constant(1, p.INT64))
        return after(result, node, result.apply(p.SUB, last, step) if step.attrs["reverse"] else step)

    return rewrite(graph, visit)


def _stride(carry: Node, new: Node) -> int | None:
    """The whole number that each step adds to the carry, if it does no more."""
    stride = 0
    while new.op is p.ADD and new.dtype.kind in "iu" and (term := base_of(new.args[1])).op is p.CONSTANT:
        stride, new = stride + term.attrs["value"], new.args[0]
    if new is not carry:
        return None
    return stride and int(np.array(stride % 2**64, np.uint64).astype(carry.dtype))


class _Plan:
    """What leaves one loop. `members` are the live nodes within it, and `stacks` what it stacks."""

    def __init__(self, end: Node, members: list[Node], stacks: list[Node]) -> None:
        self.step, self.members = end.args[0], members
        self.nexts = carries_of(end)
        rows = [*stacks, *(node for node in members if node.op is p.GATHER and node.args[1:] == (self.step,))]
        widest = max(map(_size, rows), default=0) * SHARED_COSTS.max_hoisted_growth
        self._room = max(widest, SHARED_COSTS.max_hoisted_elements // max(self.step.attrs["length"], 1))

        uses = Counter([*stacks, *self.nexts.values(), *(arg for node in members for arg in node.args)])
        self.terms = {  # of the carries that only sum something up
            carry: new.args[new.args[0] is carry]
            for carry, new in self.nexts.items()
            if new.op is p.ADD
            and carry in new.args
            and uses[carry] == uses[new] == 1
            and new.dtype.kind != "b"
        }
        summed = set(in_order(self.terms.values(), lambda node: summands(node, self.step), ()))
        self.vanishes = len(self.terms) == len(self.nexts) and all(
            rule_for(node.op)
            and (self._fits(node) or node in summed or node in self.nexts or node in self.nexts.values())
            for node in members
        )
        self.early: set[Node] = set()  # what needs no carry
        self.before: set[Node] = set()
        self.after: set[Node] = set()
        if not self.vanishes:
            self._plan_before()
            self._plan_after()

    def _fits(self, node: Node) -> bool:
        base = base_of(node)
        return base.step is not node.step or _size(base) <= self._room

    def _can_move(self, node: Node) -> bool:
        is_plain = node.step is self.step and node.op.kind is not OpKind.LOOP
        return is_plain and rule_for(node.op) is not None and self._fits(node)

    def _varying(self, node: Node) -> list[Node]:
        return [arg for arg in node.args if self.step in loops_around(arg)]

    def _plan_before(self) -> None:
        for node in self.members:
            if node is self.step or (self._can_move(node) and self.early.issuperset(self._varying(node))):
                self.early.add(node)
        self.before = {node for node in self.early if _is_heavy(node)}

    def _plan_after(self) -> None:
        while True:
            kept = [new for carry, new in self.nexts.items() if carry not in self.terms]
            checks = [node for node in self.members if node.op in (p.CHECK, ALL_REDUCE)]
            staying = set(in_order([*kept, *checks], self._varying, self.early))
            spines = {carry: self._spine(term, staying) for carry, term in self.terms.items()}
            if all(spines.values()):
                break
            self.terms = {carry: term for carry, term in self.terms.items() if spines[carry]}
        self.after = {node for spine in spines.values() for node in spine}
        apart = {*self.after, *self.terms, *map(self.nexts.__getitem__, self.terms)}
        for node in reversed(self.members):
            if node not in apart and (node in staying or not self._can_move(node)):
                staying.update((node, *node.args))
        late: set[Node] = set()  # products, and what follows them
        for node in self.members:
            is_free = node not in staying and node not in self.early and node not in apart
            if is_free and (node.op is p.CONTRACT or not late.isdisjoint(node.args)):
                late.add(node)
        self.after |= late

    def _spine(self, term: Node, staying: set[Node]) -> list[Node]:
        """The nodes through which the sum of `term` is taken after the loop. None, unless that gains."""

        def is_open(node: Node) -> bool:
            return node not in staying and (bool(summands(node, self.step)) or absorbs_sum(node))

        nodes = in_order([term], lambda node: summands(node, self.step) if is_open(node) else [], ())
        spine = [node for node in nodes if node.step is self.step and is_open(node)]
        ends = [node for node in spine if not summands(node, self.step)]
        stacked = [
            *(node for node in nodes if not is_open(node)),
            *(arg for node in ends for arg in node.args),
        ]
        return (
            spine if ends and all(node.step is not self.step or self._fits(node) for node in stacked) else []
        )


def _hoisted(graph: Graph, depth: int) -> Graph:
    nodes = graph.live()
    members, stacks = defaultdict(list), defaultdict(list)
    for node in nodes:
        if len(steps := loops_around(node)) >= depth:
            members[steps[-depth]].append(node)
        if node.op is STACK:
            stacks[step_of(node)].append(node.args[1])
    plans = {step: _Plan(graph.ends[step], own, stacks[step]) for step, own in members.items()}
    copies: dict[Node, Node] = {}
    batches: dict[Node, Batching] = {}
    stacked: set[Node] = set()  # the copies whose rows only their loop can give

    def within(result: Graph, plan: _Plan, node: Node, copy: Node) -> Node:
        if node is plan.step:
            batches[node] = Batching(result, copy, stacked)
        elif node in plan.before:
            return result.apply(p.GATHER, batches[plan.step].rows(copy), copies[plan.step])
        elif not (plan.vanishes or node in plan.early or node in plan.after):
            stacked.add(copy)
        return copy

    def leaving(result: Graph, plan: _Plan, node: Node, copy: Node) -> Node:
        batch = batches[plan.step]
        if node.op is STACK:
            return batch.rows(copy.args[1])
        if node.op is FINAL and (term := plan.terms.get(node.args[1])) is not None:
            added = copies[plan.nexts[node.args[1]]].args[plan.nexts[node.args[1]].args.index(term)]
            return result.apply(p.ADD, copy.args[1].args[1], batch.total(added))
        if node.op is FINAL:
            return copy
        if plan.vanishes:
            del result.ends[batch.step]
            batch.keep_checks(copies[each] for each in plan.members if each.number < node.number)
            return copy
        kept = {copies[carry] for carry in plan.nexts if carry not in plan.terms}
        return result.close(
            batch.step, {carry: new for carry, new in carries_of(copy).items() if carry in kept}
        )

    def visit(result: Graph, node: Node, copy: Node) -> Node:
        if node.op in (LOOP, FINAL, STACK) and step_of(node) in plans:
            copy = leaving(result, plans[step_of(node)], node, copy)
        elif node.step in plans:
            copy = within(result, plans[node.step], node, copy)
        copies[node] = copy
        return copy

    return rewrite(graph, visit)


def _is_heavy(node: Node) -> bool:
    if node.op is not p.CONTRACT:
        return node.op.kind is OpKind.REDUCTION
    summed = [
        n
        for label, n in zip(node.attrs["left"], node.args[0].shape, strict=True)
        if label not in node.attrs["out"]
    ]
    return math.prod(summed) >= SHARED_COSTS.min_hoisted_sum


def _size(node: Node) -> int:
    return math.prod(node.shape)
