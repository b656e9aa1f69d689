"""Orders the work into phases, after each of which the threads meet at a barrier."""

import math
from collections import defaultdict
from dataclasses import dataclass

from schuss.compiler.cpu.cost_model import CostModel
from schuss.compiler.cpu.schedule.layout import Vectorised
from schuss.compiler.cpu.schedule.partition import Task, share
from schuss.compiler.cpu.schedule.tile_fusion import Group, in_strips, keep_private
from schuss.compiler.cpu.schedule.wavefronts import in_rounds
from schuss.compiler.cpu.target import Target
from schuss.compiler.loopir.kernel import Buffer


@dataclass
class Phase:
    groups: list[Group]
    guarded: bool = False  # the program stops before it if a check has failed

    @property
    def tasks(self) -> list[Task]:
        return [task for group in self.groups for task in group.tasks]

    def full(self, costs: CostModel) -> bool:
        cycles = sum(group.cycles for group in self.groups)
        return len(self.groups) >= costs.max_superstep_groups or cycles > costs.max_superstep

    def __str__(self) -> str:
        return "\n".join(["# phase", *map(str, self.groups)])


def schedule(kernels: list[Vectorised], target: Target, most_threads: int) -> tuple[list[Phase], int]:
    """The phases, and the number of threads that is worth using."""
    tasks = [Task.of(*kernel, (), target) for kernel in kernels]
    threads = _worthwhile_threads(sum(task.cycles for task in tasks), most_threads, target.costs)
    largest = max((access.bytes for task in tasks for access in task.kernel.accesses), default=0)
    # The axis along which threads could go without barriers is also the one to cut into strips.
    if threads > 1 or largest > target.l2_bytes / 2:
        tasks = share(kernels, target, max(2, threads))

    phases = []
    rounds, guarded = in_rounds(tasks, in_order=threads == 1)
    for number, members in enumerate(rounds):
        phases.append(Phase([], number == guarded))
        for group in (g for chain in _chains(members) for g in in_strips(chain, target, alone=threads == 1)):
            if phases[-1].groups and (threads == 1 or phases[-1].full(target.costs)):
                phases.append(Phase([]))
            phases[-1].groups.append(group)
    keep_private([group for phase in phases for group in phase.groups], target)
    return phases, threads


def _worthwhile_threads(cycles: float, most: int, costs: CostModel) -> int:
    """Each needs more work the more there are, since a barrier grows with the logarithm of their number."""
    return next(n for n in range(most, 0, -1) if cycles >= n * math.log2(n) * costs.min_thread_work)


def _chains(tasks: list[Task]) -> list[list[Task]]:
    """The sets of tasks that pass data to one another, each in its original order."""
    written = {store.access.buffer for task in tasks for store in task.kernel.stores}
    leaders = list(range(len(tasks)))
    first_user: dict[Buffer, int] = {}

    def leader(number: int) -> int:
        while leaders[number] != number:
            leaders[number] = leaders[leaders[number]]
            number = leaders[number]
        return number

    for number, task in enumerate(tasks):
        for buffer, *_ in task.kernel.accesses:
            if buffer in written:
                first, second = sorted((leader(first_user.setdefault(buffer, number)), leader(number)))
                leaders[second] = first
    chains = defaultdict(list)
    for number, task in enumerate(tasks):
        chains[leader(number)].append(task)
    return list(chains.values())
