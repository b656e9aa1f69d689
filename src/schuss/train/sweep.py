"""Running tensor code on one batch after another without returning to Python."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator

from schuss import core
from schuss.compiler import Program
from schuss.core import Tensor, tracing
from schuss.core.sharing import Share
from schuss.ir.graph import ANY_LENGTH, Graph
from schuss.ir.primitives import Array
from schuss.ir.storage import Storage
from schuss.train.data import Form
from schuss.train.feed import Block, feed_for
from schuss.train.task import Batch, Task

Body = Callable[[Batch], None]

_SLICE_SECONDS = 0.05  # how long native code runs before Python may notice Ctrl-C and show progress
_MOST_KINDS = 16


class Programs:
    """One piece of tensor code, compiled for each kind of batch that it has met."""

    def __init__(self, task: Task, precision: str = "float32") -> None:
        self._device, self._precision, self._ranks = task.device, precision, task.team.ranks
        self.cursor = core.zeros((), dtype=core.int64)
        # For ranks, the stride and the portion. As data, so that sharing out rows needs few programs.
        self.place = core.zeros(4, dtype=core.int64)
        self.changes: set[Storage] = set()  # all that they write to, but for the cursor
        self._by_kind: OrderedDict[object, Program] = OrderedDict()

    def get(self, body: Body, form: Form, size: int, gathers: bool) -> Program:
        kind = form, size, gathers
        if (program := self._by_kind.get(kind)) is None:
            program = self._by_kind[kind] = self._compile(body, *kind)
            if len(self._by_kind) > _MOST_KINDS:
                self._by_kind.popitem(last=False)
        self._by_kind.move_to_end(kind)
        return program

    def _compile(self, body: Body, form: Form, size: int, gathers: bool) -> Program:
        with tracing.Trace() as trace, core.enable_grad():
            length = ANY_LENGTH if gathers else size
            data = [trace.argument((length, *shape), dtype) for shape, dtype in form.specs]
            stride, share = self._sharing(size)
            if gathers:
                order = trace.argument((ANY_LENGTH,), core.int64)
                rows = core.take_rows(order, self.cursor + core.arange(size))
                data = [core.take_rows(array, rows) for array in data]
                self.cursor.add_(stride)
            body(Batch.of(data, form, share))
            graph = trace.finish()
        return self.program(graph)

    def _sharing(self, size: int) -> tuple[int | Tensor, Share | None]:
        if self._ranks is None:
            return size, None
        stride, first, own, total = self.place.unbind()
        return stride, Share(self._ranks, size, first, total.double(), own.double() / total)

    def program(self, graph: Graph) -> Program:
        written = {storage for storage, node in graph.states.items() if node in graph.updates}
        self.changes |= written - {self.cursor.storage}
        return Program(graph, self._device, self._precision)


class Sweep:
    """`body`, compiled for the task's batches. It keeps its results by writing to tensors in place.

    The program gathers a batch's rows itself, from a block's order at a cursor that it advances.
    """

    def __init__(self, task: Task, body: Body, programs: Programs | None = None) -> None:
        self._body, self._programs, self._feed = body, programs or Programs(task), feed_for(task)
        for kind in self._feed.kinds():
            self._programs.get(body, *kind)
        self.changes = self._programs.changes
        self._shared = task.team.ranks is not None
        self._pace = 1
        self.share_per_batch = 1 / (self._feed.expected_length or math.inf)  # of an epoch, if that is known

    def run(self, block: Block) -> None:
        form, arrays, order, (batches, start, stride, portion) = block
        programs = self._programs
        program = programs.get(self._body, form, portion.computed, order is not None)
        if self._shared:
            programs.place.storage.array[...] = stride, *portion
        if order is None:
            program(*arrays)
        else:
            programs.cursor.storage.array[...] = start
            program(*arrays, order, repeat=len(batches))

    def slices(
        self, order: Array, wanted: range | None = None, longest: int | None = None
    ) -> Iterator[Block]:
        """The epoch's batches, or those wanted, in runs that take the caller about `_SLICE_SECONDS` each."""
        for block in self._feed.blocks(order, wanted):
            batches = block.stretch.batches
            if 2 * len(batches) <= self._pace:  # not worth timing
                yield block
                continue
            start = batches.start
            while start < batches.stop:
                stop, began = min(batches.stop, start + self._pace), time.perf_counter()
                yield block.part(start, stop)
                pace = int((stop - start) * _SLICE_SECONDS / max(time.perf_counter() - began, 1e-6))
                start, self._pace = stop, max(1, min(pace, longest or pace))
