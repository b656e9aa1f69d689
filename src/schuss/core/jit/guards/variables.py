"""Places in Python's state that a trace may write to, so that a write can be taken back or made again."""

from collections import deque
from types import CellType
from typing import Any, NamedTuple, Protocol

from schuss.core.jit.guards.checks import MISSING, all_alike
from schuss.core.jit.versioned import clock


class Variable(Protocol):
    @property
    def holder(self) -> Any: ...

    def get(self) -> Any: ...

    def set(self, value: Any) -> None: ...


class Entry(NamedTuple):
    """An item of a dictionary or list. Most attributes are such."""

    holder: Any
    key: Any

    def get(self) -> Any:
        if isinstance(self.holder, list):
            return self.holder[self.key] if self.key < len(self.holder) else MISSING
        return self.holder.get(self.key, MISSING)

    def set(self, value: Any) -> None:
        if value is MISSING:
            self.holder.pop(self.key, None)
        elif not isinstance(self.holder, list) or self.key < len(self.holder):
            self.holder[self.key] = value


class Attribute(NamedTuple):
    """A slot, a member of a class, or a closure's variable."""

    holder: Any
    name: str

    def get(self) -> Any:
        if isinstance(self.holder, type):
            return vars(self.holder).get(self.name, MISSING)
        if type(self.holder) is CellType:
            return cell_contents(self.holder)
        return getattr(self.holder, self.name, MISSING)

    def set(self, value: Any) -> None:
        delattr(self.holder, self.name) if value is MISSING else setattr(self.holder, self.name, value)


class Items(NamedTuple):
    """All that a container holds."""

    holder: Any
    native: Any  # its base, whose methods run none of the user's code

    def get(self) -> Any:
        items = self.native.items if issubclass(self.native, dict) else self.native.__iter__
        return tuple(items(self.holder))

    def set(self, value: Any) -> None:
        self.native.clear(self.holder)
        (self.native.extend if self.native in (list, deque) else self.native.update)(self.holder, value)


class CachedResults(NamedTuple):
    """Of a `functools.lru_cache`, which can only be emptied."""

    holder: Any

    def get(self) -> Any:
        return self.holder.cache_info().misses

    def set(self, value: Any) -> None:
        self.holder.cache_clear()


def differs(variable: Variable, value: Any) -> bool:
    return not all_alike([variable.get()], [value])


def assign(values: list[tuple[Variable, Any]]) -> None:
    for variable, value in values:
        if differs(variable, value):
            variable.set(value)
            clock.ticks += 1


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
