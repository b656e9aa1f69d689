"""The loss over all rows as one function of the weights, gathered batch by batch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from schuss import core
from schuss.core import Tensor, autograd
from schuss.optim import Optimizer
from schuss.optim.parts import square_norm
from schuss.train.problem import NOTHING_TO_TRAIN, Batch, TrainingProblem
from schuss.train.step.epoch_runner import EpochRunner
from schuss.train.step.snapshot import Snapshot

Derive = Callable[[Tensor, Sequence[Tensor]], list[Tensor]]


def gradients(
    loss: Tensor, weights: Sequence[Tensor], create_graph: bool = False, required: bool = False
) -> list[Tensor]:
    """Zero for each weight that `loss` does not depend on. If `required`, it must depend on some."""
    found: Sequence[Tensor | None] = [None] * len(weights)
    if loss.requires_grad and weights:
        found = autograd.grad(loss, weights, create_graph=create_graph, allow_unused=True)
    if required and all(each is None for each in found):
        raise ValueError(NOTHING_TO_TRAIN)
    return [
        core.zeros_like(weight) if each is None else each for weight, each in zip(weights, found, strict=True)
    ]


class Objective:
    """`evaluate` gives the mean loss, and leaves `derive(scale * loss, weights)` in `derivatives`."""

    scale = 1  # or the number of rows, if the problem sums over them

    def __init__(self, problem: TrainingProblem, weights: Sequence[Tensor] = (), derive: Derive = gradients):
        self.weights = [weight for weight in weights if weight.requires_grad]
        self.derivatives = [core.zeros_like(weight) for weight in self.weights]
        self._problem, self._derive, self._rows = problem, derive, problem.examples.rows()
        self._expected_rows = 1 if problem.source else problem.size  # a source's are not known
        self._loss = core.zeros((), dtype=core.float64)
        self._sums = [self._loss, *self.derivatives]
        self._runner = EpochRunner(problem, self._add)
        # What the model itself changes as it runs: running statistics, and the random state.
        self.side_effects = self._runner.changes - {total.storage for total in self._sums}

    def _add(self, batch: Batch) -> None:
        loss, fraction = self._problem.batch_loss(batch), batch.size / self._expected_rows
        self._loss.add_(loss.detach().double() * fraction)
        for total, part in zip(self.derivatives, self._derive(loss, self.weights), strict=True):
            total.add_(part.detach() if self._problem.sums else part.detach() * fraction)

    def evaluate(self) -> float:
        for total in self._sums:
            total.zero_()
        rows = 0
        for group in self._runner.slices(self._rows):
            self._runner.run(group)
            rows += group.rows
        if (ranks := self._problem.ranks) is not None:
            for total, summed in zip(self._sums, ranks.sum(self._sums), strict=True):
                total.copy_(summed)
        if rows != self._expected_rows:
            for total in [self._loss] if self._problem.sums else self._sums:
                total.mul_(self._expected_rows / rows)
        self.scale = rows if self._problem.sums else 1
        return float(self._loss)

    @contextmanager
    def as_grad(self) -> Iterator[None]:
        """Let the derivatives stand as the weights' `.grad` within the block."""
        with ExitStack() as stack:
            for weight, derivative in zip(self.weights, self.derivatives, strict=True):
                stack.callback(setattr, weight, "grad", weight.grad)
                weight.grad = derivative
            yield

    def gradient_norm(self, optimizer: Optimizer) -> float:
        """Of the gradient that the optimiser would follow, with its weight decay."""
        self.peek()
        with self.as_grad(), core.no_grad():
            trained = [each.gradient for each in optimizer.all_slopes() if each.weight.requires_grad]
            return math.sqrt(square_norm(trained).item())

    def peek(self) -> float:
        """`evaluate`, with its side effects undone."""
        with Snapshot(self.side_effects):
            return self.evaluate()
