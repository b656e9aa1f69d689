"""Plans the loops of a sparse product.

for each block of i:
    mask[block of k, i] = which h[i, k] are not zero
    for each tile's j: for each block of k:
        panel[k, j] = w[k, j];  unsafe = whether any of them is not finite
        for i in its block: one tile, over the k of mask[block of k, i], or over all if unsafe
"""

from dataclasses import replace

import numpy as np

from schuss.compiler.cpu.schedule.caches.blocking import with_partial_sums
from schuss.compiler.cpu.schedule.caches.packing import packed, scratch_array
from schuss.compiler.cpu.schedule.caches.prefetching import prefetch_epilogue, prefetch_next_block
from schuss.compiler.cpu.schedule.loop_nest import LoopNest, Masks, Packer, Panels, TilingLevel
from schuss.compiler.cpu.schedule.sparse.tiles import sparse_blocks, sparse_columns
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div, round_up
from schuss.compiler.loopir.access import operands
from schuss.compiler.loopir.kernel import Access, Axis, Kernel, Store, expression, load
from schuss.ir.primitives import OpKind, Primitive
from schuss.ir.storage import CACHE_LINE

MASK = np.dtype(np.uint64)

# Both give a mask with a bit for each step of a block, along the axis that is their payload.
NONZERO = Primitive("nonzero", OpKind.ELEMENTWISE, NotImplemented, NotImplemented)
ALL_UNLESS_FINITE = Primitive("all_unless_finite", OpKind.ELEMENTWISE, NotImplemented, NotImplemented)


def block_sparse_product(nest: LoopNest, target: Target) -> LoopNest:
    """`nest` has a level for each free axis, in their order, that takes one point at a time."""
    kernel, terms = nest.kernel, sparse_blocks(nest.kernel, target)
    if pair := operands(kernel, nest.vector):
        nest = _blocked(nest, *pair, terms, target)
    else:  # a partition of one column skips nothing, but has the same blocks
        nest = replace(nest, levels=nest.levels + terms)
    return with_partial_sums(replace(nest, unrolled=dict.fromkeys(kernel.reduced, 1)), terms[0])


def _blocked(
    nest: LoopNest, scalars: Access, vectors: Access, terms: list[TilingLevel], target: Target
) -> LoopNest:
    (*free, last), costs = nest.levels, target.costs
    rows = [level for level in free if level.axis not in vectors.axes]
    outer = [level for level in free if level.axis in scalars.axes & vectors.axes]
    outer += _row_blocks(rows, costs.sparse_rows)
    others = [level for level in free if level.axis in vectors.axes - scalars.axes]
    columns = sparse_columns(nest.kernel, last.axis, nest.lanes, target)
    panels = [*outer, *others, columns, *terms]
    nest = prefetch_epilogue(replace(nest, levels=[*panels, *rows, columns]), target)
    nest = replace(nest, prefetch_distance=(rows[-1].axis, costs.sparse_rows_ahead) if rows else None)
    nest = prefetch_next_block(nest, vectors, len(panels), target)
    nest = packed(nest, vectors, len(panels), len(nest.levels) - 1)

    panel, along, unsafe = nest.panels[-1].access, terms[-1].axis, scratch_array({}, MASK)
    check = LoopNest(_scan(ALL_UNLESS_FINITE, panel, unsafe, along), nest.vector, nest.lanes, [], {})
    nest = replace(nest, packers=(*nest.packers, Packer(len(panels), check, lasting=False)))
    nest, nonzero = _with_masks(nest, scalars, terms, rows, len(outer))
    nest = nest.with_scratch(len(panels), unsafe, MASK.itemsize)
    return replace(nest, masks=Masks(along, nonzero, unsafe))


def _row_blocks(rows: list[TilingLevel], most: int) -> list[TilingLevel]:
    """Levels that leave at most so many rows, whose partial sums then stay in the second-level cache."""
    blocks: list[TilingLevel] = []
    for axis, *_ in reversed(rows):
        if axis.extent > most:
            blocks.insert(0, TilingLevel(axis, most))
        most = max(1, most // axis.extent)
    return blocks


def _with_masks(
    nest: LoopNest, source: Access, terms: list[TilingLevel], rows: list[TilingLevel], depth: int
) -> tuple[LoopNest, Access]:
    """The loops that find them follow the source's memory, be that along the sum or across it."""
    (*others, block), index, lengths = terms, source.indices[0], nest.lengths(depth)
    loops, lines = [*others, *rows, block], {axis: lengths[axis] for axis, *_ in others + rows}
    vector = next((axis for axis in (block.axis, *lines) if index.factor(axis) == 1), block.axis)
    if vector is not block.axis:
        lines[vector] = round_up(lines.pop(vector), nest.lanes)
        across = TilingLevel(vector, max(nest.lanes, CACHE_LINE // source.buffer.dtype.itemsize), nest.lanes)
        loops = [*(level for level in loops if level.axis is not vector), across]
    masks = scratch_array(lines, MASK)
    size = round_up(masks.buffer.size * MASK.itemsize, CACHE_LINE) | CACHE_LINE
    writes, reads = (Panels(levels.index(block), masks, size) for levels in (loops, nest.levels))
    finder = LoopNest(
        _scan(NONZERO, source, masks, block.axis), vector, nest.lanes, loops, {}, panels=(writes,)
    )
    nest = replace(nest, packers=(*nest.packers, Packer(depth, finder, False)), panels=(*nest.panels, reads))
    return nest.with_scratch(depth, masks, ceil_div(block.axis.extent, block.most) * size), masks


def _scan(op: Primitive, source: Access, masks: Access, along: Axis) -> Kernel:
    return Kernel((), (), (Store(masks, expression(op, (load(source),), MASK, along)),))
