"""Packs the kernels into as few launches as pays, since a launch costs as much as a small kernel.

Within a launch, kernels that have nothing to do with each other run side by side, on blocks of their own.
The others form a chain, which each block runs on its own strip.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from schuss.compiler.cuda.costs import LAUNCH
from schuss.compiler.cuda.gpu import Gpu
from schuss.compiler.cuda.hazards import Hazard, find_hazards
from schuss.compiler.cuda.mapping import Outline
from schuss.compiler.cuda.matmuls import as_matmul
from schuss.compiler.cuda.search import Plan, best_plan
from schuss.compiler.cuda.strips import Strip, claim, strip_counts, strip_of
from schuss.compiler.kernel import Buffer, Kernel

_MOST_KERNELS, _MOST_BUFFERS = 96, 480  # a launch's parameters may take 4 KB
_STRIP_COUNTS_TRIED = 3
_OPERATIONS_PER_NANOSECOND = 256  # of one processor, at best


class Launch(NamedTuple):
    """A lone kernel without a plan is a call to cuBLAS."""

    kernels: list[Kernel]
    apart: list[tuple[Kernel, Plan]]
    chain: list[tuple[Strip, Plan]]
    strips: int
    time: float

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(access.buffer for kernel in self.kernels for access in kernel.accesses))

    def __str__(self) -> str:
        def line(kernel: Kernel, plan: Plan) -> str:
            mapping, loops = plan.mapping, str(kernel).partition(":")[0]
            return f"    {loops}: {mapping.blocks} blocks, threads {mapping.threads}, tiles {mapping.tiles}"

        lines = [
            f"launch, about {self.time / 1000:.1f} µs" + ("" if self.apart or self.chain else ": cuBLAS")
        ]
        if self.chain:
            lines += [f"  on each of {self.strips} strips", *(line(s.kernel, plan) for s, plan in self.chain)]
        if self.apart:
            lines += ["  side by side", *(line(*entry) for entry in self.apart)]
        return "\n".join(lines)


def schedule(kernels: list[Kernel], gpu: Gpu) -> list[Launch]:
    return _Scheduler(kernels, gpu).quickest()


class _Scheduler:
    def __init__(self, kernels: list[Kernel], gpu: Gpu) -> None:
        self._processors, self._hazards = gpu.processors, find_hazards(kernels)
        self._plans = {k: best_plan(Outline.of(k), gpu.processors) for k in kernels if not as_matmul(k)}
        self._strip, self._strip_plan = cache(strip_of), cache(self._plan_strip)
        self._order = self._most_urgent_first(kernels)
        votes = Counter(
            count for kernel in self._plans for count in sorted(strip_counts(kernel, gpu.processors))
        )
        self._counts = list(
            dict.fromkeys([1, *(count for count, _ in votes.most_common(_STRIP_COUNTS_TRIED))])
        )

    def _time(self, kernel: Kernel) -> float:
        if kernel in self._plans:
            return self._plans[kernel].time(self._processors)
        return 2 * kernel.points / (_OPERATIONS_PER_NANOSECOND * self._processors)

    def _most_urgent_first(self, kernels: list[Kernel]) -> list[Kernel]:
        """By the length of the longest path that waits for each."""
        urgency = dict.fromkeys(kernels, 0.0)
        for kernel in reversed(kernels):
            urgency[kernel] += LAUNCH + self._time(kernel)
            for hazard in self._hazards[kernel]:
                urgency[hazard.earlier] = max(urgency[hazard.earlier], urgency[kernel])
        return sorted(kernels, key=urgency.__getitem__, reverse=True)

    def quickest(self) -> list[Launch]:
        """Cut the order into runs, each a launch, by dynamic programming."""
        remaining, first = {len(self._order): 0.0}, {}
        for start in reversed(range(len(self._order))):
            options = (launch for count in self._counts for launch in self._launches(start, count))
            first[start] = min(options, key=lambda each: each.time + remaining[start + len(each.kernels)])
            remaining[start] = first[start].time + remaining[start + len(first[start].kernels)]
        launches, start = [], 0
        while start in first:
            launches.append(first[start])
            start += len(first[start].kernels)
        return launches

    def _launches(self, start: int, count: int) -> Iterator[Launch]:
        """Those that begin with this kernel, with chains of `count` strips."""
        if (first := self._order[start]) not in self._plans:
            yield Launch([first], [], [], 0, LAUNCH + self._time(first))
            return
        members: dict[Kernel, None] = {}
        chained: dict[Kernel, tuple[Strip, Plan]] = {}
        buffers: set[Buffer] = set()
        for kernel in self._order[start : start + _MOST_KERNELS]:
            buffers.update(access.buffer for access in kernel.accesses)
            if kernel not in self._plans or len(buffers) > _MOST_BUFFERS:
                return
            for hazard in self._hazards[kernel]:
                if hazard.earlier in members:
                    if not self._stays_in_its_strip(hazard, kernel, count):
                        return
                    for link in (hazard.earlier, kernel):
                        if not (entry := self._strip_plan(link, count)):
                            return
                        chained[link] = entry
            members[kernel] = None
            yield self._launch(list(members), chained, count)

    def _stays_in_its_strip(self, hazard: Hazard, kernel: Kernel, count: int) -> bool:
        earlier, later = self._strip(hazard.earlier, count), self._strip(kernel, count)
        if earlier is None or later is None:
            return False
        if count == 1 or (hazard.flows and not earlier.digits):
            return True
        if hazard.theirs is None or hazard.ours is None:
            return False
        theirs = claim(hazard.theirs, earlier)
        return theirs is not None and theirs == claim(hazard.ours, later)

    def _plan_strip(self, kernel: Kernel, count: int) -> tuple[Strip, Plan] | None:
        """None if it cannot be quicker than a launch of its own."""
        strip, limit = self._strip(kernel, count), self._time(kernel) + 3 * LAUNCH
        if strip is None or strip.kernel.points / _OPERATIONS_PER_NANOSECOND > limit:
            return None
        plan = best_plan(Outline.of(strip.kernel), 0)
        return (strip, plan) if plan.time_in_one_block < limit else None

    def _launch(self, kernels: list[Kernel], chained: dict[Kernel, tuple[Strip, Plan]], count: int) -> Launch:
        chain = [chained[kernel] for kernel in kernels if kernel in chained]
        apart = [(kernel, self._plans[kernel]) for kernel in kernels if kernel not in chained]
        plans = [plan for _, plan in chain]
        latency, busy = (sum(plan.cost[part] * plan.mapping.blocks for plan in plans) for part in (0, 1))
        times = [(latency + busy * -(-count // self._processors), busy * count)] if chain else []
        times += [(self._time(kernel), plan.work) for kernel, plan in apart]
        longest, its_work = max(times)
        others = (sum(work for _, work in times) - its_work) / self._processors
        return Launch(kernels, apart, chain, count if chain else 0, LAUNCH + longest + others)
