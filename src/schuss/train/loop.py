"""The loop over epochs. Between two of them the ranks agree, the model is scored, and callbacks run."""

import math
from contextlib import nullcontext

import numpy as np

from schuss.core import Tensor
from schuss.core.base import raw_array
from schuss.train.checkpoint.checkpointer import Checkpointer
from schuss.train.compiled_run import CompiledRun
from schuss.train.data.sampler import Sampler
from schuss.train.divergence import DivergenceError, LastGood
from schuss.train.history import History
from schuss.train.problem import TrainingProblem
from schuss.train.progress import ReportProgress, progress_display
from schuss.train.step.snapshot import Snapshot
from schuss.train.stopping import Stopping
from schuss.train.update_rule import UpdateRule
from schuss.train.validation import Scorer


class TrainingLoop:
    def __init__(
        self,
        problem: TrainingProblem,
        rule: UpdateRule,
        sampler: Sampler,
        scorer: Scorer | None,
        stopping: Stopping,
        checkpointer: Checkpointer | None,
    ) -> None:
        self._problem, self._rule, self._scorer, self._stopping = problem, rule, scorer, stopping
        self._sampler, self._checkpointer, self._world = sampler, checkpointer, problem.world
        self._has_callbacks = problem.world.any(bool(stopping.callbacks))  # on any rank
        self._history, self._stopped_again = History(), False
        if checkpointer and (saved := checkpointer.read()):
            self._history, self._stopped_again = checkpointer.restore(saved, self._callbacks_say_stop)
        untrained = rule.untrained
        self._compiled = self._compile()  # before anything is copied, since it may lay the weights out anew
        if scorer is not None and problem.code.first_call is None:  # whose values have yet to be computed
            scorer.prepare()
        self._weights = self._present_weights()
        self._last_good = LastGood(self._weights)
        self._first_memory = None if untrained else Snapshot(rule.memory())
        self._best = checkpointer.resume(saved, self._compiled.strategy) if checkpointer and saved else None

    def _compile(self) -> CompiledRun:
        if self._checkpointer:
            self._checkpointer.note_layout()
        return CompiledRun(self._problem, self._rule, self._stopping, self._has_callbacks)

    def _present_weights(self) -> list[Tensor]:
        model = self._problem.model
        return [*model.parameters(), *model.buffers(), *self._rule.optimizer.parameters()]

    def run(self, progress: bool) -> History:
        history, rewind, resumed = self._history, self._rule.schedule_rewinder(), len(self._history.loss)
        in_lockstep = self._world.size == 1  # ranks that leave on an error cannot count on each other
        try:
            with progress_display(history, self._stopping.epochs, progress and self._world.is_root) as show:
                history.stop_reason = self._reason_not_to_start()
                while history.stop_reason is None:
                    history.stop_reason = self._epoch(show)
            if history.stop_reason == "diverged" or not self._stayed_finite():
                raise self._divergence()
            if self._checkpointer and len(history.loss) > resumed:
                self._save(self._checkpointer)
            in_lockstep = True
        except IndexError:
            if not history.loss:  # a label out of range shows only once its batch comes up
                self._last_good.start.restore()
                self._problem.code.undo_first_call()
                rewind()
                if self._first_memory is None:
                    self._rule.reset()
                else:
                    self._first_memory.restore()
            raise
        finally:
            self._leave_final_weights(measures=in_lockstep and history.stop_reason != "diverged")
        self._world.broadcast_tensors(self._weights)  # a norm over a tensor may round differently on each
        return history

    def _epoch(self, show: ReportProgress) -> str | None:
        """Train and record one epoch, and return the reason to stop, if there is one."""
        history, checkpointer, reason = self._history, self._checkpointer, self._stopping.reason
        if history.loss and self._has_callbacks:
            self._follow_callbacks()
        self._last_good.before_epoch()
        loss = self._compiled.strategy.epoch(self._sampler.next(), show)
        if not math.isfinite(loss):
            return "diverged"
        self._last_good.after_epoch(loss)
        if self._world.size > 1:  # a layer of the user's may have kept statistics of this rank's rows
            self._world.broadcast_tensors(self._problem.model.buffers())
        self._rule.end_epoch(self._record(loss))
        show(0)
        # Before the callbacks, so that a resumed run can call them to set their own variables again.
        if checkpointer and checkpointer.is_due() and not reason(history) and self._stayed_finite():
            self._save(checkpointer)
        return "callback" if self._callbacks_say_stop(history) else reason(history)

    def _record(self, loss: float) -> float:
        """Measure the epoch, keep its weights if they are the best, and return the monitored score."""
        history, monitor, optimizer = self._history, self._stopping.monitor, self._rule.optimizer
        if (objective := self._compiled.objective) is not None:
            history.grad_norm.append(self._world.broadcast(objective.gradient_norm(optimizer)))
        with nullcontext() if self._scorer is None else self._compiled.averaged():
            if self._scorer is not None:
                self._scorer.record(history)
            history.loss.append(loss)
            history.lr.append(raw_array(optimizer.param_groups[0].numbers["lr"]).item())
            scores = history.series(monitor.name)
            best = None if history.best_epoch is None else scores[history.best_epoch]
            if monitor.improves(scores[-1], best):
                history.best_epoch = len(scores) - 1
                if self._stopping.patience is not None and self._stayed_finite():
                    self._best = Snapshot(self._weights)
        return scores[-1]

    def _save(self, checkpointer: Checkpointer) -> None:
        outdated = self._stopping.callbacks and self._compiled.is_outdated()
        checkpointer.write(self._history, self._best, None if outdated else self._compiled.strategy)

    def _stayed_finite(self) -> bool:
        return not self._world.any(not self._last_good.start.stayed_finite())

    # Callbacks

    def _callbacks_say_stop(self, history: History) -> bool:
        if not self._has_callbacks:
            return False
        with self._checkpointer.train_state.changes.watching() if self._checkpointer else nullcontext():
            answers = [callback(history) for callback in self._stopping.callbacks]
            if not self._problem.model.training:  # one has scored it, and left it so
                self._problem.model.train()
        self._problem.code.may_have_changed()
        return self._world.any(any(answer is True or answer is np.True_ for answer in answers))

    def _follow_callbacks(self) -> None:
        """They may have changed anything."""
        if self._checkpointer:
            self._checkpointer.train_state.changes.require_none_lost()
        if self._world.size > 1:
            rates = [f"a rate of {rate:.6g}" for rate in self._rule.rates()]
            frozen = f"{sum(not each.requires_grad for each in self._weights)} frozen tensors"
            self._world.require_same({"training": "\n".join([*rates, frozen])}, "Run callbacks on all alike.")
        if self._compiled.is_outdated():
            self._compiled, self._weights = self._compile(), self._present_weights()
            if {each.storage for each in self._weights} != self._last_good.start.storages:
                self._last_good = LastGood(self._weights)

    # Endings

    def _reason_not_to_start(self) -> str | None:
        """A resumed run is judged afresh: it may have been given more epochs, patience or time."""
        if not (history := self._history).loss:
            return None if self._stopping.epochs else "epochs"
        earlier, history.stop_reason = history.stop_reason, None
        stopped = self._stopped_again or (earlier is None and self._callbacks_say_stop(history))
        return "callback" if stopped else self._stopping.reason(history)

    def _divergence(self) -> DivergenceError:
        history = self._history
        epoch = len(history.loss) - (history.stop_reason != "diverged")
        history.stop_reason = "diverged"
        to_start = self._last_good.restore()
        self._world.broadcast_tensors(self._weights)  # each rank took its copies at its own times
        self._rule.reset()
        suggestion = self._compiled.strategy.suggested_rate(self._sampler.next(), epoch + 1)
        if to_start:
            self._problem.code.undo_first_call()
        return DivergenceError(epoch, self._rule.rates()[0], suggestion, history)

    def _leave_final_weights(self, measures: bool) -> None:
        """However the run ended: the best weights if those were kept, or else any average."""
        if self._best is not None:
            self._best.restore()
        elif self._rule.average is not None and self._history.loss:
            self._rule.average.apply()
            if measures:
                self._compiled.measure_statistics()
