"""Objects that hold a traced call's results, such as a dataclass or a distribution.

Each run makes one anew, with the same class and attributes, so that the call need not be traced again.
"""

import weakref
from types import FunctionType
from typing import Any

from schuss.core.jit import pytree
from schuss.core.jit.guards.classes import Lineage
from schuss.core.jit.versioned import Watched
from schuss.core.tensors import Tensor
from schuss.core.tracing import is_traced


class _Origin(str):
    """The name of a record's class, which is what two traces must agree on."""

    kind: type
    original: weakref.ref[Any]


class _Record(tuple[_Origin, dict[str, Any]]):
    """To `pytree` it is a named tuple, which comes back as the object."""

    @classmethod
    def _make(cls, parts: list[Any]) -> Any:
        origin, attributes = parts
        if (record := origin.original()) is None:  # or else the user holds it, and it is returned as itself
            vars(record := object.__new__(origin.kind)).update(attributes)
        return record


def opened(tree: Any, seen: set[int] | None = None) -> Any:
    """The tree, in which each plain object that holds traced tensors has become a branch."""
    leaves, structure = pytree.flatten(tree)
    if not any(map(_is_plain_object, leaves)):
        return tree
    seen = set() if seen is None else seen
    return pytree.unflatten(structure, [_opened(x, seen) if _is_plain_object(x) else x for x in leaves])


def _opened(record: Any, seen: set[int]) -> Any:
    if id(record) in seen:  # a tree cannot show that, so it stays an object
        return record
    seen.add(id(record))
    attributes = opened(dict(vars(record)), seen)
    if not any(isinstance(x, Tensor) and is_traced(x.storage) for x in pytree.flatten(attributes)[0]):
        return record
    origin = _Origin(type(record).__qualname__)
    origin.kind, origin.original = type(record), weakref.ref(record)
    return _Record((origin, attributes))


def _is_plain_object(value: Any) -> bool:
    """Whether its attributes are all that there is to it."""
    kind = type(value)
    if issubclass(kind, Tensor | Watched | FunctionType | type) or not hasattr(value, "__weakref__"):
        return False
    has_slots = any(getattr(base, "__slots__", ()) for base in kind.__mro__)
    return hasattr(value, "__dict__") and not has_slots and Lineage.of(kind).native is object
