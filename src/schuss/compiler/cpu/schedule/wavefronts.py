"""Sorts kernels into wavefronts, within each of which no thread needs another's results.

    a = exp(x)       partitioned by rows                     →    first wavefront
    b = Σ_i a[i, j]  by columns, so it reads others' rows    →    second
    c = Σ_j a[i, j]  by rows, so it reads only its own       →    first

A barrier is then needed only from one wavefront to the next.
"""

import math
from dataclasses import dataclass
from itertools import groupby

from schuss.compiler.cpu.schedule.min_sum import Label
from schuss.compiler.cpu.schedule.partition import Members, PartitionedKernel, owners
from schuss.compiler.loopir.dependences import AccessLog, Dependence, reads, writes
from schuss.compiler.loopir.kernel import Buffer, Kernel


@dataclass
class _Latest:
    """The last wavefront that read a buffer, or wrote it, and its owners then, unless they varied."""

    wavefront: int = -1
    owners: Label | None = None

    def note(self, wavefront: int, owners: Label | None) -> None:
        if wavefront >= self.wavefront:
            agreed = wavefront > self.wavefront or owners == self.owners
            self.wavefront, self.owners = wavefront, owners if agreed else None

    def first_safe_wavefront(self, owners: Label | None) -> int:
        return self.wavefront + (owners is None or owners != self.owners)


def _place(member: PartitionedKernel, log: AccessLog[_Latest], least: int) -> int:
    """Logs it in the first wavefront, from `least` on, in which it needs nothing from another thread."""
    ours = {access: owners(access, member.splits) for access in member.kernel.accesses}
    number = least
    for kind, access, latest in log.dependences(member.kernel):
        if not (kind is Dependence.WAW and access.buffer.in_parts):
            number = max(number, latest.first_safe_wavefront(ours[access]))
    for access, latest in log.entries(member.kernel):
        latest.note(number, ours[access])
    return number


def to_wavefronts(members: Members, in_order: bool) -> tuple[list[Members], int | None]:
    """No kernel moves across the edge of a loop. Also returns the number of the first wavefront that is after
    the last check and outside every loop.
    """
    wavefronts: list[Members] = []
    guarded, pending = None, False
    for loop, run in groupby(members, lambda member: member.kernel.loop):
        own, checked = _straight_wavefronts(list(run), in_order)
        if loop is None and (checked or pending):
            guarded = len(wavefronts) + (checked or 0)
        pending = loop is not None and (pending or checked is not None)
        wavefronts += own if loop is None else filter(None, own)
    return ([*wavefronts, []], len(wavefronts)) if pending else (wavefronts, guarded)


def are_independent_steps(body: Members) -> bool:
    """Whether a thread can run all the steps of a loop with no other thread's results."""
    log = AccessLog(_Latest)
    return not any(_place(member, log, 0) for member in body * 2)


def _straight_wavefronts(members: Members, in_order: bool) -> tuple[list[Members], int | None]:
    """Each kernel runs as early as it can, or as late if it expands. Updates and all-reduces wait for earlier
    checks, as all kernels do `in_order`.
    """
    members, earlier, numbers, checked = _just_in_time(members), AccessLog(_Latest), [], 0
    for member in members:
        waits = in_order or member.kernel.all_reduce or member.kernel.updates
        numbers.append(_place(member, earlier, checked if waits else 0))
        checked = max(checked, numbers[-1] + 1 if member.kernel.checks else 0)

    later, last = AccessLog(_Latest), max([checked, *numbers])  # the same again, with time running backwards
    wavefronts: list[Members] = [[] for _ in range(last + 1)]
    for member, number in zip(reversed(members), reversed(numbers), strict=True):
        from_end = _place(member, later, 0 if _expands(member.kernel) else last - number)
        wavefronts[last - from_end].append(member)
    return [wavefront[::-1] for wavefront in wavefronts], checked or None


def _just_in_time(members: Members) -> Members:
    """Moves each kernel that expands down to the first that must follow it."""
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
    """Whether its results take more memory than its operands."""
    if kernel.reduced or kernel.checks or kernel.updates:
        return False
    read = sum(math.prod(b.shape) * b.dtype.itemsize for b in reads(kernel))
    return sum(store.access.bytes for store in kernel.stores) > read
