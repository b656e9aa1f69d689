"""Bringing an epoch's rows to where a program can read them, one group of batches after another."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from schuss.core.jit.families import Numbers
from schuss.ir.arrays import cupy, explaining_memory, to_cuda
from schuss.ir.primitives import Array
from schuss.train.data.batch_plan import BatchRun, RankSlice, from_common_rows, from_shards, require_rows
from schuss.train.data.examples import BatchSignature, Examples
from schuss.train.data.sequences import Sequences, batches_of_one_length
from schuss.train.data.streaming import BatchSource, read_ahead
from schuss.train.problem import TrainingProblem
from schuss.train.process_group import SAME_OR_SHARDED

_FEW_SIZES = 3  # of a source's batches, which get programs of their own
_GROUP_BYTES = {"cpu": 2 << 20, "cuda": 32 << 20}  # for a GPU, enough to hide the cost of a call
_LONG_ORDER = 1 << 17  # rows. A shorter order goes to the GPU with each call, beside the cursor


class BatchKind(NamedTuple):
    signature: BatchSignature
    size: int
    gathers: bool

    def numbers(self) -> Numbers:
        return self.size, *(length for shape, _ in self.signature.specs for length in shape)

    def with_numbers(self, numbers: Numbers) -> "BatchKind":
        size, lengths = numbers[0], iter(numbers[1:])
        specs = tuple((tuple(next(lengths) for _ in shape), dtype) for shape, dtype in self.signature.specs)
        return BatchKind(self.signature._replace(specs=specs), size, self.gathers)


class BatchGroup(NamedTuple):
    """Batches that one call of one program can run. Without an order, the arrays are the one batch."""

    signature: BatchSignature
    arrays: Sequence[Array]
    order: Array | None
    run: BatchRun

    @property
    def kind(self) -> BatchKind:
        return BatchKind(self.signature, self.run.rank_slice.computed, self.order is not None)

    @property
    def batches(self) -> range:
        """Their numbers in the epoch."""
        return self.run.batches

    @property
    def rows(self) -> int:
        """On all ranks together."""
        return len(self.run.batches) * self.run.rank_slice.total

    def part(self, start: int, stop: int) -> "BatchGroup":
        return BatchGroup(self.signature, self.arrays, self.order, self.run.part(range(start, stop)))


def loader_for(problem: TrainingProblem) -> "ArrayLoader | SequenceLoader | SourceLoader":
    """Each loader has `varying(kind)`, which says which of that kind's numbers are to be symbols."""
    if problem.source is not None:
        return SourceLoader(problem, problem.source)
    return SequenceLoader(problem) if problem.examples.lengths() else ArrayLoader(problem)


