"""Deals tasks into rounds, within each of which no thread needs another's results."""

import math
from dataclasses import dataclass

from schuss.compiler.cpu.schedule.min_sum import Label
from schuss.compiler.cpu.schedule.partition import Task, owners
from schuss.compiler.loopir.dependences import AccessLog, Dependence, reads, writes
from schuss.compiler.loopir.kernel import Buffer, Kernel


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


def _place(task: Task, log: AccessLog[_Latest], least: int) -> int:
    """Puts it in the first round, from `least` on, in which it needs nothing from another thread.

    It serves as well with time running backwards.
    """
    ours = {access: owners(access, task.splits) for access in task.kernel.accesses}
    number = least
    for kind, access, latest in log.dependences(task.kernel):
        if not (kind is Dependence.WAW and access.buffer.in_parts):
            number = max(number, latest.first_safe_round(ours[access]))
    for access, latest in log.entries(task.kernel):
        latest.note(number, ours[access])
    return number


def in_rounds(tasks: list[Task], in_order: bool) -> tuple[list[list[Task]], int | None]:
    """Each task runs as early as it can, or as late if its results take more room than its operands.

    State is updated, and other ranks are told, only after the checks so far. The second result is the round
    that follows the last check.
    """
    tasks, earlier, numbers, checked = _just_in_time(tasks), AccessLog(_Latest), [], 0
    for task in tasks:
        waits = in_order or task.kernel.all_reduce or task.kernel.updates
        numbers.append(_place(task, earlier, checked if waits else 0))
        checked = max(checked, numbers[-1] + 1 if task.kernel.checks else 0)

    later, last = AccessLog(_Latest), max([checked, *numbers])
    rounds: list[list[Task]] = [[] for _ in range(last + 1)]
    for task, number in zip(reversed(tasks), reversed(numbers), strict=True):
        rounds[last - _place(task, later, 0 if _expands(task.kernel) else last - number)].append(task)
    return [members[::-1] for members in rounds], checked or None


def _just_in_time(tasks: list[Task]) -> list[Task]:
    """Moves each task that expands its operands down to the first that must follow it."""
    next_use: dict[Buffer, int] = {}
    next_write: dict[Buffer, int] = {}
    places = list(range(len(tasks)))
    for number in reversed(places):
        kernel = tasks[number].kernel
        if _expands(kernel):
            limits = [*map(next_use.get, writes(kernel)), *map(next_write.get, reads(kernel))]
            places[number] = min((limit for limit in limits if limit is not None), default=number)
        for table, buffers in (next_use, reads(kernel) + writes(kernel)), (next_write, writes(kernel)):
            table |= {buffer: min(places[number], table.get(buffer, len(tasks))) for buffer in buffers}
    return [tasks[number] for number in sorted(range(len(tasks)), key=places.__getitem__)]


def _expands(kernel: Kernel) -> bool:
    if kernel.reduced or kernel.checks or kernel.updates:
        return False
    read = sum(math.prod(b.shape) * b.dtype.itemsize for b in reads(kernel))
    return sum(store.access.bytes for store in kernel.stores) > read
