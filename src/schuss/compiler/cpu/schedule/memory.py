"""Lays out a program's arena: the temporaries that threads share, and those that each has to itself."""

from collections.abc import Mapping
from typing import NamedTuple

from schuss.compiler.cpu.schedule.barriers import Phase
from schuss.compiler.cpu.schedule.partition import Task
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


def plan_arena(phases: list[Phase], checks: int, scratch: Mapping[Kernel, list[Buffer]]) -> Arena:
    """Threads agree on the time only from phase to phase, but each knows its own from task to task."""
    groups = [group for phase in phases for group in phase.groups]
    private = {buffer for group in groups for buffer in group.private}

    def temporaries(tasks: list[Task], own: bool) -> list[Buffer]:
        buffers = (access.buffer for task in tasks for access in task.kernel.accesses)
        return [buffer for buffer in buffers if buffer.slot is None and (buffer in private) == own]

    shared_uses = [temporaries(phase.tasks, own=False) for phase in phases]
    own_uses = []
    for group in groups:
        packed = [buffer for task in group.tasks for buffer in scratch[task.kernel]]  # may serve every strip
        own_uses += [packed + temporaries([task], own=True) for task in group.tasks]
    shared, shared_size = first_fit(shared_uses, round_up(8 * (1 + 2 * checks), CACHE_LINE), _room)
    own, own_size = first_fit(own_uses, 0, _room)
    return Arena(shared, own, shared_size, own_size)


def _room(buffer: Buffer) -> int:
    """An odd number of lines keeps equal buffers from lying whole pages apart, where loads wait on stores."""
    return round_up(buffer.size * buffer.dtype.itemsize, CACHE_LINE) | CACHE_LINE
