"""The record of a training run."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass
class History:
    """Each list has one entry per epoch, or none if it was not measured."""

    loss: list[float] = field(default_factory=list)  # the mean over rows, as they were trained on
    val_loss: list[float] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    lr: list[float] = field(default_factory=list)  # the first group's, as the epoch ended
    grad_norm: list[float] = field(default_factory=list)  # over all rows; measured only for `tol`
    best_epoch: int | None = None
    # "epochs", "patience", "tol", "callback" or "diverged"; None while the run goes on.
    stop_reason: str | None = None

    def scores(self) -> dict[str, list[float]]:
        """The losses and metrics that were measured, by name."""
        everything = {"loss": self.loss, "val_loss": self.val_loss, **self.metrics}
        return {name: series for name, series in everything.items() if series}

    def series(self, name: str) -> list[float]:
        """One of `scores`."""
        return self.metrics.get(name) or (self.val_loss if name == "val_loss" else self.loss)

    def summary(self) -> str:
        """The latest scores, on one line."""
        return "  ".join(f"{name} {series[-1]:.4g}" for name, series in self.scores().items())

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """A Matplotlib figure of all that was measured. It is saved if `path` is given."""
        from schuss.train.diagnostics import plots

        return plots.learning_curves(self, path)

    def state(self) -> dict[str, Any]:
        """With arrays for lists: a long run has millions of entries."""
        return {each.name: _converted(getattr(self, each.name), list, np.array) for each in fields(self)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**_converted(state, np.ndarray, np.ndarray.tolist))

    def __repr__(self) -> str:
        ending = f"best_epoch={self.best_epoch}, stop_reason={self.stop_reason!r}"
        return f"History({len(self.loss)} epochs, {self.summary()}, {ending})"


def _converted(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {name: _converted(each, kind, convert) for name, each in value.items()}
    return convert(value) if isinstance(value, kind) else value
