"""Running tensor code on one batch after another without returning to Python."""

import time
from collections.abc import Callable, Iterator

from schuss import core
from schuss.compiler import Program
from schuss.core import tracing
from schuss.ir.graph import ANY_LENGTH
from schuss.ir.primitives import Array
from schuss.ir.storage import Storage
from schuss.train.task import Batch, Task

_SLICE_SECONDS = 0.05  # how long native code runs before Python may notice Ctrl-C and show progress


class Sweep:
    """`body`, compiled for the task's batches. It keeps its results by writing to tensors in place.

    The program gathers a batch's rows itself, from `order` at a cursor that it advances.
    """

    def __init__(self, task: Task, body: Callable[[Batch], None]) -> None:
        examples = task.examples
        batching = task.batching()
        (self._size, self._whole, last), self._count = batching, batching.total
        self._gathers = self._count > 1 or examples.subset is not None
        self._arrays = [*examples.inputs, examples.target]
        self._arrays += [] if examples.weights is None else [examples.weights]
        self._inputs, self._rows = len(examples.inputs), len(examples)
        self._cursor = core.zeros((), dtype=core.int64)
        self._pace = 1
        self.changes: set[Storage] = set()  # all that a run writes to
        self._main = self._compile(body, self._size)
        self._last = self._compile(body, last) if last else None
        self.changes.discard(self._cursor.storage)

    def __len__(self) -> int:
        return self._count

    def rows(self, batches: range) -> int:
        return (
            self._rows if batches.stop == self._count else batches.stop * self._size
        ) - batches.start * self._size

    def _compile(self, body: Callable[[Batch], None], size: int) -> Program:
        with tracing.Trace() as trace, core.enable_grad():
            length = ANY_LENGTH if self._gathers else size
            data = [trace.argument((length, *array.shape[1:]), array.dtype) for array in self._arrays]
            if self._gathers:
                order = trace.argument((ANY_LENGTH,), core.int64)
                rows = core.take_rows(order, self._cursor + core.arange(size))
                data = [core.take_rows(array, rows) for array in data]
                self._cursor.add_(size)
            target, *weights = data[self._inputs :]
            body(Batch(data[: self._inputs], target, weights[0] if weights else None))
            graph = trace.finish()
        self.changes |= {storage for storage, node in graph.states.items() if node in graph.updates}
        return Program(graph)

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
