"""Predicts how long a mapping takes. Times are in nanoseconds: estimates for an H100, not measurements."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from schuss.compiler.cuda.schedule.mapping import Mapping, Stream, cover
from schuss.compiler.cuda.target import BLOCK, RESIDENT, WARP
from schuss.compiler.intmath import ceil_div
from schuss.ir.primitives import Shape

LAUNCH = 1300.0
_LINE, _SECTOR = 128, 32  # bytes: what the nearest cache serves in a cycle, and what it fetches


class Effort(NamedTuple):
    """What one block does."""

    # These add to its latency.
    start: float
    waits: float  # for memory
    barriers: float
    thread_instructions: float
    # These keep its processor busy.
    warp_instructions: float
    cache_cycles: float
    fetched_bytes: float


PRICES = Effort(60, 170, 30, 0.6, 0.12, 0.5, 0.015)


class Cost(NamedTuple):
    latency: float
    busy: float

    def on(self, blocks: int, processors: int) -> float:
        """The time of so many such blocks."""
        each = ceil_div(blocks, processors)
        return self.latency * ceil_div(each, RESIDENT) + self.busy * each

    @property
    def occupied(self) -> float:
        """For how long one takes up a processor, given others to overlap with."""
        return self.latency / RESIDENT + self.busy


def cost(mapping: Mapping) -> Cost:
    times = [amount * price for amount, price in zip(effort(mapping), PRICES, strict=True)]
    return Cost(sum(times[:4]), sum(times[4:]))


def effort(mapping: Mapping) -> Effort:
    finishing = _finishing(mapping)
    if not mapping.outline.result_bytes:
        return finishing
    return Effort(*map(sum, zip(_reducing(mapping), finishing, strict=True)))


def _reducing(mapping: Mapping) -> Effort:
    outline, tiles, trips = mapping.outline, mapping.tiles, mapping.trips
    free, axes = outline.free, range(len(tiles))
    order = axes[::-1] if mapping.ways_first else [*axes[:free][::-1], *axes[free:][::-1]]
    lanes = _first_warp(mapping.threads, order)
    box = mapping.spans[:free] + outline.extents[free:]

    instructions = math.prod(tiles) * outline.inner.operations + 2 * sum(n > 1 for n in mapping.counts[free:])
    if any(extent % span for extent, span in zip(outline.extents[free:], mapping.spans[free:], strict=True)):
        instructions += mapping.registers + 4
    cycles = fetched = 0.0
    for stream in outline.inner.streams:
        width = mapping.width(stream)
        runs, run = cover(stream.strides, tiles, 1)
        loads = runs * ceil_div(run, width)
        steps = tuple(stride * tile for stride, tile in zip(stream.strides, tiles, strict=True))
        instructions += loads + 2
        cycles += loads * max(_units(stream, steps, lanes, _LINE, width), width * stream.itemsize / 8)
        fetched += _units(stream, stream.strides, box, _SECTOR) * _SECTOR

    pooled = mapping.pools * mapping.registers * outline.result_bytes / 4
    narrows = mapping.parts < mapping.ways
    narrowing = narrows * pooled * mapping.ways / mapping.parts
    warps = ceil_div(mapping.cells * mapping.ways, WARP)
    total = instructions * trips + pooled + 6 * len(tiles)
    return Effort(
        start=0,
        waits=ceil_div(trips, mapping.trips_together) * outline.inner.waits,
        barriers=mapping.pools + narrows,
        thread_instructions=total + 2 * narrowing,
        warp_instructions=warps * total,
        cache_cycles=warps * (cycles * trips + pooled + narrowing),
        fetched_bytes=fetched,
    )


def _finishing(mapping: Mapping) -> Effort:
    outline = mapping.outline
    box = mapping.spans[: outline.free] + (1,) * (len(outline.extents) - outline.free)
    lanes = _first_warp(box, range(len(box))[::-1])
    cycles = pooled = mapping.pools * mapping.parts * outline.result_bytes / 4
    instructions = outline.outer.operations + 2 * pooled + 4 * sum(span > 1 for span in box)
    fetched = 0.0
    for stream in outline.outer.streams:
        instructions += 3
        cycles += _units(stream, stream.strides, lanes, _LINE)
        fetched += _units(stream, stream.strides, box, _SECTOR) * _SECTOR
    warps = ceil_div(mapping.points, WARP)
    return Effort(
        start=1,
        waits=ceil_div(mapping.points, BLOCK * mapping.rounds_together) * outline.outer.waits,
        barriers=0,
        thread_instructions=mapping.rounds * instructions,
        warp_instructions=warps * instructions,
        cache_cycles=warps * cycles,
        fetched_bytes=fetched,
    )


def _first_warp(counts: Shape, fastest_first: Sequence[int]) -> Shape:
    lanes, left = [1] * len(counts), WARP
    for axis in fastest_first:
        lanes[axis] = min(counts[axis], left)
        left = ceil_div(left, lanes[axis])
    return tuple(lanes)


def _units(stream: Stream, strides: Shape, counts: Shape, unit: int, width: int = 1) -> int:
    """How many pieces of memory, each of `unit` bytes, a box of accesses touches."""
    elements = unit // stream.itemsize
    runs, run = cover(strides, counts, elements, width)
    return runs * ceil_div(run, elements)
