"""The error for a run that stops being finite, and the weights to fall back on."""

import time
from collections.abc import Collection
from typing import Any

from schuss.core import Tensor
from schuss.ir.storage import Storage
from schuss.train.history import History
from schuss.train.step.snapshot import Names, Snapshot

_COPYING_FRACTION = 0.005  # of a run's time
_FREE_SECONDS = 3e-4  # so that a short run is copied after every epoch


class DivergenceError(ArithmeticError):
    """The loss or the weights stopped being finite in `epoch`, counted from 0.

    The model has its last good weights again. `suggested_lr` held up in a trial run from those, or is None.
    """

    def __init__(self, epoch: int, lr: float, suggested_lr: float | None, history: History) -> None:
        super().__init__(epoch, lr, suggested_lr, history)
        self.epoch, self.lr, self.suggested_lr, self.history = epoch, lr, suggested_lr, history

    def __str__(self) -> str:
        advice = (
            "No lower rate helped, so look for a log, root or division that can meet zero or a negative "
            "number, or for data on a huge scale."
            if self.suggested_lr is None
            else f"Try lr={self.suggested_lr:g}, which was stable in a trial run."
        )
        return (
            f"Training diverged in epoch {self.epoch} (counting from 0) at a rate of {self.lr:g}: the loss "
            f"or the weights stopped being finite. The last good weights are back in the model. {advice}"
        )


class LastGood:
    """The weights that a run began with, and the latest from which an epoch went well."""

    def __init__(self, state: Collection[Tensor | Storage], every_epoch: bool = False) -> None:
        self.start = Snapshot(state)
        self._state, self._every_epoch = state, every_epoch
        self._good: Snapshot | None = None
        self._candidate: Snapshot | None = None
        self._has_candidate = False  # whether it holds the weights that this epoch began with
        self._first_loss: float | None = None
        self._began = time.perf_counter()
        self._copying = 0.0

    def after_epoch(self, loss: float) -> None:
        """Weights can be finite and already ruined, so a copy counts only once an epoch from it went well."""
        self._first_loss = loss if self._first_loss is None else self._first_loss
        if self._has_candidate and loss <= self._first_loss:
            self._good, self._candidate = self._candidate, self._good
        self._has_candidate = False

    def before_epoch(self) -> None:
        now = time.perf_counter()
        affordable = self._copying <= _FREE_SECONDS + _COPYING_FRACTION * (now - self._began)
        if self._first_loss is not None and (affordable or self._every_epoch):
            if self._candidate is None:
                self._candidate = Snapshot(self._state)
            else:
                self._candidate.retake()
            self._has_candidate = True
            self._copying += time.perf_counter() - now

    def state(self, names: Names) -> dict[str, Any]:
        good = None if self._good is None else self._good.by_name(names)
        return {"start": self.start.by_name(names), "good": good, "first_loss": self._first_loss}

    def resume(self, state: dict[str, Any], names: Names) -> None:
        self.start.holding(state["start"], names)
        self._good = None if state["good"] is None else Snapshot(self._state).holding(state["good"], names)
        self._first_loss = state["first_loss"]

    def restore(self) -> bool:
        """Whether it had to go back to the start."""
        self._has_candidate = False
        if self._good is not None:
            self._good.restore()
        if to_start := self._good is None or not self.start.stayed_finite():
            self.start.restore()
        return to_start
