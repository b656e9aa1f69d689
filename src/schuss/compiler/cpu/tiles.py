"""Chooses the block of results that a kernel keeps in registers, and estimates the cycles that it takes.

The same estimate guides the choice of layouts and of the threads' shares.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from schuss.compiler.boundaries import COSTS
from schuss.compiler.cpu.addresses import address, operands
from schuss.compiler.cpu.target import Target
from schuss.compiler.kernel import LOAD, Access, Axis, Expr, Kernel, Store, walk

BUSY_ACCUMULATORS = 8  # two multiply-adds start in each cycle, and each takes four
_MOST_UNROLLED = 96  # instructions in the inner loop of a kernel that is not a product
_LOADS_PER_CYCLE = 1.5
_VECTOR_TRAFFIC, _SCALAR_TRAFFIC, _LINE_TRAFFIC = 1 / 4, 1 / 24, 1 / 2
_CYCLES_PER_TILE = 12
_CYCLES_PER_HORIZONTAL_SUM = 3
_CYCLES_PER_PACKED_VECTOR = 2


class Tile(NamedTuple):
    shape: dict[Axis, int]  # the most elements along each free axis that has more than one
    cycles: float  # for the whole kernel


class _Step(NamedTuple):
    """One instruction, or a few, of a kernel's inner loop."""

    axes: frozenset[int]  # the free axes that it varies with, by position
    loads: int
    operations: int
    traffic: float = 0  # cycles: the further that loads reach beyond the nearest cache, the less they hide


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def even_pieces(units: int, most: int) -> list[tuple[int, int]]:
    """Cut `units` into the fewest pieces of at most `most`, of nearly one size: (size, how many)."""
    pieces = ceil_div(units, most)
    size, larger = divmod(units, pieces)
    return [(size + 1, larger), (size, pieces - larger)] if larger else [(size, pieces)]


