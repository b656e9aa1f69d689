"""Partitions each kernel's free axes among the threads. With two:

    h[i<64, j<64] = Σ_k x[i, k] w[k, j]    →    thread t takes the rows 32t ≤ i < 32(t + 1)
    y[i<64, j<64] = Σ_k h[i, k] v[k, j]    →    and the same rows here, not columns

A thread that reads only what it wrote needs no barrier, and finds its data in its own cache. So the
partitions are chosen together, by `min_sum`: a buffer's label says which thread owns which part of it.
"""

import math
from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

from schuss.compiler.cpu.schedule.layout import Vectorised
from schuss.compiler.cpu.schedule.min_sum import Candidate, Label, Preference, solve
from schuss.compiler.cpu.schedule.register_tile import best_tile
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div, round_up
from schuss.compiler.loopir.access import address, operands, write_conflict
from schuss.compiler.loopir.kernel import Access, Axis, Buffer, Index, Kernel, LoopIndex
from schuss.ir.storage import CACHE_LINE


class AxisSplit(NamedTuple):
    axis: Axis
    size: int  # of each partition along it, but for a shorter last one

    @property
    def partitions(self) -> int:
        return ceil_div(self.axis.extent, self.size)


Splits = tuple[AxisSplit, ...]


class Blocks(NamedTuple):
    """What a split does to a buffer: it cuts one dimension, from `start` on."""

    dimension: int
    start: int
    length: int
    number: int


class PartitionedKernel(NamedTuple):
    """A kernel whose function runs one partition at each call."""

    kernel: Kernel
    vector: Axis | None
    splits: Splits  # with none, the first thread does it all
    cycles: float  # for one partition

    @property
    def partitions(self) -> int:
        return math.prod(split.partitions for split in self.splits)

    def __str__(self) -> str:
        sizes = ", ".join(f"{split.size} of {split.axis}" for split in self.splits) or "whole"
        return f"# partition {sizes}; {self.cycles:.0f} cycles\n{Vectorised(self.kernel, self.vector)}"


Members = list[PartitionedKernel]  # of a program, a wavefront, a fusion group or a superstep, in order


def partitioned(kernel: Kernel, vector: Axis | None, splits: Splits, target: Target) -> PartitionedKernel:
    tile = best_tile(kernel, vector, target, write_conflict(kernel, vector).serial, dict(splits))
    return PartitionedKernel(kernel, vector, splits, tile.cycles)


def partition_kernels(kernels: list[Vectorised], target: Target, most_threads: int) -> tuple[Members, int]:
    """Also returns how many threads are worth using: all, or a power of two, which divides most shapes."""
    members, costs = [partitioned(*kernel, (), target) for kernel in kernels], target.costs
    cycles = sum(each.cycles * each.kernel.repeats for each in members)
    counts = [most_threads, *(1 << n for n in reversed(range(1, (most_threads - 1).bit_length())))]
    counts = [n for n in counts if n > 1 and cycles >= n * math.log2(n) * costs.min_thread_work]
    if not counts:
        # The axis that two threads would split is also the one along which one thread's tiles are fused.
        largest = max((access.bytes for kernel, _ in kernels for access in kernel.accesses), default=0)
        is_large = largest > target.l2_bytes / costs.strips_in_l2
        return _plan(kernels, 2, target).members if is_large else members, 1
    best = _plan(kernels, counts[0], target)
    for fewer in counts[1:]:
        to_beat = best.cycles * (best.threads / fewer) ** costs.min_scaling
        if cycles / fewer > to_beat or (plan := _plan(kernels, fewer, target)).cycles > to_beat:
            break
        best = plan
    return best.members, max(member.partitions for member in best.members)


class _Plan(NamedTuple):
    members: Members
    threads: int
    cycles: float  # with barriers and traffic


def _plan(kernels: list[Vectorised], threads: int, target: Target) -> _Plan:
    each_run = [kernel for kernel, _ in kernels if not (kernel.loop and kernel.loop.setup)]
    written = {(store.access.buffer, kernel.loop) for kernel in each_run for store in kernel.stores}
    written |= {(buffer, None) for buffer, _ in written}
    candidates = [list(_candidates(kernel, written, threads, target)) for kernel in kernels]
    members, labels = solve(candidates)
    cycles = 0.0
    for member, own in zip(members, candidates, strict=True):
        _, cost, preferences = next(each for each in own if each.choice is member)
        failed = [each for each in preferences if labels.get(each.buffer) not in each.labels]
        cycles += cost + sum(each.penalty for each in failed)
    return _Plan(members, threads, cycles)


def owners(access: Access, splits: Splits) -> tuple[Blocks, ...] | None:
    """A key for which thread touches which block of the buffer, or None if their blocks may overlap."""
    blocks = []
    for split in splits:
        for dimension, index in enumerate(access.indices):
            if (factor := index.factor(split.axis)) <= 0:
                continue
            least, greatest = index.bounds
            others_stay_within_a_step = greatest // factor - least // factor == split.axis.extent - 1
            if others_stay_within_a_step:
                start = least // factor * factor
                blocks.append(Blocks(dimension, start, factor * split.size, split.partitions))
                break
        else:
            return None
    return tuple(blocks)


class _Footprint(NamedTuple):
    """Of one partition in one access."""

    label: Label | None  # like `owners`, but the same with or without a halo
    part: float  # of the whole access
    own: float  # the part of that which is not halo


