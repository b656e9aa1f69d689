"""Cuts wavefronts into supersteps, after each of which the threads meet at a barrier.

A wavefront is one superstep unless it is long. On one thread, where a barrier is free, each group is one.
"""

from dataclasses import dataclass

from schuss.compiler.cpu.cost_model import CpuCostModel
from schuss.compiler.cpu.schedule.partition import Members
from schuss.compiler.cpu.schedule.tile_fusion import FusionGroup


@dataclass
class Superstep:
    groups: list[FusionGroup]
    guarded: bool = False  # the program stops before it if a check has failed

    @property
    def members(self) -> Members:
        return [member for group in self.groups for member in group.members]

    def full(self, costs: CpuCostModel) -> bool:
        cycles = sum(group.cycles for group in self.groups)
        return len(self.groups) >= costs.max_superstep_groups or cycles > costs.max_superstep

    def __str__(self) -> str:
        return "\n".join(["# superstep", *map(str, self.groups)])


def place_barriers(
    wavefronts: list[list[FusionGroup]], guarded: int | None, costs: CpuCostModel, serial: bool
) -> list[Superstep]:
    supersteps = []
    for number, groups in enumerate(wavefronts):
        supersteps.append(Superstep([], number == guarded))
        for group in groups:
            if supersteps[-1].groups and (serial or supersteps[-1].full(costs)):
                supersteps.append(Superstep([]))
            supersteps[-1].groups.append(group)
    return supersteps
