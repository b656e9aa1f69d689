"""Places the temporaries in one arena, where those that are never alive together share memory."""

from bisect import insort
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from schuss.compiler.cpu.phases import Phase
from schuss.compiler.cpu.shares import Task
from schuss.compiler.cpu.tiles import round_up
from schuss.compiler.kernel import Buffer, Kernel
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
    shared, shared_size = _first_fit(shared_uses, round_up(8 * (1 + 2 * checks), CACHE_LINE))
    own, own_size = _first_fit(own_uses, 0)
    return Arena(shared, own, shared_size, own_size)


def _first_fit(uses: Sequence[Iterable[Buffer]], start: int) -> tuple[dict[Buffer, int], int]:
    """From the buffers in use at each moment: each one's offset, from `start` on, and the end."""
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            # A border's zeros are never written, so they must never be overwritten.
            born = lifetimes.get(buffer, (time,))[0]
            lifetimes[buffer] = (0, len(uses)) if buffer.bordered else (born, time)

    offsets, end = {}, start
    taken: list[tuple[int, int, int]] = []  # first byte, end, last use
    for buffer, (born, dies) in sorted(lifetimes.items(), key=lambda item: item[1][0]):
        # An odd number of lines keeps equal buffers from lying whole pages apart, where loads wait on stores.
        size = round_up(buffer.size * buffer.dtype.itemsize, CACHE_LINE) | CACHE_LINE
        taken = [block for block in taken if block[2] >= born]
        offset = start
        for first, after, _ in taken:
            if offset + size <= first:
                break
            offset = after
        insort(taken, (offset, offset + size, dies))
        offsets[buffer], end = offset, max(end, offset + size)
    return offsets, end
