"""Schedules that are made of others."""

from collections.abc import Sequence

import numpy as np

from schuss.ir.primitives import Array
from schuss.optim.lr_scheduler.base import (
    BEFORE,
    LRScheduler,
    Recursive,
)
from schuss.optim.lr_scheduler.cycles import OneCycleLR
from schuss.optim.optimizer import Optimizer


class SequentialLR(Recursive):
    """One schedule after another: at each of the `milestones`, the next starts from its own count 0."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        self._require(len(milestones) == len(schedulers) - 1, "one milestone fewer than it has schedules")
        self._require(list(milestones) == sorted(milestones), "its milestones in order")
        for part in schedulers:
            plain = isinstance(part, LRScheduler) and len(part.driven) == len(part.groups)
            self._require(not (plain and part.stepwise), "schedules that write `rates`, and not `get_lr`")
            self._require(plain and not isinstance(part, OneCycleLR), "schedules that only scale the rate")
            self._require(part.optimizer is optimizer, "schedules of the same optimiser")
            self._require(part.interval == schedulers[0].interval, "schedules with the same interval")
        self._parts = list(zip([0, *milestones], schedulers, strict=True))
        super().__init__(optimizer, interval=schedulers[0].interval)

    def _first_rates(self) -> list[float]:
        return self.base_lrs

    def _going_on(self, counts: Array, bases: Array, since: int, found: Array) -> Array:
        rates = np.empty((len(counts), len(bases)))
        for start, part in self._parts:
            begun = counts[:, 0] >= start
            origin = (since - start, found) if since >= start else (BEFORE, bases)
            rates[begun] = part._going_on(counts[begun] - start, bases, *origin)
        return rates


class ChainedScheduler(LRScheduler):
    """Steps several schedules in turn, so that their factors multiply."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        self._require(len(schedulers) > 0, "at least one schedule")
        optimizer = optimizer or schedulers[0].optimizer
        for part in schedulers:
            self._require(isinstance(part, LRScheduler), "schedules that count steps, and watch no score")
            self._require(part.optimizer is optimizer, "schedules of the same optimiser")
        self._schedulers = list(schedulers)
        super().__init__(optimizer, interval=schedulers[0].interval)

    def get_lr(self) -> list[float]:
        for part in self._schedulers if self._step_count > 1 else ():
            part.step()
        return self._present_rates()

    def _scale(self, factors: Sequence[float] | Array) -> None:
        super()._scale(factors)
        for part in self._schedulers:
            part._scale(factors)
