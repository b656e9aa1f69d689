"""What must run before what."""

import heapq
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from graphlib import TopologicalSorter
from itertools import pairwise
from typing import TypeVar

from schuss.ir.collectives import ALL_REDUCE
from schuss.ir.graph import Graph, Node

T = TypeVar("T", bound=Hashable)


class Dependences:
    """Between a graph's live nodes. A loop ends after all its body, and sums over ranks keep their order."""

    def __init__(self, graph: Graph) -> None:
        live = graph.live()
        self.results = set(graph.results())
        self.needs = {node: list(node.args) for node in live}
        self.users: dict[Node, list[Node]] = {node: [] for node in live}
        for node in live:
            for arg in node.args:
                self.users[arg].append(node)
            if node.step:
                self.needs[graph.ends[node.step]].append(node)
        for earlier, later in pairwise(node for node in live if node.op is ALL_REDUCE):
            self.needs[later].append(earlier)
        self.nodes = list(in_order(self.needs, lambda node: node.number))
        self.positions = {node: position for position, node in enumerate(self.nodes)}


def in_order(needs: Mapping[T, Iterable[T]], rank: Callable[[T], float]) -> Iterator[T]:
    """Each after what it needs, and otherwise by `rank`, which has no ties. May raise `CycleError`."""
    sorter = TopologicalSorter(needs)
    sorter.prepare()
    ready: list[tuple[float, T]] = []
    while sorter.is_active():
        for item in sorter.get_ready():
            heapq.heappush(ready, (rank(item), item))
        _, item = heapq.heappop(ready)
        sorter.done(item)
        yield item
