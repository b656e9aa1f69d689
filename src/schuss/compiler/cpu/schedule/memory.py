"""Lays out a program's arena: the temporaries that threads share, and those that each has to itself."""

from typing import NamedTuple

import numpy as np

from schuss.compiler.cpu.schedule.barriers import Superstep
from schuss.compiler.cpu.schedule.dedup import Calls
from schuss.compiler.cpu.schedule.loop_nest import Nests
from schuss.compiler.cpu.schedule.partition import Members
from schuss.compiler.intmath import round_up
from schuss.compiler.loopir.kernel import Buffer, Kernel
from schuss.compiler.loopir.loops import lifetimes_over_loops
from schuss.compiler.lowering.memory_plan import first_fit
from schuss.ir.storage import CACHE_LINE


class Arena(NamedTuple):
    """The record of failed checks, then the shared temporaries, then each thread's own. All in bytes."""

    shared: dict[Buffer, int]
    shared_size: int
    own: dict[Buffer, int]  # from the start of a thread's part
    own_size: int
    scratch: dict[Kernel, list[Buffer]]  # among `own`: where each of a kernel's calls packs its operand

    def zeros(self, threads: int) -> list[tuple[int, int]]:
        """The spans that the program expects to find zero: the record, and the buffers that have halos."""
        starts = [self.shared_size + thread * self.own_size for thread in range(threads)]
        places = [
            *self.shared.items(),
            *((buffer, start + at) for buffer, at in self.own.items() for start in starts),
        ]
        halos = {(at, at + _room(buffer)) for buffer, at in places if buffer.written_regions}
        return [(0, min(self.shared.values(), default=self.shared_size)), *sorted(halos)]

    def __str__(self) -> str:
        return f"{self.shared_size} bytes shared: {self.shared}\n{self.own_size} a thread: {self.own}"


def plan_arena(supersteps: list[Superstep], calls: Calls, nests: Nests, checks: int) -> Arena:
    """A shared buffer's lifetime is counted in supersteps, and that of a thread's own buffer in kernels."""
    groups = [group for superstep in supersteps for group in superstep.groups]
    private = {buffer for group in groups for buffer in group.private}

    def temporaries(members: Members, own: bool) -> list[Buffer]:
        buffers = (access.buffer for member in members for access in member.kernel.accesses)
        return [buffer for buffer in buffers if buffer.slot is None and (buffer in private) == own]

    sizes = {kernel: [nests[call.canonical].scratch_bytes for call in own] for kernel, own in calls.items()}
    scratch = {kernel: [Buffer((n,), np.dtype("u1"), size=n) for n in own] for kernel, own in sizes.items()}
    shared_uses, own_uses = [temporaries(superstep.members, own=False) for superstep in supersteps], []
    for group in groups:  # what is packed may serve every strip, so it lives as long as the group
        packed = [buffer for member in group.members for buffer in scratch[member.kernel]]
        own_uses += [packed + temporaries([member], own=True) for member in group.members]
    shared_uses = lifetimes_over_loops(shared_uses, [superstep.loop for superstep in supersteps])
    record = round_up(8 * (1 + 2 * checks), CACHE_LINE)
    return Arena(*first_fit(shared_uses, record, _room), *first_fit(own_uses, 0, _room), scratch)


def _room(buffer: Buffer) -> int:
    """Its size, as an odd number of lines: between buffers whole pages apart, loads would wait on stores."""
    return round_up(buffer.size * buffer.dtype.itemsize, CACHE_LINE) | CACHE_LINE
