"""The loop over epochs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.ir.locks import cached_property
from schuss.ir.primitives import Shape
from schuss.ir.storage import Storage
from schuss.optim import LBFGS
from schuss.optim.parts import square_norm
from schuss.train.checkpoint.file import Checkpoint, State
from schuss.train.checkpoint.snapshot import Snapshot
from schuss.train.checkpoint.train_state import TrainState
from schuss.train.data.sampler import Sampler
from schuss.train.divergence import DivergenceError, LastGood
from schuss.train.history import History
from schuss.train.problem import TrainingProblem
from schuss.train.progress import Report, progress_display
from schuss.train.step.accumulation import steps_for
from schuss.train.step.bn_statistics import BatchNormStatistics
from schuss.train.step.full_batch import Objective
from schuss.train.step.step_cache import cached_step
from schuss.train.step.train_step import Strategy, TrainSteps
from schuss.train.strategies.backtracking import Backtracking
from schuss.train.strategies.lbfgs import QuasiNewton
from schuss.train.strategies.lr_search import RateSearch
from schuss.train.strategies.lr_trials import RateTrials
from schuss.train.update_rule import UpdateRule
from schuss.train.validation import Monitor, Scorer

Callback = Callable[[History], object]


@dataclass(frozen=True)
class Stopping:
    epochs: int
    monitor: Monitor
    patience: int | None
    tol: float | None
    callbacks: Sequence[Callback]


class TrainingLoop:
    """All that changes as it runs is in the model, the method, `order`, `history` and `best`."""

    def __init__(
        self,
        problem: TrainingProblem,
        rule: UpdateRule,
        order: Sampler,
        scorer: Scorer | None,
        stopping: Stopping,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._problem, self._rule, self._scorer, self._stopping = problem, rule, scorer, stopping
        self.order, self.history = order, History()
        self.best: Snapshot | None = None
        self._checkpoint, self._world = checkpoint, problem.world
        self._has_callbacks = problem.world.any(bool(stopping.callbacks))  # on any rank
        self._train_state: TrainState | None = None  # if there is a checkpoint, or there are other ranks
        self._strides: dict[Storage, Shape] = {}
        self._stopped_again = False
        saved, untrained = self._start(), rule.untrained
        self._compile()  # before anything is copied, since it may lay the weights out anew
        if scorer is not None:
            scorer.prepare()
        self._weights = self._present_weights()
        self._last_good = LastGood(self._weights)
        self._first_memory = None if untrained else Snapshot(rule.memory())
        if saved:
            self._resume(saved)

    def _start(self) -> State | None:
        """Take up rank 0's state, and then the checkpoint's, if there is one."""
        if self._checkpoint is None and self._world.size == 1:
            return None
        self._train_state = TrainState(self._problem, self._rule)
        self._train_state.align(self._world)
        if self._checkpoint is None or (saved := self._checkpoint.read()) is None:
            return None
        self._train_state.restore(saved)
        self.history = history = History.from_state(saved["history"])
        if history.stop_reason == "callback":  # they are asked again, but their work is in the file
            history.stop_reason = None
            self._train_state.changes.drop_latest_groups()
            self._stopped_again = self._callbacks_say_stop()
            history.stop_reason = "callback"
            self._train_state.restore(saved)
        return saved

    def _compile(self) -> None:
        problem = self._problem
        # As they were before, so that a run that resumes compiles from the same start, to the same code.
        self._strides = self._train_state.strides() if self._train_state else {}
        vars(self).pop("_statistics", None)
        problem.code.traced.clear()
        problem.code.may_have_changed()
        self._cached_step = cached_step(problem, self._rule)
        self._strategy = self._fitting_trainer()
        measures = self._stopping.tol is not None
        self._objective = Objective(problem, self._rule.optimizer.parameters()) if measures else None

    def _present_weights(self) -> list[Tensor]:
        model = self._problem.model
        return [*model.parameters(), *model.buffers(), *self._rule.optimizer.parameters()]

    def _fitting_trainer(self) -> Strategy:
        problem, rule = self._problem, self._rule
        if isinstance(rule.optimizer, LBFGS):
            return QuasiNewton(problem, rule.optimizer)
        if rule.backtracks(problem):
            return Backtracking(problem, rule, disturbed=self._has_callbacks)
        steps = steps_for(problem, rule, self._cached_step.workspace)
        return RateSearch(steps, rule, self._stopping.epochs) if rule.auto else steps

    def run(self, progress: bool) -> History:
        history, rewind, resumed = self.history, self._rule.rewinding(), len(self.history.loss)
        in_step = self._world.size == 1  # ranks that leave on an error cannot count on each other
        try:
            with progress_display(history, self._stopping.epochs, progress and self._world.is_root) as show:
                history.stop_reason = self._reason_not_to_start()
                while history.stop_reason is None:
                    history.stop_reason = self._epoch(show)
            if history.stop_reason == "diverged" or not self._stayed_finite():
                raise self._divergence()
            if self._checkpoint is not None and len(history.loss) > resumed:
                self._checkpoint.write(self._state)
            in_step = True
        except IndexError:
            if not history.loss:  # a label out of range shows only once its batch comes up
                self._last_good.start.restore()
                rewind()
                if self._first_memory is None:
                    self._rule.forget()
                else:
                    self._first_memory.restore()
            raise
        finally:
            self._settle(measures=in_step and history.stop_reason != "diverged")
        self._share(self._weights)  # a norm over a tensor may round differently from one rank to the next
        return history

    def _epoch(self, show: Report) -> str | None:
        """Train and record one epoch, and return the reason to stop, if there is one."""
        if self.history.loss and self._has_callbacks:
            self._follow_callbacks()
        self._last_good.before_epoch()
        loss = self._strategy.epoch(self.order.next(), show)
        if not math.isfinite(loss):
            return "diverged"
        self._last_good.after_epoch(loss)
        if self._world.size > 1:  # a layer of the user's may have kept statistics of this rank's rows
            self._share(self._problem.model.buffers())
        score = self._record(loss)
        self._rule.end_epoch(score)
        show(0)
        self._save_if_due()
        return "callback" if self._callbacks_say_stop() else self._reason_to_stop()

    def _follow_callbacks(self) -> None:
        """They may have changed anything."""
        if self._train_state is not None:
            self._train_state.changes.require_none_lost()
        if self._world.size > 1:
            rates = [f"a rate of {rate:.6g}" for rate in self._rule.rates()]
            frozen = f"{sum(not each.requires_grad for each in self._weights)} frozen tensors"
            self._world.require_same({"training": "\n".join([*rates, frozen])}, "Run callbacks on all alike.")
        if self._is_outdated():
            self._compile()
            self._weights = self._present_weights()
            if {each.storage for each in self._weights} != self._last_good.start.storages:
                self._last_good = LastGood(self._weights)

    def _is_outdated(self) -> bool:
        return self._problem.code.has_changed() or not self._cached_step.is_valid(self._problem, self._rule)

    def _record(self, loss: float) -> float:
        """Measure the epoch, keep its weights if they are the best, and return the monitored score."""
        history, monitor = self.history, self._stopping.monitor
        if self._objective is not None:
            history.grad_norm.append(self._world.broadcast(self._gradient_norm(self._objective)))
        with self._averaged() if self._scorer is not None else nullcontext():
            if self._scorer is not None:
                self._scorer.record(history)
            history.loss.append(loss)
            history.lr.append(self._rule.optimizer.param_groups[0].numbers["lr"].storage.array.item())
            scores = history.series(monitor.name)
            best = None if history.best_epoch is None else scores[history.best_epoch]
            if monitor.improves(scores[-1], best):
                history.best_epoch = len(scores) - 1
                if self._stopping.patience is not None and self._stayed_finite():
                    self.best = Snapshot(self._weights)
        return scores[-1]

    @contextmanager
    def _averaged(self) -> Iterator[None]:
        """The model as the run would leave it."""
        with ExitStack() as stack:
            if self._rule.average is not None:
                stack.enter_context(self._rule.average.applied())
                if self._statistics is not None:
                    stack.enter_context(self._statistics.measured())
            yield

    @cached_property
    def _statistics(self) -> BatchNormStatistics | None:
        return BatchNormStatistics.of(self._problem)

    def _share(self, tensors: Iterable[Tensor]) -> None:
        self._world.broadcast_storages(dict.fromkeys(tensor.storage for tensor in tensors))

    def _stayed_finite(self) -> bool:
        return not self._world.any(not self._last_good.start.stayed_finite())

    def _gradient_norm(self, objective: Objective) -> float:
        objective.peek()
        with objective.as_grad(), core.no_grad():
            slopes = self._rule.optimizer.all_slopes()
            return math.sqrt(square_norm(slope.gradient for slope in slopes).item())

    def _callbacks_say_stop(self) -> bool:
        if not self._has_callbacks:
            return False
        with (
            self._train_state.changes.watching() if self._train_state and self._checkpoint else nullcontext()
        ):
            answers = [callback(self.history) for callback in self._stopping.callbacks]
            if not self._problem.model.training:  # one has scored it, and left it so
                self._problem.model.train()
        self._problem.code.may_have_changed()
        return self._world.any(any(answer is True or answer is np.True_ for answer in answers))

    def _reason_to_stop(self) -> str | None:
        history, stopping = self.history, self._stopping
        waited = len(history.loss) - (0 if history.best_epoch is None else history.best_epoch + 1)
        if stopping.tol is not None and history.grad_norm[-1] < stopping.tol:
            return "tol"
        if stopping.patience is not None and waited >= max(stopping.patience, 1):
            return "patience"
        return "epochs" if len(history.loss) >= stopping.epochs else None

    def _reason_not_to_start(self) -> str | None:
        """A resumed run is judged afresh: it may have been given more epochs, patience or time."""
        if not self.history.loss:
            return None if self._stopping.epochs else "epochs"
        earlier, self.history.stop_reason = self.history.stop_reason, None
        stopped = self._stopped_again or (earlier is None and self._callbacks_say_stop())
        return "callback" if stopped else self._reason_to_stop()

    # Checkpoints

    def _save_if_due(self) -> None:
        """Before the callbacks, so that a resumed run can call them to set their own variables again."""
        if self._checkpoint is None or not self._checkpoint.due or self._reason_to_stop():
            return
        if self._stayed_finite():
            self._checkpoint.write(self._state)

    def _state(self) -> State:
        assert self._train_state is not None
        names, strategy = self._train_state.names(), self._strategy
        replaced = self._stopping.callbacks and self._is_outdated()
        strides = self._train_state.strides() if replaced else self._strides
        return {
            **self._train_state.state(),
            "strides": {name: strides[storage] for storage, name in names.items() if storage in strides},
            "order": self.order.state(),
            "history": self.history.state(),
            "best": None if self.best is None else self.best.by_name(names),
            "tuning": strategy.state(names) if isinstance(strategy, RateSearch) and not replaced else None,
        }

    def _resume(self, state: State) -> None:
        assert self._train_state is not None
        names = self._train_state.names()
        self.order.resume(state["order"])
        if state["best"] is not None:
            held = (storage for storage, name in names.items() if name in state["best"])
            self.best = Snapshot(held).holding(state["best"], names)
        if state["tuning"] is not None and isinstance(self._strategy, RateSearch):
            self._strategy.resume(state["tuning"], names)

    # Endings

    def _divergence(self) -> DivergenceError:
        history, rule = self.history, self._rule
        epoch = len(history.loss) - (history.stop_reason != "diverged")
        history.stop_reason = "diverged"
        self._last_good.restore()
        self._share(self._weights)  # each rank took its copies at its own times
        rule.forget()
        rate, suggestion = rule.rates()[0], None
        if isinstance(steps := self._strategy, TrainSteps):
            done = rule.step_schedule.last_epoch if rule.step_schedule else 0
            taken = (epoch + 1) * len(steps)
            trials = RateTrials(steps, rule, self.order.next(), range(-min(done, taken), 0))
            if factor := trials.stable_factor(min(max(taken, 30), 300)):
                suggestion = float(f"{rate * factor:.2g}")
        return DivergenceError(epoch, rate, suggestion, history)

    def _settle(self, measures: bool) -> None:
        """However the run ended, leave the weights that it stands for."""
        if self.best is not None:
            self.best.restore()
        elif self._rule.average is not None and self.history.loss:
            self._rule.average.apply()
            if self._has_callbacks:  # their last call may have changed the model
                vars(self).pop("_statistics", None)
            if measures and self._statistics is not None:
                self._statistics.measure()
