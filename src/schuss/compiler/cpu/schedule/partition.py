"""Partitions each kernel's free axes among the threads. With two:

    h[i<64, j<64] = Σ_k x[i, k] w[k, j]    →    thread t takes the rows 32t ≤ i < 32(t + 1)
    y[i<64, j<64] = Σ_k h[i, k] v[k, j]    →    and the same rows here, not columns

A thread that reads only what it wrote needs no barrier, and finds its data in its own cache. So the
partitions are chosen together, by `min_sum`: a buffer's label says which thread owns which part of it.
"""

import math
from collections.abc import Iterator
from itertools import permutations, product
from typing import NamedTuple

from schuss.compiler.cpu.schedule.layout import Vectorised
from schuss.compiler.cpu.schedule.min_sum import Candidate, Label, Preference, solve
from schuss.compiler.cpu.schedule.register_tile import best_tile
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div, round_up
from schuss.compiler.loopir.access import address, write_conflict
from schuss.compiler.loopir.kernel import Access, Axis, Buffer, Index, Kernel, LoopIndex
from schuss.ir.storage import CACHE_LINE


class AxisSplit(NamedTuple):
    axis: Axis
    size: int  # of each partition along it, but for a shorter last one

    @property
    def partitions(self) -> int:
        return ceil_div(self.axis.extent, self.size)


Splits = tuple[AxisSplit, ...]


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
    """Also returns how many threads are worth using. A barrier grows with the logarithm of their number."""
    members = [partitioned(*kernel, (), target) for kernel in kernels]
    cycles, work = sum(each.cycles * each.kernel.repeats for each in members), target.costs.min_thread_work
    threads = next(n for n in range(most_threads, 0, -1) if cycles >= n * math.log2(n) * work)
    largest = max((access.bytes for kernel, _ in kernels for access in kernel.accesses), default=0)
    # The axis that two threads would split is also the one along which one thread's tiles are fused.
    if threads > 1 or largest > target.l2_bytes / target.costs.strips_in_l2:
        each_run = [kernel for kernel, _ in kernels if not (kernel.loop and kernel.loop.setup)]
        written = {(store.access.buffer, kernel.loop) for kernel in each_run for store in kernel.stores}
        written |= {(buffer, None) for buffer, _ in written}
        members, _ = solve([list(_candidates(each, written, max(2, threads), target)) for each in kernels])
    return members, threads


def owners(access: Access, splits: Splits) -> Label | None:
    """A key for which thread touches which block of the buffer, or None if their blocks may overlap."""
    blocks = []
    for split in splits:
        for dimension, index in enumerate(access.indices):
            if (factor := index.factor(split.axis)) <= 0:
                continue
            least, greatest = index.bounds
            others_stay_within_a_step = greatest // factor - least // factor == split.axis.extent - 1
            if others_stay_within_a_step:
                blocks.append((dimension, least // factor * factor, factor * split.size, split.partitions))
                break
        else:
            return None
    return tuple(blocks)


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
    root = math.isqrt(threads)
    for rows in (n for n in range(2, root + 1) if threads % n == 0 or n == root):
        for first, second in permutations(sorted(axes, key=lambda axis: -axis.extent)[:3], 2):
            yield from product(splits(first, rows)[-1:], splits(second, threads // rows)[-1:])


def _candidates(
    kernel: Vectorised, written: set[tuple[Buffer, LoopIndex | None]], threads: int, target: Target
) -> Iterator[Candidate[PartitionedKernel]]:
    """`written` has each buffer that is written, with None and with every loop that does so."""
    loop, repeats = kernel.kernel.loop, kernel.kernel.repeats
    for splits in dict.fromkeys(_partitionings(kernel, threads)):
        member, preferences, costs = partitioned(*kernel, splits, target), [], target.costs
        for access in (access for access in member.kernel.accesses if (access.buffer, None) in written):
            if _is_far(access, target):
                continue
            part = math.prod(size / axis.extent for axis, size in splits if axis in access.axes)
            penalty = access.bytes * part * (1 - 1 / threads) * costs.remote_byte
            # Updates come last and off the critical path: one barrier serves them all, and state's readers.
            if not access.buffer.state:
                penalty = penalty / 2 if member.kernel.updates else penalty + costs.barrier
            if (access.buffer, loop) not in written and not access.loop_indices:
                penalty /= repeats  # only the first step fetches it
            label = owners(access, splits)
            preferences.append(Preference(access.buffer, () if label is None else [label], penalty))
        cycles = member.cycles + _false_sharing(member) * costs.false_sharing + _misses(member, target)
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


def _false_sharing(member: PartitionedKernel) -> float:
    """How often a partition's stores border on another's. Prefetching overshoots there, and takes lines."""
    sizes, meetings = dict(member.splits), 0.0
    for store in member.kernel.stores:
        index = address(store.access)
        if runs := [abs(index.factor(axis)) * size for axis, size in member.splits if index.factor(axis)]:
            meetings += math.prod(sizes.get(axis, axis.extent) for axis in store.access.axes) / min(runs)
    return meetings
