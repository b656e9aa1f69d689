"""Orders the work into phases, after each of which the threads meet at a barrier."""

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


@dataclass
class Phase:
    groups: list[Group]
    guarded: bool = False  # the program stops before it if a check has failed

    @property
    def tasks(self) -> list[Task]:
        return [task for group in self.groups for task in group.tasks]

    def __str__(self) -> str:
        return "\n".join(["# phase", *map(str, self.groups)])


def schedule(kernels: list[Vectorised], target: Target, most_threads: int) -> tuple[list[Phase], int]:
    """The phases, and the number of threads that is worth using."""
    tasks = [Task.of(*kernel, (), target) for kernel in kernels]
    threads = max(1, min(most_threads, int(sum(task.cycles for task in tasks) / _LEAST_CYCLES_PER_THREAD)))
    largest = max((access.bytes for task in tasks for access in task.kernel.accesses), default=0)
    # The axis along which threads could go without barriers is also the one to cut into strips.
    if threads > 1 or largest > target.l2_bytes / 2:
        tasks = share(kernels, target, max(2, threads))

    phases = []
    rounds, guarded = _rounds(tasks, in_order=threads == 1)
    for number, members in enumerate(rounds):
        phases.append(Phase([], number == guarded))
        for group in (g for chain in _chains(members) for g in in_strips(chain, target, alone=threads == 1)):
            if sum(own.cycles for own in phases[-1].groups) > (_LONGEST_PHASE if threads > 1 else 0):
                phases.append(Phase([]))
            phases[-1].groups.append(group)
    keep_private([group for phase in phases for group in phase.groups], target)
    return phases, threads


def _rounds(tasks: list[Task], in_order: bool) -> tuple[list[list[Task]], int | None]:
    """Each task joins the first round in which it needs nothing from another thread.

    State is updated, and other ranks are told, only after the checks so far. The second result is the round
    that follows the last check.
    """
    rounds: dict[int, list[Task]] = defaultdict(list)
    uses: dict[Buffer, list[tuple[int, Label, bool]]] = defaultdict(list)  # round, owners, whether it writes
    checked = 0
    for task in tasks:
        stored = {store.access for store in task.kernel.stores}
        own = [(a.buffer, owners(a, task.splits), a in stored) for a in task.kernel.accesses]
        earliest = [
            number + (ours is None or ours != theirs)
            for buffer, ours, writes in own
            for number, theirs, they_write in uses[buffer]
            if writes or they_write
        ]
        updates = any(access.buffer.state for access in stored)
        number = max([checked if updates or in_order or task.kernel.exchange else 0, *earliest])
        rounds[number].append(task)
        checked = max(checked, number + 1 if task.kernel.checks else 0)
        for buffer, ours, writes in own:
            uses[buffer].append((number, ours, writes))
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
