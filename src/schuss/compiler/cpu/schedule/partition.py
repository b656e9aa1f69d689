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
from schuss.compiler.cpu.schedule.min_sum import Label, Option, Wish, solve
from schuss.compiler.cpu.schedule.register_tile import best_tile
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div, round_up
from schuss.compiler.loopir.access import address, write_conflict
from schuss.compiler.loopir.kernel import Access, Axis, Buffer, Kernel
from schuss.ir.storage import CACHE_LINE


class Split(NamedTuple):
    axis: Axis
    share: int

    @property
    def parts(self) -> int:
        return ceil_div(self.axis.extent, self.share)


class Task(NamedTuple):
    """A kernel, compiled to run one share at a call."""

    kernel: Kernel
    vector: Axis | None
    splits: tuple[Split, ...]  # with none, the first thread does it all
    cycles: float  # for one share

    @staticmethod
    def of(kernel: Kernel, vector: Axis | None, splits: tuple[Split, ...], target: Target) -> "Task":
        serial = write_conflict(kernel, vector).serial
        return Task(kernel, vector, splits, best_tile(kernel, vector, target, serial, dict(splits)).cycles)

    def __str__(self) -> str:
        shares = ", ".join(f"{split.share} of {split.axis}" for split in self.splits) or "whole"
        buffers = dict.fromkeys(access.buffer for access in self.kernel.accesses if access.buffer.shape)
        strides = ", ".join(f"{buffer} {buffer.strides}" for buffer in buffers)
        return f"# vector {self.vector}; {shares}; {self.cycles:.0f} cycles; strides {strides}\n{self.kernel}"


def share(kernels: list[Vectorised], target: Target, threads: int) -> list[Task]:
    written = {store.access.buffer for kernel, _ in kernels for store in kernel.stores}

    def options(kernel: Vectorised) -> list[Option[Task]]:
        tasks = (Task.of(*kernel, splits, target) for splits in dict.fromkeys(_splittings(kernel, threads)))
        return [_option(task, written, threads, target.costs) for task in tasks]

    return solve(list(map(options, kernels)))[0]


def owners(access: Access, splits: tuple[Split, ...]) -> Label | None:
    """Equal for two accesses in which each share touches the same block of the buffer, and no other's."""
    blocks = []
    for split in splits:
        for dimension, index in enumerate(access.indices):
            if (factor := index.factor(split.axis)) <= 0:
                continue
            least, greatest = index.bounds
            others_stay_within_a_step = greatest // factor - least // factor == split.axis.extent - 1
            if others_stay_within_a_step:
                blocks.append((dimension, least // factor * factor, factor * split.share, split.parts))
                break
        else:
            return None
    return tuple(blocks)


def _splittings(kernel: Vectorised, threads: int) -> Iterator[tuple[Split, ...]]:
    serial, sliding = write_conflict(*kernel)
    axes = [axis for axis in kernel.kernel.free if axis not in serial + sliding]

    def splits(axis: Axis, parts: int) -> list[Split]:
        # Along the vector axis, threads must not write to one cache line. Along another, the same share may
        # match that of another kernel.
        even = ceil_div(axis.extent, parts)
        shares = [round_up(even, CACHE_LINE // 4), *([] if axis is kernel.vector else [even])]
        return [Split(axis, share) for share in dict.fromkeys(shares) if share < axis.extent]

    yield ()
    for axis in axes:
        yield from ((split,) for split in splits(axis, threads))
    root = math.isqrt(threads)
    for parts in (n for n in range(2, root + 1) if threads % n == 0 or n == root):
        for first, second in permutations(sorted(axes, key=lambda axis: -axis.extent)[:3], 2):
            yield from zip(splits(first, parts)[-1:], splits(second, threads // parts)[-1:], strict=False)


def _option(task: Task, written: set[Buffer], threads: int, costs: CostModel) -> Option[Task]:
    wishes = []
    for access in task.kernel.accesses:
        if access.buffer in written:
            part = math.prod(share / axis.extent for axis, share in task.splits if axis in access.axes)
            foreign_bytes = access.bytes * part * (1 - 1 / threads)
            penalty = foreign_bytes * costs.remote_byte
            # Updates come last and off the critical path: they share one barrier, as do the readers of state.
            if not access.buffer.state:
                penalty = penalty / 2 if task.kernel.updates else penalty + costs.barrier
            label = owners(access, task.splits)
            wishes.append(Wish(access.buffer, () if label is None else [label], penalty))
    return Option(task, task.cycles + _seams(task) * costs.false_sharing, wishes)


def _seams(task: Task) -> float:
    """How often a share's stores run up to another's. Prefetching overshoots there, and takes its lines."""
    shares, count = dict(task.splits), 0.0
    for store in task.kernel.stores:
        index = address(store.access)
        if runs := [abs(index.factor(axis)) * share for axis, share in task.splits if index.factor(axis)]:
            count += math.prod(shares.get(axis, axis.extent) for axis in store.access.axes) / min(runs)
    return count
