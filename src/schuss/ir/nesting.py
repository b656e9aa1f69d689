"""A flat graph's nodes as nested loops, for whatever runs or translates them in order."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from schuss.ir.graph import Node, enclosing, step_of
from schuss.ir.loops import CARRY, EXITS, LOOP
from schuss.ir.primitives import CONSTANT


@dataclass(eq=False)
class Loop:
    step: Node
    carries: dict[Node, Node]  # each with its next value
    body: list["Node | Loop"]  # without the step and the carries
    results: list[Node]  # its FINAL and STACK nodes

    @property
    def count(self) -> Node:
        return self.step.args[0]

    @property
    def is_whole(self) -> bool:
        """Whether it is known to run for its whole length."""
        return self.count.op is CONSTANT and self.count.attrs["value"] == self.step.attrs["length"]


def nested(nodes: Sequence[Node], step: Node | None = None) -> list[Node | Loop]:
    """`nodes` lie in the loop of `step`. They keep their order, but that each inner loop is in one place."""
    if all(node.step is step for node in nodes):
        return list(nodes)
    homes = {node: _home(node, step) for node in nodes}
    members: dict[Node, list[Node]] = defaultdict(list)
    for node, home in homes.items():
        members[home].append(node)
    return [home if home.step is step else _loop(home, members[home]) for home in _in_order(members, homes)]


def _home(node: Node, step: Node | None) -> Node:
    """The node itself, or the step of the outermost loop within `step` that it is a part of."""
    home, around = (step_of(node) if node.op in EXITS else node), node.step
    while around is not step:
        assert around is not None
        home, around = around, enclosing(around)
    return home


def _in_order(members: dict[Node, list[Node]], homes: dict[Node, Node]) -> list[Node]:
    readers: dict[Node, list[Node]] = defaultdict(list)
    waiting = {}
    for home, own in members.items():
        needed = {homes[arg] for node in own for arg in node.args if arg in homes} - {home}
        waiting[home] = len(needed)
        for other in needed:
            readers[other].append(home)
    ready, order = sorted((home.number, home) for home, count in waiting.items() if not count), []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for home in readers[order[-1]]:
            waiting[home] -= 1
            if not waiting[home]:
                heapq.heappush(ready, (home.number, home))
    assert len(order) == len(members), "A loop's body depends on the loop's own result."
    return order


def _loop(step: Node, members: list[Node]) -> Loop:
    exits = [node for node in members if node.op in EXITS and step_of(node) is step]
    carries = {carry: new for node in exits if node.op is LOOP for carry, new in carries_of(node).items()}
    apart = {step, *carries, *exits}
    body = nested([node for node in members if node not in apart], step)
    return Loop(step, carries, body, [node for node in exits if node.op is not LOOP])


def carries_of(end: Node) -> dict[Node, Node]:
    """Of a LOOP node, each with its next value. One that a pass has replaced by something else is none."""
    step, *rest = end.args
    pairs = zip(rest[: len(rest) // 2], rest[len(rest) // 2 :], strict=True)
    return {carry: new for carry, new in pairs if carry.op is CARRY and carry.step is step}
