"""Chooses what a kernel prefetches: the accesses that the processor does not foresee.

Most lie in lines that another core has written or read. Taking a line from a core that only read it is
slowest, since the store finds the line present, and so sets off none of the processor's prefetchers.
"""

import math
from dataclasses import replace

from schuss.compiler.cpu.schedule.loop_nest import LoopNest, NextBlock
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div, round_up
from schuss.compiler.loopir.kernel import LOAD, Access, Buffer, Kernel
from schuss.ir.storage import CACHE_LINE


def prefetch_epilogue(nest: LoopNest, target: Target) -> LoopNest:
    """Its large arrays: the tile's own lines, or those of a later tile if this one is over too soon."""
    kernel, costs = nest.kernel, target.costs
    loads = [expr.payload for expr in kernel.outer_exprs if expr.op is LOAD]
    accesses = tuple(
        access
        for access in dict.fromkeys([*loads, *(store.access for store in kernel.stores)])
        if access.indices[0].factor(nest.vector) == 1
        and not any(indirect.axes for indirect in access.indirects)
        and access.buffer.size * access.buffer.dtype.itemsize >= costs.min_prefetched_bytes
    )
    steps = math.prod(axis.extent for axis in kernel.reduced)
    if steps >= costs.min_prefetch_steps or not accesses:
        return replace(nest, prefetched=accesses)
    for depth in reversed(range(len(nest.levels))):
        level, lengths = nest.levels[depth], nest.lengths(depth + 1)
        size = math.prod(lengths[axis] for axis in kernel.free) * accesses[-1].buffer.dtype.itemsize
        distance = ceil_div(costs.epilogue_bytes_ahead, size) * level.most
        if 4 * distance <= nest.lengths(depth)[level.axis]:  # or too few tiles would gain
            return replace(nest, prefetched=accesses, prefetch_distance=(level.axis, distance))
    return nest


def prefetch_next_block(nest: LoopNest, source: Access, depth: int, target: Target) -> LoopNest:
    """If each run of the loop at `depth` reads a rectangle of `source`, and has tiles enough to share it."""
    index, itemsize, lengths = source.indices[0], source.buffer.dtype.itemsize, nest.lengths(depth)
    sides = sorted((index.factor(axis), n) for axis, n in lengths.items() if n > 1 and axis in source.axes)
    if len(sides) != 2 or sides[0][0] != 1 or source.bytes < target.costs.min_prefetched_bytes:
        return nest
    (_, length), (stride, rows) = sides
    inner = enumerate(nest.levels[depth:], depth)
    tiles = math.prod(ceil_div(nest.lengths(at)[axis], most) for at, (axis, most, _) in inner)
    height, across = ceil_div(rows, tiles), max(1, tiles // rows)
    width = round_up(ceil_div(length * itemsize, across), CACHE_LINE)
    if height * width > target.costs.max_prefetch_burst:
        return nest
    across = ceil_div(length * itemsize, width)
    return replace(nest, next_block=NextBlock(depth, source, rows, stride * itemsize, height, width, across))


def next_rows(kernel: Kernel, moving: dict[Buffer, int]) -> dict[Access, int]:
    tiled = (access for access in kernel.accesses if access.axes.isdisjoint(kernel.reduced))
    return {access: moving[access.buffer] for access in tiled if access.buffer in moving}


def gathered_rows(nest: LoopNest, target: Target) -> tuple[Access, ...]:
    """Loads of whole rows from anywhere in large arrays, as of a shuffled batch or of embeddings."""
    kernel, levels = nest.kernel, nest.levels

    def takes_rows(access: Access) -> bool:
        varying = frozenset().union(*(indirect.axes for indirect in access.indirects))
        large = access.buffer.size * access.buffer.dtype.itemsize > target.l2_bytes
        return large and varying == {levels[0].axis} and not any(each.reduced for each in access.indirects)

    has_rows = levels and levels[0].unit == 1 and len(levels) + len(kernel.reduced) > 1
    return tuple(filter(takes_rows, kernel.loads)) if has_rows else ()
