"""Schedules of the rate and the momentum.

Each is a closed form in the count of its steps, so `fit` can work out the values for many steps at once and
hand them to the compiled step as data.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from schuss.core import tracing
from schuss.ir.primitives import Array
from schuss.optim.group import ParamGroup, check_setting
from schuss.optim.optimizer import Optimizer

OfCount = Callable[[int], float]

_BEFORE = -1  # the count of a schedule that has yet to set a rate


class _Schedule:
    _lasting: tuple[str, ...]  # the attributes that change as it goes

    def __init__(self, optimizer: Optimizer, interval: str) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"A schedule's first argument is the optimiser, not {optimizer!r}.")
        self._require(interval in ("epoch", "step"), "interval of 'epoch' or 'step'")
        self.optimizer, self.interval = optimizer, interval
        self.groups = list(optimizer.param_groups)
        self._last_lr = self._present_rates()

    def get_last_lr(self) -> list[float]:
        return list(self._last_lr)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._lasting}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update({name: state_dict[name] for name in self._lasting})

    def _present_rates(self) -> list[float]:
        return [group.numbers["lr"].item() for group in self.groups]

    def _require(self, condition: bool, wanted: str) -> None:
        if not condition:
            raise ValueError(f"{type(self).__name__} needs {wanted}.")

    def _per_group(self, name: str, value: Any) -> list[Any]:
        values = list(value) if isinstance(value, Sequence) else [value] * len(self.groups)
        self._require(len(values) == len(self.groups), f"one {name}, or one for each parameter group")
        return values

    def _refuse_tracing(self) -> None:
        if tracing.active():
            raise RuntimeError(
                "A schedule counts its steps in Python, so it cannot step inside a compiled function. "
                "Call its step() after that function: the new rate gets there without compiling again."
            )


class LRScheduler(_Schedule):
    """A subclass writes `rates`, and `momenta` if it drives the momentum too.

    `interval` says whether `fit` steps the schedule after each "epoch" or each "step". As in PyTorch, a
    group's first schedule records its `initial_lr`, which is the base of the later ones too.
    """

    _lasting = ("last_epoch", "base_lrs", "_found")
    _temporary = False

    def __init__(self, optimizer: Optimizer, interval: str = "epoch") -> None:
        super().__init__(optimizer, interval)
        self.last_epoch = 0
        self._rebase(self._bases())
        # The last rates that this schedule did not set itself, and the count at which it found them.
        self._found: list[Any] = [_BEFORE, self._first_rates()]
        self.driven: list[tuple[ParamGroup, str]] = [(group, "lr") for group in self.groups]
        if self.momenta(np.zeros((1, 1))) is not None:
            names = [name for group in self.groups if (name := group.momentum_name)]
            self._require(len(names) == len(self.groups), "an optimiser that has a momentum, to drive it")
            self.driven += zip(self.groups, names, strict=True)
        self.advance(0)

    @classmethod
    def temporary(cls, *args: Any, **kwargs: Any) -> Self:
        """One that is to be undone. It ignores `initial_lr`, and a change of a rate scales its base."""
        schedule = cls.__new__(cls)
        schedule._temporary = True
        cls.__init__(schedule, *args, **kwargs)
        return schedule

    def rates(self, counts: Array, bases: Array) -> Array:
        """From a column of counts and a row of the groups' first rates, the rate for each pair."""
        raise NotImplementedError

    def momenta(self, counts: Array) -> Array | None:
        return None

    def step(self) -> None:
        self._refuse_tracing()
        self._follow_changes()
        self._take_on(self.optimizer.param_groups)
        self.advance(1)

    def table(self, ahead: Array) -> Array:
        """A row for each of these numbers of steps from now, with a column for each of `driven`."""
        self._follow_changes()
        return self._table(self.last_epoch + ahead)

    def advance(self, length: int) -> None:
        self.last_epoch += length
        for (group, name), value in zip(
            self.driven, self._table(np.array([self.last_epoch]))[0].tolist(), strict=True
        ):
            group.set_number(name, value)
        self._last_lr = self._present_rates()

    def rescale(self, factors: Sequence[float]) -> None:
        """Multiply each group's whole schedule by its factor."""
        self._follow_changes()
        self._scale(factors)
        self.advance(0)

    def state_dict(self) -> dict[str, Any]:
        self._follow_changes()
        return super().state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._take_on(self.optimizer.param_groups[: len(state_dict["base_lrs"])])
        if state_dict["base_lrs"] != self.base_lrs:
            self._rebase(state_dict["base_lrs"])
        super().load_state_dict({"_found": [_BEFORE, self.base_lrs], **state_dict})
        self.advance(0)

    def _bases(self) -> list[float]:
        rates = zip(self.groups, self._present_rates(), strict=True)
        return [rate if self._temporary else float(group.get("initial_lr", rate)) for group, rate in rates]

    def _first_rates(self) -> list[float]:
        return self._present_rates()

    def _initial_lr(self, base: float) -> float:
        return base

    def _going_on(self, counts: Array, bases: Array, since: int, found: Array) -> Array:
        """The rates, if they were `found` at the count `since`. By default the rest is scaled to match."""
        if since == _BEFORE:
            return self.rates(counts, bases)
        planned = self.rates(np.full((1, 1), since, np.float64), bases)[-1]
        return self.rates(counts, bases * _ratio(found, planned))

    def _rebase(self, bases: list[float]) -> None:
        self.base_lrs = bases
        if not self._temporary:
            for group, base in zip(self.groups, bases, strict=True):
                group["initial_lr"] = self._initial_lr(base)

    def _scale(self, factors: Sequence[float] | Array) -> None:
        self._rebase(np.multiply(self.base_lrs, factors).tolist())
        self._found = [self._found[0], np.multiply(self._found[1], factors).tolist()]

    def _take_on(self, groups: list[ParamGroup]) -> None:
        """A group that joined the optimiser later goes on from its present rate."""
        if groups != self.groups and len(self.driven) == len(self.groups):
            known = dict(zip(self.groups, self.base_lrs, strict=True))
            self.groups, self.driven = list(groups), [(group, "lr") for group in groups]
            rates = self._present_rates()
            self._rebase(list(map(known.get, groups, rates)))
            self._found = [self.last_epoch, rates]

    def _table(self, counts: Array) -> Array:
        counts = counts.astype(np.float64)[:, None]
        table, groups = np.empty((len(counts), len(self.driven))), len(self.groups)
        since, found = self._found
        table[:, :groups] = self._going_on(counts, np.array(self.base_lrs), since, np.array(found))
        table[counts[:, 0] == since, :groups] = found
        table[:, groups:] = self.momenta(counts) if len(self.driven) > groups else 0
        for (_, name), least, most in zip(self.driven, table.min(0), table.max(0), strict=True):
            check_setting(name, float(least))
            check_setting(name, float(most))
        return table

    def _follow_changes(self) -> None:
        if (rates := self._present_rates()) == self._last_lr:
            return
        if self._temporary:
            self._scale(_ratio(np.array(rates), np.array(self._last_lr)))
        else:
            self._found = [self.last_epoch, rates]
        self._last_lr = rates


