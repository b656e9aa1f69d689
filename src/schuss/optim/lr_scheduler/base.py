"""The base classes of schedules.

Most schedules are a closed form in the count of their steps, so `fit` can work out the values for many steps
at once and hand them to the compiled step as data. One that is written in PyTorch's way is run ahead instead.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from schuss.core import tracing
from schuss.ir.primitives import Array
from schuss.optim.group import ParamGroup, check_setting
from schuss.optim.optimizer import Optimizer

OfCount = Callable[[int], float]

BEFORE = -1  # the count of a schedule that has yet to set a rate
_LINKS = ("optimizer", "groups", "driven")  # the attributes that belong to the optimiser


class Options(TypedDict, total=False):
    interval: str
    verbose: bool  # has no effect


class Schedule:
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

    def _set_rates(self, rates: Iterable[float]) -> None:
        for group, rate in zip(self.groups, rates, strict=True):
            group.set_number("lr", rate)
        self._last_lr = self._present_rates()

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


class LRScheduler(Schedule):
    """A subclass writes `rates`, and `momenta` if it drives the momentum too. Or PyTorch's `get_lr`.

    `interval` says whether `fit` steps the schedule after each "epoch" or each "step". As in PyTorch, a
    group's first schedule records its `initial_lr`, which is the base of the later ones too.
    """

    _lasting = ("last_epoch", "base_lrs", "_found")
    _temporary = False
    _step_count, _get_lr_called_within_step = 0, True  # which subclasses written for PyTorch read
    _resumes_in_place = False  # whether, given a `last_epoch`, it keeps the present rates for the next count

    def __init__(
        self, optimizer: Optimizer, last_epoch: int = -1, verbose: bool = False, *, interval: str = "epoch"
    ) -> None:
        super().__init__(optimizer, interval)
        self.last_epoch = last_epoch + 1
        self._rebase(self._bases())
        # The last rates that this schedule did not set itself, and the count at which it found them.
        since = last_epoch + (self._resumes_in_place and last_epoch != BEFORE)
        self._found: list[Any] = [since, self._first_rates()]
        self.driven: list[tuple[ParamGroup, str]] = [(group, "lr") for group in self.groups]
        if self.momenta(np.zeros((1, 1))) is not None:
            names = [name for group in self.groups if (name := group.momentum_name)]
            self._require(len(names) == len(self.groups), "an optimiser that has a momentum, to drive it")
            self.driven += zip(self.groups, names, strict=True)
        self._start()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_last_set" in state:  # as in the first release's pickles
            self._last_lr, self._found = vars(self).pop("_last_set"), [BEFORE, self.base_lrs]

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

    def get_lr(self) -> list[float]:
        """The rates for the count `last_epoch`, where the groups still have those for the count before."""
        counts, present = np.full((1, 1), float(self.last_epoch)), np.array(self._present_rates())
        rates = self._going_on(counts, np.array(self.base_lrs), self.last_epoch - 1, present)
        return list(np.broadcast_to(rates, (1, len(present)))[0].tolist())

    @property
    def stepwise(self) -> bool:
        """Whether its rates can be had only by stepping it."""
        return type(self).get_lr is not LRScheduler.get_lr or type(self).rates is LRScheduler.rates

    def step(self, epoch: Any = None) -> None:
        """Go on by one count, or jump to the count `epoch`."""
        self._refuse_tracing()
        self._follow_changes()
        self._take_on(self.optimizer.param_groups)
        self._step_count += 1
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        if epoch is not None:
            self._found = [BEFORE, self.base_lrs]
        if self.stepwise:
            self._set_rates(self.get_lr())
        else:
            self.advance(0)

    def table(self, ahead: Array) -> Array:
        """A row for each of these numbers of steps from now, with a column for each of `driven`."""
        self._follow_changes()
        return self._rehearsed(ahead) if self.stepwise else self._table(self.last_epoch + ahead)

    def advance(self, length: int) -> None:
        if self.stepwise:
            self._set_rates(self._last_lr)  # a compiled step leaves the last rates that it used
            for _ in range(length):
                self.step()
            return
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
        self._set_rates(np.multiply(self._present_rates(), factors).tolist())
        self.advance(0)

    def state_dict(self) -> dict[str, Any]:
        self._follow_changes()
        if not self.stepwise:
            return super().state_dict()
        return {name: _saved(value) for name, value in vars(self).items() if name not in _LINKS}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._take_on(self.optimizer.param_groups[: len(state_dict["base_lrs"])])
        if state_dict["base_lrs"] != self.base_lrs:
            self._rebase(state_dict["base_lrs"])
        if self.stepwise:
            for name, value in state_dict.items():
                setattr(self, name, _restored(getattr(self, name, None), value))
            self._set_rates(state_dict["_last_lr"])
        else:
            super().load_state_dict({"_found": [BEFORE, self.base_lrs], **state_dict})
            self.advance(0)

    def _start(self) -> None:
        if self.stepwise:
            self.last_epoch -= 1
            self.step()
        else:
            self.advance(0)

    def _rehearsed(self, ahead: Array) -> Array:
        """The present rates stand in for past ones."""
        state, rows = self.state_dict(), [self._present_rates()]
        for _ in range(ahead.max(initial=0)):
            self.step()
            rows.append(self._present_rates())
        self.load_state_dict(state)
        return np.array(rows)[np.maximum(ahead, 0)]

    def _bases(self) -> list[float]:
        rates = zip(self.groups, self._present_rates(), strict=True)
        return [rate if self._temporary else float(group.get("initial_lr", rate)) for group, rate in rates]

    def _first_rates(self) -> list[float]:
        return self._present_rates()

    def _initial_lr(self, base: float) -> float:
        return base

    def _going_on(self, counts: Array, bases: Array, since: int, found: Array) -> Array:
        """The rates, if they were `found` at the count `since`. By default the rest is scaled to match."""
        if since == BEFORE:
            return self.rates(counts, bases)
        planned = self.rates(np.full((1, 1), since, np.float64), bases)[-1]
        return self.rates(counts, bases * ratio(found, planned))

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
            self._scale(ratio(np.array(rates), np.array(self._last_lr)))
        else:
            self._found = [self.last_epoch, rates]
        self._last_lr = rates


def _saved(value: Any) -> Any:
    """An attribute as plain data, apart from its owner. A schedule may hold others, and functions."""
    if isinstance(value, list):
        return list(map(_saved, value))
    return (
        value.state_dict() if isinstance(value, Schedule) else None if callable(value) else copy.copy(value)
    )


def _restored(present: Any, saved: Any) -> Any:
    if isinstance(present, Schedule):
        present.load_state_dict(saved)
    elif isinstance(present, list) and isinstance(saved, list) and len(present) == len(saved):
        return list(map(_restored, present, saved))
    return present if isinstance(present, Schedule) or callable(present) else copy.copy(saved)


def ratio(new: Array, old: Array) -> Array:
    """1 where `old` is 0."""
    return np.where(old == 0, 1, new / np.where(old == 0, 1, old))


class Absolute(LRScheduler):
    """Sets each rate from its base, whatever the rate was before."""

    def _going_on(self, counts: Array, bases: Array, since: int, found: Array) -> Array:
        return self.rates(counts, bases)


class Recursive(LRScheduler):
    """Makes each rate from the one before, so it can be chained. A subclass writes `_going_on`."""

    def rates(self, counts: Array, bases: Array) -> Array:
        return self._going_on(counts, bases, BEFORE, bases)


def column(function: OfCount, counts: Array) -> NDArray[np.float64]:
    return np.fromiter(map(function, counts[:, 0].astype(int).tolist()), np.float64)[:, None]
