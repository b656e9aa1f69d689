"""Packing: a contraction copies a block of an operand into panels, each in the order that one tile reads it.

for j: Σ_k a[i, k] b[j, k]    →    panel[k, j] = b[j, k];  for j: Σ_k a[i, k] panel[k, j]
"""

import math
from dataclasses import replace

from schuss.compiler.cpu.schedule.loop_nest import TRANSPOSED_TOGETHER, LoopNest, Packer, Panels, TilingLevel
from schuss.compiler.intmath import ceil_div, round_up
from schuss.compiler.loopir.kernel import Access, Axis, Buffer, Index, Kernel, Store, expression, load
from schuss.compiler.loopir.view_indexing import dense_strides
from schuss.ir.primitives import DType
from schuss.ir.storage import CACHE_LINE

_ROWS_TOGETHER = 8  # that are copied side by side: few enough for one set of the nearest cache


def scratch_array(lengths: dict[Axis, int], dtype: DType) -> Access:
    shape = tuple(lengths.values())
    buffer = Buffer((math.prod(shape),), dtype, strides=(1,), padded=True, size=math.prod(shape))
    index = Index.sum(zip(map(Index.of, lengths), dense_strides(shape), strict=True))
    return Access(buffer, (index,), flat=True)


def packed(nest: LoopNest, source: Access, depth: int, tiles: int) -> LoopNest:
    """The nest, reading a copy that is made before the loop at `depth`. That at `tiles` takes its panels."""
    kernel, across, lengths = nest.kernel, nest.levels[tiles], nest.lengths(depth)
    width = min(across.most, round_up(across.axis.extent, across.unit))
    shape = {axis: lengths[axis] for axis in kernel.reduced} | {across.axis: width}
    panel = scratch_array(shape, source.buffer.dtype)
    lanes = min(nest.lanes, 1 << (width - 1).bit_length())
    # A row's last vector may reach into the next row, which is written later, or past the panel's end.
    size = round_up((panel.buffer.size + -width % lanes) * panel.buffer.dtype.itemsize, CACHE_LINE)
    count = ceil_div(lengths[across.axis], width)
    levels = _copy_loops(source, kernel.reduced, across, lanes, count)
    copy = LoopNest(
        Kernel(tuple(shape), (), (Store(panel, load(source)),)),
        across.axis,
        lanes,
        levels,
        rows={panel.buffer: width},
        panels=(Panels(levels.index(across), panel, size),),
    )
    is_all = all(lengths[axis] >= axis.extent for axis in shape)
    lasting = depth <= 1 and is_all and source.axes <= {*shape} and not source.indirects

    (total,) = kernel.reductions
    (term,) = total.args
    factors = list(term.args)
    factors[factors.index(load(source))] = load(panel)
    term = expression(term.op, tuple(factors), term.dtype, term.payload)
    return replace(
        nest,
        kernel=kernel.rewritten(exprs={total: expression(total.op, (term,), total.dtype, total.payload)}),
        packers=(*nest.packers, Packer(depth, copy, lasting)),
        panels=(*nest.panels, Panels(tiles, panel, size)),
    ).with_scratch(depth, panel, count * size)


def _copy_loops(
    source: Access, reduced: tuple[Axis, ...], across: TilingLevel, lanes: int, panels: int
) -> list[TilingLevel]:
    """They follow a few of the source's rows at a time, from end to end."""
    index = source.indices[0]
    if index.factor(across.axis) == 1:
        *outer, last = (TilingLevel(axis, 1) for axis in reduced)
        group = [TilingLevel(last.axis, _ROWS_TOGETHER, _ROWS_TOGETHER)] if panels > 1 else []
        return [*outer, *group, across, last]

    def level(axis: Axis) -> TilingLevel:
        count = TRANSPOSED_TOGETHER if index.factor(axis) == 1 else 1
        return TilingLevel(axis, count, count)

    steps = map(level, sorted(reduced, key=lambda axis: -abs(index.factor(axis))))
    return [across, TilingLevel(across.axis, lanes, lanes), *steps]
