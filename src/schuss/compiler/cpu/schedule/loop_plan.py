"""Plans the loops of one canonical kernel: their order, their tiles, unrolling and prefetching.

y[i<8, j<64] = x[i, j] + 1    →    for n<512 by 32: y[n] = x[n] + 1    # one loop, of 4 vectors of 8
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import permutations

from schuss.compiler.cpu.cost_model import CpuCostModel
from schuss.compiler.cpu.schedule.caches.blocking import (
    block_for_caches,
    block_transposes,
    sum_blocks,
    with_partial_sums,
)
from schuss.compiler.cpu.schedule.caches.prefetching import gathered_rows, next_rows, prefetch_epilogue
from schuss.compiler.cpu.schedule.loop_nest import TRANSPOSED_TOGETHER, CanonicalKernel, LoopNest, TilingLevel
from schuss.compiler.cpu.schedule.register_tile import best_tile, lanes_of, weight
from schuss.compiler.cpu.schedule.sparse.loops import block_sparse_product
from schuss.compiler.cpu.schedule.sparse.tiles import sparse_factors
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div
from schuss.compiler.loopir.access import address, operands
from schuss.compiler.loopir.kernel import LOAD, Axis, Expr, Index, Kernel
from schuss.compiler.lowering.coalesce import coalesce


def plan_nest(canonical: CanonicalKernel, target: Target) -> LoopNest:
    if sparse_factors(canonical.kernel):
        return _sparse_nest(canonical, target)
    serial = list(canonical.serial)
    terms = sum_blocks(canonical.kernel, canonical.vector, target.costs)
    kept = serial + _kept_apart(canonical) + ([terms.axis] if terms else [])
    kernel, vector = coalesce(canonical.kernel, _pairs, canonical.vector, kept)
    lanes = canonical.lanes if vector in kernel.reduced else lanes_of(kernel, vector, target)
    tile, order = _tile(kernel, vector, serial, target), _loop_order(kernel, vector, serial)
    levels = [TilingLevel(axis, tile.get(axis, 1), lanes if axis is vector else 1) for axis in order]
    nest = LoopNest(kernel, vector, lanes, levels, dict(canonical.rows))
    gathered = gathered_rows(nest, target)
    nest = replace(nest, gathered=gathered, next_rows=next_rows(kernel, dict(canonical.moving)))
    if kernel.reduced and not kernel.segment:
        nest = _unrolled(nest, tile, canonical.accumulators, target.costs)
    if pair := operands(kernel, vector):
        nest = prefetch_epilogue(block_for_caches(nest, pair, terms, bool(serial), target), target)
    elif not (kernel.contraction or serial or gathered):
        nest = block_transposes(nest, target)
        if not kernel.reduced and canonical.starts:
            nest = prefetch_epilogue(nest, target)
    return with_partial_sums(nest, terms) if terms else nest


def _sparse_nest(canonical: CanonicalKernel, target: Target) -> LoopNest:
    kernel, vector = coalesce(canonical.kernel, _pairs, canonical.vector, kept=canonical.reduced)
    levels = [TilingLevel(axis, 1) for axis in _loop_order(kernel, vector, [])]
    nest = LoopNest(kernel, vector, lanes_of(kernel, vector, target), levels, dict(canonical.rows))
    return block_sparse_product(nest, target)


def _pairs(axes: tuple[Axis, ...]) -> Iterable[tuple[Axis, Axis]]:
    return permutations(axes, 2)


def _kept_apart(canonical: CanonicalKernel) -> list[Axis]:
    """Axes not to coalesce: a term's accumulator would then depend on strides that tile fusion changes."""
    padded = any(access.buffer.padded for access in canonical.kernel.accesses)
    return list(canonical.reduced) if canonical.accumulators > 1 and padded else []


