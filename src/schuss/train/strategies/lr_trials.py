"""Short trial runs at other rates, each of which is rolled back."""

import math
from collections.abc import Sequence

import numpy as np

from schuss import core
from schuss.core.jit import pytree
from schuss.ir.primitives import Array
from schuss.nn.calling import in_mode
from schuss.train.step.snapshot import Snapshot
from schuss.train.step.train_step import TrainSteps

_SAMPLE_ROWS = 16


class RateTrials:
    """Every trial starts from the present state and meets the same batches, so only the rate differs."""

    def __init__(self, steps: TrainSteps, order: Array, span: range) -> None:
        """A trial is a miniature of the steps `span`, counted from now, with all of their schedule."""
        self._steps, self._order = steps.repeatable(order)
        self._rule, self._span = steps.rule, span
        self._groups = steps.rule.optimizer.param_groups
        self._start = Snapshot([*steps.changes, *(group.numbers["lr"] for group in self._groups)])
        self._sample = self._steps.problem.sample(_SAMPLE_ROWS)
        self._distinct_at_start = self._distinct_outputs()

    def loss(self, factors: Sequence[float], length: int) -> float:
        """The loss over the last third of `length` steps, with each group's rate times its factor.

        It is infinite if the trial diverged, or the network died.
        """
        plan, warm_up = None, length - max(1, length // 3)
        if schedule := self._rule.step_schedule:
            ahead = self._span.start + (np.arange(length) + 0.5) * len(self._span) // length
            plan = schedule.table(ahead)
            by_group = dict(zip(self._groups, factors, strict=True))
            plan[:, : len(schedule.groups)] *= [by_group.get(group, 1) for group in schedule.groups]
        with self._start:
            for group, rate, factor in zip(self._groups, self._rule.rates(), factors, strict=True):
                group.set_number("lr", rate * factor)
            for steps in (range(warm_up), range(warm_up, length)):
                if not math.isfinite(loss := self._steps.dry_run(self._order, steps, plan)):
                    return math.inf
            return loss if 2 * self._distinct_outputs() > self._distinct_at_start else math.inf

    def _distinct_outputs(self) -> float:
        """A high rate can kill every unit. The loss then looks calm, but all rows get the same output."""
        problem = self._steps.problem
        with in_mode(problem.model, training=False), core.no_grad(), core.random.using(core.Generator(0)):
            output = pytree.flatten(problem.forward(self._sample))[0][0].numpy(force=True)
        return problem.total(len({row.tobytes() for row in np.atleast_1d(output)}))

    def stable_factor(self, length: int) -> float | None:
        """A factor below 1 on every rate: lower until the loss holds, then while that clearly helps."""
        groups = len(self._groups)
        if not math.isfinite(baseline := self.loss([0] * groups, length)):
            return None
        best, threshold = None, baseline + 0.1 * abs(baseline)
        for factor in (4.0**-power for power in range(1, 80)):
            if (loss := self.loss([factor] * groups, length)) <= threshold:
                best, threshold = factor, math.nextafter(loss - 0.02 * abs(loss), -math.inf)
            elif best is not None:
                break
        return best and best / 2  # a margin for the rest of a long run