def lanes_of(kernel: Kernel, vector: Axis | None, target: Target) -> int:
    """A short row gets a narrower vector, whose divisions and shuffles are quicker."""
    if vector is None:
        return 1
    double = any(expr.axes and expr.dtype == "float64" for expr in kernel.exprs)
    return min(target.lanes // (1 + double), max(4, 1 << (vector.extent - 1).bit_length()))


def weight(exprs: Sequence[Expr]) -> int:
    """Roughly the instructions for one point."""
    return sum(COSTS.get(expr.op, 1) for expr in exprs if expr.axes)


def inner_exprs(kernel: Kernel) -> list[Expr]:
    terms = [reduction.args[0] for reduction in kernel.reductions]
    return walk(terms + [store.value for store in kernel.inner_stores])


def outer_exprs(kernel: Kernel) -> list[Expr]:
    return walk((store.value for store in kernel.outer_stores), leaves=kernel.reductions)


def best_tile(
    kernel: Kernel,
    vector: Axis | None,
    target: Target,
    serial: Sequence[Axis] = (),
    shares: Mapping[Axis, int] = {},
) -> Tile:
    """Axes in `serial` are not tiled. `shares` shortens axes to what one thread has of them."""
    lanes = lanes_of(kernel, vector, target)
    units = {
        axis: ceil_div(shares.get(axis, axis.extent), lanes if axis is vector else 1)
        for axis in kernel.free + kernel.reduced
    }
    outputs = math.prod(units[axis] for axis in kernel.free)
    finish = weight(outer_exprs(kernel)) + _store_weight(kernel.outer_stores)
    if not kernel.reduced:
        shape = {vector: lanes * (4 if finish <= 12 else 2 if finish <= 48 else 1)} if vector else {}
        rows = outputs // units[vector] if vector else outputs
        return Tile(shape, outputs * finish / 2 + 2 * rows)

    # Later axes come first, to win ties: they lie closer together in memory.
    axes = sorted(
        (a for a in kernel.free[::-1] if a not in serial and units[a] > 1), key=lambda a: a is not vector
    )
    steps = tuple(_steps(kernel, vector, axes, target))
    length = math.prod(units[axis] for axis in kernel.reduced)
    counts, cycles = _search(
        steps, tuple(units[axis] for axis in axes), length, len(kernel.reductions), kernel.product, target
    )
    cycles *= outputs / math.prod(units[axis] for axis in axes)
    if vector in kernel.reduced:
        finish = finish // 2 + 2 * _CYCLES_PER_HORIZONTAL_SUM * len(kernel.reductions)
    if pair := operands(kernel, vector):
        cycles += _CYCLES_PER_PACKED_VECTOR * math.prod(units[axis] for axis in pair[1].axes)
    shape = {axes[at]: count * (lanes if axes[at] is vector else 1) for at, count in counts if count > 1}
    return Tile({vector: lanes} | shape if vector in kernel.free else shape, cycles + outputs * finish / 2)


def _store_weight(stores: list[Store]) -> int:
    return sum(2 + 2 * store.add for store in stores)


def _steps(kernel: Kernel, vector: Axis | None, axes: list[Axis], target: Target) -> Iterator[_Step]:
    def positions(own: Container[Axis]) -> frozenset[int]:
        return frozenset(at for at, axis in enumerate(axes) if axis in own)

    loads = [expr for expr in inner_exprs(kernel) if expr.op is LOAD and expr.axes]
    vector_traffic = min(_VECTOR_TRAFFIC, target.vector_bytes / 128)
    if kernel.product and vector in kernel.free and all(vector in load.axes for load in loads):
        vector_traffic *= 3  # a product in every lane: their operands no longer fit the nearest cache
    for load in loads:
        yield _Step(positions(load.axes), 1, 0, vector_traffic if vector in load.axes else _SCALAR_TRAFFIC)
        if not kernel.product:  # it streams from afar, which goes best along few rows at a time
            yield _Step(positions(load.axes - {vector}), 0, 0, _VECTOR_TRAFFIC)
        elif vector not in load.axes and (near := _near_axes(load.detail)).isdisjoint(kernel.reduced):
            yield _Step(positions(load.axes - near), 0, 0, _LINE_TRAFFIC)
    for expr in inner_exprs(kernel):
        if expr.op is not LOAD and expr.axes:
            yield _Step(positions(expr.axes), 0, COSTS.get(expr.op, 1))
    sums = 0 if kernel.product else len(kernel.reductions)  # a product's sum is part of its multiplication
    yield _Step(positions(axes), _store_weight(kernel.inner_stores), sums)


def _near_axes(access: Access) -> frozenset[Axis]:
    """Those along which it stays in a cache line for a while; all of them, until it has a layout."""
    if access.buffer.strides is None:
        return access.axes
    index = address(access)
    return frozenset(axis for axis in access.axes if abs(index.factor(axis)) <= 4)


@lru_cache(maxsize=4096)
def _search(
    steps: tuple[_Step, ...], units: tuple[int, ...], length: int, sums: int, product: bool, target: Target
) -> tuple[tuple[tuple[int, int], ...], float]:
    """The best counts along at most two axes, as (position, count), and the cycles that they take."""
    outputs = math.prod(units)
    units += (1, 1)  # so that there is always a pair
    latency = min(4.5, max(1, outputs / 2))  # few results are each summed in several parts
    best: tuple[tuple[tuple[int, int], ...], float] = ((), math.inf)
    for first, second in combinations(range(max(2, len(units) - 2)), 2):
        varies = [(first in step.axes, second in step.axes, step) for step in steps]
        for m, n in _fitting(varies, units[first], units[second], sums, product, target):
            pieces = [(a, b) for a in even_pieces(units[first], m) for b in even_pieces(units[second], n)]
            cycles = 0.0
            for (rows, times), (columns, repeats) in pieces:
                loads, operations, traffic = _totals(varies, rows, columns)
                step = max(operations / 2, loads / _LOADS_PER_CYCLE, latency) + traffic
                cycles += times * repeats * (length * step + _CYCLES_PER_TILE)
            cycles *= outputs / (units[first] * units[second])
            cycles *= 1 + len(pieces) / 200  # each further shape of tile is more code to compile
            cycles *= 1 + 0.03 * max(0, second - 1)  # an outer axis spreads a tile over more memory
            if cycles < best[1]:
                best = ((first, pieces[0][0][0]), (second, pieces[0][1][0])), cycles
    return best


_Varies = list[tuple[bool, bool, _Step]]


def _totals(varies: _Varies, rows: int, columns: int) -> tuple[int, int, float]:
    loads, operations, traffic = 0, 0, 0.0
    for with_rows, with_columns, step in varies:
        copies = (rows if with_rows else 1) * (columns if with_columns else 1)
        loads += copies * step.loads
        operations += copies * step.operations
        traffic += copies * step.traffic
    return loads, operations, traffic


def _fitting(
    varies: _Varies, rows: int, columns: int, sums: int, product: bool, target: Target
) -> Iterator[tuple[int, int]]:
    """The largest tiles that stay in registers."""

    def fits(m: int, n: int) -> bool:
        if not product:
            return m * n * sums <= BUSY_ACCUMULATORS and sum(_totals(varies, m, n)[:2]) <= _MOST_UNROLLED
        # One operand's values are held while the other's pass through one register.
        copies = [(m if i else 1) * (n if j else 1) for i, j, step in varies if step.loads]
        held = min((count if count < m * n else 1 for count in copies), default=0)
        return m * n <= target.registers * 3 // 4 and m * n + held + 1 <= target.registers

    yield 1, 1
    n = min(columns, target.registers)
    for m in range(1, min(rows, target.registers) + 1):
        while n and not fits(m, n):
            n -= 1
        if n:
            yield m, n
