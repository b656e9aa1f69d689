"""Searches for the register tile with the fewest cycles, given the inner loop's instructions as numbers."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from schuss.compiler.cpu.cost_model import CpuCostModel
from schuss.compiler.cpu.target import Target

Sizes = tuple[tuple[int, int], ...]  # lengths, each with its count

_ROUNDING = 1e-12  # of tiles that only rounding tells apart, the first wins


class Instruction(NamedTuple):
    """One instruction, or a few. A tile repeats it along the axes that it varies with."""

    axes: frozenset[int]
    loads: int = 0
    operations: int = 0
    traffic: float = 0  # cycles: the further that loads reach beyond the nearest cache, the less they hide


class InnerLoop(NamedTuple):
    instructions: tuple[Instruction, ...]
    length: int  # in steps
    sums: int  # for each point
    contraction: bool


@lru_cache(maxsize=4096)
def even_sizes(units: int, most: int) -> Sizes:
    """Cuts `units` into the fewest nearly equal lengths of at most `most`."""
    count = math.ceil(units / most)
    size, larger = divmod(units, count)
    return ((size + 1, larger), (size, count - larger)) if larger else ((size, count),)


@lru_cache(maxsize=4096)
def search(loop: InnerLoop, units: tuple[int, ...], target: Target) -> tuple[dict[int, int], float]:
    """The best tile's counts, and the cycles in all. `units` are rows or vectors, innermost first."""
    units += (1,) * (2 - len(units))
    results, costs = math.prod(units), target.costs
    latency = min(costs.latency, max(1, results / 2))  # few results get several accumulators
    best: tuple[dict[int, int], float] = {}, math.inf
    for first, second in combinations(range(len(units)), 2):
        plane = _Plane(loop, first, second)
        for rows, columns in _cuts(plane, units[first], units[second], target):
            cycles = 0.0
            for m, times in rows:
                for n, repeats in columns:
                    cycles += times * repeats * plane.cycles(m, n, latency, costs)
            cycles *= results / (units[first] * units[second])
            cycles *= (1 + costs.tile_shape * len(rows) * len(columns)) * (
                1 + costs.tile_spread * (second - 1)
            )
            if cycles < best[1] * (1 - _ROUNDING):
                best = {first: rows[0][0], second: columns[0][0]}, cycles
    return best


class _Plane:
    """The inner loop for tiles of m by n along two of the axes. An instruction then has 1, m, n or m * n
    copies, so the instructions are added up in those four kinds.
    """

    def __init__(self, loop: InnerLoop, first: int, second: int) -> None:
        self.loop = loop
        self.loads, self.operations, self.traffic = [0] * 4, [0] * 4, [0.0] * 4
        self.operands = []  # the kind of each load
        for axes, loads, operations, traffic in loop.instructions:
            kind = (first in axes) + 2 * (second in axes)
            self.loads[kind] += loads
            self.operations[kind] += operations
            self.traffic[kind] += traffic
            if loads:
                self.operands.append(kind)

    def cycles(self, m: int, n: int, latency: float, costs: CpuCostModel) -> float:
        busiest = max(
            _total(self.operations, m, n) / costs.operations_per_cycle,
            _total(self.loads, m, n) / costs.loads_per_cycle,
            latency,
        )
        return self.loop.length * (busiest + _total(self.traffic, m, n)) + costs.tile_start

    def most_points(self, target: Target) -> int:
        if self.loop.contraction:
            return target.registers * 3 // 4
        return target.costs.busy_accumulators // self.loop.sums if self.loop.sums else target.registers**2

    def fits(self, m: int, n: int, target: Target) -> bool:
        if not self.loop.contraction:
            instructions = _total(self.loads, m, n) + _total(self.operations, m, n)
            return instructions <= target.costs.max_tile_instructions
        # One operand's values are held while the other's pass through one register.
        copies = 1, m if n > 1 else 1, n if m > 1 else 1, 1
        return m * n + min(map(copies.__getitem__, self.operands), default=0) + 1 <= target.registers


def _total(by_kind: Sequence[float], m: int, n: int) -> float:
    return by_kind[0] + by_kind[1] * m + (by_kind[2] + by_kind[3] * m) * n


def _cuts(plane: _Plane, rows: int, columns: int, target: Target) -> Iterator[tuple[Sizes, Sizes]]:
    """For each count along the first axis, the most along the second that stay in registers."""
    cut = even_sizes(rows, 1), even_sizes(columns, 1)
    yield cut
    n, most = min(columns, target.registers), plane.most_points(target)
    for m in range(1, min(rows, target.registers) + 1):
        n = min(n, most // m)
        while n and not plane.fits(m, n, target):
            n -= 1
        if not n:
            return
        if cut != (cut := (even_sizes(rows, m), even_sizes(columns, n))):
            yield cut