class ArrayLoader:
    """Batches of arrays. A program gathers them in place if it can, and otherwise gets a few copied."""

    def __init__(self, problem: TrainingProblem) -> None:
        self._problem, self._signature = problem, problem.examples.signature()
        world, batch_plan = problem.world, problem.batch_plan()
        self._runs = list(
            from_shards(batch_plan, world.rank, problem.shard_sizes)
            if world.sharded
            else from_common_rows(batch_plan, world.rank, world.size)
        )
        self.expected_length = batch_plan.total
        whole = batch_plan.total == world.size == 1 and problem.examples.subset is None
        self._gathers, self.room = not whole or problem.resident is None or problem.room > 0, problem.room
        self._staging = _StagingBuffers(problem.device)

    def first_kind(self) -> BatchKind:
        return BatchKind(self._signature, self._runs[0].rank_slice.computed, self._gathers)

    def varying(self, kind: BatchKind) -> tuple[bool, ...]:
        return (self.room > 0,)

    def groups(self, order: Array, wanted: range | None) -> Iterator[BatchGroup]:
        runs = self._runs if wanted is None else _within(self._runs, wanted)
        if (arrays := self._problem.resident) is None:
            copies = itertools.chain.from_iterable(read_ahead(self._copies(order, runs), 2))
            return (self._staging.group(*each) for each in copies)
        if self._gathers and self._problem.device == "cuda" and len(order) > _LONG_ORDER:
            order = to_cuda(order)
        return (BatchGroup(self._signature, arrays, order if self._gathers else None, run) for run in runs)

    def _copies(self, order: Array, runs: list[BatchRun]) -> Iterator[tuple[Examples, range, RankSlice]]:
        examples = self._problem.examples
        most_rows = _GROUP_BYTES[self._problem.device] * len(examples.target) // max(examples.nbytes, 1)
        for run in runs:
            size = run.rank_slice.computed
            most = max(1, most_rows // size)
            for skipped in range(0, len(run.batches), most):
                part = run.part(run.batches[skipped : skipped + most])
                starts = part.start + part.stride * np.arange(len(part.batches))
                rows = order[np.add.outer(starts, np.arange(size)).ravel()]
                yield examples.take(rows), part.batches, part.rank_slice


def _within(runs: Sequence[BatchRun], wanted: range) -> list[BatchRun]:
    return [
        each.part(common)
        for each in runs
        if (common := range(max(each.batches.start, wanted.start), min(each.batches.stop, wanted.stop)))
    ]


class SequenceLoader:
    """Rows that differ in length, in batches that are padded if the model can tell, or else of one length."""

    def __init__(self, problem: TrainingProblem) -> None:
        self._problem, self._staging = problem, _StagingBuffers(problem.device)
        self.expected_length, self.room = problem.batches(), min(problem.batch_size, problem.size)
        examples = problem.examples
        ragged = [isinstance(each, Sequences) for each in examples.inputs]
        ragged += [examples.target_lengths is not None] * 2
        axes = zip(ragged, examples.signature().specs, strict=False)
        self._varying = True, *(flag and not axis for flag, (shape, _) in axes for axis in range(len(shape)))

    def first_kind(self) -> BatchKind:
        largest = max(self._batches(self._problem.examples.rows()), key=len)
        return self._group(0, largest).kind

    def varying(self, kind: BatchKind) -> tuple[bool, ...]:
        return self._varying

    def groups(self, order: Array, wanted: range | None) -> Iterator[BatchGroup]:
        batches = enumerate(self._batches(order))
        return (self._group(number, rows) for number, rows in batches if wanted is None or number in wanted)

    def _batches(self, order: Array) -> list[Array]:
        problem = self._problem
        if problem.sorts_by_length:
            return batches_of_one_length(order, problem.examples.lengths(), problem.batch_size)
        plan = problem.batch_plan()
        return np.split(order, plan.size * np.arange(1, plan.total))

    def _group(self, number: int, rows: Array) -> BatchGroup:
        world, batch = self._problem.world, self._problem.examples.take(rows)
        require_rows(len(rows), self._problem.min_batch)
        own = RankSlice.even(len(rows), world.rank, world.size)
        batch = batch if world.size == 1 else batch.part(own.first, own.first + own.computed)
        return self._staging.group(batch, range(number, number + 1), own)


class SourceLoader:
    """A source's batches, in its own order. In one process, those that are ready and alike make one group."""

    def __init__(self, problem: TrainingProblem, source: BatchSource) -> None:
        self._world, self._source, self._least = problem.world, source, problem.min_batch
        self.expected_length, self._staging = source.stated_length, _StagingBuffers(problem.device)
        self.room, self._sizes, self._first = 0, set[int](), self.first_kind().numbers()

    def first_kind(self) -> BatchKind:
        first, world = self._source.first, self._world
        if not world.sharded:
            require_rows(len(first), self._least)
        size = len(first) if world.sharded else RankSlice.even(len(first), world.rank, world.size).computed
        return BatchKind(first.signature(), size, True)

    def varying(self, kind: BatchKind) -> tuple[bool, ...]:
        """What differs from the first batch. A few sizes of batch alone do not count."""
        first, numbers = self._first, kind.numbers()
        flags = [n != m for n, m in itertools.zip_longest(numbers, first[: len(numbers)])]
        if not any(flags[1:]) and len(self._sizes) < _FEW_SIZES:
            self._sizes.add(kind.size)
        return flags[0] and (any(flags[1:]) or kind.size not in self._sizes), *flags[1:]

    def groups(self, order: Array, wanted: range | None) -> Iterator[BatchGroup]:
        done = 0
        for rows, count, rank_slice in self._in_lockstep() if self._world.size > 1 else self._joined():
            require_rows(rank_slice.total, self._least)
            group = self._staging.group(rows, range(done, done := done + count), rank_slice)
            if wanted is None:
                yield group
            else:
                yield from (group._replace(run=run) for run in _within([group.run], wanted))
                if done >= wanted.stop:
                    return

    def _joined(self) -> Iterator[tuple[Examples, int, RankSlice]]:
        for ready in self._source.prefetched(self._least):
            for (size, _), batches in itertools.groupby(ready, lambda batch: (len(batch), batch.signature())):
                alike = list(batches)
                yield Examples.joined(alike), len(alike), RankSlice(0, size, size)

    def _in_lockstep(self) -> Iterator[tuple[Examples, int, RankSlice]]:
        """The ranks compare sizes and checksums before each batch, so that none waits for ever."""
        world, batches = self._world, itertools.chain.from_iterable(self._source.prefetched(self._least))
        while True:
            batch = next(batches, None)
            digests = world.allgather((len(batch), zlib.crc32(batch.target.data)) if batch else (0, 0))
            if not any(sizes := [size for size, _ in digests]):
                return
            if world.sharded:  # a rank whose source has ended still joins every sum
                yield batch or self._source.first.part(0, 1), 1, RankSlice.among(sizes, world.rank)
            elif batch is not None and len(set(digests)) == 1:
                rank_slice = RankSlice.even(len(batch), world.rank, world.size)
                yield batch.part(rank_slice.first, rank_slice.first + rank_slice.computed), 1, rank_slice
            else:
                raise ValueError(f"The ranks' sources gave different batches. {SAME_OR_SHARDED}")


class _StagingBuffers:
    """Device buffers for streamed rows. They are reused, since a GPU's program is bound to addresses."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._buffers: dict[object, Any] = {}

    def group(self, rows: Examples, batches: range, rank_slice: RankSlice) -> BatchGroup:
        """The rows are in order already. They are gathered all the same, so one program serves any data."""
        arrays = rows.arrays()
        if self._device == "cuda":
            arrays = list(itertools.starmap(self._uploaded, enumerate(arrays)))
        run = BatchRun(batches, 0, rank_slice.computed, rank_slice)
        return BatchGroup(rows.signature(), arrays, rows.rows(), run)

    def _uploaded(self, slot: int, array: Array) -> Any:
        key = slot, array.dtype
        if key not in self._buffers or self._buffers[key].size < array.size:
            with explaining_memory():
                self._buffers[key] = cupy().empty(2 * array.size, array.dtype)
        place = self._buffers[key][: array.size].reshape(array.shape)
        place.set(array)
        return place
