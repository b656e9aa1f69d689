"""Cuts wavefronts into supersteps, after each of which the threads meet at a barrier.

A wavefront is one superstep unless it is long. On one thread, where a barrier is free, each group is one.
A loop in which every thread reads only what it wrote, such as a recurrence over its own rows, has no barrier.
"""

from collections import Counter
from dataclasses import dataclass

from schuss.compiler.cpu.cost_model import CpuCostModel
from schuss.compiler.cpu.schedule.partition import Members
from schuss.compiler.cpu.schedule.tile_fusion import FusionGroup
from schuss.compiler.cpu.schedule.wavefronts import are_independent_steps
from schuss.compiler.loopir.kernel import LoopIndex


@dataclass
class Superstep:
    groups: list[FusionGroup]
    guarded: bool = False  # the program stops before it if a check has failed
    synchronised: bool = True  # otherwise it is the whole body of a loop, and the threads meet after the loop

    @property
    def members(self) -> Members:
        return [member for group in self.groups for member in group.members]

    @property
    def loop(self) -> LoopIndex | None:
        return self.groups[0].members[0].kernel.loop if self.groups else None

    @property
    def partitions(self) -> int:
        return max((group.partitions for group in self.groups), default=1)

    def full(self, costs: CpuCostModel) -> bool:
        cycles = sum(group.cycles for group in self.groups)
        return len(self.groups) >= costs.max_superstep_groups or cycles > costs.max_superstep

    def __str__(self) -> str:
        return "\n".join(
            ["# superstep" + ", with no barrier" * (not self.synchronised), *map(str, self.groups)]
        )


def place_barriers(
    wavefronts: list[list[FusionGroup]], guarded: int | None, costs: CpuCostModel, serial: bool
) -> list[Superstep]:
    supersteps = []
    loops = [Superstep(groups).loop for groups in wavefronts]
    counts = Counter(each for loop in loops if loop for each in loop.nest)
    for number, (groups, loop) in enumerate(zip(wavefronts, loops, strict=True)):
        whole = Superstep(groups, synchronised=False)
        if loop and not serial and counts[loop] == 1 and are_independent_steps(whole.members):
            supersteps.append(whole)
            continue
        supersteps.append(Superstep([], number == guarded))
        for group in groups:
            if supersteps[-1].groups and (serial or supersteps[-1].full(costs)):
                supersteps.append(Superstep([]))
            supersteps[-1].groups.append(group)
    return supersteps
