"""Lays out a program's arena: the temporaries that threads share, and those that each has to itself."""

from collections.abc import Mapping
from typing import NamedTuple

from schuss.compiler.cpu.schedule.barriers import Superstep
from schuss.compiler.cpu.schedule.partition import PartitionedKernel
from schuss.compiler.intmath import round_up
from schuss.compiler.loopir.kernel import Buffer, Kernel
from schuss.compiler.lowering.memory_plan import first_fit
from schuss.ir.storage import CACHE_LINE


class Arena(NamedTuple):
    """The record of failed checks, then the shared temporaries, then each thread's own. All in bytes."""

    shared: dict[Buffer, int]
    own: dict[Buffer, int]  # from the start of a thread's part
    shared_size: int
    own_size: int


def plan_arena(supersteps: list[Superstep], checks: int, scratch: Mapping[Kernel, list[Buffer]]) -> Arena:
    """Threads agree on the time only from phase to phase, but each knows its own from task to task."""
    groups = [group for superstep in supersteps for group in superstep.groups]
    private = {buffer for group in groups for buffer in group.private}

    def temporaries(members: list[PartitionedKernel], own: bool) -> list[Buffer]:
        buffers = (access.buffer for member in members for access in member.kernel.accesses)
        return [buffer for buffer in buffers if buffer.slot is None and (buffer in private) == own]

    shared_uses = [temporaries(superstep.members, own=False) for superstep in supersteps]
    own_uses = []
    for group in groups:
        packed = [
            buffer for member in group.members for buffer in scratch[member.kernel]
        ]  # may serve every strip
        own_uses += [packed + temporaries([member], own=True) for member in group.members]
    shared, shared_size = first_fit(shared_uses, round_up(8 * (1 + 2 * checks), CACHE_LINE), _room)
    own, own_size = first_fit(own_uses, 0, _room)
    return Arena(shared, own, shared_size, own_size)


def _room(buffer: Buffer) -> int:
    """An odd number of lines keeps equal buffers from lying whole pages apart, where loads wait on stores."""
    return round_up(buffer.size * buffer.dtype.itemsize, CACHE_LINE) | CACHE_LINE
