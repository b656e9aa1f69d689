"""Deals tasks into rounds, within each of which no thread needs another's results."""

import math
from dataclasses import dataclass

from schuss.compiler.cpu.schedule.min_sum import Label
from schuss.compiler.cpu.schedule.partition import PartitionedKernel, owners
from schuss.compiler.loopir.dependences import AccessLog, Dependence, reads, writes
from schuss.compiler.loopir.kernel import Buffer, Kernel


@dataclass
class _Latest:
    """The last round in which a buffer was used in some way, and its owners then, unless they varied."""

    wavefront: int = -1
    owners: Label | None = None

    def note(self, wavefront: int, owners: Label | None) -> None:
        if wavefront >= self.wavefront:
            self.wavefront, self.owners = (
                wavefront,
                owners if wavefront > self.wavefront or owners == self.owners else None,
            )

    def first_safe_wavefront(self, owners: Label | None) -> int:
        return self.wavefront + (owners is None or owners != self.owners)


def _place(member: PartitionedKernel, log: AccessLog[_Latest], least: int) -> int:
    """Puts it in the first round, from `least` on, in which it needs nothing from another thread.

    It serves as well with time running backwards.
    """
    ours = {access: owners(access, member.splits) for access in member.kernel.accesses}
    number = least
    for kind, access, latest in log.dependences(member.kernel):
        if not (kind is Dependence.WAW and access.buffer.in_parts):
            number = max(number, latest.first_safe_wavefront(ours[access]))
    for access, latest in log.entries(member.kernel):
        latest.note(number, ours[access])
    return number


def to_wavefronts(
    members: list[PartitionedKernel], in_order: bool
) -> tuple[list[list[PartitionedKernel]], int | None]:
    """Each task runs as early as it can, or as late if its results take more room than its operands.

    State is updated, and other ranks are told, only after the checks so far. The second result is the round
    that follows the last check.
    """
    members, earlier, numbers, checked = _just_in_time(members), AccessLog(_Latest), [], 0
    for member in members:
        waits = in_order or member.kernel.all_reduce or member.kernel.updates
        numbers.append(_place(member, earlier, checked if waits else 0))
        checked = max(checked, numbers[-1] + 1 if member.kernel.checks else 0)

    later, last = AccessLog(_Latest), max([checked, *numbers])
    wavefronts: list[list[PartitionedKernel]] = [[] for _ in range(last + 1)]
    for member, number in zip(reversed(members), reversed(numbers), strict=True):
        wavefronts[last - _place(member, later, 0 if _expands(member.kernel) else last - number)].append(
            member
        )
    return [wavefront[::-1] for wavefront in wavefronts], checked or None


def _just_in_time(members: list[PartitionedKernel]) -> list[PartitionedKernel]:
    """Moves each task that expands its operands down to the first that must follow it."""
    next_use: dict[Buffer, int] = {}
    next_write: dict[Buffer, int] = {}
    places = list(range(len(members)))
    for number in reversed(places):
        kernel = members[number].kernel
        if _expands(kernel):
            limits = [*map(next_use.get, writes(kernel)), *map(next_write.get, reads(kernel))]
            places[number] = min((limit for limit in limits if limit is not None), default=number)
        for table, buffers in (next_use, reads(kernel) + writes(kernel)), (next_write, writes(kernel)):
            table |= {buffer: min(places[number], table.get(buffer, len(members))) for buffer in buffers}
    return [members[number] for number in sorted(range(len(members)), key=places.__getitem__)]


def _expands(kernel: Kernel) -> bool:
    if kernel.reduced or kernel.checks or kernel.updates:
        return False
    read = sum(math.prod(b.shape) * b.dtype.itemsize for b in reads(kernel))
    return sum(store.access.bytes for store in kernel.stores) > read
