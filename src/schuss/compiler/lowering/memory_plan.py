"""Places buffers in one arena, where those that are never live together share memory.

uses [a], [a, b], [b, c], of 64 bytes each    give    a at 0, b at 64, c at 0
"""

from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from schuss.compiler.loopir.kernel import Buffer

Lifetimes = dict[Buffer, tuple[int, int]]  # the first and the last moment of use, in order of the first


def first_fit(
    uses: Sequence[Iterable[Buffer]], start: int, size_of: Callable[[Buffer], int]
) -> tuple[dict[Buffer, int], int]:
    """From the buffers in use at each moment: each one's offset in bytes, from `start` on, and the end."""
    lifetimes: Lifetimes = {}
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            lifetimes[buffer] = lifetimes.get(buffer, (time,))[0], time

    owners = _share_halos(lifetimes)
    lifetimes = {buffer: life for buffer, life in lifetimes.items() if buffer not in owners}
    lifetimes |= dict.fromkeys(owners.values(), (0, len(uses)))

    offsets, end = {}, start
    taken: list[tuple[int, int, int]] = []  # first byte, end, last use
    for buffer, (born, dies) in sorted(lifetimes.items(), key=lambda item: item[1][0]):
        size = size_of(buffer)
        taken = [block for block in taken if block[2] >= born]
        offset = start
        for first, after, _ in taken:
            if offset + size <= first:
                break
            offset = after
        insort(taken, (offset, offset + size, dies))
        offsets[buffer], end = offset, max(end, offset + size)
    return offsets | {buffer: offsets[owner] for buffer, owner in owners.items()}, end


def _share_halos(lifetimes: Lifetimes) -> dict[Buffer, Buffer]:
    """A zero halo is never written, so only buffers with the same halo can take turns in its memory."""
    owners: dict[Buffer, Buffer] = {}
    taken_until: dict[object, dict[Buffer, int]] = defaultdict(dict)
    for buffer, (born, dies) in lifetimes.items():
        if buffer.written_regions:
            alike = taken_until[buffer.written_regions, buffer.shape, buffer.strides, buffer.dtype]
            owners[buffer] = next((owner for owner, time in alike.items() if time < born), buffer)
            alike[owners[buffer]] = dies
    return owners
