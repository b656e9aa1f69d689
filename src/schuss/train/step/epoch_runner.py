"""Running tensor code on one batch after another without returning to Python."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial

from schuss import core
from schuss.compiler import Program
from schuss.core import Tensor, tracing
from schuss.core.base import raw_array
from schuss.core.distributed.batch_shard import BatchShard
from schuss.ir.graph import ANY_LENGTH, Graph
from schuss.ir.lru import LruCache
from schuss.ir.primitives import Array
from schuss.ir.storage import Storage
from schuss.train.data.loader import BatchGroup, BatchKind, loader_for
from schuss.train.problem import Batch, TrainingProblem
from schuss.train.step.traced import Traced

BatchFunction = Callable[[Batch], object]

_SLICE_SECONDS = 0.05  # how long native code runs before Python may notice Ctrl-C and show progress
_MOST_KINDS = 16


class Programs:
    """The traced programs of one function, one for each kind of batch, and the tensors that they share."""

    def __init__(self, problem: TrainingProblem, precision: str = "float32", **others: object) -> None:
        """`others` is all that the code reads besides the model, the loss and the transform."""
        self._ranks = problem.ranks
        self.cursor = core.zeros((), dtype=core.int64)
        # For ranks, the stride and the rank slice. As data, so that dividing the rows needs few programs.
        self.place = core.zeros(4, dtype=core.int64)
        self.changes: set[Storage] = set()  # all that they write to, but for the cursor
        self._by_kind: LruCache[object, Traced] = LruCache(_MOST_KINDS)
        compile = partial(_compiled, self.changes, self.cursor, problem.device, precision)
        self._new_traced = partial(Traced, problem.parts | others, compile)

    def __getitem__(self, kind: object) -> Traced:
        return self._by_kind.fetch(kind, self._new_traced)

    def are_valid(self) -> bool:
        return all(traced.is_valid() for traced in self._by_kind.values())

    def on_batch(self, body: BatchFunction, kind: BatchKind, trace: tracing.Trace) -> None:
        signature, size, gathers = kind
        length = ANY_LENGTH if gathers else size
        data = [trace.argument((length, *shape), dtype) for shape, dtype in signature.specs]
        stride, shard = self._shard(size)
        if gathers:
            order = trace.argument((ANY_LENGTH,), core.int64)
            rows = core.take_rows(order, self.cursor + core.arange(size))
            data = [core.take_rows(array, rows) for array in data]
            self.cursor.add_(stride)
        with core.enable_grad():
            body(Batch.of(data, signature, shard))

    def _shard(self, size: int) -> tuple[int | Tensor, BatchShard | None]:
        if self._ranks is None:
            return size, None
        stride, first, own, total = self.place.unbind()
        return stride, BatchShard(self._ranks, size, first, total.double(), own.double() / total)


def _compiled(changes: set[Storage], cursor: Tensor, device: str, precision: str, graph: Graph) -> Program:
    changes |= {storage for storage, node in graph.states.items() if node in graph.updates} - {cursor.storage}
    return Program(graph, device, precision)


class EpochRunner:
    """`body`, compiled for the problem's batches. It keeps its results by writing to tensors in place.

    The program gathers a batch's rows itself, from a group's order at a cursor that it advances. Only the
    first kind of batch is traced beforehand, since each trace stands for the next run of the user's code.
    """

    def __init__(self, problem: TrainingProblem, body: BatchFunction, programs: Programs | None = None):
        self._body, self._programs, self._loader = body, programs or Programs(problem), loader_for(problem)
        self._code, self._distributed = problem.code, problem.ranks is not None
        kind = self._loader.first_kind()
        self._first = self._programs[kind]
        self._first.prepare(partial(self._programs.on_batch, body, kind), problem.code)
        self._slice_length = 1
        self.fraction_per_batch = 1 / (self._loader.expected_length or math.inf)  # of an epoch, or 0

    def reads(self, owner: object) -> bool:
        """Whether the user's code reads an attribute of this object."""
        return self._first.guards is not None and self._first.guards.cover(owner)

    @property
    def changes(self) -> set[Storage]:
        """What a run writes to. Asking compiles the first program."""
        self._first.program()
        return self._programs.changes

    def run(self, group: BatchGroup) -> None:
        signature, arrays, order, (batches, start, stride, rank_slice) = group
        programs, kind = self._programs, (signature, rank_slice.computed, order is not None)
        traced, body = programs[kind], partial(programs.on_batch, self._body, kind)
        if self._distributed:
            raw_array(programs.place)[...] = stride, *rank_slice
        if order is not None:
            raw_array(programs.cursor)[...] = start
            arrays = [*arrays, order]
        left = len(batches)
        while left:
            program = traced.spend(body, self._code)
            count = left if traced.steady else 1
            program(*arrays, repeat=count)
            left -= count

    def slices(
        self, order: Array, wanted: range | None = None, longest: int | None = None
    ) -> Iterator[BatchGroup]:
        """The epoch's batches, or those wanted, in runs that take the caller about `_SLICE_SECONDS` each."""
        for group in self._loader.groups(order, wanted):
            batches = group.run.batches
            if 2 * len(batches) <= self._slice_length:  # not worth timing
                yield group
                continue
            start = batches.start
            while start < batches.stop:
                stop, began = min(batches.stop, start + self._slice_length), time.perf_counter()
                yield group.part(start, stop)
                fitting = int((stop - start) * _SLICE_SECONDS / max(time.perf_counter() - began, 1e-6))
                start, self._slice_length = stop, max(1, min(fitting, longest or fitting))
