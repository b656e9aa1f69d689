"""The tiles and blocks of a sparse product, and the cycles that they take."""

import math

from schuss.compiler.cpu.schedule.loop_nest import TilingLevel
from schuss.compiler.cpu.schedule.tile_search import even_sizes
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div
from schuss.compiler.loopir.kernel import Axis, Expr, Kernel
from schuss.ir import primitives as p
from schuss.ir.storage import CACHE_LINE

MASK_BITS = 64


def product_term(kernel: Kernel) -> Expr | None:
    """Its payload lists the positions of the sparse factors, if there are any."""
    term = kernel.reductions[0].args[0] if kernel.contraction else None
    return term if term and term.op is p.MUL and term.dtype.kind == "f" else None


def sparse_factors(kernel: Kernel) -> list[Expr]:
    return [term.args[n] for n in term.payload or ()] if (term := product_term(kernel)) else []


def is_sparse(kernel: Kernel, vector: Axis | None) -> bool:
    """Whether it skips zeros if its vectors run along this axis."""
    return vector in kernel.free and any(vector not in factor.axes for factor in sparse_factors(kernel))


def sparse_blocks(kernel: Kernel, target: Target) -> list[TilingLevel]:
    """Each is summed from zero. The last level cuts the axis that masks run along."""
    along = max(reversed(kernel.reduced), key=lambda axis: axis.extent)
    row_bytes = target.costs.busy_accumulators * target.vector_bytes
    most = max(2, min(MASK_BITS, int(target.l1_bytes * target.costs.sparse_panel_share) // row_bytes))
    others = [TilingLevel(axis, 1) for axis in kernel.reduced if axis is not along]
    return [*others, TilingLevel(along, ceil_div(along.extent, ceil_div(along.extent, most)))]


def sparse_columns(kernel: Kernel, vector: Axis, lanes: int, target: Target) -> TilingLevel:
    """Tiles as wide as the registers and the nearest cache allow, in whole cache lines."""
    panel_bytes = sparse_blocks(kernel, target)[-1].most * target.vector_bytes  # for each vector of a tile
    most = min(
        target.registers * 3 // 4, int(target.l1_bytes * target.costs.sparse_panel_share) // panel_bytes
    )
    line = max(1, CACHE_LINE // target.vector_bytes)
    return TilingLevel(vector, max(1, most // line) * line * lanes, line * lanes)


def sparse_cycles(kernel: Kernel, vector: Axis, units: dict[Axis, int], target: Target) -> float:
    """Without the epilogue. `units` counts each axis's rows or vectors."""
    costs, (_, most, line) = target.costs, sparse_columns(kernel, vector, 1, target)
    steps = costs.density * math.prod(units[axis] for axis in kernel.reduced)
    blocks = math.prod(ceil_div(axis.extent, length) for axis, length, _ in sparse_blocks(kernel, target))
    cycles = 0.0
    for lines, tiles in even_sizes(ceil_div(units[vector], line), most // line):
        size = min(lines * line, units[vector])
        step = max(size / costs.operations_per_cycle, (size + 1) / costs.peak_loads_per_cycle, costs.latency)
        cycles += tiles * (steps * step + blocks * (costs.sparse_tile_start + 2 * size))
    cycles *= math.prod(units[axis] for axis in kernel.free if axis is not vector)
    for factor in kernel.reductions[0].args[0].args:
        price = costs.checked_vector if vector in factor.axes else costs.masked_vector / target.lanes
        cycles += price * math.prod(units[axis] for axis in factor.axes)
    return cycles
