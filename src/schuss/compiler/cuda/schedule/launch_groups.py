"""What may share a launch, and how long that takes.

Independent kernels fuse horizontally: they run side by side, on blocks of their own. Dependent ones fuse
vertically, into a chain that each block runs on its own strip (see `tile_fusion`).
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from schuss.compiler.cuda.schedule.estimate import Cost
from schuss.compiler.cuda.schedule.gemm_match import as_gemm
from schuss.compiler.cuda.schedule.hazards import Hazard, find_hazards
from schuss.compiler.cuda.schedule.mapping_search import PricedMapping, best_mapping
from schuss.compiler.cuda.schedule.tile_fusion import Footprint, Strip, footprint, strip_of
from schuss.compiler.cuda.target import Gpu
from schuss.compiler.loopir.dependences import writes
from schuss.compiler.loopir.kernel import Buffer, Kernel, LoopIndex
from schuss.compiler.loopir.loops import loops_of

_MOST_BUFFERS = 480  # a launch's parameters may take 4 KB


class Launch(NamedTuple):
    """A lone kernel that is in neither `horizontal` nor `vertical` is a call to cuBLAS or NCCL."""

    kernels: list[Kernel]
    horizontal: list[tuple[Kernel, PricedMapping]]
    vertical: list[tuple[Strip, PricedMapping]]
    strips: int
    time: float
    repeats: bool = False  # its chain is a loop's whole body, or the whole program, and runs for every step

    @property
    def buffers(self) -> list[Buffer]:
        used = [access.buffer for kernel in self.kernels for access in kernel.accesses]
        return list(dict.fromkeys(used + self.counts))

    @property
    def counts(self) -> list[Buffer]:
        """Of its kernels' loops, where those may end early."""
        return list(dict.fromkeys(loop.count for loop in loops_of(self.kernels[0]) if loop.count))

    @property
    def blocks(self) -> int:
        return self.strips + sum(plan.mapping.blocks for _, plan in self.horizontal)

    @property
    def loop(self) -> LoopIndex | None:
        """The innermost of which each step launches it."""
        loop = self.kernels[0].loop
        return loop.outer if loop and self.repeats else loop

    @property
    def repeats_program(self) -> bool:
        return self.repeats and self.kernels[0].loop is None

    @property
    def shares(self) -> dict[Kernel, float]:
        """Each kernel's part of its time, by the estimate."""
        work = dict.fromkeys(self.kernels, 1.0) | {kernel: plan.work for kernel, plan in self.horizontal}
        work |= {strip.whole: plan.work * self.strips for strip, plan in self.vertical}
        total = sum(work.values())
        return {kernel: own / total for kernel, own in work.items()}

    def __str__(self) -> str:
        def line(kernel: Kernel, plan: PricedMapping) -> str:
            return f"    {kernel.loops}: {plan.mapping}"

        library = (
            "" if self.horizontal or self.vertical else ": NCCL" if self.kernels[0].all_reduce else ": cuBLAS"
        )
        lines = [f"launch, about {self.time / 1000:.1f} µs{library}"]
        if self.vertical:
            lines.append(f"  on each of {self.strips} strips" + ", step after step" * self.repeats)
            lines += [line(strip.kernel, plan) for strip, plan in self.vertical]
        if self.horizontal:
            lines += ["  side by side", *(line(*entry) for entry in self.horizontal)]
        return "\n".join(lines)