def _tile(kernel: Kernel, vector: Axis | None, serial: list[Axis], target: Target) -> dict[Axis, int]:
    untiled, costs = list(serial), target.costs
    if (pair := operands(kernel, vector)) and pair[1].indices[0].factor(vector) != 1:
        untiled += pair[1].axes - {vector}  # it will be packed, with one panel for each tile
    repeated = kernel.inner_exprs if kernel.reduced else kernel.outer_exprs
    sums_fit = len(kernel.reductions) * TRANSPOSED_TOGETHER <= target.registers * 3 // 4
    if vector and not kernel.contraction and sums_fit and weight(repeated) <= costs.max_unrolled_instructions:
        # Where the vectors run across a load's rows, a tile takes a few elements of each row at once.
        indices = [address(expr.payload) for expr in repeated if expr.op is LOAD and vector in expr.axes]
        across = [index for index in indices if index.factor(vector) != 1]
        for axis in kernel.free:
            if axis not in serial + kernel.segment_axes and any(index.factor(axis) == 1 for index in across):
                columns = {vector: lanes_of(kernel, vector, target)} if vector in kernel.free else {}
                return columns | {axis: TRANSPOSED_TOGETHER}
    return best_tile(kernel, vector, target, untiled, {}).shape


def _loop_order(kernel: Kernel, vector: Axis | None, serial: list[Axis]) -> list[Axis]:
    def cost(factor: Expr) -> tuple[bool, int, int]:
        # Of two that are read as vectors, one with more axes has windows, which share their cache lines.
        return vector in factor.axes, -len(factor.axes), math.prod(axis.extent for axis in factor.axes)

    order = list(kernel.free)
    if kernel.contraction:
        # Stay on one part of the costlier operand while the other passes by.
        factors = kernel.reductions[0].args[0].args
        cheap, costly = sorted(factors, key=cost)
        order.sort(key=lambda axis: (axis is vector, axis not in costly.axes, axis not in cheap.axes))
    if serial:
        # Inside all the serial loops no element is written twice, so tiles cannot reorder a sum. Only a loop
        # that steps over all that they write may go outside them.
        written = [store.access.indices[0] for store in kernel.stores]
        reach = max(abs(index.factor(axis)) * axis.extent for index in written for axis in serial) or math.inf
        rest = [axis for axis in order if axis not in serial]
        outer = [a for a in rest if a is not vector and all(_clear_of(i, a, reach) for i in written)]
        order = outer + serial + [axis for axis in rest if axis not in outer]
    return order


def _clear_of(index: Index, axis: Axis, reach: float) -> bool:
    step = abs(index.factor(axis))
    return step >= reach and step > sum(abs(f) * (t.extent - 1) for t, f in index.terms if abs(f) < step)


def _unrolled(nest: LoopNest, tile: dict[Axis, int], accumulators: int, costs: CpuCostModel) -> LoopNest:
    def unit(axis: Axis) -> int:
        return nest.lanes if axis is nest.vector else 1

    kernel, last = nest.kernel, nest.kernel.reduced[-1]
    points = math.prod(ceil_div(min(most, axis.extent), unit(axis)) for axis, most in tile.items())
    steps = costs.max_unrolled_instructions // (weight(kernel.inner_exprs) + 1)
    room = max(1, (costs.max_unrolled_products if kernel.contraction else steps) // points)
    accumulators = max(1, min(accumulators, ceil_div(last.extent, unit(last)) // 2))
    unrolled = {}
    for axis in reversed(kernel.reduced):
        steps, multiple = ceil_div(axis.extent, unit(axis)), accumulators if axis is last else 1
        choices = range(multiple, max(min(room, costs.max_unrolled_steps), multiple) + 1, multiple)
        count = steps if steps <= room else max(choices, key=lambda n: (steps % n == 0, n))
        unrolled[axis] = count * unit(axis)
        room = max(1, room // steps)
    return replace(nest, unrolled=dict(reversed(unrolled.items())), accumulators=accumulators)
