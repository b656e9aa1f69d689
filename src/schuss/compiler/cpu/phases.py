"""Orders the work into phases, after each of which the threads meet at a barrier."""

import math
from collections import defaultdict
from dataclasses import dataclass

from schuss.compiler.cpu.labelling import Label
from schuss.compiler.cpu.layout import Vectorised
from schuss.compiler.cpu.shares import Task, owners, share
from schuss.compiler.cpu.strips import Group, in_strips, keep_private
from schuss.compiler.cpu.target import Target
from schuss.compiler.dependences import reads
from schuss.compiler.kernel import Buffer, Kernel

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


class _Uses:
    """What the tasks so far have done with each buffer. It serves as well with time running backwards."""

    def __init__(self) -> None:
        self._read: dict[Buffer, _Latest] = defaultdict(_Latest)
        self._written: dict[Buffer, _Latest] = defaultdict(_Latest)

    def place(self, task: Task, least: int) -> int:
        """Put it in the first round, from `least` on, in which it needs nothing from another thread."""
        loads = [(a.buffer, owners(a, task.splits)) for a in task.kernel.loads]
        stores = [(s.access.buffer, owners(s.access, task.splits)) for s in task.kernel.stores]
        number = max(
            least,
            *(self._written[buffer].first_safe_round(ours) for buffer, ours in loads),
            *(self._read[buffer].first_safe_round(ours) for buffer, ours in stores),
            *(self._written[buffer].first_safe_round(ours) for buffer, ours in stores if not buffer.in_parts),
        )
        for latest, accesses in ((self._read, loads), (self._written, stores)):
            for buffer, ours in accesses:
                latest[buffer].note(number, ours)
        return number


def _rounds(tasks: list[Task], in_order: bool) -> tuple[list[list[Task]], int | None]:
    """Each task runs as early as it can, or as late if its results take more room than its operands.

    State is updated, and other ranks are told, only after the checks so far. The second result is the round
    that follows the last check.
    """
    earlier, numbers, checked = _Uses(), [], 0
    for task in tasks:
        waits = in_order or task.kernel.exchange or task.kernel.updates
        numbers.append(earlier.place(task, checked if waits else 0))
        checked = max(checked, numbers[-1] + 1 if task.kernel.checks else 0)

    later, last = _Uses(), max([checked, *numbers])
    rounds: list[list[Task]] = [[] for _ in range(last + 1)]
    for task, number in zip(reversed(tasks), reversed(numbers), strict=True):
        rounds[last - later.place(task, 0 if _expands(task.kernel) else last - number)].append(task)
    return [members[::-1] for members in rounds], checked or None


def _expands(kernel: Kernel) -> bool:
    if kernel.reduced or kernel.checks or kernel.updates:
        return False
    read = sum(math.prod(b.shape) * b.dtype.itemsize for b in reads(kernel))
    return sum(store.access.bytes for store in kernel.stores) > read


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
