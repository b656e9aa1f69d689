"""The usual strategy: one step after another, at the user's rate and schedule."""

from schuss.ir.primitives import Array
from schuss.train.progress import ReportProgress
from schuss.train.step.train_step import TrainSteps
from schuss.train.strategies.base import Strategy
from schuss.train.strategies.lr_trials import RateTrials


class GivenRate(Strategy):
    def __init__(self, steps: TrainSteps) -> None:
        self._steps = steps

    def epoch(self, order: Array, report: ReportProgress) -> float:
        return self._steps.epoch(order, report)

    def suggested_rate(self, order: Array, epochs: int) -> float | None:
        rule, taken = self._steps.rule, epochs * len(self._steps)
        done = rule.step_schedule.last_epoch if rule.step_schedule else 0
        trials = RateTrials(self._steps, order, range(-min(done, taken), 0))
        factor = trials.stable_factor(min(max(taken, 30), 300))
        return float(f"{rule.rates()[0] * factor:.2g}") if factor else None
