"""Eager operations that turn into compiled programs once they have been called often enough.

An operation runs on NumPy at first. Each call with the same shapes and options adds to a tally of work, and
when that is worth a compilation, later calls run programs. Counts decide and times do not, and `manual_seed`
clears the tallies, so a seeded run gives the same bits every time.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from schuss.core.base import TensorBase, grad_edge
from schuss.core.dispatch import primitives_run
from schuss.core.jit import pytree
from schuss.core.jit.layouts import strides_of
from schuss.core.jit.versioned import Bookkeeping
from schuss.core.modes import modes
from schuss.ir.lru import LruCache

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

F = TypeVar("F", bound=Callable[..., Any])
Key = tuple[Any, ...]
# Takes a call's tensors, and its arguments as they were given. It may decline, with NotImplemented.
Runner = Callable[[list["Tensor"], Any, Any], Any]

# Work is counted in the elements that a call takes and gives, each of which costs NumPy a few nanoseconds.
_WORK_OF_A_PRIMITIVE = 1_000  # Python's share
_WORTH_COMPILING = 12_000_000
_WORTH_STARTING = 4  # times that, in all the tallies together, before LLVM is so much as imported
_FEWEST_CALLS = 4
_STEADY_CALLS = 12  # Among heavy operations so many suffice, so that a whole step is compiled in one wait.
_DOUBLING = 32  # With each so many programs of one operation, the next has to show twice the work.
_MOST_PROGRAMS = 128  # of one operation
_MOST_TALLIES = 1024
# So many shapes show that they change from batch to batch. Without weights they may be other layers'.
_CHANGING, _CHANGING_WITHOUT_WEIGHTS = 8, 32

_SCALARS = frozenset((int, float, bool, str, type(None), FunctionType))


class _Run:
    """All that has been counted since the last `manual_seed`."""

    def __init__(self) -> None:
        self.work = self.elements = 0


class _Settings:
    enabled = True
    run = _Run()


class _Thread(threading.local):
    on_numpy = False


_settings, _thread = _Settings(), _Thread()


def set_eager_compilation(enabled: bool) -> None:
    """Whether eager code compiles the operations and optimiser steps that it repeats. It does by default.

    Without that every result is NumPy's, so its last bits do not depend on what has run before.
    """
    _settings.enabled = bool(enabled)


def get_eager_compilation() -> bool:
    return _settings.enabled


def is_active() -> bool:
    """Not with a generator of the thread's own, whose seed must decide the bits and restarts no tally."""
    return _settings.enabled and not _thread.on_numpy and modes.generator is None


@contextmanager
def on_numpy() -> Iterator[None]:
    """For a block or a function whose bits must not depend on what has run before it."""
    before, _thread.on_numpy = _thread.on_numpy, True
    try:
        yield
    finally:
        _thread.on_numpy = before


def restart() -> None:
    """Clear every tally. The machine code stays in the compiler's cache, for when its turn comes again."""
    _settings.run = _Run()