def _ratio(new: Array, old: Array) -> Array:
    """1 where `old` is 0."""
    return np.where(old == 0, 1, new / np.where(old == 0, 1, old))


class _Absolute(LRScheduler):
    """Sets each rate from its base, whatever the rate was before."""

    def _going_on(self, counts: Array, bases: Array, since: int, found: Array) -> Array:
        return self.rates(counts, bases)


class _Recursive(LRScheduler):
    """Makes each rate from the one before, so it can be chained. A subclass writes `_going_on`."""

    def rates(self, counts: Array, bases: Array) -> Array:
        return self._going_on(counts, bases, _BEFORE, bases)


class LambdaLR(_Absolute):
    """The first rate times `lr_lambda(count)`. If given, `momentum(count)` is the momentum itself."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: OfCount | Sequence[OfCount] | None = None,
        *,
        momentum: OfCount | None = None,
        interval: str = "epoch",
    ) -> None:
        self._lr_lambda, self._momentum = lr_lambda, momentum
        super().__init__(optimizer, interval)

    def rates(self, counts: Array, bases: Array) -> Array:
        if self._lr_lambda is None:
            return bases
        if callable(self._lr_lambda):
            return _column(self._lr_lambda, counts) * bases
        functions = self._per_group("function", self._lr_lambda)
        return bases * np.hstack([_column(function, counts) for function in functions])

    def momenta(self, counts: Array) -> Array | None:
        return None if self._momentum is None else _column(self._momentum, counts)


def _column(function: OfCount, counts: Array) -> NDArray[np.float64]:
    return np.fromiter(map(function, counts[:, 0].astype(int).tolist()), np.float64)[:, None]


class StepLR(_Recursive):
    """Multiplies the rate by `gamma` after every `step_size` counts."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, *, interval: str = "epoch"
    ) -> None:
        self._require(step_size >= 1 and gamma >= 0, "a step_size of at least 1, and a gamma of at least 0")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, interval)

    def _going_on(self, counts: Array, bases: Array, since: int, found: Array) -> Array:
        return np.asarray(found * self.gamma ** (counts // self.step_size - max(since, 0) // self.step_size))


class ExponentialLR(StepLR):
    """Multiplies the rate by `gamma` at every count."""

    def __init__(self, optimizer: Optimizer, gamma: float, *, interval: str = "epoch") -> None:
        super().__init__(optimizer, 1, gamma, interval=interval)


class MultiStepLR(_Recursive):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, *, interval: str = "epoch"
    ) -> None:
        self._require(gamma >= 0, "a gamma of at least 0")
        self.milestones, self.gamma = sorted(milestones), gamma
        super().__init__(optimizer, interval)

    def _going_on(self, counts: Array, bases: Array, since: int, found: Array) -> Array:
        later = [milestone for milestone in self.milestones if milestone > since]
        return found * np.power(self.gamma, np.searchsorted(later, counts, "right"))


class LinearLR(_Recursive):
    """A factor that goes from `start_factor` to `end_factor` in `total_iters` counts: a warm-up."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        *,
        interval: str = "epoch",
    ) -> None:
        self._require(0 <= start_factor <= 1 and 0 <= end_factor <= 1, "factors between 0 and 1")
        self._require(total_iters >= 1, "total_iters of at least 1")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, interval)

    def _going_on(self, counts: Array, bases: Array, since: int, found: Array) -> Array:
        if since >= self.total_iters:
            return found
        line = [_BEFORE, 0, self.total_iters], [1, self.start_factor, self.end_factor]
        factor = np.interp(since, *line)
        return np.asarray((found / factor if factor else bases) * np.interp(counts, *line))


class CosineAnnealingLR(_Recursive):
    """Half a cosine, from the first rate down to `eta_min` in `T_max` counts."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, *, interval: str = "epoch"
    ) -> None:
        self._require(T_max >= 1 and eta_min >= 0, "a T_max of at least 1, and an eta_min of at least 0")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, interval)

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


