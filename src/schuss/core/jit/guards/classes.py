"""What can be told from a class: whose code it is, what state its instances have, and what they look up."""

import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import reprlib
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from schuss.core.jit.guards import natives
from schuss.core.jit.guards.checks import MISSING, PLAIN

_DECORATORS = collections, contextlib, dataclasses, enum, reprlib
_PACKAGE = __name__.partition(".")[0]


class Lineage(NamedTuple):
    """A class and its bases, by their authors."""

    foreign: tuple[type, ...]  # in Python, and neither schuss's nor inherited by schuss's
    own: tuple[type, ...]
    native: type  # the one that holds state of its own, or else `object`

    @classmethod
    def of(cls, kind: type) -> "Lineage":
        own = tuple(base for base in kind.__mro__ if is_own(vars(base).get("__module__")))
        others = [base for base in kind.__mro__ if not any(base in each.__mro__ for each in own)]
        native = [base for base in kind.__mro__ if base not in own and natives.is_native(base)]
        stateful = (base for base in native if base not in natives.INERT and not issubclass(base, PLAIN))
        return cls(tuple(base for base in others if base not in native), own, next(stateful, object))


def is_own(module: object) -> bool:
    """Whether a module is part of schuss, whose code is not observed: it reads only what it is given."""
    return isinstance(module, str) and module.partition(".")[0] == _PACKAGE


def is_foreign_function(value: Any) -> bool:
    return type(value) is FunctionType and not is_own(value.__globals__.get("__name__"))


def is_patch(member: Any) -> bool:
    """Whether the user has put it in one of schuss's classes, to which the standard library adds some too."""
    return is_foreign_function(member) and not any(member.__globals__ is vars(each) for each in _DECORATORS)


def lookup(kind: type, name: str) -> Any:
    """The attribute as it stands in the class, without running any descriptor."""
    for base in kind.__mro__:
        if (member := vars(base).get(name, MISSING)) is not MISSING:
            return member
    return MISSING


def is_descriptor(member: Any, method: str = "__get__") -> bool:
    return lookup(type(member), method) is not MISSING


@functools.cache
def declared(own: tuple[type, ...]) -> frozenset[str]:
    """The attributes that schuss's code may read of an instance: all that these classes of its own name."""
    names = {name for kind in own for name in (*vars(kind), *inspect.get_annotations(kind))}
    for kind in own:
        for member in vars(kind).values():
            if isinstance(function := getattr(member, "fget", member), FunctionType):
                names.update(_named_in(function.__code__))
    return frozenset(names)


def _named_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    if code.co_name == "__init__":  # options are kept under their names
        yield from code.co_varnames
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _named_in(constant)
        elif isinstance(constant, str):
            yield constant