class Tally(Bookkeeping):
    """The work that calls of one kind have done on NumPy."""

    def __init__(self) -> None:
        self._work, self._calls, self._run = 0, 0, _settings.run

    def is_hot(self, times: int = 1) -> bool:
        """Whether it is worth a compilation, or so many."""
        run, start = _settings.run, _WORTH_STARTING * _WORTH_COMPILING
        if not is_active() or self._run is not run or run.work < start:
            return False
        is_steady = times == 1 and self._calls >= _STEADY_CALLS and 2 * run.elements >= start
        return is_steady or self._work >= times * _WORTH_COMPILING

    def add(self, work: int) -> None:
        if self._run is not _settings.run:
            self._work, self._calls, self._run = 0, 0, _settings.run
        self._calls += 1
        self._work += min(work, _WORTH_COMPILING // _FEWEST_CALLS)


def spent(elements: int, primitives: int) -> int:
    """Count a call on NumPy towards the start of compiling, and give its work."""
    work = elements + primitives * _WORK_OF_A_PRIMITIVE
    _settings.run.work += work
    _settings.run.elements += elements
    return work


class _Kin(Tally):
    """The calls that differ only in the lengths of their tensors, weights apart."""

    def __init__(self, has_weights: bool) -> None:
        super().__init__()
        self.shapes_to_go = _CHANGING if has_weights else _CHANGING_WITHOUT_WEIGHTS
        self.runner: Runner | None = None


class _Site(Tally):
    """The calls with one set of shapes and options."""

    def __init__(self, kin: _Kin) -> None:
        super().__init__()
        self.kin, self.elements = kin, -1
        kin.shapes_to_go -= 1


class Operation(Bookkeeping):
    """A pure function of tensors, with its tallies and its programs."""

    # `runner(function, any_sizes)`. `core/compiled.py`, which lies above `Tensor`, sets it.
    runner: ClassVar[Callable[[Callable[..., Any], bool], Runner]]

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._forget()

    def _forget(self) -> None:
        self.run = _settings.run
        self.runners: dict[Key, Runner] = {}
        self._sites: LruCache[Key, _Site] = LruCache(_MOST_TALLIES)
        self._kins: LruCache[Key, _Kin] = LruCache(_MOST_TALLIES)

    def warm_up(self, key: Key, data: list[Tensor], args: Any, kwargs: Any) -> Any:
        """A call that no program of its own has served."""
        if self.run is not _settings.run:
            self._forget()
        if (site := self._sites.get(key)) is None:
            site = self._sites.put(key, _Site(self._kin(key, data)))
        runner = None if key in self.runners else self._runner(key, site)
        if runner is not None and (result := runner(data, args, kwargs)) is not NotImplemented:
            return result
        before, _thread.on_numpy = primitives_run[0], True  # its parts are not compiled as well
        try:
            result = self._function(*args, **kwargs)
        finally:
            _thread.on_numpy = False
        if site.elements < 0:
            tensors = [*data, *(x for x in pytree.flatten(result)[0] if isinstance(x, TensorBase))]
            site.elements = sum(math.prod(x.storage.shape) for x in tensors)
        site.add(work := spent(site.elements, primitives_run[0] - before))
        site.kin.add(work)
        return result

    def _kin(self, key: Key, data: list[Tensor]) -> _Kin:
        """A key ends with each tensor's shape and strides."""
        weights = [None if type(x) is TensorBase.public else x.storage.shape for x in data]
        outline = *key[: len(key) - 2 * len(data)], *weights, *[x.ndim for x in data]
        return self._kins.fetch(outline, lambda: _Kin(any(weights)))

    def _runner(self, key: Key, site: _Site) -> Runner | None:
        kin, count = site.kin, len(self.runners)
        if kin.runner is None and kin.shapes_to_go <= 0 and kin.is_hot(_WORTH_STARTING):
            kin.runner = Operation.runner(self._function, True)
        times = (1 if kin.shapes_to_go > 0 else 2) << count // _DOUBLING
        if count < _MOST_PROGRAMS and site.is_hot(times):
            return self.runners.setdefault(key, Operation.runner(self._function, False))
        return kin.runner


def accelerated(function: F) -> F:
    """Have eager calls of a library function run as a compiled program and its gradient, once they are hot.

    The function gets all its tensors as arguments, or in tuples and lists among them, and reads nothing else
    that may change but the random generator. It may write to those that need no gradient.
    """
    operation = Operation(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if modes.trace is not None or not is_active() or modes.differentiating:
            return function(*args, **kwargs)
        parts: list[Any] = [modes.grad, *kwargs]
        data: list[Tensor] = []
        if not _describe(args, parts, data) or (kwargs and not _describe(kwargs.values(), parts, data)):
            return function(*args, **kwargs)
        for x in data:
            parts += x.storage.shape, strides_of(x.storage.array)
        key = tuple(parts)
        runner = operation.runners.get(key) if operation.run is _settings.run else None
        if runner is not None and (result := runner(data, args, kwargs)) is not NotImplemented:
            return result
        return operation.warm_up(key, data, args, kwargs)

    return call  # type: ignore[return-value]


def _describe(arguments: Iterable[Any], key: list[Any], data: list[Tensor]) -> bool:
    """Add to `data` what a program is fed, and to `key` all but its layout. False if there can be none."""
    for argument in arguments:
        if (kind := type(argument)) in _SCALARS:
            key += kind, argument
        elif isinstance(argument, TensorBase.public):
            if (storage := argument.storage).device != "cpu" or hasattr(kind, "_from_parts"):
                return False
            data.append(argument)
            key += grad_edge(argument) is None, storage.dtype
        elif pytree.is_sequence(argument):
            key += kind, len(argument)
            if not _describe(argument, key, data):
                return False
        elif isinstance(argument, str):  # a device
            key += str, argument
        else:
            return False
    return True
