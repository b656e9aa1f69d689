"""Eager operations that turn into compiled programs once they have been called often enough.

An operation runs on NumPy at first. Each call with the same shapes and options adds to a tally of work, and
when that is worth a compilation, later calls run programs. Counts decide and times do not, and `manual_seed`
clears the tallies, so a seeded run gives the same bits every time.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from schuss.core.base import TensorBase, grad_edge
from schuss.core.jit import pytree
from schuss.core.jit.versioned import Bookkeeping
from schuss.core.modes import modes
from schuss.ir.lru import LruCache

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

F = TypeVar("F", bound=Callable[..., Any])

# Work is counted in the elements that a call takes and gives.
_WORTH_COMPILING = 12_000_000
_WORK_OF_A_CALL = 8_000  # Python's share
_FEWEST_CALLS = 4
_FEW_SHAPES = 24  # An operation that has met more than these has shapes that change, and each of them
_RELUCTANCE = 32  # then has to show this many times the work.
_MOST_PROGRAMS = 64  # of one operation
_MOST_TALLIES = 1024

_SCALARS = frozenset((int, float, bool, str, type(None)))


class _Settings:
    enabled = True
    seedings = 0


class _Thread(threading.local):
    within_operation = False


_settings, _thread = _Settings(), _Thread()


def set_eager_compilation(enabled: bool) -> None:
    """Whether eager code compiles the operations and optimiser steps that it repeats. It does by default.

    Without that every result is NumPy's, so its last bits do not depend on what has run before.
    """
    _settings.enabled = bool(enabled)


def get_eager_compilation() -> bool:
    return _settings.enabled


def restart() -> None:
    """Clear every tally. The programs stay, for when their turn comes again."""
    _settings.seedings += 1


class Tally(Bookkeeping):
    """The work that calls of one kind have done on NumPy."""

    __slots__ = ("_seedings", "_work")

    def __init__(self) -> None:
        self._work, self._seedings = 0, _settings.seedings

    def is_hot(self) -> bool:
        return self._work >= _WORTH_COMPILING and self._seedings == _settings.seedings and _settings.enabled

    def add(self, elements: int, calls: int = 1, reluctance: int = 1) -> None:
        if self._seedings != _settings.seedings:
            self._work, self._seedings = 0, _settings.seedings
        self._work += min(calls * _WORK_OF_A_CALL + elements, _WORTH_COMPILING // _FEWEST_CALLS) // reluctance


class Site(Tally):
    """The calls of an operation with one set of shapes and options."""

    __slots__ = ("elements", "program")

    def __init__(self) -> None:
        super().__init__()
        self.elements = -1
        self.program: Callable[[list[Tensor]], Any] | None = None


class Operation(Bookkeeping):
    """A pure function of tensors, with its sites."""

    # `compile(function, args, kwargs)` gives a function of the tensors among those, or None. That may return
    # NotImplemented, and is then not asked again. `jit/operations.py`, which needs `Tensor`, sets this.
    compile: ClassVar[Callable[..., Any]]

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.sites: LruCache[tuple[Any, ...], Site] = LruCache(_MOST_TALLIES)
        self.programs: dict[tuple[Any, ...], Callable[[list[Tensor]], Any] | None] = {}
        self._seedings = _settings.seedings

    def warm_up(self, key: tuple[Any, ...], data: list[Tensor], args: Any, kwargs: Any) -> Any:
        """A call that has no program at hand."""
        if self._seedings != _settings.seedings:
            self.sites.clear()
            self._seedings = _settings.seedings
        site = self.sites.fetch(key, Site)
        if site.is_hot() and (key in self.programs or len(self.programs) < _MOST_PROGRAMS):
            if key not in self.programs:
                self.programs[key] = Operation.compile(self.function, args, kwargs)
            if (program := self.programs[key]) and (result := program(data)) is not NotImplemented:
                site.program = program
                return result
        _thread.within_operation = True  # so that its parts are not compiled as well
        try:
            result = self.function(*args, **kwargs)
        finally:
            _thread.within_operation = False
        if site.elements < 0:
            tensors = [*data, *(x for x in pytree.flatten(result)[0] if isinstance(x, TensorBase))]
            site.elements = sum(math.prod(x.storage.shape) for x in tensors)
        site.add(site.elements, reluctance=1 if len(self.sites) <= _FEW_SHAPES else _RELUCTANCE)
        return result


def accelerated(function: F) -> F:
    """Have eager calls of a library function run as a compiled program and its gradient, once they are hot.

    The function gets all its tensors as arguments, or in tuples and lists among them, and reads nothing else
    that may change but the random generator. It may write to those that need no gradient.
    """
    operation = Operation(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (
            modes.trace is not None
            or not _settings.enabled
            or modes.differentiating
            or _thread.within_operation
        ):
            return function(*args, **kwargs)
        parts: list[Any] = [modes.grad, modes.generator, *kwargs]
        data: list[Tensor] = []
        if not _describe(args, parts, data) or (kwargs and not _describe(kwargs.values(), parts, data)):
            return function(*args, **kwargs)
        site = operation.sites.get(key := tuple(parts))
        if site and site.program and site.is_hot() and (result := site.program(data)) is not NotImplemented:
            return result
        return operation.warm_up(key, data, args, kwargs)

    return call  # type: ignore[return-value]


def _describe(arguments: Iterable[Any], key: list[Any], data: list[Tensor]) -> bool:
    """Add to `key` what a program depends on, and to `data` what it is fed. False if there can be none."""
    for argument in arguments:
        if (kind := type(argument)) in _SCALARS:
            key += kind, argument
        elif isinstance(argument, TensorBase.public):
            if (storage := argument.storage).device != "cpu" or hasattr(kind, "_from_parts"):
                return False
            data.append(argument)
            key += storage.shape, storage.dtype, grad_edge(argument) is None
        elif pytree.is_sequence(argument):
            key += kind, len(argument)
            if not _describe(argument, key, data):
                return False
        elif callable(argument) or getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
            key.append(argument)
        else:
            return False
    return True
