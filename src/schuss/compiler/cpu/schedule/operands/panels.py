"""Has a product read fixed weights from panels, each of which holds what one register tile reads, in order.

y[i, j<96] = Σ_k x[i, k] w[k, j]    →    setup: u[n, k, j<32] = w[k, 32n + j]
                                         y[i, 32n + j] = Σ_k x[i, k] u[n, k, j]
"""

import math
from collections.abc import Callable

from schuss.compiler.cpu.schedule.layout import Vectorised
from schuss.compiler.cpu.schedule.register_tile import best_tile
from schuss.compiler.cpu.schedule.sparse.tiles import is_sparse
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import round_up
from schuss.compiler.loopir.access import operands, write_conflict
from schuss.compiler.loopir.kernel import Access, Axis, Buffer, Index, Kernel, Store, extents, load
from schuss.compiler.loopir.view_indexing import dense_strides


def in_panels(
    vectorised: Vectorised, is_fixed: Callable[[Access], bool], target: Target
) -> tuple[list[Vectorised], list[Kernel]]:
    """The kernels that take its place, and those that fill their panels."""
    kernel, vector = vectorised
    pair = operands(kernel, vector)
    if vector is None or pair is None or not is_fixed(pair[1]) or write_conflict(kernel, vector).serial:
        return [vectorised], []
    if is_sparse(kernel, vector):  # it packs a block at a time anyway
        return [vectorised], []
    width = best_tile(kernel, vector, target, [], {}).shape[vector]
    elements = math.prod(extents(pair[1].axes))
    has_windows = elements > math.prod(pair[1].buffer.shape)
    if has_windows or width >= vector.extent or pair[1].bytes <= target.l1_bytes:
        return [vectorised], []
    whole, rest = divmod(vector.extent, width)
    if 0 < rest <= target.lanes:  # a tile of one vector would wait for its loads
        whole, rest = whole - 1, rest + width
    pieces = (0, whole, width), (whole * width, 1, rest)
    parts = [_packed(kernel, vector, *piece, target) for piece in pieces if piece[1] and piece[2]]
    return [part for part, _ in parts], [packer for _, packer in parts]


def _packed(
    kernel: Kernel, vector: Axis, start: int, count: int, width: int, target: Target
) -> tuple[Vectorised, Kernel]:
    """For `count` panels of `width` columns, from `start` on."""
    panel, column = Axis(count), Axis(width)
    kernel = kernel.rewritten({vector: Index.sum([(Index.of(panel), width), (Index.of(column), 1)], start)})
    (old,) = (factor for factor in kernel.reductions[0].args[0].args if column in factor.axes)
    outer = [axis for axis in kernel.free + kernel.reduced if axis in old.axes and axis is not column]
    axes, rows = (*outer, column), (*extents(outer), round_up(width, target.lanes))
    panels = Buffer(extents(axes), old.dtype, None, dense_strides(rows), padded=True, size=math.prod(rows))
    new = Access(panels, tuple(map(Index.of, axes)))
    return Vectorised(kernel.rewritten(exprs={old: load(new)}), column), Kernel(axes, (), (Store(new, old),))
