"""The loss over all rows as one function of the weights, gathered batch by batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from schuss import core
from schuss.core import Tensor, autograd
from schuss.train.checkpoint.snapshot import Snapshot
from schuss.train.problem import NOTHING_TO_TRAIN, Batch, Task
from schuss.train.step.epoch_runner import Sweep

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

    scale = 1  # or the number of rows, if the task sums over them

    def __init__(self, task: Task, weights: Sequence[Tensor] = (), derive: Derive = gradients) -> None:
        self.weights = [weight for weight in weights if weight.requires_grad]
        self.derivatives = [core.zeros_like(weight) for weight in self.weights]
        self._task, self._derive, self._rows = task, derive, task.examples.rows()
        self._expected_rows = 1 if task.source else sum(task.shards)  # a source's are known only afterwards
        self._loss = core.zeros((), dtype=core.float64)
        self._sums = [self._loss, *self.derivatives]
        self._sweep = Sweep(task, self._add)
        # What the model itself changes as it runs: running statistics, and the random state.
        self.side_effects = self._sweep.changes - {total.storage for total in self._sums}

    def _add(self, batch: Batch) -> None:
        loss, share = self._task.batch_loss(batch), batch.size / self._expected_rows
        self._loss.add_(loss.detach().double() * share)
        for total, part in zip(self.derivatives, self._derive(loss, self.weights), strict=True):
            total.add_(part.detach() if self._task.sums else part.detach() * share)

    def evaluate(self) -> float:
        for total in self._sums:
            total.zero_()
        rows = 0
        for block in self._sweep.slices(self._rows):
            self._sweep.run(block)
            rows += block.rows
        if (ranks := self._task.team.ranks) is not None:
            for total, everyones in zip(self._sums, ranks.sum(self._sums), strict=True):
                total.copy_(everyones)
        if rows != self._expected_rows:
            for total in [self._loss] if self._task.sums else self._sums:
                total.mul_(self._expected_rows / rows)
        self.scale = rows if self._task.sums else 1
        return float(self._loss)

    @contextmanager
    def as_grad(self) -> Iterator[None]:
        """Let the derivatives stand as the weights' `.grad` for a block."""
        earlier = [weight.grad for weight in self.weights]
        try:
            self._set_grads(self.derivatives)
            yield
        finally:
            self._set_grads(earlier)

    def _set_grads(self, grads: Sequence[Tensor | None]) -> None:
        for weight, grad in zip(self.weights, grads, strict=True):
            weight.grad = grad

    def peek(self) -> float:
        """`evaluate`, with its side effects undone."""
        before = Snapshot(self.side_effects)
        try:
            return self.evaluate()
        finally:
            before.restore()
