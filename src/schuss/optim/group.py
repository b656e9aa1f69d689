"""Parameters that share their settings."""

import math
from collections.abc import Iterator, Mapping, MutableMapping
from numbers import Real
from typing import Any

from schuss import core
from schuss.core import Tensor, tracing
from schuss.core.jit.versioned import WatchedDict

# The settings that are data rather than code. Each is at least 0, and less than its limit here.
_LIMITS = {
    **dict.fromkeys(("lr", "eps", "weight_decay", "lr_decay", "momentum_decay"), math.inf),
    **dict.fromkeys(("momentum", "dampening", "alpha", "beta", "beta1", "beta2", "rho"), 1.0),
}
_BETAS = ("beta1", "beta2")
# While one of these is zero, its part of the update is left out of the code.
_SWITCHES = ("momentum", "dampening", "weight_decay")


def check_setting(name: str, value: object) -> None:
    limit = _LIMITS[name]
    if not isinstance(value, Real) or not 0 <= float(value) < limit:
        wanted = "finite" if limit == math.inf else f"less than {limit:g}"
        raise ValueError(f"{name} must be a number that is at least 0 and {wanted}, not {value!r}.")


def _is_numeric(name: str, value: object) -> bool:
    if name == "betas":
        return isinstance(value, tuple | list) and len(value) == 2 and all(map(_is_numeric, _BETAS, value))
    return isinstance(value, Real | Tensor)


class ParamGroup(core.Watched, MutableMapping[str, Any]):
    """A dictionary of settings, as in PyTorch, whose numbers live in tensors.

    So `group["lr"] = 0.1` reaches a compiled step without compiling it again. Reads give floats, or tensors
    while a step is being traced.
    """

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    checked = True  # whether the names have the meanings, and so the limits, of schuss's own optimisers

    def __init__(self, settings: Mapping[str, Any], checked: bool = True) -> None:
        self.checked = checked
        self.numbers: dict[str, Tensor] = WatchedDict()
        self.switched_on: frozenset[str] = frozenset()
        self.auto = False  # whether `fit` governs the rate
        self.awaits_rate = False  # whether it has yet to choose one
        self._entries: dict[str, Any] = WatchedDict()
        self.update(settings)
        # One vector, so that Adam's corrections cost one power per group.
        self.steps = core.zeros(len(self["params"]), dtype=core.float64)

    @property
    def momentum_name(self) -> str | None:
        """The number that plays the part of momentum."""
        return next((name for name in ("momentum", "beta", "beta1") if name in self.numbers), None)

    def __getitem__(self, name: str) -> Any:
        if name == "betas" and name in self._entries and self._entries[name] is None:
            return tuple(self[beta] for beta in _BETAS)
        if name == "lr" and self.awaits_rate:
            return "auto"
        if name in self.numbers:
            return self.numbers[name].clone() if tracing.active() else self.numbers[name].item()
        return self._entries[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if not (self.checked or _is_numeric(name, value)):
            self.numbers.pop(name, None)
            self._entries[name] = value
        elif name == "betas":
            if not isinstance(value, tuple | list) or len(value) != len(_BETAS):
                raise ValueError(f"betas must be a pair of numbers, not {value!r}.")
            for beta, number in zip(_BETAS, value, strict=True):
                self.set_number(beta, number)
            if self._entries.get(name) is not None:
                self._entries[name] = None
        elif name == "lr":
            auto = isinstance(value, str) and value == "auto"
            self.set_number(name, 1.0 if auto else value)
            if self.auto != auto or self.awaits_rate != auto:
                self.auto = self.awaits_rate = auto
        elif name in _LIMITS:
            self.set_number(name, value)
        else:
            self._entries[name] = value
        if name not in self._entries:
            self._entries[name] = None

    def set_number(self, name: str, value: float | Tensor) -> None:
        if isinstance(value, Tensor) and not tracing.active():
            value = value.item()
        if not isinstance(value, Tensor):
            if self.checked:
                check_setting(name, value)
            value = float(value)
        if name not in self.numbers:
            self.numbers[name] = core.zeros((), dtype=core.float64)
        self.numbers[name].fill_(value)
        if name in _SWITCHES and (isinstance(value, Tensor) or value != 0) != (name in self.switched_on):
            self.switched_on ^= {name}

    def __delitem__(self, name: str) -> None:
        raise TypeError(f"The setting {name!r} can be changed, but not removed.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.items() if name != "params"}

    def __repr__(self) -> str:
        return f"ParamGroup({len(self['params'])} parameters, {self.settings()})"
