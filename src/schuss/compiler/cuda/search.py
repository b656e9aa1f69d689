"""Finds a good mapping for a kernel, by climbing from a few plain ones."""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import permutations
from typing import NamedTuple

from schuss.compiler.cuda.costs import Cost, cost
from schuss.compiler.cuda.gpu import BLOCK, SHARED_BYTES
from schuss.compiler.cuda.mapping import Mapping, Outline, balanced
from schuss.ir.primitives import Shape

_MOST_REGISTERS, _MOST_OPERATIONS, _LONGEST_TILE = 112, 640, 16
_POWERS = [1 << n for n in range(BLOCK.bit_length())]

Change = tuple[int, int]  # an axis, and a rung up or down


class Plan(NamedTuple):
    mapping: Mapping
    cost: Cost

    def time(self, processors: int) -> float:
        return self.cost.on(self.mapping.blocks, processors)

    @property
    def work(self) -> float:
        return self.cost.occupied * self.mapping.blocks

    @property
    def time_in_one_block(self) -> float:
        return sum(self.cost) * self.mapping.blocks

    def price(self, processors: int) -> float:
        """The work counts too, since other kernels may share the launch. No processors means one block."""
        return self.time(processors) + self.work / processors if processors else self.time_in_one_block


@lru_cache(maxsize=4096)
def best_plan(outline: Outline, processors: int) -> Plan:
    @cache
    def price(threads: Shape, tiles: Shape, ways_first: bool) -> float:
        mapping = Mapping(outline, threads, tiles, ways_first)
        return Plan(mapping, cost(mapping)).price(processors) if fits(mapping) else math.inf

    def climbed(threads: Shape, ways_first: bool) -> tuple[Shape, Shape, bool]:
        here, last = (threads, (1,) * len(threads), ways_first), None
        while here != last:
            around = [(*near, ways_first) for near in neighbours(outline, *here[:2])]
            here, last = min([here, *around], key=lambda each: price(*each)), here
        return here

    axes = list(range(len(outline.extents)))
    starts = [(_filled(outline, axes[: outline.free]), False)]
    if outline.result_bytes:
        starts.append((_filled(outline, axes), True))
    mapping = Mapping(outline, *min((climbed(*start) for start in starts), key=lambda found: price(*found)))
    return Plan(mapping, cost(mapping))


def fits(mapping: Mapping) -> bool:
    if math.prod(mapping.threads) > BLOCK or mapping.shared_bytes > SHARED_BYTES:
        return False
    points, outline = math.prod(mapping.tiles), mapping.outline
    registers = mapping.loaded + mapping.registers * max(1, outline.result_bytes // 4)
    return points == 1 or (
        registers <= _MOST_REGISTERS and points * outline.inner.operations <= _MOST_OPERATIONS
    )


def neighbours(outline: Outline, threads: Shape, tiles: Shape) -> Iterator[tuple[Shape, Shape]]:
    axes = range(len(tiles))
    moves: list[tuple[list[Change], list[Change]]] = []
    for axis in axes:
        for step in (1, -1):
            moves += [([(axis, step)], []), ([], [(axis, step)])]
    for axis, other in permutations(axes, 2):
        moves.append(([(axis, -1), (other, 1)], []))
        if other >= outline.free:  # a larger tile in the same span frees threads for the sum
            moves.append(([(axis, -1), (other, 1)], [(axis, 1)]))

    for thread_changes, tile_changes in moves:
        new_tiles = _changed(
            tiles, tile_changes, [_tile_sizes(outline.extents[a], a < outline.free) for a in axes]
        )
        rungs = [_thread_counts(outline.extents[a] // new_tiles[a], a < outline.free) for a in axes]
        yield _changed(threads, thread_changes, rungs), new_tiles


def _changed(sizes: Shape, changes: list[Change], ladders: list[list[int]]) -> Shape:
    result = [min(size, ladder[-1]) for size, ladder in zip(sizes, ladders, strict=True)]
    for axis, step in changes:
        beyond = [size for size in ladders[axis][::step] if (size - sizes[axis]) * step > 0]
        result[axis] = beyond[0] if beyond else result[axis]
    return tuple(result)


def _filled(outline: Outline, axes: list[int]) -> Shape:
    """As many threads as a block has, from the last of `axes` back."""
    threads = [1] * len(outline.extents)
    for axis in reversed(axes):
        counts = _thread_counts(outline.extents[axis], axis < outline.free)
        threads[axis] = max(count for count in counts if count * math.prod(threads) <= BLOCK)
    return tuple(threads)


@lru_cache(maxsize=4096)
def _thread_counts(tiles: int, free: bool) -> list[int]:
    if free:
        return sorted({balanced(tiles, power) for power in _POWERS})
    return [power for power in _POWERS if power < 2 * tiles]


@lru_cache(maxsize=4096)
def _tile_sizes(extent: int, free: bool) -> list[int]:
    powers = [power for power in _POWERS if power <= _LONGEST_TILE]
    if free:
        return sorted({balanced(extent, power) for power in powers})
    divisors = [size for size in range(1, _LONGEST_TILE + 1) if extent % size == 0]
    return sorted({min(power, math.gcd(extent, power)) for power in powers} | ({extent} & set(divisors)))
