"""Places the temporaries in one arena, where those that are never alive together share memory."""

from bisect import insort

from schuss.compiler.cpu.partition import Phase
from schuss.compiler.cpu.tiles import round_up
from schuss.compiler.kernel import Buffer
from schuss.ir.storage import CACHE_LINE


def plan_memory(phases: list[Phase], start: int) -> tuple[dict[Buffer, int], int]:
    """Each temporary's offset in bytes, from `start` on, and the arena's end."""
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for time, phase in enumerate(phases):
        for buffer, _ in (access for task in phase.tasks for access in task.kernel.accesses):
            if buffer.bordered:  # its zeros are never written, so they must never be overwritten
                lifetimes[buffer] = (0, len(phases))
            elif buffer.slot is None:
                lifetimes[buffer] = (lifetimes.get(buffer, (time,))[0], time)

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
