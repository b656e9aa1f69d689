"""What each thread is doing: whether it records gradients, and whether it is being traced."""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

import numpy as np

if TYPE_CHECKING:
    from schuss.core.random import Generator
    from schuss.core.tracing import Trace

P = ParamSpec("P")
R = TypeVar("R")


class Modes(threading.local):
    def __init__(self) -> None:
        self.grad = True
        self.differentiating = False  # within `grad(f)`, which must see inside compiled functions
        self.trace: Trace | None = None
        self.generator: Generator | None = None
        # NumPy keeps its error state in a context variable. Running in a context of our own silences
        # overflow and NaN warnings for a tenth of the cost of `np.errstate`.
        context = contextvars.Context()
        context.run(np.seterr, all="ignore")
        self.quietly = context.run


modes = Modes()


class GradMode:
    """A context manager and decorator that turns the recording of gradients on or off."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before.append(modes.grad)
        modes.grad = self._enabled

    def __exit__(self, *_: object) -> None:
        modes.grad = self._before.pop()

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def within(*args: P.args, **kwargs: P.kwargs) -> R:
            with GradMode(self._enabled):
                return function(*args, **kwargs)

        return within


@overload
def no_grad() -> GradMode: ...
@overload
def no_grad(function: Callable[P, R]) -> Callable[P, R]: ...
def no_grad(function: Callable[P, R] | None = None) -> GradMode | Callable[P, R]:
    """Within `with no_grad():`, or a function under `@no_grad`, results do not require gradients."""
    return GradMode(False) if function is None else GradMode(False)(function)


@overload
def enable_grad() -> GradMode: ...
@overload
def enable_grad(function: Callable[P, R]) -> Callable[P, R]: ...
def enable_grad(function: Callable[P, R] | None = None) -> GradMode | Callable[P, R]:
    """Undoes an enclosing `no_grad`."""
    return GradMode(True) if function is None else GradMode(True)(function)


def inference_mode(mode: Any = True) -> Any:
    """`no_grad`, or `enable_grad` if `mode` is false."""
    return no_grad(mode) if callable(mode) else GradMode(not mode)


class _SetGradMode(GradMode):
    def __init__(self, enabled: bool) -> None:
        super().__init__(enabled)
        super().__enter__()

    def __enter__(self) -> None:
        modes.grad = self._enabled

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        self.__exit__()
        return super().__call__(function)


def set_grad_enabled(mode: bool) -> GradMode:
    """Takes effect at once. After `with` it lasts for the block, and as a decorator for each call."""
    return _SetGradMode(mode)


def is_grad_enabled() -> bool:
    return modes.grad
