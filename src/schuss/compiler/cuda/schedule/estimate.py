"""Estimates how long a mapping takes, in nanoseconds, by counting what one block does."""

from typing import NamedTuple

from schuss.compiler.cuda.schedule.mapping import AccessPattern, Mapping, cover, first_warp
from schuss.compiler.cuda.target import BLOCK, RESIDENT, WARP
from schuss.compiler.intmath import ceil_div
from schuss.ir.primitives import Shape

_LINE, _SECTOR = 128, 32  # bytes: what the nearest cache serves in a cycle, and what it fetches


class Effort(NamedTuple):
    """What one block does."""

    # These add to its latency.
    start: float
    waits: float  # for memory
    barriers: float
    thread_instructions: float
    # These keep its SM busy.
    warp_instructions: float
    cache_cycles: float
    fetched_bytes: float


class Cost(NamedTuple):
    latency: float
    busy: float

    def on(self, blocks: int, sm_count: int) -> float:
        """The time of so many such blocks."""
        each = ceil_div(blocks, sm_count)
        return self.latency * ceil_div(each, RESIDENT) + self.busy * each

    @property
    def occupied(self) -> float:
        """For how long one takes up an SM, given others to overlap with."""
        return self.latency / RESIDENT + self.busy


def cost(mapping: Mapping) -> Cost:
    did, price = effort(mapping), mapping.signature.costs
    stalls = did.start * price.start + did.waits * price.wait + did.barriers * price.barrier
    issued = did.warp_instructions * price.warp_instruction + did.cache_cycles * price.cache_cycle
    latency = stalls + did.thread_instructions * price.thread_instruction
    return Cost(latency, issued + did.fetched_bytes * price.fetched_byte)


def effort(mapping: Mapping) -> Effort:
    epilogue = _epilogue(mapping)
    if not mapping.signature.result_bytes:
        return epilogue
    return Effort(*map(sum, zip(_main_loop(mapping), epilogue, strict=True)))


def _main_loop(mapping: Mapping) -> Effort:
    signature, tiles, trips = mapping.signature, mapping.tiles, mapping.trips
    free, axes, lanes, warps = signature.free, range(len(tiles)), mapping.lanes, mapping.warps
    box = mapping.spans[:free] + signature.extents[free:]

    loops = sum(count > 1 for count in mapping.counts[free:])
    instructions = mapping.operations + 2 * loops
    if any(signature.extents[axis] % mapping.spans[axis] for axis in axes[free:]):
        instructions += mapping.accumulators + 4
    cycles = fetched = 0.0
    for pattern in signature.inner.patterns:
        width = mapping.width(pattern)
        runs, run = cover(pattern.strides, tiles, 1)
        loads = runs * ceil_div(run, width)
        steps = tuple(stride * tile for stride, tile in zip(pattern.strides, tiles, strict=True))
        instructions += loads + 2
        cycles += loads * max(_units(pattern, steps, lanes, _LINE, width), width * pattern.itemsize / 8)
        fetched += _units(pattern, pattern.strides, box, _SECTOR) * _SECTOR

    shared = mapping.uses_shared * mapping.sums * signature.result_bytes / 4
    narrows = mapping.partials < mapping.reduction_threads
    narrowing = narrows * shared * mapping.reduction_threads / mapping.partials
    total = instructions * trips + shared + 6 * len(tiles)
    return Effort(
        start=0,
        waits=ceil_div(trips, mapping.unroll) * signature.inner.waits,
        barriers=mapping.uses_shared + narrows,
        thread_instructions=total + 2 * narrowing,
        warp_instructions=warps * total,
        cache_cycles=warps * (cycles * trips + shared + narrowing),
        fetched_bytes=fetched,
    )


def _epilogue(mapping: Mapping) -> Effort:
    signature = mapping.signature
    box = mapping.spans[: signature.free] + (1,) * (len(signature.extents) - signature.free)
    lanes = first_warp(box, range(len(box))[::-1])
    cycles = shared = mapping.uses_shared * mapping.partials * signature.result_bytes / 4
    instructions = signature.outer.operations + 2 * shared + 4 * sum(span > 1 for span in box)
    fetched = 0.0
    for pattern in signature.outer.patterns:
        instructions += 3
        cycles += _units(pattern, pattern.strides, lanes, _LINE)
        fetched += _units(pattern, pattern.strides, box, _SECTOR) * _SECTOR
    warps = ceil_div(mapping.points, WARP)
    return Effort(
        start=1,
        waits=ceil_div(mapping.points, BLOCK * mapping.epilogue_unroll) * signature.outer.waits,
        barriers=0,
        thread_instructions=mapping.epilogue_trips * instructions,
        warp_instructions=warps * instructions,
        cache_cycles=warps * cycles,
        fetched_bytes=fetched,
    )


def _units(pattern: AccessPattern, strides: Shape, counts: Shape, unit: int, width: int = 1) -> int:
    """How many pieces of memory, each of `unit` bytes, a box of accesses touches."""
    elements = unit // pattern.itemsize
    runs, run = cover(strides, counts, elements, width)
    return runs * ceil_div(run, elements)
