"""Orders the work into phases, after each of which the threads meet at a barrier."""

import math
from collections import defaultdict
from dataclasses import dataclass

from schuss.compiler.cpu.labelling import Label
from schuss.compiler.cpu.layout import Vectorised
from schuss.compiler.cpu.shares import Task, owners, share
from schuss.compiler.cpu.strips import Group, in_strips, keep_private
from schuss.compiler.cpu.target import Target
from schuss.compiler.kernel import Buffer

_LEAST_CYCLES_PER_THREAD = 15_000
_LONGEST_PHASE = 500_000  # cycles; memory is reused only from one phase to the next
_MOST_GROUPS = 128  # a phase lies within one function, which LLVM wants short


@dataclass
class Phase:
    groups: list[Group]
    guarded: bool = False  # the program stops before it if a check has failed

    @property
    def tasks(self) -> list[Task]:
        return [task for group in self.groups for task in group.tasks]

    @property
    def full(self) -> bool:
        return len(self.groups) >= _MOST_GROUPS or sum(group.cycles for group in self.groups) > _LONGEST_PHASE

    def __str__(self) -> str:
        return "\n".join(["# phase", *map(str, self.groups)])


def schedule(kernels: list[Vectorised], target: Target, most_threads: int) -> tuple[list[Phase], int]:
    """The phases, and the number of threads that is worth using."""
    tasks = [Task.of(*kernel, (), target) for kernel in kernels]
    threads = _worthwhile_threads(sum(task.cycles for task in tasks), most_threads)
    largest = max((access.bytes for task in tasks for access in task.kernel.accesses), default=0)
    # The axis along which threads could go without barriers is also the one to cut into strips.
    if threads > 1 or largest > target.l2_bytes / 2:
        tasks = share(kernels, target, max(2, threads))

    phases = []
    rounds, guarded = _rounds(tasks, in_order=threads == 1)
    for number, members in enumerate(rounds):
        phases.append(Phase([], number == guarded))
        for group in (g for chain in _chains(members) for g in in_strips(chain, target, alone=threads == 1)):
            if phases[-1].groups and (threads == 1 or phases[-1].full):
                phases.append(Phase([]))
            phases[-1].groups.append(group)
    keep_private([group for phase in phases for group in phase.groups], target)
    return phases, threads


def _worthwhile_threads(cycles: float, most: int) -> int:
    """Each needs more work the more there are, since a barrier grows with the logarithm of their number."""
    return next(n for n in range(most, 0, -1) if cycles >= n * math.log2(n) * _LEAST_CYCLES_PER_THREAD)


@dataclass
class _Latest:
    """The last round in which a buffer was used in some way, and its owners then, unless they varied."""

    round: int = -1
    owners: Label | None = None

    def note(self, round: int, owners: Label | None) -> None:
        if round >= self.round:
            self.round, self.owners = round, owners if round > self.round or owners == self.owners else None

    def first_safe_round(self, owners: Label | None) -> int:
        return self.round + (owners is None or owners != self.owners)


def _rounds(tasks: list[Task], in_order: bool) -> tuple[list[list[Task]], int | None]:
    """Each task joins the first round in which it needs nothing from another thread.

    State is updated, and other ranks are told, only after the checks so far. The second result is the round
    that follows the last check.
    """
    rounds: dict[int, list[Task]] = defaultdict(list)
    read: dict[Buffer, _Latest] = defaultdict(_Latest)
    written: dict[Buffer, _Latest] = defaultdict(_Latest)
    checked = 0
    for task in tasks:
        stored = {store.access for store in task.kernel.stores}
        loads = [(a.buffer, owners(a, task.splits)) for a in task.kernel.loads]
        stores = [(a.buffer, owners(a, task.splits)) for a in stored]
        earliest = [
            *(written[buffer].first_safe_round(ours) for buffer, ours in loads),
            *(read[buffer].first_safe_round(ours) for buffer, ours in stores),
            *(written[buffer].first_safe_round(ours) for buffer, ours in stores if not buffer.in_parts),
        ]
        updates = any(access.buffer.state for access in stored)
        number = max([checked if updates or in_order or task.kernel.exchange else 0, *earliest])
        rounds[number].append(task)
        checked = max(checked, number + 1 if task.kernel.checks else 0)
        for latest, accesses in ((read, loads), (written, stores)):
            for buffer, ours in accesses:
                latest[buffer].note(number, ours)
    return [rounds[number] for number in range(max([checked, *rounds]) + 1)], checked or None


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
