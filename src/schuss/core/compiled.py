"""`compile`: run a function of tensors as one native program, for as long as that gives the same result."""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

from schuss.core.jit.dispatcher import Dispatcher
from schuss.core.jit.versioned import Watched

F = TypeVar("F", bound=Callable[..., Any])


class Compiled:
    """Called like what it wraps, whose attributes it shares: a compiled module still has `.eval()`."""

    __slots__ = ("__dict__", "__weakref__", "_dispatcher")

    def __init__(self, function: Callable[..., Any]) -> None:
        object.__setattr__(self, "_dispatcher", Dispatcher(function))
        vars(self)["__wrapped__"] = function
        if inspect.isroutine(function):
            vars(self).update((name, getattr(function, name, None)) for name in functools.WRAPPER_ASSIGNMENTS)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher.call(args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return (
            MethodType(self, instance)
            if instance is not None and inspect.isfunction(self.__wrapped__)
            else self
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A compiled module passes for a module, so that one which holds it finds its parameters."""
        return type(self.__wrapped__) if isinstance(self.__wrapped__, Watched) else Compiled

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"compile({self.__wrapped__!r})"

    @property
    def traces(self) -> int:
        """How often the function has been traced, apart from routine checks that found it unchanged."""
        count: int = self._dispatcher.traces
        return count


def compile(function: F) -> F:
    """Run a function, method or module as native code. It gives what it gave before, or raises `TraceError`.

    The Python code runs once for each set of argument shapes, and again when something that it has read
    has changed. It may call `backward`, step optimisers, write to tensors and draw random numbers. It may
    not look at a tensor's value.
    """
    if not callable(function):
        raise TypeError(f"`compile` takes a function or a module, not {type(function).__name__}.")
    compiled: Any = Compiled(function)
    return compiled  # type: ignore[no-any-return]
