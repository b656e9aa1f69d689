"""Batch norm's running statistics, measured anew for averaged weights."""

import math
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from schuss import core
from schuss.core.distributed import batch_shard
from schuss.nn.normalization import Estimate, estimating, holding_frozen
from schuss.train.problem import Batch, TrainingProblem
from schuss.train.step.epoch_runner import EpochRunner
from schuss.train.step.snapshot import Snapshot

_ROWS = 2048  # a mean over these is off by 2% of the spread, which is less than a running one is


class BatchNormStatistics:
    """Measured by forward passes in training mode, as PyTorch's `update_bn` does, but on a few batches.

    The rows and the random draws are the same each time, so the result depends on the weights alone.
    """

    def __init__(self, problem: TrainingProblem) -> None:
        self._problem = _sampled(problem)
        self._estimate, self._random = Estimate(core.zeros((), dtype=core.float64)), core.Generator(0)
        self._runner = EpochRunner(self._problem, self._forward)

    @classmethod
    def of(cls, problem: TrainingProblem) -> "BatchNormStatistics | None":
        """None if the model keeps none."""
        if not any(each.is_floating_point() for each in problem.model.buffers()):
            return None
        with estimating(estimate := Estimate(core.zeros(()))):
            problem.graph()
        return cls(problem) if estimate.statistics & set(problem.model.buffers()) else None

    def _forward(self, batch: Batch) -> None:
        with core.no_grad(), core.random.using(self._random), batch_shard.within(batch.shard):
            with holding_frozen(), estimating(self._estimate):
                self._problem.forward(batch)
            self._estimate.batches.add_(1)

    def measure(self) -> None:
        with Snapshot(self._runner.changes - {each.storage for each in self._estimate.statistics}):
            for group in self._runner.slices(self._problem.examples.rows()):
                self._runner.run(group)

    def measure_until(self, stack: ExitStack) -> None:
        """The model has its own statistics again once the stack closes."""
        stack.enter_context(Snapshot(self._estimate.statistics))
        self.measure()


def _sampled(problem: TrainingProblem) -> TrainingProblem:
    """The problem on whole batches of rows that are drawn at random, or on a source's first batches."""
    if problem.source is not None:
        problem = problem.held(problem.source, _ROWS * problem.examples.nbytes // len(problem.examples))
    if problem.source is not None:
        return problem
    size, whole, _ = problem.batch_plan()
    wanted = size * min(whole, math.ceil(_ROWS / size))
    rows = problem.examples.rows()
    chosen = np.random.default_rng(0).choice(rows, math.ceil(len(rows) * wanted / problem.size), False)
    return replace(problem, examples=replace(problem.examples, subset=chosen))
