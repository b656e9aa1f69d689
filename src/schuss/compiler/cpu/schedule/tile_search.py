"""Finds the best counts along two axes for a tile, from a summary of the inner loop in plain numbers."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations, product
from typing import NamedTuple

BUSY_ACCUMULATORS = 8  # two multiply-adds start in each cycle, and each takes four
_OPERATIONS_PER_CYCLE, _LOADS_PER_CYCLE, _LATENCY = 2, 1.5, 4.5
_CYCLES_PER_TILE = 12
_MOST_UNROLLED = 96  # instructions in the inner loop of a kernel that is not a product
_FOR_EACH_SHAPE = 0.005  # of tile, which is more code to compile
_FOR_EACH_AXIS_OUT = 0.03  # since an outer axis spreads a tile over more memory


class Step(NamedTuple):
    """One instruction, or a few. A tile repeats it along the axes that it varies with."""

    axes: frozenset[int]
    loads: int = 0
    operations: int = 0
    traffic: float = 0  # cycles: the further that loads reach beyond the nearest cache, the less they hide


class InnerLoop(NamedTuple):
    steps: tuple[Step, ...]
    length: int
    sums: int  # for each point
    product: bool


def even_pieces(units: int, most: int) -> list[tuple[int, int]]:
    """Cut `units` into the fewest pieces of at most `most`, of nearly one size: (size, how many)."""
    pieces = math.ceil(units / most)
    size, larger = divmod(units, pieces)
    return [(size + 1, larger), (size, pieces - larger)] if larger else [(size, pieces)]


@lru_cache(maxsize=4096)
def search(loop: InnerLoop, units: tuple[int, ...], registers: int) -> tuple[dict[int, int], float]:
    """From the rows or vectors along each axis, innermost first: a tile's counts, and the cycles in all."""
    units += (1,) * (2 - len(units))
    results = math.prod(units)
    latency = min(_LATENCY, max(1, results / 2))  # few results are each summed in several parts
    best: tuple[dict[int, int], float] = {}, math.inf
    for axes in combinations(range(len(units)), 2):
        for most in _largest_tiles(loop, axes, units, registers):
            shapes = list(product(*(even_pieces(units[axis], most[axis]) for axis in axes)))
            tiles = [({axes[0]: m, axes[1]: n}, times * repeats) for (m, times), (n, repeats) in shapes]
            cycles = sum(count * _cycles(loop, tile, latency) for tile, count in tiles)
            cycles *= results / (units[axes[0]] * units[axes[1]])
            cycles *= (1 + _FOR_EACH_SHAPE * len(tiles)) * (1 + _FOR_EACH_AXIS_OUT * (axes[1] - 1))
            if cycles < best[1]:
                best = tiles[0][0], cycles
    return best


def _copies(step: Step, tile: dict[int, int]) -> int:
    return math.prod([count for axis, count in tile.items() if axis in step.axes])


def _cycles(loop: InnerLoop, tile: dict[int, int], latency: float) -> float:
    loads, operations, traffic = 0, 0, 0.0
    for step in loop.steps:
        copies = _copies(step, tile)
        loads += copies * step.loads
        operations += copies * step.operations
        traffic += copies * step.traffic
    busiest = max(operations / _OPERATIONS_PER_CYCLE, loads / _LOADS_PER_CYCLE, latency)
    return loop.length * (busiest + traffic) + _CYCLES_PER_TILE


def _fits(loop: InnerLoop, tile: dict[int, int], registers: int) -> bool:
    points = math.prod(tile.values())
    if not loop.product:
        instructions = sum(_copies(step, tile) * (step.loads + step.operations) for step in loop.steps)
        return points * loop.sums <= BUSY_ACCUMULATORS and instructions <= _MOST_UNROLLED
    # One operand's values are held while the other's pass through one register.
    operands = [_copies(step, tile) for step in loop.steps if step.loads]
    held = min((count if count < points else 1 for count in operands), default=0)
    return points <= registers * 3 // 4 and points + held + 1 <= registers


def _largest_tiles(
    loop: InnerLoop, axes: tuple[int, int], units: tuple[int, ...], registers: int
) -> Iterator[dict[int, int]]:
    """For each count along the first axis, the most along the second that stay in registers."""
    first, second = axes
    yield {first: 1, second: 1}
    n = min(units[second], registers)
    for m in range(1, min(units[first], registers) + 1):
        while n and not _fits(loop, {first: m, second: n}, registers):
            n -= 1
        if n:
            yield {first: m, second: n}