class LaunchPlanner:
    """Makes launches of one program's kernels."""

    def __init__(self, kernels: list[Kernel], gpu: Gpu) -> None:
        self.hazards, self.costs = find_hazards(kernels), gpu.costs
        self._gpu, self._sm_count = gpu, gpu.sm_count
        self.plans = {k: best_mapping(k, gpu) for k in kernels if not (k.all_reduce or as_gemm(k, gpu.costs))}
        self._strip, self._link, self._local = cache(strip_of), cache(self._plan_link), cache(self._is_local)

    def time(self, kernel: Kernel) -> float:
        """With the GPU to itself."""
        if kernel in self.plans:
            return self.plans[kernel].time(self._sm_count)
        return kernel.points / (self.costs.products_per_nanosecond * self._sm_count)

    def launch(self, kernels: list[Kernel], strips: int) -> Launch | None:
        """None if they cannot share one."""
        chained = [*self._chains(kernels, strips)]
        return self._launch(kernels, chained[-1], strips) if len(chained) == len(kernels) else None

    def repeating(self, kernels: list[Kernel], strips: int) -> Launch | None:
        """One chain of them all, if no strip needs another's results in any later step either."""
        if len(kernels) > self.costs.max_launch_kernels or not self.plans.keys() >= set(kernels):
            return None
        if not (strips == 1 or self._are_apart(kernels, strips)) or not self.launch(kernels, strips):
            return None
        if not all(self._link(kernel, strips) for kernel in kernels):
            return None
        launch = self._launch(kernels, set(kernels), strips)
        return launch._replace(time=launch.time - self.costs.launch, repeats=True)

    def growing(self, kernels: list[Kernel], strips: int) -> Iterator[Launch]:
        """The launch of the first kernel, of the first two, and so on for as long as they can share one."""
        for count, chained in enumerate(self._chains(kernels, strips), 1):
            yield self._launch(kernels[:count], chained, strips)

    def _chains(self, kernels: Iterable[Kernel], strips: int) -> Iterator[set[Kernel]]:
        """After each kernel that can join, those that are in the chain."""
        members: set[Kernel] = set()
        chained: set[Kernel] = set()
        buffers: set[Buffer] = set()
        for kernel in kernels:
            buffers.update(access.buffer for access in kernel.accesses)
            if members and (kernel not in self.plans or len(buffers) > _MOST_BUFFERS):
                return
            for hazard in self.hazards[kernel]:
                if hazard.earlier in members:
                    if not self._local(hazard, kernel, strips):
                        return
                    chained |= {hazard.earlier, kernel}
            members.add(kernel)
            yield chained.copy()
            if kernel not in self.plans:
                return

    def _is_local(self, hazard: Hazard, kernel: Kernel, strips: int) -> bool:
        """Whether each strip of `kernel` need wait only for the same strip of the earlier one."""
        earlier, later = self._strip(hazard.earlier, strips), self._strip(kernel, strips)
        if earlier is None or later is None:
            return False
        if strips > 1 and (earlier.digits or not hazard.is_raw):
            theirs = hazard.theirs and footprint(hazard.theirs, earlier)
            if not (theirs and hazard.ours and theirs == footprint(hazard.ours, later)):
                return False
        return bool(self._link(hazard.earlier, strips) and self._link(kernel, strips))

    def _are_apart(self, kernels: list[Kernel], strips: int) -> bool:
        """Whether each strip touches only its own part of every buffer that they write."""
        written = {buffer for kernel in kernels for buffer in writes(kernel)}
        footprints: dict[Buffer, Footprint] = {}
        for kernel in kernels:
            for access in (access for access in kernel.accesses if access.buffer in written):
                own = (strip := self._strip(kernel, strips)) and footprint(access, strip)
                if not own or footprints.setdefault(access.buffer, own) != own:
                    return False
        return True

    def _plan_link(self, kernel: Kernel, strips: int) -> tuple[Strip, PricedMapping] | None:
        """None if it cannot be quicker than a launch of its own."""
        strip, limit = self._strip(kernel, strips), self.time(kernel) + self.costs.max_strip_loss
        if strip is None or strip.kernel.points / self.costs.products_per_nanosecond > limit:
            return None
        plan = best_mapping(strip.kernel, self._gpu, one_block=True)
        return (strip, plan) if plan.time_in_one_block < limit else None

    def _launch(self, kernels: list[Kernel], chained: set[Kernel], strips: int) -> Launch:
        if kernels[0] not in self.plans:
            return Launch(kernels, [], [], 0, self.costs.launch + self.time(kernels[0]))
        vertical = [link for kernel in kernels if kernel in chained and (link := self._link(kernel, strips))]
        horizontal = [(kernel, self.plans[kernel]) for kernel in kernels if kernel not in chained]
        # Each part's time on its own, and for how long it keeps the whole GPU busy.
        parts = [(self.time(kernel), plan.work / self._sm_count) for kernel, plan in horizontal]
        if vertical:
            cost = Cost(*(sum(plan.cost[n] * plan.mapping.blocks for _, plan in vertical) for n in (0, 1)))
            parts.append((cost.on(strips, self._sm_count), cost.occupied * strips / self._sm_count))
        longest, its_work = max(parts)
        others = sum(work for _, work in parts) - its_work
        hidden = min(others, longest - its_work)  # in the idle time that the longest one leaves
        time = self.costs.launch + longest + others - hidden
        return Launch(kernels, horizontal, vertical, strips if vertical else 0, time)
