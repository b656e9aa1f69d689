"""Training with LBFGS."""

import math
from functools import partial

from schuss import core
from schuss.core import Tensor
from schuss.ir.primitives import Array
from schuss.optim import LBFGS
from schuss.optim.lbfgs import Outcome
from schuss.train.problem import TrainingProblem
from schuss.train.progress import ReportProgress
from schuss.train.step.full_batch import Objective, gradients
from schuss.train.step.snapshot import Snapshot
from schuss.train.strategies.base import Strategy


class QuasiNewton(Strategy):
    """An epoch is one `step` with a line search, on the loss over all rows. Batches only bound the memory."""

    def __init__(self, problem: TrainingProblem, optimizer: LBFGS) -> None:
        self._optimizer = optimizer
        self._objective = Objective(problem, optimizer.parameters(), partial(gradients, required=True))

    def epoch(self, order: Array, report: ReportProgress) -> float:
        objective, masks = self._objective, Snapshot([core.random.current().state])

        def closure() -> Tensor:
            masks.restore()  # the search needs one function, so dropout repeats through an epoch
            return core.tensor(objective.evaluate() * objective.scale, core.float64)

        with objective.as_grad(), Snapshot(objective.weights).restored_on_interrupt():
            loss = float(self._optimizer.step(closure, search=True)) / objective.scale
        match self._optimizer.outcome:
            case Outcome(iterations=0, converged=False):  # there was no finite gradient to follow
                return math.nan
        return loss
