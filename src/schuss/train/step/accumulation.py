"""One update from the gradients of several batches."""

from collections.abc import Callable, Iterator

from schuss import core
from schuss.core import tracing
from schuss.ir.primitives import Array
from schuss.train.data.loader import Block
from schuss.train.problem import Batch, Task
from schuss.train.step.train_step import Steps, Workspace
from schuss.train.update_rule import Method


def steps_for(
    task: Task, method: Method, space: Workspace, update: Callable[[], None] | None = None
) -> Steps:
    return (Steps if method.accumulate == 1 else AccumulatedSteps)(task, method, space, update)


class AccumulatedSteps(Steps):
    """One program adds up gradients, and another follows their mean over the rows, or their sum."""

    def __init__(
        self, task: Task, method: Method, space: Workspace, update: Callable[[], None] | None = None
    ) -> None:
        super().__init__(task, method, space, update)
        self._period, self._traced_update = method.accumulate, space.programs["update"]
        self._traced_update.prepare(self._use_gradients, task.code)
        self._traced_update.program()

    def _step(self, batch: Batch) -> None:
        self._backward(batch)
        sums = self._space.gradients
        for weight, gradient in self._weights_with_gradients().items():
            if weight not in sums:
                with tracing.suspended():
                    sums[weight] = core.zeros_like(weight)
            sums[weight].add_(gradient if self.task.sums else gradient * batch.size)
        self._space.rows.add_(batch.size)

    def _use_gradients(self, _: tracing.Trace) -> None:
        self._zero_grad()
        for weight, total in self._space.gradients.items():
            weight.grad = total * (1 if self.task.sums else (1 / self._space.rows).to(total.dtype))
        self._descend()
        self._forget()

    def _forget(self) -> None:
        for total in (*self._space.gradients.values(), self._space.rows):
            total.zero_()

    def _begin(self) -> None:
        super()._begin()
        if self._space.rows.item():  # a run was cut off between two updates
            self._forget()

    def _blocks(self, order: Array, steps: range | None) -> Iterator[Block]:
        """If batches are left over at the end, an empty block stands for their update."""
        batches = None if steps is None else range(steps.start * self._period, steps.stop * self._period)
        block = None
        for block in super()._blocks(order, batches):
            yield block
        if block is not None and (end := block.batches.stop) % self._period:
            yield block.part(end, end)

    def _updates(self, block: Block) -> range:
        first = block.batches.start // self._period
        return range(first, block.batches.stop // self._period if block.batches else first + 1)

    def _run(self, block: Block) -> None:
        start, end = block.batches.start, block.batches.stop
        for update in self._updates(block):
            if (stop := min((update + 1) * self._period, end)) > start:
                self.sweep.run(block.part(start, stop))
            self._traced_update.spend(self._use_gradients, self.task.code)()
            start = stop
        if start < end:
            self.sweep.run(block.part(start, end))
