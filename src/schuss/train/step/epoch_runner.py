"""Running tensor code on one batch after another without returning to Python."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

from schuss import core
from schuss.compiler import Program
from schuss.compiler.buckets.ladder import Pool
from schuss.core import Tensor, tracing
from schuss.core.base import raw_array
from schuss.core.distributed.batch_shard import BatchShard
from schuss.core.jit.families import Numbers, Pattern
from schuss.ir.graph import Graph
from schuss.ir.lru import LruCache
from schuss.ir.primitives import Array
from schuss.ir.sizes import Binding
from schuss.ir.storage import Storage
from schuss.train.data.loader import BatchGroup, BatchKind, loader_for
from schuss.train.problem import Batch, TrainingProblem
from schuss.train.step.traced import Traced

BatchFunction = Callable[[Batch], object]

_SLICE_SECONDS = 0.05  # how long native code runs before Python may notice Ctrl-C and show progress
_MOST_KINDS = 16
_MOST_PINNED = 256  # traces of one pattern, if the code needs its sizes as plain numbers


class Programs:
    """The traced programs of one function, one for each kind of batch, and the tensors that they share."""

    def __init__(self, problem: TrainingProblem, precision: str = "float32", **others: object) -> None:
        """`others` is all that the code reads besides the model, the loss and the transform."""
        self._ranks = problem.ranks
        self.cursor = core.zeros((), dtype=core.int64)
        # For ranks, the stride and the rank slice. As data, so that dividing the rows needs few programs.
        self.place = core.zeros(4, dtype=core.int64)
        self.changes: set[Storage] = set()  # all that they write to, but for the cursor
        self._by_kind: LruCache[object, list[Traced]] = LruCache(_MOST_KINDS)
        self._pools: LruCache[int, Pool] = LruCache(_MOST_KINDS)  # by the room for rows
        compile = partial(_compiled, self.changes, self.cursor, problem.device, precision)
        self._new_traced = partial(Traced, problem.parts | others, compile)

    def find(self, kind: object, sizes: Numbers = (), room: int = 0, varies: bool = False) -> Traced:
        """With `sizes`, one whose symbols may have those values, and with `room` for the first of them."""
        known = self._by_kind.fetch((kind, room), list)
        for traced in known:
            if traced.admits(sizes):
                return traced
        pool = self._pools.fetch(room, lambda: Pool(learns=False, room=room)) if sizes else None
        known[:] = [traced := self._new_traced(pool, varies), *known[:_MOST_PINNED]]
        return traced

    def are_valid(self) -> bool:
        return all(traced.is_valid() for known in self._by_kind.values() for traced in known)

    def on_batch(self, body: BatchFunction, kind: BatchKind, pattern: Pattern, trace: tracing.Trace) -> None:
        """Its symbols are those of the pattern, and if it gathers, the lengths of the data and the order."""
        symbols: Any = Binding.present().symbols
        signature, size, gathers = kind.with_numbers(pattern.numbers(symbols))
        length = symbols[len(pattern.places)] if gathers else size
        data = [trace.argument((length, *shape), dtype) for shape, dtype in signature.specs]
        stride, shard = self._shard(size)
        if gathers:
            order = trace.argument((symbols[len(pattern.places) + 1],), core.int64)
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


@lru_cache(maxsize=4096)
def _generalised(kind: BatchKind, varying: tuple[bool, ...]) -> tuple[object, Pattern]:
    """What all kinds of one pattern share, and the pattern. Lengths that are equal have one symbol."""
    numbers = kind.numbers()
    other = [0 if flag else n for n, flag in itertools.zip_longest(numbers, varying)]
    other[0] = other[0] or -max(numbers)  # but the rows have one to themselves
    pattern = Pattern.of(numbers, [tuple(other)])
    return kind.with_numbers(pattern.terms), pattern  # type: ignore[arg-type]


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
        self._takes_symbols = True
        kind = self._loader.first_kind()
        self._first = self._prepared(kind, (len(problem.examples),) * 2 * kind.gathers)[0]
        self._slice_length = 1
        self.fraction_per_batch = 1 / (self._loader.expected_length or math.inf)  # of an epoch, or 0

    def _prepared(self, kind: BatchKind, lengths: Numbers) -> tuple[Traced, Numbers]:
        """What stands for the next run on this kind of batch, and the values of its symbols."""
        general, pattern = _generalised(kind, self._loader.varying(kind) if self._takes_symbols else ())
        sizes = pattern.sizes(kind.numbers()) + lengths
        room = self._loader.room if 0 in pattern.places else 0
        traced = self._programs.find(general, sizes, room, varies=bool(pattern.places))
        try:
            traced.prepare(partial(self._programs.on_batch, self._body, kind, pattern), self._code, sizes)
        except Exception:
            if not pattern.places:
                raise
            self._takes_symbols = False  # if plain integers fail too, the user should see it with those
        else:
            return traced, sizes
        return self._prepared(kind, lengths)

    def reads(self, owner: object) -> bool:
        """Whether the user's code reads an attribute of this object."""
        return self._first.guards is not None and self._first.guards.cover(owner)

    @property
    def changes(self) -> set[Storage]:
        """What a run writes to. Asking compiles the first program."""
        self._first.program()
        return self._programs.changes

    def run(self, group: BatchGroup) -> None:
        _, arrays, order, (batches, start, stride, rank_slice) = group
        programs, lengths = self._programs, () if order is None else (len(arrays[0]), len(order))
        if self._distributed:
            raw_array(programs.place)[...] = stride, *rank_slice
        if order is not None:
            raw_array(programs.cursor)[...] = start
            arrays = [*arrays, order]
        left = len(batches)
        while left:
            traced, sizes = self._prepared(group.kind, lengths)
            program = traced.spend(self._code, sizes)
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
