"""Short runs at other rates, which leave no trace."""

import math
from collections.abc import Sequence

from schuss.ir.primitives import Array
from schuss.train.method import Method
from schuss.train.snapshot import Snapshot
from schuss.train.steps import Steps


class Trials:
    """Every trial starts from the present state and meets the same batches, so only the rate differs."""

    def __init__(self, steps: Steps, method: Method, order: Array) -> None:
        self._steps, self._method, self._order = steps, method, order
        self._start = Snapshot(steps.sweep.changes)

    def loss(self, factors: Sequence[float], length: int) -> float:
        """The loss over the last third of `length` steps, with each group's rate times its factor."""
        settled = length - max(1, length // 3)
        with self._method.rescaled(factors):
            try:
                loss = self._run(0, settled)
                loss = self._run(settled, length) if math.isfinite(loss) else loss
                return loss if math.isfinite(loss) and self._start.stayed_finite() else math.inf
            finally:
                self._start.restore()

    def _run(self, start: int, stop: int) -> float:
        total, count = 0.0, len(self._steps.sweep)
        while start < stop and math.isfinite(total):
            batches = range(start % count, min(count, start % count + stop - start))
            total += self._steps.run(self._order, batches)
            start += len(batches)
        return total

    def stable_factor(self, length: int) -> float | None:
        """A factor below 1 on every rate: lower until the loss holds, then while that clearly helps."""
        groups = len(self._method.optimizer.param_groups)
        if not math.isfinite(standing := self.loss([0] * groups, length)):
            return None
        best, bar = None, standing + 0.1 * abs(standing)
        for factor in (4.0**-power for power in range(1, 80)):
            if (loss := self.loss([factor] * groups, length)) <= bar:
                best, bar = factor, math.nextafter(loss - 0.02 * abs(loss), -math.inf)
            elif best is not None:
                break
        return best and best / 2  # a margin for the rest of a long run
