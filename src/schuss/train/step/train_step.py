"""The training step, and an epoch of them."""

import math
from collections.abc import Callable, Iterator
from typing import Protocol, Self

import numpy as np

from schuss import core
from schuss.core import Tensor, tracing
from schuss.core.jit.versioned import WatchedDict
from schuss.core.memory.buffers import Pending
from schuss.ir.primitives import Array
from schuss.optim.lr_scheduler import LRScheduler
from schuss.train.data.loader import Block
from schuss.train.problem import NOTHING_TO_TRAIN, Batch, Task
from schuss.train.progress import Report
from schuss.train.step.epoch_runner import Programs, Sweep
from schuss.train.update_rule import Method

_PLANNED_STEPS = 4096  # how far ahead a schedule's values are handed to the program


class Trainer(Protocol):
    def epoch(self, order: Array, report: Report) -> float:
        """Train on every row, and return their mean loss."""


class Workspace:
    """The step's programs, and the tensors through which they talk to Python and to each other."""

    def __init__(self, task: Task, method: Method) -> None:
        self.gradients: dict[Tensor, Tensor] = (
            WatchedDict()
        )  # if they accumulate: by weight, summed over rows
        others = {"optimizer": method.optimizer, "average": method.average, "gradients": self.gradients}
        self.programs = Programs(task, method.precision, **others)
        self.total = core.zeros((), dtype=core.float64)  # of the loss, over this rank's rows
        if schedule := method.step_schedule:
            self.plan = core.zeros(_PLANNED_STEPS, len(schedule.driven), dtype=core.float64)
            self.place_in_plan = core.zeros((), dtype=core.int64)
        if method.accumulate > 1:
            self.rows = core.zeros((), dtype=core.float64)


class Steps:
    """Forward, backward and update on each batch in turn."""

    def __init__(
        self, task: Task, method: Method, space: Workspace, update: Callable[[], None] | None = None
    ) -> None:
        self.task, self._method, self._space, self._update = task, method, space, update or method.update
        self._schedule = method.step_schedule
        self.sweep = Sweep(task, self._step, space.programs)
        self.changes = self.sweep.changes

    def __len__(self) -> int:
        """The updates in an epoch."""
        return self._method.steps(self.task)

    # The code that is compiled

    def _step(self, batch: Batch) -> None:
        self._backward(batch)
        self._descend()

    def _backward(self, batch: Batch) -> None:
        self._zero_grad()
        loss = self.task.batch_loss(batch)
        if loss.requires_grad:
            loss.backward()
        if not self._weights_with_gradients():
            raise ValueError(NOTHING_TO_TRAIN)
        self._space.total.add_(loss.detach().double() * batch.size)

    def _descend(self) -> None:
        if self._schedule is not None:
            values = core.take_rows(self._space.plan, self._space.place_in_plan)
            for column, (group, name) in enumerate(self._schedule.driven):
                group.set_number(name, values[column])
            self._space.place_in_plan.add_(1)
        if (ranks := self.task.team.ranks) is not None:
            gradients = self._weights_with_gradients()
            for weight, total in zip(gradients, ranks.sum(gradients.values()), strict=True):
                weight.grad = total
        self._update()
        if not all(map(_lasts, self._method.moments())):
            raise tracing.refusal(
                "Optimiser state that does not come from `slot`", "Use self.slot(weight, name)."
            )

    def _zero_grad(self) -> None:
        self.task.model.zero_grad()
        self._method.optimizer.zero_grad()

    def _weights_with_gradients(self) -> dict[Tensor, Tensor]:
        return {each: grad for each in self._method.optimizer.parameters() if (grad := each.grad) is not None}

    # Running it

    def epoch(self, order: Array, report: Report) -> float:
        self._begin()
        schedule, rows = self._schedule, 0
        for block in self._blocks(order, None):
            if schedule is None:
                self._run(block)
            else:
                self._run_scheduled(block, schedule)
            batches, _, _, portion = block.stretch
            rows += len(batches) * portion.total
            if self._hopeless():
                break
            report(batches.stop * self.sweep.share_per_batch)
        return self._mean_loss(rows)

    def repeatable(self, order: Array) -> tuple[Self, Array]:
        """Steps and an order that `rehearse` can take. Of a source, they hold the first batches."""
        if self.task.source is None:
            return self, order
        task = self.task.held(self.task.source)
        return type(self)(task, self._method, self._space, self._update), task.examples.rows()

    def rehearse(self, order: Array, steps: range, plan: Array | None) -> float:
        """The mean loss over these steps, which go round `order` again and again.

        Row `k` of `plan` stands in for the schedule at step `k`, so the schedule itself does not move.
        """
        self._begin()
        count, rows = len(self), 0
        for lap in range(steps.start - steps.start % count, steps.stop, count):
            for block in self._blocks(order, range(max(steps.start - lap, 0), min(steps.stop - lap, count))):
                if plan is None:
                    self._run(block)
                else:
                    taken = self._updates(block)
                    self._run_planned(block, plan[lap + taken.start : lap + taken.stop])
                if self._hopeless():
                    return math.inf
                rows += block.rows
        return self._mean_loss(rows)

    def _begin(self) -> None:
        self._space.total.storage.array[...] = 0

    def _blocks(self, order: Array, steps: range | None) -> Iterator[Block]:
        return self.sweep.slices(order, steps, _PLANNED_STEPS if self._schedule else None)

    def _updates(self, block: Block) -> range:
        """The numbers of the epoch's updates that running this block makes."""
        return block.batches

    def _run(self, block: Block) -> None:
        self.sweep.run(block)

    def _hopeless(self) -> bool:
        """Ranks look at different moments, so they all go on to the end."""
        return not math.isfinite(self._space.total.storage.array) and self.task.team.size == 1

    def _mean_loss(self, rows: int) -> float:
        return self.task.team.sum(float(self._space.total.storage.array)) / rows

    def _run_scheduled(self, block: Block, schedule: LRScheduler) -> None:
        if not (count := len(self._updates(block))):
            self._run(block)
            return
        plan, start = schedule.table(np.arange(count)), schedule.last_epoch
        self._space.place_in_plan.storage.array[...] = 0
        try:
            self._run_planned(block, plan)
            schedule.advance(count)
        except KeyboardInterrupt:  # it nearly always arrives with the steps taken and not yet counted
            schedule.advance(start + int(self._space.place_in_plan) - schedule.last_epoch)
            raise

    def _run_planned(self, block: Block, plan: Array) -> None:
        self._space.plan.storage.array[: len(plan)] = plan
        self._space.place_in_plan.storage.array[...] = 0
        self._run(block)


def _lasts(state: object) -> bool:
    """Anything else would be the same at every step, as the step's Python code runs only once."""
    return isinstance(state, Tensor) and not isinstance(state.storage.root or state.storage, Pending)
