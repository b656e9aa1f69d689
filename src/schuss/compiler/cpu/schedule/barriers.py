"""Orders the work into phases, after each of which the threads meet at a barrier."""

import math
from collections import defaultdict
from dataclasses import dataclass

from schuss.compiler.cpu.cost_model import CostModel
from schuss.compiler.cpu.schedule.layout import Vectorised
from schuss.compiler.cpu.schedule.partition import PartitionedKernel, partition_kernels
from schuss.compiler.cpu.schedule.tile_fusion import FusionGroup, fuse_tiles, privatise
from schuss.compiler.cpu.schedule.wavefronts import to_wavefronts
from schuss.compiler.cpu.target import Target
from schuss.compiler.loopir.kernel import Buffer


@dataclass
class Superstep:
    groups: list[FusionGroup]
    guarded: bool = False  # the program stops before it if a check has failed

    @property
    def members(self) -> list[PartitionedKernel]:
        return [member for group in self.groups for member in group.members]

    def full(self, costs: CostModel) -> bool:
        cycles = sum(group.cycles for group in self.groups)
        return len(self.groups) >= costs.max_superstep_groups or cycles > costs.max_superstep

    def __str__(self) -> str:
        return "\n".join(["# phase", *map(str, self.groups)])


def schedule(vectorised: list[Vectorised], target: Target, most_threads: int) -> tuple[list[Superstep], int]:
    """The phases, and the number of threads that is worth using."""
    members = [PartitionedKernel.of(*kernel, (), target) for kernel in vectorised]
    threads = _worthwhile_threads(sum(member.cycles for member in members), most_threads, target.costs)
    largest = max((access.bytes for member in members for access in member.kernel.accesses), default=0)
    # The axis along which threads could go without barriers is also the one to cut into strips.
    if threads > 1 or largest > target.l2_bytes / 2:
        members = partition_kernels(vectorised, target, max(2, threads))

    supersteps = []
    wavefronts, guarded = to_wavefronts(members, in_order=threads == 1)
    for number, wavefront in enumerate(wavefronts):
        supersteps.append(Superstep([], number == guarded))
        for group in (
            g for chain in _chains(wavefront) for g in fuse_tiles(chain, target, alone=threads == 1)
        ):
            if supersteps[-1].groups and (threads == 1 or supersteps[-1].full(target.costs)):
                supersteps.append(Superstep([]))
            supersteps[-1].groups.append(group)
    privatise([group for superstep in supersteps for group in superstep.groups], target)
    return supersteps, threads


def _worthwhile_threads(cycles: float, most: int, costs: CostModel) -> int:
    """Each needs more work the more there are, since a barrier grows with the logarithm of their number."""
    return next(n for n in range(most, 0, -1) if cycles >= n * math.log2(n) * costs.min_thread_work)


def _chains(members: list[PartitionedKernel]) -> list[list[PartitionedKernel]]:
    """The sets of tasks that pass data to one another, each in its original order."""
    written = {store.access.buffer for member in members for store in member.kernel.stores}
    leaders = list(range(len(members)))
    first_user: dict[Buffer, int] = {}

    def leader(number: int) -> int:
        while leaders[number] != number:
            leaders[number] = leaders[leaders[number]]
            number = leaders[number]
        return number

    for number, member in enumerate(members):
        for buffer, *_ in member.kernel.accesses:
            if buffer in written:
                first, second = sorted((leader(first_user.setdefault(buffer, number)), leader(number)))
                leaders[second] = first
    chains = defaultdict(list)
    for number, member in enumerate(members):
        chains[leader(number)].append(member)
    return list(chains.values())
