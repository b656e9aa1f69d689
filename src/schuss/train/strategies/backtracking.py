"""`lr="auto"` at the full batch: every step is checked, and taken back if the loss does not fall."""

import math

import numpy as np

from schuss import core
from schuss.ir.primitives import Array
from schuss.nn.calling import float_type
from schuss.optim.parts import square_norm
from schuss.train.problem import TrainingProblem
from schuss.train.progress import ReportProgress
from schuss.train.step.accumulation import steps_for
from schuss.train.step.full_batch import Objective
from schuss.train.step.snapshot import Snapshot
from schuss.train.step.step_cache import Workspace
from schuss.train.strategies.base import Strategy
from schuss.train.update_rule import UpdateRule

_SUFFICIENT_DECREASE = (
    0.1  # Armijo's constant: the fraction of the predicted decrease that a step must deliver
)
_TRIES = 40


class Backtracking(Strategy):
    """Armijo's backtracking around the optimiser's own step, with a rate that grows while it can.

    The curvature rises as a network trains, so no one measurement of it gives a safe rate.
    """

    def __init__(self, problem: TrainingProblem, rule: UpdateRule, has_callbacks: bool) -> None:
        """Callbacks may change the weights between epochs."""
        self._rule, self._has_callbacks = rule, has_callbacks
        self._rounding = 4 * float(np.finfo(float_type(problem.model)).eps)
        self._square_norm, self._predicted = (core.zeros((), dtype=core.float64) for _ in range(2))
        self._steps = steps_for(problem, rule, Workspace(problem, rule), self._measured_update)
        self._objective = Objective(problem)
        self._start = Snapshot(self._steps.changes)
        self._side_effects = Snapshot(self._objective.side_effects)
        self._known: tuple[float, float] | None = None

    def _measured_update(self) -> None:
        optimizer = self._rule.optimizer
        with core.no_grad():
            slopes = [(weight, weight.clone(), grad.clone()) for _, weight, grad in optimizer.all_slopes()]
            self._rule.update()
            self._square_norm.copy_(square_norm(gradient for _, _, gradient in slopes))
            terms = [(old - new).double() * gradient for new, old, gradient in slopes]
            self._predicted.copy_(core.stack([term.sum() for term in terms]).sum())

    def epoch(self, order: Array, report: ReportProgress) -> float:
        loss, value = self._current_losses()
        if not math.isfinite(value):
            return value
        self._start.retake()
        self._side_effects.retake()
        with self._start.restored_on_interrupt():
            self._search(order, report, loss, value)
        return loss

    def _search(self, order: Array, report: ReportProgress, loss: float, value: float) -> None:
        if self._rule.awaiting:
            self._guess_rate(order, value)
        for _ in range(_TRIES):
            self._steps.epoch(order, report)
            self._side_effects.restore()  # the same dropout masks, and one update of running statistics
            after = self._objective.evaluate()
            self._known = self._with_value(after)
            decrease, predicted = value - self._known[1], self._predicted.item()
            measurable = predicted > self._rounding * abs(value)
            if decrease >= (_SUFFICIENT_DECREASE * predicted if measurable else 0):
                nearly_straight = measurable and decrease > 0.9 * predicted
                if self._square_norm.item():
                    self._rule.rescale_auto(2 if nearly_straight else 1.1)
                return
            self._start.restore()
            self._rule.optimizer.reset()  # without momentum, a short enough step leads downhill
            self._rule.rescale_auto(0.5 if decrease > -10 * abs(predicted) else 0.1)
            self._start.retake()
        self._known = loss, value

    def _current_losses(self) -> tuple[float, float]:
        """The mean loss, and all that is minimised. One program gives them all, so rounding makes no rise."""
        if self._known is None or self._objective.side_effects or self._has_callbacks:
            return self._with_value(self._objective.peek())
        return self._known

    def _with_value(self, loss: float) -> tuple[float, float]:
        return loss, loss * self._objective.scale + self._rule.optimizer.penalty().item()

    def _guess_rate(self, order: Array, value: float) -> None:
        """The rate at which the tangent reaches zero. It suits any scale of data, and errs high."""
        self._steps.epoch(order, lambda fraction: None)
        square = self._square_norm.item()
        self._start.restore()
        guess = abs(value) / square if square else 1
        self._rule.choose(guess if 0 < guess < math.inf else 1)
        self._start.retake()
