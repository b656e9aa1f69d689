"""Schedules that rise and fall."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from schuss.ir.primitives import Array
from schuss.optim.lr_scheduler.base import (
    Absolute,
    OfCount,
    Options,
    Recursive,
    column,
)
from schuss.optim.optimizer import Optimizer


class CosineAnnealingLR(Recursive):
    """Half a cosine, from the first rate down to `eta_min` in `T_max` counts."""

    _resumes_in_place = True

    def __init__(
        self,
        optimizer: Optimizer,
        T_max: int,
        eta_min: float = 0.0,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        self._require(T_max >= 1 and eta_min >= 0, "a T_max of at least 1, and an eta_min of at least 0")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch, **options)

    def _going_on(self, counts: Array, bases: Array, since: int, found: Array) -> Array:
        """What was found fades out by the next trough. From there the rate climbs back to its base."""
        since, period = max(since, 0), 2 * self.T_max
        trough = since + (self.T_max - since) % period
        start, end = (since + 1, trough + period) if since == trough else (since, trough)
        height = 1 - _eased(counts / self.T_max)
        fading = (counts <= end) * (found - self.eta_min) / (1 - _eased(start / self.T_max))
        return np.asarray(self.eta_min + (fading + (counts > trough) * (bases - self.eta_min)) * height)


def _eased(share: Array | float) -> NDArray[np.float64]:
    return 0.5 - 0.5 * np.cos(np.pi * share)


class CosineAnnealingWarmRestarts(Absolute):
    """Half cosines from the first rate down to `eta_min`. The first takes `T_0` counts, and each next one
    `T_mult` times as many. `step` also takes a fraction of an epoch.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
        **options: Unpack[Options],
    ) -> None:
        self._require(T_0 >= 1 and T_mult >= 1 and eta_min >= 0, "a T_0 and a T_mult of at least 1")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        super().__init__(optimizer, last_epoch, **options)

    def rates(self, counts: Array, bases: Array) -> Array:
        turns = [0, self.T_0]
        while self.T_mult > 1 and turns[-1] <= counts.max(initial=0):
            turns.append(turns[-1] * self.T_mult + self.T_0)
        cycles = counts / self.T_0 if self.T_mult == 1 else np.interp(counts, turns, range(len(turns)))
        return np.asarray(bases + (self.eta_min - bases) * _eased(cycles % 1))


class CyclicLR(Absolute):
    """The rate goes up to `max_lr` and back, again and again, while the momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | Sequence[float],
        max_lr: float | Sequence[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: OfCount | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.8,
        max_momentum: float | Sequence[float] = 0.9,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        known = scale_fn is not None or mode in ("triangular", "triangular2", "exp_range")
        self._require(known, "a scale_fn, or a mode of 'triangular', 'triangular2' or 'exp_range'")
        self._up, self._down = step_size_up, step_size_up if step_size_down is None else step_size_down
        self._require(self._up > 0 and self._down >= 0, "step sizes above 0")
        self.mode, self.gamma, self.scale_fn, self.scale_mode = mode, gamma, scale_fn, scale_mode
        self._base_lr, self._max_lr = base_lr, max_lr
        self._momenta = (base_momentum, max_momentum) if cycle_momentum else None
        super().__init__(optimizer, last_epoch, interval="step")

    def _bases(self) -> list[float]:
        return self._per_group("base_lr", self._base_lr)

    def rates(self, counts: Array, bases: Array) -> Array:
        return np.asarray(bases + (self._per_group("max_lr", self._max_lr) - bases) * self._height(counts))

    def momenta(self, counts: Array) -> Array | None:
        if self._momenta is None:
            return None
        low, high = (np.array(self._per_group("momentum", each)) for each in self._momenta)
        return np.asarray(high - (high - low) * self._height(counts))

    def _height(self, counts: Array) -> Array:
        cycles, within = np.divmod(counts, period := self._up + self._down)
        height = np.interp(within, [0, self._up, period], [0, 1, 0])
        if self.scale_fn is not None:
            return height * column(self.scale_fn, cycles + 1 if self.scale_mode == "cycle" else counts)
        if self.mode == "exp_range":
            return np.asarray(height * self.gamma**counts)
        return np.asarray(height * 0.5**cycles if self.mode == "triangular2" else height)


class OneCycleLR(Absolute):
    """The rate climbs to `max_lr` and falls to almost nothing, while the momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
        verbose: bool = False,
    ) -> None:
        self.total_steps = total_steps or (epochs or 0) * (steps_per_epoch or 0)
        self._require(self.total_steps >= 1, "total_steps, or both epochs and steps_per_epoch")
        self._require(0 <= pct_start <= 1, "a pct_start between 0 and 1")
        self._require(anneal_strategy in ("cos", "linear"), "an anneal_strategy of 'cos' or 'linear'")
        self._require(div_factor > 0 and final_div_factor > 0, "div_factor and final_div_factor above 0")
        self._max_lr, self._eases = max_lr, anneal_strategy == "cos"
        peak = pct_start * self.total_steps - 1
        self._turns = [0 if peak > 0 else peak - 1, peak, self.total_steps - (pct_start < 1)]
        self._factors = [1 / div_factor, 1, 1 / div_factor / final_div_factor]
        self._momenta = [max_momentum, base_momentum, max_momentum] if cycle_momentum else None
        if three_phase:  # it first comes back to where it started
            self._require(
                0 < 2 * peak < self.total_steps - 1, "a pct_start that leaves room for three phases"
            )
            self._turns.insert(2, 2 * peak)
            for values in filter(None, (self._factors, self._momenta)):
                values.insert(2, values[0])
        super().__init__(optimizer, last_epoch, interval="step")

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "_schedule_phases" in state_dict:  # PyTorch's bases are its first rates
            state_dict = {
                **state_dict,
                "base_lrs": [base / self._factors[0] for base in state_dict["base_lrs"]],
            }
        super().load_state_dict(state_dict)

    def _bases(self) -> list[float]:
        return self._per_group("max_lr", self._max_lr)

    def _initial_lr(self, base: float) -> float:
        return base * self._factors[0]

    def rates(self, counts: Array, bases: Array) -> Array:
        return bases * self._through(self._factors, counts)

    def momenta(self, counts: Array) -> Array | None:
        return None if self._momenta is None else self._through(self._momenta, counts)

    def _through(self, values: Sequence[float], counts: Array) -> Array:
        phases = range(len(values))
        share, phase = np.modf(np.interp(counts, self._turns, phases))
        return np.asarray(np.interp(phase + (_eased(share) if self._eases else share), phases, values))
