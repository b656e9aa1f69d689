"""Schedules that scale the rate by a factor."""

from collections.abc import Iterable, Sequence
from typing import Unpack

import numpy as np

from schuss.ir.primitives import Array
from schuss.optim.lr_scheduler.base import (
    BEFORE,
    Absolute,
    LRScheduler,
    OfCount,
    Options,
    Recursive,
    column,
    ratio,
)
from schuss.optim.optimizer import Optimizer


class LambdaLR(Absolute):
    """The first rate times `lr_lambda(count)`. If given, `momentum(count)` is the momentum itself."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: OfCount | Sequence[OfCount] | None = None,
        last_epoch: int = -1,
        *,
        momentum: OfCount | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._lr_lambda, self._momentum = lr_lambda, momentum
        super().__init__(optimizer, last_epoch, **options)

    def rates(self, counts: Array, bases: Array) -> Array:
        if self._lr_lambda is None:
            return bases
        if callable(self._lr_lambda):
            return column(self._lr_lambda, counts) * bases
        functions = self._per_group("function", self._lr_lambda)
        return bases * np.hstack([column(function, counts) for function in functions])

    def momenta(self, counts: Array) -> Array | None:
        return None if self._momentum is None else column(self._momentum, counts)


class StepLR(Recursive):
    """Multiplies the rate by `gamma` after every `step_size` counts."""

    def __init__(
        self,
        optimizer: Optimizer,
        step_size: int,
        gamma: float = 0.1,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        self._require(step_size >= 1 and gamma >= 0, "a step_size of at least 1, and a gamma of at least 0")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch, **options)

    def _going_on(self, counts: Array, bases: Array, since: int, found: Array) -> Array:
        return np.asarray(found * self.gamma ** (counts // self.step_size - max(since, 0) // self.step_size))


class ExponentialLR(StepLR):
    """Multiplies the rate by `gamma` at every count."""

    _resumes_in_place = True

    def __init__(
        self, optimizer: Optimizer, gamma: float, last_epoch: int = -1, **options: Unpack[Options]
    ) -> None:
        super().__init__(optimizer, 1, gamma, last_epoch, **options)


class MultiStepLR(Recursive):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        self._require(gamma >= 0, "a gamma of at least 0")
        self.milestones, self.gamma = sorted(milestones), gamma
        super().__init__(optimizer, last_epoch, **options)

    def _going_on(self, counts: Array, bases: Array, since: int, found: Array) -> Array:
        later = [milestone for milestone in self.milestones if milestone > since]
        return found * np.power(self.gamma, np.searchsorted(later, counts, "right"))


class LinearLR(Recursive):
    """A factor that goes from `start_factor` to `end_factor` in `total_iters` counts: a warm-up."""

    _resumes_in_place = True

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        self._require(0 <= start_factor <= 1 and 0 <= end_factor <= 1, "factors between 0 and 1")
        self._require(total_iters >= 1, "total_iters of at least 1")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch, **options)

    def _going_on(self, counts: Array, bases: Array, since: int, found: Array) -> Array:
        if since >= self.total_iters:
            return found
        line = [BEFORE, 0, self.total_iters], [1, self.start_factor, self.end_factor]
        factor = np.interp(since, *line)
        return np.asarray((found / factor if factor else bases) * np.interp(counts, *line))


class ConstantLR(Recursive):
    """The rate times `factor` for the first `total_iters` counts."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        self._require(
            0 < factor <= 1 and total_iters >= 1, "a factor above 0 and up to 1, for at least one count"
        )
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch, **options)

    def _going_on(self, counts: Array, bases: Array, since: int, found: Array) -> Array:
        whole = found / self.factor if 0 <= since < self.total_iters else found
        return np.where(counts < self.total_iters, whole * self.factor, whole)


class PolynomialLR(Recursive):
    """The rate times `(1 - count / total_iters) ** power`, which stays at its end."""

    _resumes_in_place = True

    def __init__(
        self,
        optimizer: Optimizer,
        total_iters: int = 5,
        power: float = 1.0,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        self._require(total_iters >= 1, "total_iters of at least 1")
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch, **options)

    def _going_on(self, counts: Array, bases: Array, since: int, found: Array) -> Array:
        left = np.maximum(self.total_iters - counts, 0)
        return np.asarray(found * ratio(left, np.maximum(self.total_iters - max(since, 0), 0)) ** self.power)


class MultiplicativeLR(LRScheduler):
    """Multiplies the rate by `lr_lambda(count)` at every count."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: OfCount | Sequence[OfCount],
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        self._lr_lambda = lr_lambda
        super().__init__(optimizer, last_epoch, **options)

    def get_lr(self) -> list[float]:
        pairs = zip(self._present_rates(), self._per_group("function", self._lr_lambda), strict=True)
        return [rate * (function(self.last_epoch) if self._step_count > 1 else 1) for rate, function in pairs]
