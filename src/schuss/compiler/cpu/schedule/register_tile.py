"""Chooses the register tile, the results that a kernel computes together, and estimates the kernel's cycles.
Layouts and partitions are chosen by the same estimate. With 16 registers of 8 lanes:

    y[i<96, j<96] = Σ_k a[i, k] b[k, j]    →    tiles of 6 rows by 2 vectors: 12 sums, 2 of b, 1 of a
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from schuss.compiler.cost_model import SHARED_COSTS
from schuss.compiler.cpu.schedule.sparse.tiles import is_sparse, sparse_cycles
from schuss.compiler.cpu.schedule.tile_search import InnerLoop, Instruction, search
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div
from schuss.compiler.loopir.access import address, operands
from schuss.compiler.loopir.kernel import LOAD, Access, Axis, Expr, Kernel, Store, copies, extents


class RegisterTile(NamedTuple):
    shape: dict[Axis, int]  # the most elements along each free axis that has more than one
    cycles: float  # for the whole kernel


def lanes_of(kernel: Kernel, vector: Axis | None, target: Target) -> int:
    """The kernel's vector width. A short row gets a narrower one, which divides and shuffles faster."""
    if vector is None:
        return 1
    return min(target.lanes // (1 + kernel.has_doubles), max(4, 1 << (vector.extent - 1).bit_length()))


def weight(exprs: Sequence[Expr]) -> int:
    """Roughly the instructions for one point."""
    return sum([SHARED_COSTS.of(expr.op) * copies(expr.axes) for expr in exprs if expr.axes])


def inner_exprs(kernel: Kernel) -> list[Expr]:
    return kernel.inner_exprs


def outer_exprs(kernel: Kernel) -> list[Expr]:
    return kernel.outer_exprs


def best_tile(
    kernel: Kernel, vector: Axis | None, target: Target, serial: Sequence[Axis], sizes: dict[Axis, int]
) -> RegisterTile:
    """Axes in `serial` are not tiled. `sizes` shortens axes to one thread's partition."""
    lanes, costs = lanes_of(kernel, vector, target), target.costs
    widths = {axis: lanes if axis is vector else 1 for axis in kernel.free + kernel.reduced}
    units = {axis: ceil_div(sizes.get(axis, axis.extent), width) for axis, width in widths.items()}
    outputs = math.prod(units[axis] for axis in kernel.free)
    epilogue = _epilogue_weight(kernel)
    if not kernel.reduced:
        vectors = 4 if epilogue <= costs.max_unrolled_by_4 else 1 + (epilogue <= costs.max_unrolled_by_2)
        rows = outputs // units[vector] if vector else outputs
        return RegisterTile({vector: lanes * vectors} if vector else {}, outputs * epilogue / 2 + 2 * rows)

    if vector and is_sparse(kernel, vector):
        # Its tiles are short enough for half of the epilogue to overlap with the next one.
        return RegisterTile({}, sparse_cycles(kernel, vector, units, target) + outputs * epilogue / 4)

    untiled = [*serial, *kernel.segment_axes]
    axes = [axis for axis in reversed(kernel.free) if axis not in untiled and units[axis] > 1]
    axes.sort(key=lambda axis: axis is not vector)
    instructions = tuple(_instructions(kernel, vector, axes, target))
    length = ceil_div(
        math.prod(units[axis] for axis in kernel.reduced), math.prod(extents(kernel.segment_axes))
    )
    loop = InnerLoop(instructions, length, len(kernel.reductions), kernel.contraction)
    counts, cycles = search(loop, tuple(units[axis] for axis in axes), target)
    cycles *= outputs / math.prod(units[axis] for axis in axes)
    if vector in kernel.reduced:
        epilogue = epilogue // 2 + 2 * costs.horizontal_sum * len(kernel.reductions)
    if pair := operands(kernel, vector):
        cycles += costs.packed_vector * math.prod(units[axis] for axis in pair[1].axes)
    shape = {vector: lanes} if vector in kernel.free else {}
    shape |= {axes[at]: count * widths[axes[at]] for at, count in counts.items() if count > 1}
    return RegisterTile(shape, cycles + outputs * epilogue / 2)


@lru_cache(maxsize=1)  # a kernel's candidates are priced one after another
def _epilogue_weight(kernel: Kernel) -> int:
    return weight(kernel.outer_exprs) + _store_weight(kernel.outer_stores)


def _store_weight(stores: list[Store]) -> int:
    return sum((2 + 2 * bool(store.combine)) * copies(store.access.axes) for store in stores)


def _instructions(
    kernel: Kernel, vector: Axis | None, axes: list[Axis], target: Target
) -> Iterator[Instruction]:
    def positions(own: Container[Axis]) -> frozenset[int]:
        return frozenset([at for at, axis in enumerate(axes) if axis in own])

    varying = [expr for expr in kernel.inner_exprs if expr.axes]
    loads = [expr for expr in varying if expr.op is LOAD]
    vector_traffic = min(target.costs.vector_traffic, target.vector_bytes / 128)
    if kernel.contraction and vector in kernel.free and all(vector in load.axes for load in loads):
        vector_traffic *= 3  # a product in every lane: their operands no longer fit the nearest cache
    elif kernel.contraction and vector in kernel.reduced and vector.extent >= target.l1_bytes // 32:
        vector_traffic *= 3  # long dot products: nor do the eight or so rows that a tile reads
    for load in loads:
        traffic = vector_traffic if vector in load.axes else target.costs.scalar_traffic
        yield Instruction(positions(load.axes), 1, traffic=traffic)
        if not kernel.contraction:  # it streams from afar, which goes best along few rows at a time
            yield Instruction(positions(load.axes - {vector}), traffic=target.costs.vector_traffic)
        elif vector not in load.axes and (near := _near_axes(load.payload)).isdisjoint(kernel.reduced):
            yield Instruction(positions(load.axes - near), traffic=target.costs.line_traffic)
    operations: dict[frozenset[Axis], int] = defaultdict(int)
    for expr in varying:
        if expr.op is not LOAD:
            operations[expr.axes] += SHARED_COSTS.of(expr.op)
    yield from (Instruction(positions(own), operations=count) for own, count in operations.items())
    sums = 0 if kernel.contraction else len(kernel.reductions)  # a multiply-add includes the sum
    yield Instruction(positions(axes), _store_weight(kernel.inner_stores), sums)


def _near_axes(access: Access) -> frozenset[Axis]:
    """The axes along which it stays in a cache line for a while; all of them, until it has a layout."""
    if access.buffer.strides is None:
        return access.axes
    index = address(access)
    return frozenset(axis for axis in access.axes if abs(index.factor(axis)) <= 4)
