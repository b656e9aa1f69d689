"""Running tensor code on one batch after another without returning to Python."""

import time
from collections.abc import Callable, Iterator

from schuss import core
from schuss.compiler import Program
from schuss.core import tracing
from schuss.ir.graph import ANY_LENGTH
from schuss.ir.primitives import Array
from schuss.ir.storage import Storage
from schuss.train.data import Examples
from schuss.train.task import Batch, Task

Body = Callable[[Batch], None]

_SLICE_SECONDS = 0.05  # how long native code runs before Python may notice Ctrl-C and show progress
_MOST_FORMS = 8


class Programs:
    """One piece of tensor code, compiled for each form of batch that it has met."""

    def __init__(self) -> None:
        self.cursor = core.zeros((), dtype=core.int64)
        self.changes: set[Storage] = set()  # all that they write to, but for the cursor
        self._by_form: dict[object, Program] = {}

    def get(self, body: Body, examples: Examples, size: int, gathers: bool) -> Program:
        specs = tuple((array.shape[1:], array.dtype) for array in examples.arrays())
        form = size, gathers, len(examples.inputs), specs
        program = self._by_form.pop(form, None) or self._compile(body, examples, size, gathers)
        self._by_form = dict([*self._by_form.items(), (form, program)][-_MOST_FORMS:])
        return program

    def _compile(self, body: Body, examples: Examples, size: int, gathers: bool) -> Program:
        with tracing.Trace() as trace, core.enable_grad():
            length = ANY_LENGTH if gathers else size
            data = [trace.argument((length, *array.shape[1:]), array.dtype) for array in examples.arrays()]
            if gathers:
                order = trace.argument((ANY_LENGTH,), core.int64)
                rows = core.take_rows(order, self.cursor + core.arange(size))
                data = [core.take_rows(array, rows) for array in data]
                self.cursor.add_(size)
            weights = None if examples.weights is None else data.pop()
            body(Batch(data[:-1], data[-1], weights))
            graph = trace.finish()
        written = {storage for storage, node in graph.states.items() if node in graph.updates}
        self.changes |= written - {self.cursor.storage}
        return Program(graph)


class Sweep:
    """`body`, compiled for the task's batches. It keeps its results by writing to tensors in place.

    The program gathers a batch's rows itself, from `order` at a cursor that it advances.
    """

    def __init__(self, task: Task, body: Body, programs: Programs | None = None) -> None:
        examples, batching, programs = task.examples, task.batching(), programs or Programs()
        self._size, self._whole, last = batching
        self._count, self._rows, self._arrays = batching.total, len(examples), examples.arrays()
        self._gathers = self._count > 1 or examples.subset is not None
        self._main = programs.get(body, examples, self._size, self._gathers)
        self._last = programs.get(body, examples, last, self._gathers) if last else None
        self._cursor, self.changes = programs.cursor, programs.changes
        self._pace = 1

    def __len__(self) -> int:
        return self._count

    def rows(self, batches: range) -> int:
        stop = self._rows if batches.stop == self._count else batches.stop * self._size
        return stop - batches.start * self._size

    def run(self, order: Array, batches: range) -> None:
        arguments = [*self._arrays, order] if self._gathers else self._arrays
        self._cursor.storage.array[...] = batches.start * self._size
        if (repeat := min(batches.stop, self._whole) - batches.start) > 0:
            self._main(*arguments, repeat=repeat)
        if self._last is not None and batches.stop > self._whole:
            self._last(*arguments)

    def slices(self, whole: range, longest: int | None = None) -> Iterator[range]:
        """These batches, in runs that take the caller about `_SLICE_SECONDS` each."""
        start, stop = whole.start, whole.stop
        while start < stop:
            batches, began = range(start, min(stop, start + self._pace)), time.perf_counter()
            yield batches
            pace = int(len(batches) * _SLICE_SECONDS / max(time.perf_counter() - began, 1e-6))
            start, self._pace = batches.stop, max(1, min(pace, longest or pace))
