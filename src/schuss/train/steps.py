"""The training step, and an epoch of them."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from schuss import core
from schuss.core import Tensor, tracing
from schuss.core.cells import Pending
from schuss.ir.primitives import Array
from schuss.optim.lr_scheduler import LRScheduler
from schuss.train.method import Method
from schuss.train.sweep import Programs, Sweep
from schuss.train.task import Batch, Task

Report = Callable[[float], None]  # takes the share of the epoch that is done

_PLANNED_STEPS = 4096  # how far ahead a schedule's values are handed to the program


class Trainer(Protocol):
    def epoch(self, order: Array, report: Report) -> float:
        """Train on every row, and return their mean loss."""


class Workspace:
    """The step's programs, and the tensors through which they talk to Python."""

    def __init__(self, method: Method) -> None:
        self.programs = Programs()
        self.total = core.zeros((), dtype=core.float64)  # of the loss, over rows
        if schedule := method.step_schedule:
            self.plan = core.zeros(_PLANNED_STEPS, len(schedule.driven), dtype=core.float64)
            self.place_in_plan = core.zeros((), dtype=core.int64)


class Steps:
    """Forward, backward and update on each batch in turn."""

    def __init__(
        self, task: Task, method: Method, space: Workspace, update: Callable[[], None] | None = None
    ) -> None:
        self.task, self._method, self._space, self._update = task, method, space, update or method.update
        self._schedule = method.step_schedule
        self.sweep = Sweep(task, self._step, space.programs)

    def _step(self, batch: Batch) -> None:
        optimizer = self._method.optimizer
        if self._schedule is not None:
            values = core.take_rows(self._space.plan, self._space.place_in_plan)
            for column, (group, name) in enumerate(self._schedule.driven):
                group.set_number(name, values[column])
            self._space.place_in_plan.add_(1)
        self.task.model.zero_grad()
        optimizer.zero_grad()
        loss = self.task.batch_loss(batch)
        if loss.requires_grad:
            loss.backward()
        if not any(weight.grad is not None for weight in optimizer.parameters()):
            raise ValueError(
                "The loss depends on none of the optimiser's parameters, so nothing would be trained. "
                "Are they all frozen, or do they belong to another model?"
            )
        self._update()
        self._space.total.add_(loss.detach().double() * batch.size)
        if not all(map(_lasts, (value for state in optimizer.state.values() for value in state.values()))):
            raise tracing.refusal(
                "Optimiser state that does not come from `slot`", "Use self.slot(weight, name)."
            )

    def epoch(self, order: Array, report: Report) -> float:
        self._space.total.storage.array[...] = 0
        schedule, count = self._schedule, len(self.sweep)
        for batches in self.sweep.slices(range(count), _PLANNED_STEPS if schedule else None):
            if schedule is None:
                self.sweep.run(order, batches)
            else:
                self._run_scheduled(order, batches, schedule)
            if not math.isfinite(total := float(self._space.total)):
                break
            report(batches.stop / count)
        return total / len(order)

    def rehearse(self, order: Array, steps: range, plan: Array | None) -> float:
        """The mean loss over these steps, which go round `order` again and again.

        Row `k` of `plan` stands in for the schedule at step `k`, so the schedule itself does not move.
        """
        self._space.total.storage.array[...] = rows = 0
        count = len(self.sweep)
        for lap in range(steps.start - steps.start % count, steps.stop, count):
            whole = range(max(steps.start - lap, 0), min(steps.stop - lap, count))
            for batches in self.sweep.slices(whole, _PLANNED_STEPS):
                if plan is None:
                    self.sweep.run(order, batches)
                else:
                    self._run_planned(order, batches, plan[lap + batches.start : lap + batches.stop])
                if not math.isfinite(float(self._space.total)):
                    return math.inf
                rows += self.sweep.rows(batches)
        return float(self._space.total) / rows

    def _run_scheduled(self, order: Array, batches: range, schedule: LRScheduler) -> None:
        plan, start = schedule.table(np.arange(len(batches))), schedule.last_epoch
        self._space.place_in_plan.storage.array[...] = 0
        try:
            self._run_planned(order, batches, plan)
            schedule.advance(len(batches))
        except KeyboardInterrupt:  # it nearly always arrives with the steps taken and not yet counted
            schedule.advance(start + int(self._space.place_in_plan) - schedule.last_epoch)
            raise

    def _run_planned(self, order: Array, batches: range, plan: Array) -> None:
        self._space.plan.storage.array[: len(plan)] = plan
        self._space.place_in_plan.storage.array[...] = 0
        self.sweep.run(order, batches)


def _lasts(state: object) -> bool:
    """Anything else would be the same at every step, as the step's Python code runs only once."""
    return isinstance(state, Tensor) and not isinstance(state.storage.root or state.storage, Pending)
