"""The schedule that watches a score."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from schuss.optim.lr_scheduler.base import (
    Schedule,
)
from schuss.optim.optimizer import Optimizer


class ReduceLROnPlateau(Schedule):
    """Multiplies the rate by `factor` once a score has failed to improve for more than `patience` epochs."""

    _lasting = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
        verbose: bool = False,
    ) -> None:
        super().__init__(optimizer, "epoch")
        self._require(mode in ("min", "max"), "a mode of 'min' or 'max'")
        self._require(threshold_mode in ("rel", "abs"), "a threshold_mode of 'rel' or 'abs'")
        self._require(
            0 < factor < 1 and patience >= 0, "a factor between 0 and 1, and a patience of 0 or more"
        )
        self.mode, self.factor, self.patience, self.cooldown, self.eps = mode, factor, patience, cooldown, eps
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self._min_lr, self.min_lrs = min_lr, self._per_group("min_lr", min_lr)
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = self.last_epoch = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_last_lr" not in state:  # as in the first release's pickles
            self._last_lr, self._min_lr, self.last_epoch = self._present_rates(), self.min_lrs, 0

    def step(self, metrics: float, epoch: int | None = None) -> None:
        self._refuse_tracing()
        if self.groups != self.optimizer.param_groups:
            self.groups = list(self.optimizer.param_groups)
            self.min_lrs = self._per_group("min_lr", self._min_lr)
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self.num_bad_epochs += 1
        if self._improves(score := float(metrics)):
            self.best, self.num_bad_epochs = score, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            for group, rate, least in zip(self.groups, self._present_rates(), self.min_lrs, strict=True):
                if rate - (lowered := max(rate * self.factor, least)) > self.eps:
                    group.set_number("lr", lowered)
        self._last_lr = self._present_rates()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict({"last_epoch": 0, **state_dict})  # which the first checkpoints lack

    def _improves(self, score: float) -> bool:
        relative = self.threshold_mode == "rel" and math.isfinite(self.best)
        margin = self.threshold * (self.best if relative else 1)
        return score < self.best - margin if self.mode == "min" else score > self.best + margin
