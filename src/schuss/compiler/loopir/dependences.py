"""Dependence analysis: which kernels must wait for which."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from itertools import count
from typing import Generic, TypeVar

from schuss.compiler.loopir.kernel import Access, Buffer, Kernel

Uses = TypeVar("Uses")


def reads(kernel: Kernel) -> list[Buffer]:
    return list({access.buffer: None for access in kernel.loads})


def writes(kernel: Kernel, own: bool = False) -> list[Buffer]:
    """With the buffers that hold those, unless `own`."""
    buffers = [store.access.buffer for store in kernel.stores]
    holders = [] if own else [holder for buffer in buffers if buffer.alias_of for holder in buffer.holders]
    return list(dict.fromkeys(buffers + holders))


class Dependence(Enum):
    RAW = "read after write"
    WAR = "write after read"
    WAW = "write after write"


class AccessLog(Generic[Uses]):
    """The earlier reads and writes of each buffer, for a scheduler that takes the kernels in order.

    A scheduler keeps what it needs of them in its own kind of `Uses`, and drops the dependences that it can
    tell are harmless.
    """

    def __init__(self, empty: Callable[[], Uses]) -> None:
        self._reads: dict[Buffer, Uses] = defaultdict(empty)
        self._writes: dict[Buffer, Uses] = defaultdict(empty)

    def dependences(self, kernel: Kernel) -> Iterator[tuple[Dependence, Access, Uses]]:
        """Each of its accesses, with the earlier uses that it may have to wait for."""
        for access in kernel.loads:
            yield Dependence.RAW, access, self._writes[access.buffer]
        for access, *_ in kernel.stores:
            yield Dependence.WAR, access, self._reads[access.buffer]
            yield Dependence.WAW, access, self._writes[access.buffer]

    def entries(self, kernel: Kernel) -> Iterator[tuple[Access, Uses]]:
        """Each of its accesses, with the uses to which the scheduler is to add it."""
        yield from ((access, self._reads[access.buffer]) for access in kernel.loads)
        yield from ((access, self._writes[access.buffer]) for access, *_ in kernel.stores)


class DependenceGraph:
    """An acyclic graph over the numbers of kernels. Negative nodes are its own."""

    def __init__(self) -> None:
        self.before: dict[int, set[int]] = {}
        self.after: dict[int, set[int]] = {}
        self.writers: dict[Buffer, list[int]] = defaultdict(list)
        self._joined_to: dict[int, int] = {}
        self._junctions = count(-1, -1)

    def add(self, node: int, before: Iterable[int]) -> None:
        self.before[node], self.after[node] = set(), set()
        self.delay(node, before)

    def add_kernel(self, node: int, kernel: Kernel) -> list[int]:
        """It waits for the earlier writers of each buffer that it uses. Returns the sole writers."""
        before = []
        for buffer in reads(kernel) + writes(kernel, own=True):
            if len(writers := self.writers[buffer]) > 1:
                # One node stands for them all, or n readers of an array in n parts would need n * n edges.
                self.add(junction := next(self._junctions), writers)
                writers[:] = [junction]
            before += writers
        self.add(node, before)
        for buffer in writes(kernel):
            self.writers[buffer].append(node)
        return [other for other in before if other >= 0]

    def delay(self, node: int, before: Iterable[int]) -> bool:
        """Make `node` wait for `before`, if it can."""
        others = {self.find(other) for other in before} - {node}
        if self._leads_to(node, others):
            return False
        self.before[node] |= others
        for other in others:
            self.after[other].add(node)
        return True

    def can_join(self, first: int, second: int) -> bool:
        """Whether `second` can run right after `first`, with nothing between them."""
        return not (self._leads_to(first, self.before[second] - {first}) or self._leads_to(second, {first}))

    def join(self, first: int, second: int) -> None:
        """Make `second` a part of `first`."""
        self._joined_to[second] = first
        for edges, reverse in ((self.before, self.after), (self.after, self.before)):
            for other in edges.pop(second):
                reverse.get(other, set()).discard(second)
                if other != first:
                    edges[first].add(other)
                    reverse[other].add(first)

    def find(self, node: int) -> int:
        while node in self._joined_to:
            node = self._joined_to[node]
        return node

    def sorted(self) -> list[int]:
        """Every node after those that it waits for, and otherwise in rising order."""
        waiting = {node: len(before) for node, before in self.before.items()}
        ready = sorted(node for node, count in waiting.items() if not count)
        order = []
        while ready:
            order.append(heapq.heappop(ready))
            for node in self.after[order[-1]]:
                waiting[node] -= 1
                if not waiting[node]:
                    heapq.heappush(ready, node)
        return [node for node in order if node >= 0]

    def _leads_to(self, start: int, goals: set[int]) -> bool:
        seen, pending = {start}, [start]
        while pending and goals:
            fresh = self.after[pending.pop()] - seen
            if not goals.isdisjoint(fresh):
                return True
            seen |= fresh
            pending += fresh
        return False
