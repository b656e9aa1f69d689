"""Objects that count their changes, so that compiled functions need not inspect them at every call."""

from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

K = TypeVar("K")
T = TypeVar("T")


@dataclass(slots=True)
class Clock:
    ticks: int = 0


clock = Clock()
observing: ContextVar[Any] = ContextVar("observing")  # the guards' ledger, while they follow some code


class Bookkeeping:
    """Holds what no traced code reads, so guards never look inside."""

    __slots__ = ()


class _HasNamespace:
    pass


_NAMESPACE = vars(_HasNamespace)["__dict__"]
namespace_of = _NAMESPACE.__get__  # `vars` of a `Watched` object, for code that only reads


class Watched(_HasNamespace):
    """Setting or deleting an attribute tells compiled functions to look at this object again."""

    _entry_points: ClassVar[tuple[str, ...]] = ()  # methods that users are known to replace on the class

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        clock.ticks += 1

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        clock.ticks += 1

    @property
    def __dict__(self) -> dict[str, Any]:
        """Whoever asks for this may be about to write to it."""
        clock.ticks += 1
        return namespace_of(self)  # type: ignore[no-any-return]

    @__dict__.setter
    def __dict__(self, namespace: dict[str, Any]) -> None:
        _NAMESPACE.__set__(self, namespace)


def _counting(*mutators: str) -> Callable[[type[T]], type[T]]:
    """Has each of these inherited methods move the clock."""

    def counted(method: Callable[..., Any]) -> Callable[..., Any]:
        def mutate(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            finally:
                clock.ticks += 1

        return mutate

    def decorate(kind: type[T]) -> type[T]:
        for name in ("__setitem__", "__delitem__", "clear", "pop", *mutators):
            setattr(kind, name, counted(getattr(kind, name)))
        return kind

    return decorate


@_counting("append", "extend", "insert", "remove", "reverse", "sort", "__iadd__", "__imul__")
class WatchedList(list[T]):
    __slots__ = ()


@_counting("popitem", "setdefault", "update", "__ior__")
class WatchedDict(defaultdict[K, T]):
    """Without a factory for missing values, it is a plain dictionary."""

    __slots__ = ()


WATCHED_CONTAINERS = (WatchedList, WatchedDict)
