"""Places buffers in one block of memory, where those that are never alive together share their room."""

from bisect import insort
from collections.abc import Callable, Iterable, Sequence

from schuss.compiler.kernel import Buffer


def first_fit(
    uses: Sequence[Iterable[Buffer]], start: int, room: Callable[[Buffer], int]
) -> tuple[dict[Buffer, int], int]:
    """From the buffers in use at each moment: each one's offset in bytes, from `start` on, and the end."""
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            # A border's zeros are never written, so they must never be overwritten.
            born = lifetimes.get(buffer, (time,))[0]
            lifetimes[buffer] = (0, len(uses)) if buffer.bordered else (born, time)

    offsets, end = {}, start
    taken: list[tuple[int, int, int]] = []  # first byte, end, last use
    for buffer, (born, dies) in sorted(lifetimes.items(), key=lambda item: item[1][0]):
        size = room(buffer)
        taken = [block for block in taken if block[2] >= born]
        offset = start
        for first, after, _ in taken:
            if offset + size <= first:
                break
            offset = after
        insort(taken, (offset, offset + size, dies))
        offsets[buffer], end = offset, max(end, offset + size)
    return offsets, end
