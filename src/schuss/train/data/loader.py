"""Bringing an epoch's rows to where a program can read them, one block of batches after another."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from schuss.ir.arrays import cupy, explaining_memory, to_cuda
from schuss.ir.primitives import Array
from schuss.train.data.batch_plan import Portion, Stretch, from_common_rows, from_shards, require_rows
from schuss.train.data.examples import Examples, Form
from schuss.train.data.streaming import Source, read_ahead
from schuss.train.problem import Task
from schuss.train.process_group import SAME_OR_SHARDED

Kind = tuple[Form, int, bool]  # of a batch: its form, its rows, and whether they are gathered

_BLOCK_BYTES = {"cpu": 2 << 20, "cuda": 32 << 20}  # for a GPU, enough to hide the cost of a call
_LONG_ORDER = 1 << 17  # rows. A shorter order goes to the GPU with each call, beside the cursor


class Block(NamedTuple):
    """Batches that one call of one program can run. Without an order, the arrays are the one batch."""

    form: Form
    arrays: Sequence[Array]
    order: Array | None
    stretch: Stretch

    @property
    def batches(self) -> range:
        """Their numbers in the epoch."""
        return self.stretch.batches

    @property
    def rows(self) -> int:
        """On all ranks together."""
        return len(self.stretch.batches) * self.stretch.portion.total

    def part(self, start: int, stop: int) -> "Block":
        return Block(self.form, self.arrays, self.order, self.stretch.part(range(start, stop)))


def feed_for(task: Task) -> "RowFeed | SourceFeed":
    return RowFeed(task) if task.source is None else SourceFeed(task, task.source)


class RowFeed:
    """Arrays. A program gathers from them in place if it can, and otherwise gets copies of a few batches."""

    def __init__(self, task: Task) -> None:
        self._task, self._form = task, task.examples.form()
        team, batching = task.team, task.batching()
        self._stretches = list(
            from_shards(batching, team.rank, task.shards)
            if team.sharded
            else from_common_rows(batching, team.rank, team.size)
        )
        self.expected_length = batching.total
        whole = batching.total == team.size == 1 and task.examples.subset is None
        self._gathers = not whole or task.resident is None
        self._stage = _Stage(task.device)

    def first_kind(self) -> Kind:
        return self._form, self._stretches[0].portion.computed, self._gathers

    def blocks(self, order: Array, wanted: range | None) -> Iterator[Block]:
        stretches = self._stretches if wanted is None else _within(self._stretches, wanted)
        if (arrays := self._task.resident) is None:
            copies = itertools.chain.from_iterable(read_ahead(self._copies(order, stretches), 2))
            return (self._stage.block(*each) for each in copies)
        if self._gathers and self._task.device == "cuda" and len(order) > _LONG_ORDER:
            order = to_cuda(order)
        return iter([Block(self._form, arrays, order if self._gathers else None, each) for each in stretches])

    def _copies(self, order: Array, stretches: list[Stretch]) -> Iterator[tuple[Examples, range, Portion]]:
        examples = self._task.examples
        most_rows = _BLOCK_BYTES[self._task.device] * len(examples.target) // max(examples.nbytes, 1)
        for stretch in stretches:
            size = stretch.portion.computed
            most = max(1, most_rows // size)
            for skipped in range(0, len(stretch.batches), most):
                part = stretch.part(stretch.batches[skipped : skipped + most])
                starts = part.start + part.stride * np.arange(len(part.batches))
                rows = order[np.add.outer(starts, np.arange(size)).ravel()]
                yield examples.take(rows), part.batches, part.portion


def _within(stretches: Sequence[Stretch], wanted: range) -> list[Stretch]:
    return [
        each.part(common)
        for each in stretches
        if (common := range(max(each.batches.start, wanted.start), min(each.batches.stop, wanted.stop)))
    ]


class SourceFeed:
    """A source's batches, in its own order. In one process, those that are ready and alike make one block."""

    def __init__(self, task: Task, source: Source) -> None:
        self._task, self._source, self._least = task, source, task.min_batch
        self.expected_length, self._stage = source.stated_length, _Stage(task.device)

    def first_kind(self) -> Kind:
        first, team = self._source.first, self._task.team
        if not team.sharded:
            require_rows(len(first), self._least)
        size = len(first) if team.sharded else Portion.even(len(first), team.rank, team.size).computed
        return first.form(), size, True

    def blocks(self, order: Array, wanted: range | None) -> Iterator[Block]:
        """Always a whole pass."""
        done = 0
        for rows, count, portion in self._alone() if self._task.team.size == 1 else self._in_step():
            require_rows(portion.total, self._least)
            yield self._stage.block(rows, range(done, done + count), portion)
            done += count

    def _alone(self) -> Iterator[tuple[Examples, int, Portion]]:
        for ready in self._source.groups(self._least):
            for (size, _), group in itertools.groupby(ready, lambda batch: (len(batch), batch.form())):
                alike = list(group)
                yield Examples.joined(alike), len(alike), Portion(0, size, size)

    def _in_step(self) -> Iterator[tuple[Examples, int, Portion]]:
        """The ranks compare notes before each batch, so that none waits for a step that never comes."""
        team, batches = self._task.team, itertools.chain.from_iterable(self._source.groups(self._least))
        while True:
            batch = next(batches, None)
            notes = team.everyone((0, 0) if batch is None else (len(batch), zlib.crc32(batch.target.data)))
            if not any(sizes := [size for size, _ in notes]):
                return
            if team.sharded:  # a rank whose source has ended keeps the others company
                yield batch or self._source.first.part(0, 1), 1, Portion.among(sizes, team.rank)
            elif batch is not None and len(set(notes)) == 1:
                portion = Portion.even(len(batch), team.rank, team.size)
                yield batch.part(portion.first, portion.first + portion.computed), 1, portion
            else:
                raise ValueError(f"The ranks' sources gave different batches. {SAME_OR_SHARDED}")


class _Stage:
    """Where streamed rows lie while they are used. A GPU's program is bound to addresses, so these last."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._buffers: dict[object, Any] = {}

    def block(self, rows: Examples, batches: range, portion: Portion) -> Block:
        """The rows are in order already. They are gathered all the same, so one program serves any data."""
        arrays = rows.arrays()
        if self._device == "cuda":
            arrays = list(itertools.starmap(self._uploaded, enumerate(arrays)))
        return Block(rows.form(), arrays, rows.rows(), Stretch(batches, 0, portion.computed, portion))

    def _uploaded(self, slot: int, array: Array) -> Any:
        key = slot, array.dtype
        if key not in self._buffers or self._buffers[key].size < array.size:
            with explaining_memory():
                self._buffers[key] = cupy().empty(2 * array.size, array.dtype)
        place = self._buffers[key][: array.size].reshape(array.shape)
        place.set(array)
        return place
