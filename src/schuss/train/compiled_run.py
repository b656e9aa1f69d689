"""The programs of a run, and the choice of its strategy."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from schuss.ir.locks import cached_property
from schuss.optim import LBFGS
from schuss.train.problem import TrainingProblem
from schuss.train.step.accumulation import steps_for
from schuss.train.step.bn_statistics import BatchNormStatistics
from schuss.train.step.full_batch import Objective
from schuss.train.step.step_cache import Workspace, cached_workspace
from schuss.train.stopping import Stopping
from schuss.train.strategies import backtracking, base, given_rate, lbfgs, lr_search
from schuss.train.update_rule import UpdateRule


def strategy_for(
    problem: TrainingProblem, rule: UpdateRule, space: Workspace, epochs: int, has_callbacks: bool
) -> base.Strategy:
    if isinstance(rule.optimizer, LBFGS):
        return lbfgs.QuasiNewton(problem, rule.optimizer)
    if rule.backtracks(problem):
        return backtracking.Backtracking(problem, rule, has_callbacks=has_callbacks)
    steps = steps_for(problem, rule, space)
    return lr_search.RateSearch(steps, epochs) if rule.auto else given_rate.GivenRate(steps)


class CompiledRun:
    """All that a run compiles. The loop makes another once a callback has changed what this one read."""

    def __init__(self, problem: TrainingProblem, rule: UpdateRule, stopping: Stopping, has_callbacks: bool):
        self._problem, self._rule, self._has_callbacks = problem, rule, has_callbacks
        problem.code.traced.clear()
        problem.code.may_have_changed()
        self._space = cached_workspace(problem, rule)
        self.strategy = strategy_for(problem, rule, self._space, stopping.epochs, has_callbacks)
        self._measures = stopping.tol is not None

    @cached_property
    def objective(self) -> Objective | None:
        """Traced only once the step has run, which may be the model's first call."""
        return Objective(self._problem, self._rule.optimizer.parameters()) if self._measures else None

    def is_outdated(self) -> bool:
        return self._problem.code.has_changed() or not self._space.is_valid(self._problem, self._rule)

    @cached_property
    def _statistics(self) -> BatchNormStatistics | None:
        return BatchNormStatistics.of(self._problem)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The model as the run would leave it: any average of the weights, with statistics to match."""
        with ExitStack() as stack:
            if self._rule.average is not None:
                stack.enter_context(self._rule.average.applied())
                if self._statistics is not None:
                    self._statistics.measure_until(stack)
            yield

    def measure_statistics(self) -> None:
        """For the final weights. The callbacks' last call may have changed the model."""
        statistics = BatchNormStatistics.of(self._problem) if self._has_callbacks else self._statistics
        if statistics is not None:
            statistics.measure()
