"""The training step, and an epoch of them."""

import math
import weakref
from collections.abc import Callable, Iterator
from typing import Self

import numpy as np

from schuss import core
from schuss.core import Tensor, tracing
from schuss.core.base import raw_array
from schuss.core.memory.buffers import Tracer
from schuss.ir.primitives import Array
from schuss.optim.lr_scheduler import LRScheduler
from schuss.train.data.loader import BatchGroup
from schuss.train.problem import NOTHING_TO_TRAIN, Batch, TrainingProblem
from schuss.train.progress import ReportProgress
from schuss.train.step.epoch_runner import EpochRunner
from schuss.train.step.step_cache import PLANNED_STEPS, Workspace
from schuss.train.update_rule import UpdateRule

Update = Callable[[], None]  # turns the gradients into new weights


class TrainSteps:
    """Forward, backward and update on each batch in turn."""

    def __init__(self, problem: TrainingProblem, rule: UpdateRule, space: Workspace, update: Update):
        self.problem, self.rule, self._space, self._update = problem, rule, space, update
        self._schedule = rule.step_schedule
        weak = weakref.proxy(self)  # a cycle would keep the optimiser's state long after `fit`
        self.runner = EpochRunner(problem, lambda batch: weak._step(batch), space.programs)
        self.changes = self.runner.changes

    def __len__(self) -> int:
        """The updates in an epoch."""
        return self.rule.steps(self.problem)

    # The code that is compiled

    def _step(self, batch: Batch) -> None:
        self._backward(batch)
        self._apply_gradients()

    def _backward(self, batch: Batch) -> None:
        self._zero_grad()
        loss = self.problem.batch_loss(batch)
        if loss.requires_grad:
            loss.backward()
        if not self._weights_with_gradients():
            raise ValueError(NOTHING_TO_TRAIN)
        self._space.total.add_(loss.detach().double() * batch.size)

    def _apply_gradients(self) -> None:
        if self._schedule is not None:
            values = core.take_rows(self._space.plan, self._space.place_in_plan)
            for column, (param_group, name) in enumerate(self._schedule.driven):
                param_group.set_number(name, values[column])
            self._space.place_in_plan.add_(1)
        if (ranks := self.problem.ranks) is not None:
            gradients = self._weights_with_gradients()
            for weight, total in zip(gradients, ranks.sum(gradients.values()), strict=True):
                weight.grad = total
        self._update()
        if not all(map(_is_persistent, self.rule.moments())):
            raise tracing.refusal(
                "Optimiser state that does not come from `slot`", "Use self.slot(weight, name)."
            )

    def _zero_grad(self) -> None:
        self.problem.model.zero_grad()
        self.rule.optimizer.zero_grad()

    def _weights_with_gradients(self) -> dict[Tensor, Tensor]:
        return {each: grad for each in self.rule.optimizer.parameters() if (grad := each.grad) is not None}

    # Running it

    def epoch(self, order: Array, report: ReportProgress) -> float:
        self._begin()
        schedule, rows = self._schedule, 0
        for group in self._groups(order, None):
            if schedule is None:
                self._run(group)
            else:
                self._run_scheduled(group, schedule)
            batches, _, _, rank_slice = group.run
            rows += len(batches) * rank_slice.total
            if self._has_diverged():
                break
            report(batches.stop * self.runner.fraction_per_batch)
        return self._mean_loss(rows)

    def repeatable(self, order: Array) -> tuple[Self, Array]:
        """These steps and an order that `dry_run` can take. Of a source, they hold the first batches."""
        if self.problem.source is None:
            return self, order
        problem = self.problem.held(self.problem.source)
        return type(self)(problem, self.rule, self._space, self._update), problem.examples.rows()

    def dry_run(self, order: Array, steps: range, plan: Array | None) -> float:
        """The mean loss over these steps, which go round `order` again and again.

        Row `k` of `plan` stands in for the schedule at step `k`, so the schedule itself does not move.
        """
        self._begin()
        count, rows = len(self), 0
        for lap in range(steps.start - steps.start % count, steps.stop, count):
            for group in self._groups(order, range(max(steps.start - lap, 0), min(steps.stop - lap, count))):
                if plan is None:
                    self._run(group)
                else:
                    taken = self._updates(group)
                    self._run_planned(group, plan[lap + taken.start : lap + taken.stop])
                if self._has_diverged():
                    return math.inf
                rows += group.rows
        return self._mean_loss(rows)

    def _begin(self) -> None:
        raw_array(self._space.total)[...] = 0

    def _groups(self, order: Array, steps: range | None) -> Iterator[BatchGroup]:
        if self._schedule is None:
            return self.runner.slices(order, steps)
        return self.runner.slices(order, steps, 1 if self.runner.reads(self._schedule) else PLANNED_STEPS)

    def _updates(self, group: BatchGroup) -> range:
        """The numbers of the epoch's updates that running this group makes."""
        return group.batches

    def _run(self, group: BatchGroup) -> None:
        self.runner.run(group)

    def _has_diverged(self) -> bool:
        """Ranks look at different moments, so they all go on to the end."""
        return not math.isfinite(raw_array(self._space.total)) and self.problem.ranks is None

    def _mean_loss(self, rows: int) -> float:
        return self.problem.total(float(raw_array(self._space.total))) / rows

    def _run_scheduled(self, group: BatchGroup, schedule: LRScheduler) -> None:
        if not (count := len(self._updates(group))):
            self._run(group)
            return
        plan, start = schedule.table(np.arange(count)), schedule.last_epoch
        raw_array(self._space.place_in_plan)[...] = 0
        try:
            self._run_planned(group, plan)
            schedule.advance(count)
        except KeyboardInterrupt:  # it nearly always arrives with the steps taken and not yet counted
            schedule.advance(start + int(self._space.place_in_plan) - schedule.last_epoch)
            raise

    def _run_planned(self, group: BatchGroup, plan: Array) -> None:
        raw_array(self._space.plan)[: len(plan)] = plan
        raw_array(self._space.place_in_plan)[...] = 0
        self._run(group)


def _is_persistent(state: object) -> bool:
    """Whether optimiser state outlives the trace. Any other would be the same at every step."""
    return isinstance(state, Tensor) and not isinstance(state.storage.root or state.storage, Tracer)
