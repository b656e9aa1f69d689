"""Blocks a contraction for the caches, and packs the operand that it reads as vectors where that pays.

for i: for j:                           for each block of j:
    y[i, j] = Σ_k a[i, k] b[j, k]   →       panel[k, j] = b[j, k]    # stays in the second-level cache
                                            for i: for j in the block: y[i, j] = Σ_k a[i, k] panel[k, j]
"""

import math
from dataclasses import replace

from schuss.compiler.cpu.schedule.loop_nest import TRANSPOSED_TOGETHER, LoopNest, Packer, Panels, TilingLevel
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div, round_up
from schuss.compiler.loopir.kernel import Access, Axis, Buffer, Index, Kernel, Store, expression, load
from schuss.compiler.loopir.view_indexing import dense_strides
from schuss.ir.storage import CACHE_LINE


def block_for_caches(nest: LoopNest, pair: tuple[Access, Access], ordered: bool, target: Target) -> LoopNest:
    """`pair` are the operands read as scalars and as vectors. `ordered` tiles keep their rows unblocked."""
    scalars, vectors = pair
    kernel, (*levels, columns), costs = nest.kernel, nest.levels, target.costs
    first_row = max((n + 1 for n, level in enumerate(levels) if level.axis in vectors.axes), default=0)
    outer, rows = levels[:first_row], levels[first_row:]
    itemsize, length = vectors.buffer.dtype.itemsize, math.prod(axis.extent for axis in kernel.reduced)
    width = min(columns.most, round_up(columns.axis.extent, nest.lanes))
    panel_bytes = length * width * itemsize

    block_bytes = target.l2_bytes // costs.blocks_in_l2
    block = TilingLevel(columns.axis, max(1, block_bytes // panel_bytes) * width, width)
    row_bytes = length * itemsize * math.prod(level.axis.extent for level in rows[1:])
    revisited = rows and not ordered and columns.axis.extent > block.most
    if revisited and rows[0].axis.extent * row_bytes > costs.max_row_block_bytes:
        tiles = max(costs.min_row_block_tiles, costs.max_row_block_bytes // (row_bytes * rows[0].most))
        outer.append(TilingLevel(rows[0].axis, tiles * rows[0].most, rows[0].most))
    step_bytes = abs(scalars.indices[0].factor(kernel.reduced[-1])) * itemsize
    far = step_bytes >= costs.far_stride and kernel.reduced[-1].extent * CACHE_LINE >= costs.l1_bytes // 2
    nest = replace(nest, levels=[*outer, block, *rows, columns], far_rows=scalars if far else None)

    index = vectors.indices[0]
    spread = length * min(abs(index.factor(axis)) for axis in kernel.reduced) * itemsize
    uses = math.prod(ceil_div(level.axis.extent, level.most) for level in rows)
    scattered = uses >= costs.min_panel_uses and spread > max(costs.l1_bytes, 1.5 * panel_bytes)
    one_panel_a_tile = all(level.most == 1 for level in outer if level.axis in vectors.axes)
    if one_panel_a_tile and (scattered or index.factor(columns.axis) != 1):
        panels = ceil_div(min(block.most, columns.axis.extent), width)
        return _packed(nest, pair, len(outer) + 1, width, panels)
    if outer and uses < costs.min_panel_uses and vectors.buffer.size * itemsize > target.l2_bytes:
        # A large image's rows, one for each channel and tap, are more streams than the processor follows.
        distance = index.factor(outer[-1].axis) * outer[-1].most * itemsize
        nest = replace(nest, far_vectors=(vectors, max(distance, costs.min_bytes_ahead)))
    return nest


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


def _packed(nest: LoopNest, pair: tuple[Access, Access], depth: int, width: int, panels: int) -> LoopNest:
    """The nest, reading a packed copy. A panel holds what one tile reads, in the order of reading."""
    (scalars, vectors), kernel, columns = pair, nest.kernel, nest.levels[-1]
    source, axes = vectors.indices[0], (*kernel.reduced, columns.axis)
    shape = (*(axis.extent for axis in kernel.reduced), width)
    panel = Buffer((math.prod(shape),), vectors.buffer.dtype, strides=(1,), padded=True)
    index = Index.sum(zip(map(Index.of, axes), dense_strides(shape), strict=True))
    packed = Access(panel, (index,), flat=True)
    panel_bytes = math.prod(shape) * panel.dtype.itemsize

    def level(axis: Axis) -> TilingLevel:
        count = TRANSPOSED_TOGETHER if source.factor(axis) == 1 else 1
        return TilingLevel(axis, count, count)

    (total,) = kernel.reductions
    term = expression(total.args[0].op, (load(scalars), load(packed)), total.dtype, total.args[0].payload)
    copy = LoopNest(
        Kernel(axes, (), (Store(packed, load(vectors)),)),
        nest.vector,
        nest.lanes,
        [columns, *map(level, sorted(kernel.reduced, key=lambda axis: -abs(source.factor(axis))))],
        rows={panel: width},
        panels=Panels(0, packed, panel_bytes),
    )
    lasting = depth == 1 and panels * width >= columns.axis.extent and not vectors.indirects
    return replace(
        nest,
        kernel=kernel.rewritten(exprs={total: expression(total.op, (term,), total.dtype, total.payload)}),
        packer=Packer(depth, copy, lasting),
        panels=Panels(len(nest.levels) - 1, packed, panel_bytes),
        scratch_bytes=panels * panel_bytes,
    )
