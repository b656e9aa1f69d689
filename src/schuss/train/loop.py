"""The loop over epochs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from schuss import core
from schuss.optim import LBFGS
from schuss.optim.parts import square_norm
from schuss.train.checked import CheckedSteps
from schuss.train.divergence import DivergenceError, LastGood
from schuss.train.history import History
from schuss.train.method import Method
from schuss.train.objective import Objective
from schuss.train.order import Order
from schuss.train.progress import Show, progress_display
from schuss.train.quasi_newton import QuasiNewton
from schuss.train.reuse import prepared
from schuss.train.snapshot import Snapshot
from schuss.train.steps import Steps, Trainer
from schuss.train.task import Task
from schuss.train.trials import Trials
from schuss.train.tuned import TunedSteps
from schuss.train.validation import Monitor, Scorer

Callback = Callable[[History], object]


@dataclass(frozen=True)
class Stopping:
    epochs: int
    monitor: Monitor
    patience: int | None
    tol: float | None
    callbacks: Sequence[Callback]


class Loop:
    """All that changes as it runs is in the model, the method, `order`, `history` and `best`."""

    def __init__(
        self, task: Task, method: Method, order: Order, scorer: Scorer | None, stopping: Stopping
    ) -> None:
        self._task, self._method, self._scorer, self._stopping = task, method, scorer, stopping
        self.order, self.history = order, History()
        self.best: Snapshot | None = None
        self._compile()  # before anything is copied, since it may lay the weights out anew
        if scorer is not None:
            scorer.prepare()
        self._weights = [*task.model.parameters(), *task.model.buffers(), *method.optimizer.parameters()]
        self._last_good = LastGood(self._weights)

    def _compile(self) -> None:
        task = self._task
        self._prepared = prepared(task, self._method)
        self._trainer = self._fitting_trainer()
        self._prepared.seal(self._method)
        measures = self._stopping.tol is not None
        self._objective = Objective(task, self._method.optimizer.parameters()) if measures else None

    def _fitting_trainer(self) -> Trainer:
        task, method = self._task, self._method
        if isinstance(method.optimizer, LBFGS):
            return QuasiNewton(task, method.optimizer)
        if method.checks_steps(task):
            return CheckedSteps(task, method, disturbed=bool(self._stopping.callbacks))
        steps = Steps(task, method, self._prepared.workspace)
        return TunedSteps(steps, method, self._stopping.epochs) if method.auto else steps

    def run(self, progress: bool) -> History:
        history, rewind, untrained = self.history, self._method.rewinding(), self._method.untrained
        try:
            with progress_display(history, self._stopping.epochs, progress) as show:
                while history.stop_reason is None:
                    history.stop_reason = self._epoch(show) if self._stopping.epochs else "epochs"
            if history.stop_reason == "diverged" or not self._last_good.start.stayed_finite():
                raise self._divergence()
        except IndexError:
            if not history.loss:  # a label out of range shows only once its batch comes up
                self._last_good.start.restore()
                rewind()
                if untrained:  # any other keeps its moments: a copy would be a cost to every run
                    self._method.forget()
            raise
        finally:
            self._settle()
        return history

    def _epoch(self, show: Show) -> str | None:
        """Train and record one epoch, and return the reason to stop, if there is one."""
        if self.history.loss and self._stopping.callbacks:
            self._follow_callbacks()
        self._last_good.before_epoch()
        loss = self._trainer.epoch(self.order.next(), show)
        if not math.isfinite(loss):
            return "diverged"
        self._last_good.after_epoch(loss)
        score = self._record(loss)
        self._method.end_epoch(score)
        show(0)
        return self._reason_to_stop()

    def _follow_callbacks(self) -> None:
        """They may have changed anything, or scored the model and left it in evaluation mode."""
        if not self._task.model.training:
            self._task.model.train()
        if not self._prepared.holds(self._task, self._method):
            self._compile()

    def _record(self, loss: float) -> float:
        """Measure the epoch, keep its weights if they are the best, and return the monitored score."""
        history, monitor = self.history, self._stopping.monitor
        if self._objective is not None:
            history.grad_norm.append(self._gradient_norm(self._objective))
        if self._scorer is not None:
            with self._method.averaged():
                self._scorer.record(history)
        history.loss.append(loss)
        history.lr.append(self._method.optimizer.param_groups[0].numbers["lr"].item())
        scores = history.scores()[monitor.name]
        if monitor.improves(scores[-1], None if history.best_epoch is None else scores[history.best_epoch]):
            history.best_epoch = len(scores) - 1
            if self._stopping.patience is not None and self._last_good.start.stayed_finite():
                with self._method.averaged():
                    self.best = Snapshot(self._weights)
        return scores[-1]

    def _gradient_norm(self, objective: Objective) -> float:
        objective.peek()
        with objective.as_grad(), core.no_grad():
            slopes = self._method.optimizer.all_slopes()
            return math.sqrt(square_norm(slope.gradient for slope in slopes).item())

    def _reason_to_stop(self) -> str | None:
        history, stopping = self.history, self._stopping
        answers = [callback(history) for callback in stopping.callbacks]
        waited = len(history.loss) - (0 if history.best_epoch is None else history.best_epoch + 1)
        if any(answer is True or answer is np.True_ for answer in answers):
            return "callback"
        if stopping.tol is not None and history.grad_norm[-1] < stopping.tol:
            return "tol"
        if stopping.patience is not None and waited >= max(stopping.patience, 1):
            return "patience"
        return "epochs" if len(history.loss) >= stopping.epochs else None

    # Endings

    def _divergence(self) -> DivergenceError:
        history, method = self.history, self._method
        epoch = len(history.loss) - (history.stop_reason != "diverged")
        history.stop_reason = "diverged"
        self._last_good.restore()
        method.forget()
        rate, suggestion = method.rates()[0], None
        if isinstance(steps := self._trainer, Steps):
            done = method.step_schedule.last_epoch if method.step_schedule else 0
            taken = (epoch + 1) * len(steps.sweep)
            trials = Trials(steps, method, self.order.next(), range(-min(done, taken), 0))
            if factor := trials.stable_factor(min(max(taken, 30), 300)):
                suggestion = float(f"{rate * factor:.2g}")
        return DivergenceError(epoch, rate, suggestion, history)

    def _settle(self) -> None:
        """However the run ended, leave the weights that it stands for."""
        if self.best is not None:
            self.best.restore()
        elif self._method.average is not None and self.history.loss:
            self._method.average.apply()
