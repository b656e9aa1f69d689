"""Which epoch was best, and when a run ends."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from schuss.train.history import History
from schuss.train.metrics import Metric, mode_of

Callback = Callable[[History], object]


@dataclass(frozen=True)
class Monitor:
    """The series in the history by which epochs are compared."""

    name: str
    mode: str

    @classmethod
    def checked(
        cls, name: str | None, mode: str | None, metrics: Mapping[str, Metric], validates: bool
    ) -> Self:
        losses = ["val_loss", "loss"] if validates else ["loss"]
        name = losses[0] if name is None else name
        if name not in (*losses, *metrics):
            raise ValueError(f"monitor must be one of {[*losses, *metrics]}, not {name!r}.")
        mode = mode or ("min" if name in losses else mode_of(metrics[name]))
        if mode not in ("min", "max"):
            raise ValueError(f"Say whether {name!r} is best when low or high, with mode='min' or mode='max'.")
        return cls(name, mode)

    def improves(self, score: float, best: float | None) -> bool:
        if best is None:
            return not math.isnan(score)
        return score < best if self.mode == "min" else score > best


@dataclass(frozen=True)
class Stopping:
    epochs: int
    monitor: Monitor
    patience: int | None
    tol: float | None
    callbacks: Sequence[Callback]

    def reason(self, history: History) -> str | None:
        """To stop after the latest epoch, other than a callback's."""
        waited = len(history.loss) - (0 if history.best_epoch is None else history.best_epoch + 1)
        if self.tol is not None and history.grad_norm[-1] < self.tol:
            return "tol"
        if self.patience is not None and waited >= max(self.patience, 1):
            return "patience"
        return "epochs" if len(history.loss) >= self.epochs else None
