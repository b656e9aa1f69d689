"""The loop over epochs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from schuss import core
from schuss.optim import LBFGS
from schuss.optim.parts import square_norm
from schuss.train.divergence import DivergenceError, LastGood
from schuss.train.history import History
from schuss.train.method import Method
from schuss.train.objective import Objective
from schuss.train.order import Order
from schuss.train.progress import Show, progress_display
from schuss.train.quasi_newton import QuasiNewton
from schuss.train.snapshot import Snapshot
from schuss.train.steps import Steps, Trainer
from schuss.train.task import Task
from schuss.train.trials import Trials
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
        self._untrained = not any(method.optimizer.state.values())
        self._compile()  # before anything is copied, since it may lay the weights out anew
        self._weights = [*task.model.parameters(), *task.model.buffers(), *method.optimizer.parameters()]
        self._last_good = LastGood(self._weights, every_epoch=False)

    def _compile(self) -> None:
        task, optimizer = self._task, self._method.optimizer
        self._trainer: Trainer
        if isinstance(optimizer, LBFGS):
            self._trainer = QuasiNewton(task, optimizer)
        else:
            self._trainer = Steps(task, self._method)
        self._objective = None if self._stopping.tol is None else Objective(task, optimizer.parameters())

    def run(self, progress: bool) -> History:
        history = self.history
        try:
            with progress_display(history, self._stopping.epochs, progress) as show:
                while history.stop_reason is None:
                    history.stop_reason = self._epoch(show) if self._stopping.epochs else "epochs"
            if history.stop_reason == "diverged" or not self._last_good.start.stayed_finite():
                raise self._divergence()
        except IndexError:
            self._undo_first_epoch()
            raise
        finally:
            self._settle()
        return history

    def _epoch(self, show: Show) -> str | None:
        """Train and record one epoch, and return the reason to stop, if there is one."""
        if self.history.loss and self._stopping.callbacks:
            self._compile()  # they may have changed anything
        rate = self._method.optimizer.param_groups[0].numbers["lr"].item()
        self._last_good.before_epoch()
        loss = self._trainer.epoch(self.order.next(), show)
        if not math.isfinite(loss):
            return "diverged"
        self._last_good.after_epoch(loss)
        score = self._record(loss, rate)
        self._method.end_epoch(score)
        show(0)
        return self._reason_to_stop()

    def _record(self, loss: float, rate: float) -> float:
        """Measure the epoch, keep its weights if they are the best, and return the monitored score."""
        history, monitor = self.history, self._stopping.monitor
        if self._objective is not None:
            history.grad_norm.append(self._gradient_norm(self._objective))
        if self._scorer is not None:
            with self._method.averaged():
                self._scorer.record(history)
        history.loss.append(loss)
        history.lr.append(rate)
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
            optimizer = self._method.optimizer
            slopes = [slope for group in optimizer.param_groups for slope in optimizer.slopes(group)]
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
            length = min(max((epoch + 1) * len(steps.sweep), 30), 300)
            if factor := Trials(steps, method, self.order.next()).stable_factor(length):
                suggestion = float(f"{rate * factor:.2g}")
        return DivergenceError(epoch, rate, suggestion, history)

    def _undo_first_epoch(self) -> None:
        """A label or an index out of range shows only once its batch comes up."""
        if not self.history.loss:
            self._last_good.start.restore()
            if self._untrained:
                self._method.forget()

    def _settle(self) -> None:
        """However the run ended, leave the weights that it stands for."""
        if self.best is not None:
            self.best.restore()
        elif self._method.average is not None and self.history.loss:
            self._method.average.apply()
