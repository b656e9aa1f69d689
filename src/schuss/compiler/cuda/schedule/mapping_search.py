"""Finds a good mapping for a kernel, by hill climbing from a few plain ones."""

import math
import operator
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from typing import NamedTuple

from schuss.compiler.cuda.schedule.estimate import Cost, cost
from schuss.compiler.cuda.schedule.mapping import KernelSignature, Mapping, balanced
from schuss.compiler.cuda.schedule.tensor_cores import WARP_SHAPE, Side, TensorCoreMapping, sides_of
from schuss.compiler.cuda.target import BLOCK, SHARED_BYTES, WARP, Gpu
from schuss.compiler.loopir.kernel import Kernel
from schuss.ir.primitives import Shape

_POWERS = [1 << n for n in range(BLOCK.bit_length())]
_WARP_GRIDS = (1, 4, 2, 1), (1, 1, 1, 8)  # by side, where the search for tensor cores starts


class PricedMapping(NamedTuple):
    mapping: Mapping
    cost: Cost

    def time(self, sm_count: int) -> float:
        return self.cost.on(self.mapping.blocks, sm_count)

    @property
    def work(self) -> float:
        return self.cost.occupied * self.mapping.blocks

    @property
    def time_in_one_block(self) -> float:
        return sum(self.cost) * self.mapping.blocks

    def price(self, sm_count: int) -> float:
        """The work counts too, since other kernels may share the launch. No SMs means one block."""
        return self.time(sm_count) + self.work / sm_count if sm_count else self.time_in_one_block


def best_mapping(kernel: Kernel, gpu: Gpu, one_block: bool = False) -> PricedMapping:
    """For the whole GPU, or for `one_block` that does all the blocks' work in turn."""
    signature, sm_count = KernelSignature.of(kernel, gpu.costs), 0 if one_block else gpu.sm_count
    found = [_search(signature, sm_count)]
    if gpu.bfloat16 and (sides := sides_of(kernel, gpu.costs)):
        found.append(_search(signature, sm_count, sides))
    return min(found, key=lambda plan: plan.price(sm_count))


@lru_cache(maxsize=4096)
def _search(signature: KernelSignature, sm_count: int, sides: tuple[Side, ...] = ()) -> PricedMapping:
    """With `sides`, among the mappings to tensor cores."""
    kind = partial(TensorCoreMapping, sides=sides) if sides else Mapping

    @cache
    def price(threads: Shape, tiles: Shape, reduction_first: bool) -> float:
        mapping = kind(signature, threads, tiles, reduction_first)
        return PricedMapping(mapping, cost(mapping)).price(sm_count) if fits(mapping) else math.inf

    def climbed(threads: Shape, reduction_first: bool) -> tuple[Shape, Shape, bool]:
        here, last = (threads, (1,) * len(threads), reduction_first), None
        while here != last:
            around = [(*near, reduction_first) for near in neighbours(signature, *here[:2])]
            here, last = min([here, *around], key=lambda each: price(*each)), here
        return here

    axes = list(range(len(signature.extents)))
    if sides:
        starts = [(_filled_by_side(signature, sides, warps), False) for warps in _WARP_GRIDS]
    else:
        starts = [(_filled(signature, axes[: signature.free]), False)]
        if signature.result_bytes:
            starts.append((_filled(signature, axes), True))
    mapping = kind(signature, *min((climbed(*start) for start in starts), key=lambda found: price(*found)))
    return PricedMapping(mapping, cost(mapping))


def fits(mapping: Mapping) -> bool:
    if mapping.warps * WARP > BLOCK or mapping.shared_bytes > SHARED_BYTES:
        return False
    points, signature = math.prod(mapping.tiles), mapping.signature
    registers = mapping.loaded + mapping.sums * max(1, signature.result_bytes // 4)
    costs, operations = signature.costs, mapping.operations
    return points == 1 or (registers <= costs.max_registers and operations <= costs.max_operations)


def neighbours(signature: KernelSignature, threads: Shape, tiles: Shape) -> Iterator[tuple[Shape, Shape]]:
    def more_threads(counts: Shape, sizes: Shape, axis: int, step: int) -> Shape:
        ladder = _thread_counts(signature.extents[axis] // sizes[axis], axis < signature.free)
        return _stepped(counts, axis, step, ladder)

    axes = range(len(tiles))
    for axis in axes:
        ladder = _tile_sizes(signature.extents[axis], axis < signature.free, signature.costs.max_tile)
        smaller, larger = (_stepped(tiles, axis, step, ladder) for step in (-1, 1))
        yield threads, smaller
        yield more_threads(threads, larger, axis, 0), larger
        yield more_threads(threads, tiles, axis, 1), tiles
        # Threads that one axis gives up may go to another, and a larger tile may keep its span.
        for sizes, takers in ((tiles, axes), (larger, axes[signature.free :])):
            fewer = more_threads(threads, sizes, axis, -1)
            yield fewer, sizes
            yield from ((more_threads(fewer, sizes, other, 1), sizes) for other in takers if other != axis)


def _stepped(sizes: Shape, axis: int, step: int, ladder: list[int]) -> Shape:
    """With one size a rung further up or down its ladder, or as near to that as the ladder goes."""
    rung = min(max(bisect_left(ladder, sizes[axis]) + step, 0), len(ladder) - 1)
    return (*sizes[:axis], ladder[rung], *sizes[axis + 1 :])


def _filled(signature: KernelSignature, axes: list[int], most: int = BLOCK) -> Shape:
    """As many threads as there may be, from the last of `axes` back."""
    threads = [1] * len(signature.extents)
    for axis in reversed(axes):
        counts = _thread_counts(signature.extents[axis], axis < signature.free)
        threads[axis] = max(count for count in counts if count * math.prod(threads) <= most)
    return tuple(threads)


def _filled_by_side(signature: KernelSignature, sides: tuple[Side, ...], warps: Shape) -> Shape:
    axes = [[axis for axis, own in enumerate(sides) if own is side] for side in Side]
    return tuple(map(max, *map(partial(_filled, signature), axes, map(operator.mul, warps, WARP_SHAPE))))


@lru_cache(maxsize=4096)
def _thread_counts(tiles: int, free: bool) -> list[int]:
    if free:
        return sorted({balanced(tiles, power) for power in _POWERS})
    return [power for power in _POWERS if power < 2 * tiles]


@lru_cache(maxsize=4096)
def _tile_sizes(extent: int, free: bool, longest: int) -> list[int]:
    powers = [power for power in _POWERS if power <= longest]
    if free:
        return sorted({balanced(extent, power) for power in powers})
    whole = {extent} if extent <= longest else set()
    return sorted({math.gcd(extent, power) for power in powers} | whole)
