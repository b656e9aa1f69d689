"""Emits the queue of spans that a contraction prefetches: its caller fills it, and tiles take pieces."""

from collections.abc import Sequence

from schuss.compiler.llvm.builder import I32, I64, POINTER, Value
from schuss.ir.storage import CACHE_LINE

# The queue starts with the address of its first unfinished entry. An entry has these words.
_NEXT, _LEFT, _PIECE, _ENTRY = 0, 8, 16, 24


def emit_queue(spans: Sequence[tuple[Value, int]], piece: int, idle: Value) -> Value:
    """Of starts and sizes, taken `piece` bytes at a time. A last entry stays at `idle` for ever."""
    function, entries = idle.function, [*((start, size, piece) for start, size in spans), (idle, 1, 0)]
    queue = function.stack(8 + _ENTRY * len(entries))
    queue.store(queue.offset(8))
    for number, (start, size, step) in enumerate(entries):
        entry = queue.offset(8 + _ENTRY * number)
        entry.offset(_NEXT).store(start)
        entry.offset(_LEFT).store(function.constant(I64, size))
        entry.offset(_PIECE).store(function.constant(I64, step))
    return queue


def prefetch_piece(queue: Value, lines: int) -> None:
    function, entry = queue.function, queue.load(POINTER)
    start, piece = entry.offset(_NEXT).load(POINTER), entry.offset(_PIECE).load(I64)
    options = [function.constant(I32, n) for n in (0, 2, 1)]  # to read, into the second-level data cache
    for line in range(lines):
        function.effect("prefetch.p0", start.offset(line * CACHE_LINE), *options)
    left = entry.offset(_LEFT).load(I64) - piece
    entry.offset(_NEXT).store(start.offset(piece))
    entry.offset(_LEFT).store(left)
    queue.store((left > 0).select(entry, entry.offset(_ENTRY)))
