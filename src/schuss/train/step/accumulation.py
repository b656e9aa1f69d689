"""One update from the gradients of several batches."""

from collections.abc import Iterator

from schuss import core
from schuss.core import tracing
from schuss.ir.primitives import Array
from schuss.train.data.loader import BatchGroup
from schuss.train.problem import Batch, TrainingProblem
from schuss.train.step.step_cache import Workspace
from schuss.train.step.train_step import TrainSteps, Update
from schuss.train.update_rule import UpdateRule


def steps_for(
    problem: TrainingProblem, rule: UpdateRule, space: Workspace, update: Update | None = None
) -> TrainSteps:
    kind = TrainSteps if rule.accumulate == 1 else AccumulatedSteps
    return kind(problem, rule, space, update or rule.update)


class AccumulatedSteps(TrainSteps):
    """One program adds up gradients, and another follows their mean over the rows, or their sum."""

    def __init__(self, problem: TrainingProblem, rule: UpdateRule, space: Workspace, update: Update):
        super().__init__(problem, rule, space, update)
        self._period, self._traced_update = rule.accumulate, space.programs.find("update")
        self._traced_update.prepare(self._use_gradients, problem.code)
        self._traced_update.program()

    def _step(self, batch: Batch) -> None:
        self._backward(batch)
        sums = self._space.gradients
        for weight, gradient in self._weights_with_gradients().items():
            if weight not in sums:
                with tracing.suspended():
                    sums[weight] = core.zeros_like(weight)
            sums[weight].add_(gradient if self.problem.sums else gradient * batch.size)
        self._space.rows.add_(batch.size)

    def _use_gradients(self, _: tracing.Trace) -> None:
        self._zero_grad()
        for weight, total in self._space.gradients.items():
            weight.grad = total * (1 if self.problem.sums else (1 / self._space.rows).to(total.dtype))
        self._apply_gradients()
        self._clear_sums()

    def _clear_sums(self) -> None:
        for total in (*self._space.gradients.values(), self._space.rows):
            total.zero_()

    def _begin(self) -> None:
        super()._begin()
        if self._space.rows.item():  # a run was cut off between two updates
            self._clear_sums()

    def _groups(self, order: Array, steps: range | None) -> Iterator[BatchGroup]:
        """If batches are left over at the end, an empty group stands for their update."""
        batches = None if steps is None else range(steps.start * self._period, steps.stop * self._period)
        group = None
        for group in super()._groups(order, batches):
            yield group
        if group is not None and (end := group.batches.stop) % self._period:
            yield group.part(end, end)

    def _updates(self, group: BatchGroup) -> range:
        first = group.batches.start // self._period
        return range(first, group.batches.stop // self._period if group.batches else first + 1)

    def _run(self, group: BatchGroup) -> None:
        start, end = group.batches.start, group.batches.stop
        for update in self._updates(group):
            if (stop := min((update + 1) * self._period, end)) > start:
                self.runner.run(group.part(start, stop))
            self._traced_update.prepare(self._use_gradients, self.problem.code)
            self._traced_update.spend(self.problem.code)()
            start = stop
        if start < end:
            self.runner.run(group.part(start, end))