def _footprint(access: Access, splits: Splits) -> _Footprint:
    """A convolution's partition reads its own rows, and a halo of its neighbours'."""
    blocks, part, own = [], 1.0, 1.0
    for split in splits:
        axis, size = split
        part *= size / axis.extent if axis in access.axes else 1
        for dimension, index in enumerate(access.indices):
            factor, (least, greatest) = index.factor(axis), index.bounds
            whole, block = factor * axis.extent, factor * size
            if (halo := max(0, greatest + 1 - least - whole)) < whole:
                start = round(least / whole)  # so coarse that padding does not shift it
                blocks.append((dimension, start, block, split.partitions))
                part *= (1 + halo / block) / (1 + halo / whole)
                own /= 1 + halo / block
                break
    return _Footprint(tuple(blocks) if len(blocks) == len(splits) else None, part, own)


def _partitionings(kernel: Vectorised, threads: int) -> Iterator[Splits]:
    serial, sliding = write_conflict(*kernel)
    stores = kernel.kernel.stores

    def has_own_rows(axis: Axis) -> bool:
        """As in `y[i, index[i, k]] += ...`, whose points conflict only within one `i`."""
        return all(Index.of(axis) in store.access.indices for store in stores)

    axes = [axis for axis in kernel.kernel.free if axis not in serial + sliding or has_own_rows(axis)]

    def splits(axis: Axis, partitions: int) -> list[AxisSplit]:
        # Along the vector axis, threads must not write to one cache line. Along another, the same size may
        # match that of another kernel.
        even = ceil_div(axis.extent, partitions)
        sizes = [round_up(even, CACHE_LINE // 4), *([] if axis is kernel.vector else [even])]
        return [AxisSplit(axis, size) for size in dict.fromkeys(sizes) if size < axis.extent]

    yield ()
    for axis in axes:
        yield from ((split,) for split in splits(axis, threads))
    # A grid, on the outer axes, such as a batch, heads or the chunks of a split sum, and on the longest.
    wanted = [*axes[:2], *sorted(axes[2:], key=lambda axis: -axis.extent)[:2]]
    sides = [n for n in range(2, threads // 2 + 1) if threads % n == 0 or n == math.isqrt(threads)]
    for (first, second), side in product(combinations([a for a in axes if a in wanted], 2), sides):
        for rows in splits(first, side)[-1:]:
            for columns in splits(second, threads // rows.partitions)[-1:]:
                yield splits(first, threads // columns.partitions)[-1], columns


def _candidates(
    kernel: Vectorised, written: set[tuple[Buffer, LoopIndex | None]], threads: int, target: Target
) -> Iterator[Candidate[PartitionedKernel]]:
    """`written` has each buffer that is written, with None and with every loop that does so."""
    loop, repeats = kernel.kernel.loop, kernel.kernel.repeats
    barrier_cycles = target.costs.barrier * math.log2(threads)
    for splits in dict.fromkeys(_partitionings(kernel, threads)):
        member, preferences, costs = partitioned(*kernel, splits, target), [], target.costs
        cycles = member.cycles + _false_sharing(member) * costs.false_sharing + _misses(member, target)
        cycles += _transposed(member) * costs.transposed
        for access in (access for access in member.kernel.accesses if (access.buffer, None) in written):
            if _is_far(access, target):
                continue
            label, part, own = _footprint(access, splits)
            traffic, barrier = access.bytes * part * (1 - 1 / threads) * costs.remote_byte, 0.0
            # Updates come last and off the critical path: one barrier serves them all, and state's readers.
            if not access.buffer.state:
                traffic, barrier = (traffic / 2, 0) if member.kernel.updates else (traffic, barrier_cycles)
            # Only a loop's first step fetches what the loop leaves alone.
            once = repeats if (access.buffer, loop) not in written and not access.loop_indices else 1
            avoidable = traffic * own + barrier * (own == 1)
            cycles += (traffic + barrier - avoidable) / once
            preferences.append(Preference(access.buffer, () if label is None else [label], avoidable / once))
        yield Candidate(member, cycles, preferences).times(repeats)


def _is_far(access: Access, target: Target) -> bool:
    """Whether it looks up rows all over a buffer that no thread's cache holds, whoever wrote them."""
    is_large = access.buffer.size * access.buffer.dtype.itemsize > target.l2_bytes
    return is_large and any(indirect.axes for indirect in access.indirects)


def _misses(member: PartitionedKernel, target: Target) -> float:
    """The cycles that a partition waits for such rows."""
    kernel, sizes, lines = member.kernel, dict(member.splits), 0.0
    share = math.prod(sizes.get(axis, axis.extent) / axis.extent for axis in kernel.segment_axes)
    for access in (access for access in kernel.accesses if _is_far(access, target)):
        varying = frozenset[Axis]().union(*(indirect.axes for indirect in access.indirects))
        rows, width = (
            math.prod(sizes.get(a, a.extent) for a in axes) for axes in (varying, access.axes - varying)
        )
        lines += share * rows * ceil_div(width * access.buffer.dtype.itemsize, CACHE_LINE)
    return lines * target.costs.far_line


def _transposed(member: PartitionedKernel) -> int:
    """The elements that a partition transposes as it packs its panels. Others may pack the same."""
    pair, sizes = operands(member.kernel, member.vector), dict(member.splits)
    if pair is None or address(pair[1]).factor(member.vector) == 1:
        return 0
    return math.prod(sizes.get(axis, axis.extent) for axis in pair[1].axes)


def _false_sharing(member: PartitionedKernel) -> float:
    """How often a partition's stores border on another's. Prefetching overshoots there, and takes lines."""
    sizes, meetings = dict(member.splits), 0.0
    for store in member.kernel.stores:
        index = address(store.access)
        if runs := [abs(index.factor(axis)) * size for axis, size in member.splits if index.factor(axis)]:
            meetings += math.prod(sizes.get(axis, axis.extent) for axis in store.access.axes) / min(runs)
    return meetings