class OneCycleLR(_Absolute):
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
        super().__init__(optimizer, "step")

    def _bases(self) -> list[float]:
        return self._per_group("max_lr", self._max_lr)

    def _initial_lr(self, base: float) -> float:
        return base * self._factors[0]

    def rates(self, counts: Array, bases: Array) -> Array:
        return bases * self._through(self._factors, counts)

    def momenta(self, counts: Array) -> Array | None:
        return None if self._momenta is None else self._through(self._momenta, counts)

    def _through(self, values: Sequence[float], counts: Array) -> Array:
        share, phase = np.modf(np.interp(counts, self._turns, [0, 1, 2]))
        return np.asarray(np.interp(phase + (_eased(share) if self._eases else share), [0, 1, 2], values))


class SequentialLR(_Recursive):
    """One schedule after another: at each of the `milestones`, the next starts from its own count 0."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        self._require(len(milestones) == len(schedulers) - 1, "one milestone fewer than it has schedules")
        self._require(list(milestones) == sorted(milestones), "its milestones in order")
        for part in schedulers:
            plain = isinstance(part, LRScheduler) and len(part.driven) == len(part.groups)
            self._require(plain and not isinstance(part, OneCycleLR), "schedules that only scale the rate")
            self._require(part.optimizer is optimizer, "schedules of the same optimiser")
            self._require(part.interval == schedulers[0].interval, "schedules with the same interval")
        self._parts = list(zip([0, *milestones], schedulers, strict=True))
        super().__init__(optimizer, schedulers[0].interval)

    def _first_rates(self) -> list[float]:
        return self.base_lrs

    def _going_on(self, counts: Array, bases: Array, since: int, found: Array) -> Array:
        rates = np.empty((len(counts), len(bases)))
        for start, part in self._parts:
            begun = counts[:, 0] >= start
            origin = (since - start, found) if since >= start else (_BEFORE, bases)
            rates[begun] = part._going_on(counts[begun] - start, bases, *origin)
        return rates


class ReduceLROnPlateau(_Schedule):
    """Multiplies the rate by `factor` once a score has failed to improve for more than `patience` epochs."""

    _lasting = ("best", "num_bad_epochs", "cooldown_counter")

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
        self.num_bad_epochs = self.cooldown_counter = 0

    def step(self, metrics: float) -> None:
        self._refuse_tracing()
        if self.groups != self.optimizer.param_groups:
            self.groups = list(self.optimizer.param_groups)
            self.min_lrs = self._per_group("min_lr", self._min_lr)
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

    def _improves(self, score: float) -> bool:
        relative = self.threshold_mode == "rel" and math.isfinite(self.best)
        margin = self.threshold * (self.best if relative else 1)
        return score < self.best - margin if self.mode == "min" else score > self.best + margin
