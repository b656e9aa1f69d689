"""What the loop asks of a training strategy."""

from typing import Any, Protocol

from schuss.ir.primitives import Array
from schuss.train.progress import ReportProgress
from schuss.train.step.snapshot import Names


class Strategy(Protocol):
    """A way to train one epoch. A subclass defines `epoch`, and `strategy_for` says when it is used."""

    def epoch(self, order: Array, report: ReportProgress) -> float:
        """Train on every row, and return their mean loss. One that is not finite ends the run."""

    def state(self, names: Names) -> dict[str, Any] | None:
        """What a checkpoint must hold besides the model and the optimiser."""
        return None

    def resume(self, state: dict[str, Any], names: Names) -> None:
        """Take up what `state` gave."""
        return

    def suggested_rate(self, order: Array, epochs: int) -> float | None:
        """After divergence in the last of `epochs`, a rate that is stable from the present weights."""
        return None
