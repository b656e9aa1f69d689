"""Blocks a contraction for the caches, and packs its operands where that pays.

for i: for j:                           for each block of k: for each block of j:
    y[i, j] = Σ_k a[i, k] b[j, k]   →       panel[k, j] = b[j, k]    # stays in the second-level cache
                                            for i: for j in the block: y[i, j] += Σ_k a[i, k] panel[k, j]
"""

import math
from dataclasses import replace

from schuss.compiler.cpu.cost_model import CpuCostModel
from schuss.compiler.cpu.schedule.caches.packing import packed, scratch_array
from schuss.compiler.cpu.schedule.caches.prefetching import prefetch_next_block
from schuss.compiler.cpu.schedule.loop_nest import LoopNest, TilingLevel
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div, round_up
from schuss.compiler.loopir.kernel import Access, Axis, Index, Kernel, extents
from schuss.ir.storage import CACHE_LINE


def sum_blocks(kernel: Kernel, vector: Axis | None, costs: CpuCostModel) -> TilingLevel | None:
    """The blocks of a long contraction. Each is summed from zero, which also keeps rounding errors small.

    They set the order of the sum, so they follow from the reduced axes alone, which no partition changes.
    """
    if not kernel.contraction or vector in kernel.reduced:
        return None
    if math.prod(extents(kernel.reduced)) <= costs.max_whole_sum:
        return None
    axis, *inner = kernel.reduced
    fewest = ceil_div(axis.extent, max(1, costs.sum_block // math.prod(extents(inner))))
    count = next((n for n in range(fewest, fewest * 3 // 2 + 1) if axis.extent % n == 0), fewest)
    return TilingLevel(axis, ceil_div(axis.extent, count))


def with_partial_sums(nest: LoopNest, terms: TilingLevel) -> LoopNest:
    """Adds the level of `terms` innermost, if it is not there yet, and room for the sums of what it spans."""
    nest = nest if terms in nest.levels else replace(nest, levels=[*nest.levels, terms])
    depth, (total,) = nest.levels.index(terms), nest.kernel.reductions
    lengths = nest.lengths(depth)
    shape = {axis: lengths[axis] for axis in nest.kernel.free if axis is not nest.vector}
    if nest.vector:  # an odd number of vectors keeps the rows out of each other's cache sets
        shape[nest.vector] = (ceil_div(lengths[nest.vector], nest.lanes) | 1) * nest.lanes
    sums = scratch_array(shape, total.dtype)
    nest = nest.with_scratch(depth, sums, sums.buffer.size * total.dtype.itemsize)
    return replace(nest, partial_sums=sums)


def block_for_caches(
    nest: LoopNest, pair: tuple[Access, Access], terms: TilingLevel | None, ordered: bool, target: Target
) -> LoopNest:
    """`pair` are the operands read as scalars and as vectors. `ordered` tiles keep their rows unblocked."""
    scalars, vectors = pair
    kernel, (*levels, columns), costs = nest.kernel, nest.levels, target.costs
    first_row = max((n + 1 for n, level in enumerate(levels) if level.axis in vectors.axes), default=0)
    outer, rows = levels[:first_row], levels[first_row:]
    steps = {axis: axis.extent for axis in kernel.reduced} | ({terms.axis: terms.most} if terms else {})
    itemsize, length = vectors.buffer.dtype.itemsize, math.prod(steps.values())
    width = min(columns.most, round_up(columns.axis.extent, nest.lanes))
    panel_bytes, block_bytes = length * width * itemsize, target.l2_bytes // costs.blocks_in_l2

    block = TilingLevel(columns.axis, max(1, block_bytes // panel_bytes) * width, width)
    span = block._replace(most=block.most * (1 if ordered else ceil_div(costs.summed_columns, block.most)))
    revisited = columns.axis.extent > block.most
    step_bytes = abs(scalars.indices[0].factor(kernel.reduced[-1])) * itemsize
    far = step_bytes >= costs.far_stride and steps[kernel.reduced[-1]] * CACHE_LINE >= target.l1_bytes // 2
    repaid = step_bytes % costs.aliasing_stride == 0 or columns.axis.extent >= costs.min_row_uses * width
    packs_rows = far and repaid and not ordered and _is_transposed_matrix(scalars, outer, rows)
    streams = not ordered and _streams_rows(pair, outer, rows, target)
    if streams:
        ((axis, most, _),) = rows
        tiles = max(1, block_bytes * axis.extent // (scalars.bytes * most))
        outer.insert(0, TilingLevel(axis, tiles * most, most))
    elif rows and not ordered and (revisited or terms or packs_rows):
        sums = min(span.most, columns.axis.extent) if terms else 0
        tile_bytes = (length + sums) * itemsize * rows[0].most * math.prod(extents(a for a, *_ in rows[1:]))
        tiles = max(costs.min_row_block_tiles, costs.max_row_block_bytes // tile_bytes)
        if packs_rows and not revisited:  # the copy is read only once, so it must not leave the cache
            tiles = max(1, block_bytes // tile_bytes)
        if tiles * rows[0].most < rows[0].axis.extent:
            outer.append(TilingLevel(rows[0].axis, tiles * rows[0].most, rows[0].most))
    blocks = [span, terms, block] if terms else [block]
    nest, depth = replace(nest, levels=[*outer, *blocks, *rows, columns]), len(outer) + len(blocks)
    if streams:
        nest = prefetch_next_block(nest, scalars, 1, target)
    if packs_rows:
        nest = packed(nest, scalars, depth - 1, depth)
    elif far:
        nest = replace(nest, far_rows=scalars)

    index = vectors.indices[0]
    spread = length * min(abs(index.factor(axis)) for axis in kernel.reduced) * itemsize
    uses = math.prod(ceil_div(level.axis.extent, level.most) for level in rows)
    scattered = uses >= costs.min_panel_uses and spread > max(target.l1_bytes, 1.5 * panel_bytes)
    if _has_one_panel_a_tile(vectors, outer) and (scattered or index.factor(columns.axis) != 1):
        return packed(nest, vectors, depth, len(nest.levels) - 1)
    if outer and uses < costs.min_panel_uses and vectors.buffer.size * itemsize > target.l2_bytes:
        # A large image's rows, one for each channel and tap, are more streams than the processor follows.
        distance = index.factor(outer[-1].axis) * outer[-1].most * itemsize
        nest = replace(nest, far_vectors=(vectors, max(distance, costs.min_bytes_ahead)))
    return nest


def _streams_rows(
    pair: tuple[Access, Access], outer: list[TilingLevel], rows: list[TilingLevel], target: Target
) -> bool:
    """Whether many long rows, which may come from main memory, meet a few panels that are already packed."""
    scalars, vectors = pair
    is_packed = len(outer) == len(rows) == 1 and outer[0].axis not in scalars.axes
    is_plain = all(math.prod(extents(each.axes)) == each.elements for each in pair)
    return (
        is_packed
        and is_plain
        and 2 * scalars.bytes > target.l2_bytes
        and vectors.bytes <= 4 * target.l2_bytes
    )


def _has_one_panel_a_tile(operand: Access, outer: list[TilingLevel]) -> bool:
    return all(level.most == 1 for level in outer if level.axis in operand.axes)


def _is_transposed_matrix(scalars: Access, outer: list[TilingLevel], rows: list[TilingLevel]) -> bool:
    """Whether the tiles' rows are adjacent in memory, as in the gradient of a weight."""
    adjacent = len(rows) == 1 and rows[0].most > 1 and scalars.indices[0].factor(rows[0].axis) == 1
    return adjacent and _has_one_panel_a_tile(scalars, outer)


def block_transposes(nest: LoopNest, target: Target) -> LoopNest:
    """Where vectors run across a large array's rows, uses each line up before it leaves the cache.

    for i: for j: y[i, j] = x[j, i]    →    for each block of i: for j: for i in the block: y[i, j] = x[j, i]
    """
    vector = next((level for level in nest.levels if level.axis is nest.vector), None)
    for access in nest.kernel.accesses:
        index, itemsize = access.indices[0], access.buffer.dtype.itemsize
        is_small = access.buffer.size * itemsize <= target.l2_bytes // target.costs.blocks_in_l2
        if vector is None or is_small or abs(index.factor(vector.axis)) * itemsize < CACHE_LINE:
            continue
        along = {*Index(tuple(term for term in index.terms if abs(term[1]) * itemsize < CACHE_LINE)).axes}
        if not along.isdisjoint(nest.kernel.reduced):
            along.update(nest.kernel.segment_axes)
        if inner := [level for level in nest.levels if level.axis in along and level is not vector]:
            size = target.costs.transposed_block
            blocks = {level: TilingLevel(level.axis, size, level.most) for level in inner}
            blocks[vector] = vector._replace(most=nest.lanes)  # more rows at once would evict each other
            return replace(nest, levels=[*(blocks.get(level, level) for level in nest.levels), *inner])
    return nest
