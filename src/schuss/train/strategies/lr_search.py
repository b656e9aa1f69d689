"""`lr="auto"` for mini-batches and adaptive methods: trial runs choose the peak of the schedule."""

import functools
import math
from collections.abc import Callable
from typing import Any

from schuss.ir.primitives import Array
from schuss.train.divergence import LastGood
from schuss.train.progress import ReportProgress
from schuss.train.step.snapshot import Names
from schuss.train.step.train_step import TrainSteps
from schuss.train.strategies.base import Strategy
from schuss.train.strategies.lr_trials import RateTrials

LossAt = Callable[[float], float]  # from a rate to the loss that a trial ends with

_SHORT_TRIAL = 0.01  # of the run's steps
_LONG_TRIAL = 0.05
_LONG_TRIALS = 4
_FEWEST_STEPS = 8
_RETRIES = 12


class RateSearch(Strategy):
    """An epoch that blows up all the same is taken back, and run again at a third of the rate."""

    def __init__(self, steps: TrainSteps, epochs: int) -> None:
        self._steps, self._rule, self._length = steps, steps.rule, epochs * len(steps)
        self._last_good = LastGood(self._steps.changes, every_epoch=True)
        self._initial: float | None = None  # the loss that the run began with

    def epoch(self, order: Array, report: ReportProgress) -> float:
        if self._rule.awaiting:
            with self._last_good.start.restored_on_interrupt():
                self._choose(order)
        self._last_good.before_epoch()
        failed = math.inf
        for retries_left in reversed(range(_RETRIES)):
            rewind = self._rule.schedule_rewinder()
            loss = self._steps.epoch(order, report)
            if self._initial is None or math.isclose(loss, failed, rel_tol=0.1):  # not the rate's fault
                self._initial = loss if math.isfinite(loss) else self._initial
            if not retries_left or (self._initial is not None and _within(loss, self._initial, 1)):
                break
            self._last_good.restore()
            rewind()
            self._rule.rescale_auto(1 / 3)
            failed = loss
        self._last_good.after_epoch(loss)
        return loss

    def state(self, names: Names) -> dict[str, Any]:
        return {"usual": self._initial, **self._last_good.state(names)}

    def resume(self, state: dict[str, Any], names: Names) -> None:
        self._initial = state["usual"]
        self._last_good.resume(state, names)

    def _choose(self, order: Array) -> None:
        trials = RateTrials(self._steps, order, range(self._length))
        groups = self._rule.optimizer.param_groups

        def trial_of(steps: float) -> LossAt:
            return functools.cache(
                lambda rate: trials.loss([rate if group.awaits_rate else 1 for group in groups], round(steps))
            )

        probe = trial_of(3)
        if not math.isfinite(probe(0)):
            return  # the first epoch will show the same, and the run will end with the reason
        short = trial_of(max(_SHORT_TRIAL * self._length, _FEWEST_STEPS))
        long = trial_of(max(_LONG_TRIAL * self._length, _FEWEST_STEPS))
        safe = _safe_rate(probe)
        self._initial = max(probe(0), short(safe))
        self._rule.choose(self._margin() * _fine_search(long, _coarse_search(short, safe)))

    def _margin(self) -> float:
        """A whole run has more chances to go wrong than a trial, and less need to hurry.

        Adaptive methods survive rates far above their best, so for a long run a trial overrates those most.
        """
        if self._rule.follows_gradient:
            return 1 / 2
        return min(max(math.sqrt(100 / self._length), 1 / 6), 1 / 2)


def _within(loss: float, other: float, fraction: float) -> bool:
    return math.isfinite(loss) and loss <= other + fraction * abs(other)


def _safe_rate(loss: LossAt) -> float:
    """A rate that hardly moves the loss, whatever the scale of the data."""
    rates = (100.0**-power for power in range(2, 150))
    return next((rate for rate in rates if math.isclose(loss(rate), loss(0), rel_tol=0.02)), 0)


def _coarse_search(loss: LossAt, rate: float) -> float:
    """Tenfold, until that is clearly worse. A tie goes to the higher rate, which leaves a plateau sooner."""
    least = loss(rate)
    while 0 < rate < 1e30 and _within(loss(10 * rate), least, 0.05):
        rate *= 10
        least = min(least, loss(rate))
    return rate


def _fine_search(loss: LossAt, rate: float) -> float:
    """Threefold, up or down, until the best rate lies between two others or the trials are used up."""
    tried = [rate / 3, rate]
    while True:
        least = min(map(loss, tried))
        best = max((rate for rate in tried if _within(loss(rate), least, 0.03)), default=tried[0])
        if len(tried) == _LONG_TRIALS or tried[0] < best < tried[-1]:
            return best
        tried = [best / 3, *tried] if best == tried[0] else [*tried, best * 3]
