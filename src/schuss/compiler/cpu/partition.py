"""Shares each kernel among the threads, and groups the kernels into phases with a barrier after each.

A thread that reads only what it wrote itself needs no barrier, and finds its data in its own cache. So the
shares are chosen together, by labelling each buffer with the way in which the threads own it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import permutations
from typing import NamedTuple

from schuss.compiler.cpu.labelling import Label, Option, Wish, solve
from schuss.compiler.cpu.layout import Vectorised, overlapping_axes
from schuss.compiler.cpu.target import Target
from schuss.compiler.cpu.tiles import best_tile, ceil_div, round_up
from schuss.compiler.kernel import Access, Axis, Buffer, Index, Kernel

_LEAST_CYCLES_PER_THREAD = 15_000
_CYCLES_PER_BARRIER = 300
_CYCLES_PER_FOREIGN_BYTE = 0.06
_LONGEST_PHASE = 500_000  # cycles; memory is reused only from one phase to the next


class Split(NamedTuple):
    axis: Axis
    share: int

    @property
    def parts(self) -> int:
        return ceil_div(self.axis.extent, self.share)


class Task(NamedTuple):
    kernel: Kernel
    vector: Axis | None
    splits: tuple[Split, ...]  # with none, the first thread does it all
    cycles: float

    def __str__(self) -> str:
        shares = ", ".join(f"{split.share} of {split.axis}" for split in self.splits) or "one thread"
        strides = ", ".join(
            f"{buffer} {buffer.strides}" for buffer, _ in self.kernel.accesses if buffer.shape
        )
        return f"# vector {self.vector}; {shares}; about {self.cycles:.0f} cycles; strides {strides}\n{self.kernel}"


@dataclass
class Phase:
    tasks: list[Task] = field(default_factory=list)
    cycles: float = 0
    guarded: bool = False  # the program stops before it if a check has failed

    def __str__(self) -> str:
        return "\n".join(["# phase", *map(str, self.tasks)])


def partition(kernels: list[Vectorised], target: Target, most_threads: int) -> tuple[list[Phase], int]:
    """The phases, and the number of threads that is worth using."""
    tasks = [_task(kernel, (), target) for kernel in kernels]
    threads = max(1, min(most_threads, int(sum(task.cycles for task in tasks) / _LEAST_CYCLES_PER_THREAD)))
    if threads > 1:
        written = {store.access.buffer for task in tasks for store in task.kernel.stores}
        tasks, _ = solve([list(_options(kernel, written, target, threads)) for kernel in kernels])
    return _phases(tasks, _LONGEST_PHASE if threads > 1 else 0), threads


def _task(kernel: Vectorised, splits: tuple[Split, ...], target: Target) -> Task:
    serial, _ = overlapping_axes(kernel.kernel)
    return Task(*kernel, splits, best_tile(*kernel, target, serial, dict(splits)).cycles)


def _splittings(kernel: Vectorised, target: Target, threads: int) -> Iterator[tuple[Split, ...]]:
    serial, private = overlapping_axes(kernel.kernel)
    axes = [axis for axis in kernel.kernel.free if axis not in serial + private]

    def splits(axis: Axis, parts: int) -> list[Split]:
        # Even off the vector axis, whole vectors may match how another kernel shares the same buffer.
        share = ceil_div(axis.extent, parts)
        shares = [round_up(share, target.lanes), *([] if axis is kernel.vector else [share])]
        return [Split(axis, share) for share in dict.fromkeys(shares) if share < axis.extent]

    yield ()
    for axis in axes:
        yield from ((split,) for split in splits(axis, threads))
    for parts in range(2, math.isqrt(threads) + 1):
        for first, second in permutations(sorted(axes, key=lambda axis: -axis.extent)[:3], 2):
            yield from zip(splits(first, parts)[-1:], splits(second, threads // parts)[-1:], strict=False)


def _options(
    kernel: Vectorised, written: set[Buffer], target: Target, threads: int
) -> Iterator[Option[Task]]:
    for splits in _splittings(kernel, target, threads):
        task, wishes = _task(kernel, splits, target), []
        for access in task.kernel.accesses:
            if access.buffer in written:
                shares = dict(splits)
                elements = math.prod(shares.get(axis, axis.extent) for axis in access.axes)
                foreign = min(elements, math.prod(access.buffer.shape)) * (1 - 1 / threads)
                penalty = (
                    _CYCLES_PER_BARRIER + foreign * access.buffer.dtype.itemsize * _CYCLES_PER_FOREIGN_BYTE
                )
                owners = _owners(access, splits)
                wishes.append(Wish(access.buffer, () if owners is None else [owners], penalty))
        yield Option(task, task.cycles, wishes)


def _owners(access: Access, splits: tuple[Split, ...]) -> Label | None:
    """Equal for two accesses in which each thread touches the same block of the buffer, and no other thread's."""
    owners = []
    for split in splits:
        for dimension, index in enumerate(access.indices):
            factor = index.factor(split.axis)
            least, greatest = Index.sum([(index, 1), (Index.of(split.axis), -factor)]).bounds
            if factor > 0 and least // factor == greatest // factor:
                owners.append((dimension, least // factor * factor, factor * split.share, split.parts))
                break
        else:
            return None
    return tuple(owners)


def _phases(tasks: list[Task], longest: float) -> list[Phase]:
    """Each task joins the first phase in which it can run. With one thread, each is a phase, in the same order."""
    phases: list[Phase] = []
    uses: dict[Buffer, list[tuple[int, Label, bool]]] = defaultdict(list)  # phase, owners, whether it writes
    checked = -1  # the phase of the latest check
    for task in tasks:
        stored = {store.access for store in task.kernel.stores}
        own = [
            (access.buffer, _owners(access, task.splits), access in stored) for access in task.kernel.accesses
        ]
        number = max(
            (
                phase + (owners is None or owners != theirs)
                for buffer, owners, writes in own
                for phase, theirs, they_write in uses[buffer]
                if writes or they_write
            ),
            default=0,
        )
        updates = any(access.buffer.state for access in stored)
        number = max(number, checked + 1 if updates else 0)
        while number < len(phases) and phases[number].cycles > longest:
            number += 1
        if number == len(phases):
            phases.append(Phase())
        phases[number].tasks.append(task)
        phases[number].cycles += task.cycles
        checked = max(checked, number if task.kernel.checks else -1)
        for buffer, owners, writes in own:
            uses[buffer].append((number, owners, writes))
    if checked >= 0:
        phases += [Phase()] * (checked + 2 - len(phases))
        phases[checked + 1].guarded = True
    return phases
