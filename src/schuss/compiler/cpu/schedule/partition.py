"""Shares each kernel among the threads.

A thread that reads only what it wrote itself needs no barrier, and finds its data in its own cache. So the
shares are chosen together, by labelling each buffer with the way in which the threads own it.
"""

import math
from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

from schuss.compiler.cpu.cost_model import CostModel
from schuss.compiler.cpu.schedule.layout import Vectorised
from schuss.compiler.cpu.schedule.min_sum import Candidate, Label, Preference, solve
from schuss.compiler.cpu.schedule.register_tile import best_tile
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div, round_up
from schuss.compiler.loopir.access import address, write_conflict
from schuss.compiler.loopir.kernel import Access, Axis, Buffer, Kernel
from schuss.ir.storage import CACHE_LINE


class AxisSplit(NamedTuple):
    axis: Axis
    size: int

    @property
    def partitions(self) -> int:
        return ceil_div(self.axis.extent, self.size)


class PartitionedKernel(NamedTuple):
    """A kernel, compiled to run one share at a call."""

    kernel: Kernel
    vector: Axis | None
    splits: tuple[AxisSplit, ...]  # with none, the first thread does it all
    cycles: float  # for one share

    @staticmethod
    def of(
        kernel: Kernel, vector: Axis | None, splits: tuple[AxisSplit, ...], target: Target
    ) -> "PartitionedKernel":
        serial = write_conflict(kernel, vector).serial
        return PartitionedKernel(
            kernel, vector, splits, best_tile(kernel, vector, target, serial, dict(splits)).cycles
        )

    def __str__(self) -> str:
        sizes = ", ".join(f"{split.size} of {split.axis}" for split in self.splits) or "whole"
        buffers = dict.fromkeys(access.buffer for access in self.kernel.accesses if access.buffer.shape)
        strides = ", ".join(f"{buffer} {buffer.strides}" for buffer in buffers)
        return f"# vector {self.vector}; {sizes}; {self.cycles:.0f} cycles; strides {strides}\n{self.kernel}"


def partition_kernels(kernels: list[Vectorised], target: Target, threads: int) -> list[PartitionedKernel]:
    written = {store.access.buffer for kernel, _ in kernels for store in kernel.stores}

    def candidates(kernel: Vectorised) -> list[Candidate[PartitionedKernel]]:
        choices = (
            PartitionedKernel.of(*kernel, splits, target)
            for splits in dict.fromkeys(_partitionings(kernel, threads))
        )
        return [_candidate(member, written, threads, target.costs) for member in choices]

    return solve(list(map(candidates, kernels)))[0]


def owners(access: Access, splits: tuple[AxisSplit, ...]) -> Label | None:
    """Equal for two accesses in which each share touches the same block of the buffer, and no other's."""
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


def _partitionings(kernel: Vectorised, threads: int) -> Iterator[tuple[AxisSplit, ...]]:
    serial, sliding = write_conflict(*kernel)
    axes = [axis for axis in kernel.kernel.free if axis not in serial + sliding]

    def splits(axis: Axis, partitions: int) -> list[AxisSplit]:
        # Along the vector axis, threads must not write to one cache line. Along another, the same share may
        # match that of another kernel.
        even = ceil_div(axis.extent, partitions)
        sizes = [round_up(even, CACHE_LINE // 4), *([] if axis is kernel.vector else [even])]
        return [AxisSplit(axis, size) for size in dict.fromkeys(sizes) if size < axis.extent]

    yield ()
    for axis in axes:
        yield from ((split,) for split in splits(axis, threads))
    root = math.isqrt(threads)
    for partitions in (n for n in range(2, root + 1) if threads % n == 0 or n == root):
        for first, second in permutations(sorted(axes, key=lambda axis: -axis.extent)[:3], 2):
            yield from zip(
                splits(first, partitions)[-1:], splits(second, threads // partitions)[-1:], strict=False
            )


def _candidate(
    member: PartitionedKernel, written: set[Buffer], threads: int, costs: CostModel
) -> Candidate[PartitionedKernel]:
    preferences = []
    for access in member.kernel.accesses:
        if access.buffer in written:
            part = math.prod(size / axis.extent for axis, size in member.splits if axis in access.axes)
            remote_bytes = access.bytes * part * (1 - 1 / threads)
            penalty = remote_bytes * costs.remote_byte
            # Updates come last and off the critical path: they share one barrier, as do the readers of state.
            if not access.buffer.state:
                penalty = penalty / 2 if member.kernel.updates else penalty + costs.barrier
            label = owners(access, member.splits)
            preferences.append(Preference(access.buffer, () if label is None else [label], penalty))
    return Candidate(member, member.cycles + _false_sharing(member) * costs.false_sharing, preferences)


def _false_sharing(member: PartitionedKernel) -> float:
    """How often a share's stores run up to another's. Prefetching overshoots there, and takes its lines."""
    sizes, meetings = dict(member.splits), 0.0
    for store in member.kernel.stores:
        index = address(store.access)
        if runs := [abs(index.factor(axis)) * size for axis, size in member.splits if index.factor(axis)]:
            meetings += math.prod(sizes.get(axis, axis.extent) for axis in store.access.axes) / min(runs)
    return meetings
