"""Searches for the register tile with the fewest cycles, given the inner loop's instructions as numbers."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations, product
from typing import NamedTuple

from schuss.compiler.cpu.cost_model import CpuCostModel
from schuss.compiler.cpu.target import Target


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


def even_sizes(units: int, most: int) -> list[tuple[int, int]]:
    """Cuts `units` into the fewest nearly equal lengths of at most `most`, each with its count."""
    count = math.ceil(units / most)
    size, larger = divmod(units, count)
    return [(size + 1, larger), (size, count - larger)] if larger else [(size, count)]


@lru_cache(maxsize=4096)
def search(loop: InnerLoop, units: tuple[int, ...], target: Target) -> tuple[dict[int, int], float]:
    """The best tile's counts, and the cycles in all. `units` are rows or vectors, innermost first."""
    units += (1,) * (2 - len(units))
    results, costs = math.prod(units), target.costs
    latency = min(costs.latency, max(1, results / 2))  # few results get several accumulators
    best: tuple[dict[int, int], float] = {}, math.inf
    for axes in combinations(range(len(units)), 2):
        for most in _largest_tiles(loop, axes, units, target):
            shapes = list(product(*(even_sizes(units[axis], most[axis]) for axis in axes)))
            tiles = [({axes[0]: m, axes[1]: n}, times * repeats) for (m, times), (n, repeats) in shapes]
            cycles = sum(count * _cycles(loop, tile, latency, costs) for tile, count in tiles)
            cycles *= results / (units[axes[0]] * units[axes[1]])
            cycles *= (1 + costs.tile_shape * len(tiles)) * (1 + costs.tile_spread * (axes[1] - 1))
            if cycles < best[1]:
                best = tiles[0][0], cycles
    return best


def _copies(instruction: Instruction, tile: dict[int, int]) -> int:
    return math.prod([count for axis, count in tile.items() if axis in instruction.axes])


def _cycles(loop: InnerLoop, tile: dict[int, int], latency: float, costs: CpuCostModel) -> float:
    loads, operations, traffic = 0, 0, 0.0
    for instruction in loop.instructions:
        copies = _copies(instruction, tile)
        loads += copies * instruction.loads
        operations += copies * instruction.operations
        traffic += copies * instruction.traffic
    busiest = max(operations / costs.operations_per_cycle, loads / costs.loads_per_cycle, latency)
    return loop.length * (busiest + traffic) + costs.tile_start


def _fits(loop: InnerLoop, tile: dict[int, int], target: Target) -> bool:
    points, registers, costs = math.prod(tile.values()), target.registers, target.costs
    if not loop.contraction:
        count = sum(_copies(each, tile) * (each.loads + each.operations) for each in loop.instructions)
        return points * loop.sums <= costs.busy_accumulators and count <= costs.max_tile_instructions
    # One operand's values are held while the other's pass through one register.
    operands = [_copies(instruction, tile) for instruction in loop.instructions if instruction.loads]
    held = min((count if count < points else 1 for count in operands), default=0)
    return points <= registers * 3 // 4 and points + held + 1 <= registers


def _largest_tiles(
    loop: InnerLoop, axes: tuple[int, int], units: tuple[int, ...], target: Target
) -> Iterator[dict[int, int]]:
    """For each count along the first axis, the most along the second that stay in registers."""
    first, second = axes
    yield {first: 1, second: 1}
    n = min(units[second], target.registers)
    for m in range(1, min(units[first], target.registers) + 1):
        while n and not _fits(loop, {first: m, second: n}, target):
            n -= 1
        if n:
            yield {first: m, second: n}
