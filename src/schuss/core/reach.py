"""Walks the Python state that a function can reach, and leaves a probe at each step.

Every attribute of a `Watched` object counts. Of other objects, only those that the user's code names do.
"""

import array
import os
import random
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from io import IOBase
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from schuss.core.base import TensorBase
from schuss.core.bytecode import Mentions, is_builtin, is_ours, is_users, is_users_class, mentions
from schuss.core.dispatch import is_shareable
from schuss.core.probes import PLAIN, Probes, fingerprint, layout
from schuss.core.watched import Watched
from schuss.ir.devices import is_array
from schuss.ir.primitives import Array

_MISSING = object()
_UNREPEATABLE = (time.time, time.time_ns, time.perf_counter, time.monotonic, os.urandom)
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    BuiltinFunctionType: ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Walk:
    """`inside` is how deep a value lies within a `Watched` object of schuss's own, which reports changes."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.always, self.watched = Probes(), Probes()
        self.mentions = Mentions()
        self.unrepeatable: str | None = None
        self.compared_bytes = 0
        self.waiting: deque[tuple[Any, str, int]] = deque()
        self.seen: dict[tuple[int, int], Any] = {}
        self.namespaces: list[tuple[Any, str, int, set[str]]] = []  # with the attributes probed so far
        self.arrays: list[tuple[Array, str]] = []
        self.streams: list[Any] = []
        self.iterators: list[str] = []
        for name, value in roots.items():
            self.reach(value, f"({name})")
        while self.waiting:  # code names more attributes, and attributes lead to more code
            while self.waiting:
                self.visit(*self.waiting.popleft())
            for namespace in self.namespaces:
                self.attributes(*namespace)
        self.probe_arrays()
        for name in self.iterators:
            if "next" in self.mentions.names or name.rpartition(".")[2] in self.mentions.computed_with:
                self.unrepeatable = f"advances the iterator `{name}`"
        if not self.mentions.names.isdisjoint(("default_rng", "RandomState")):
            self.unrepeatable = "makes a NumPy generator"

    def probe_arrays(self) -> None:
        """What NumPy computes from an array during the trace goes stale when its elements change."""
        reflects = not _REFLECTION.isdisjoint(self.mentions.names)
        for values, name in self.arrays:
            variable = name.rpartition(".")[2]
            only_wrapped = variable.isidentifier() and variable not in self.mentions.computed_with
            if reflects or not only_wrapped or not is_shareable(values):
                self.always.add_summary(partial(fingerprint, values), name)
                self.compared_bytes += values.nbytes
            else:
                self.always.add_summary(partial(layout, values), name)

    def probe(self, read: Callable[[], Any], name: str, watched: bool) -> Any:
        return (self.watched if watched else self.always).add(read, name)

    def reach(self, value: Any, name: str, inside: int = 0) -> None:
        if is_array(value):
            self.arrays.append((value, name))
        elif not isinstance(value, PLAIN) and value is not _MISSING:
            key = id(value), 0 if isinstance(value, Watched | TensorBase) else min(inside, 2)
            if key not in self.seen:
                self.seen[key] = value
                self.waiting.append((value, name, inside))

    def follow(self, read: Callable[[], Any], name: str, watched: bool = False, inside: int = 0) -> None:
        self.reach(self.probe(read, name, watched), name, inside)

    def visit(self, value: Any, name: str, inside: int) -> None:
        if isinstance(value, TensorBase):
            for attribute in ("storage", "_trainable"):
                self.probe(partial(getattr, value, attribute), name, watched=True)
            self.reach(value._viewed, name)
            for attribute in value._extras():
                self.follow(partial(vars(value).get, attribute, _MISSING), f"{name}.{attribute}")
            self.watched.add_summary(lambda: list(value._extras()), f"the attributes of {name}")
        elif isinstance(value, weakref.ref):
            self.reach(value(), name)
        elif isinstance(value, random.SystemRandom):
            self.unrepeatable = "draws from the system's random numbers"
        elif isinstance(value, FunctionType):
            self.function(value)
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self.streams.append(value)
        elif type(value) in _WRAPPERS:
            self.note_if_unrepeatable(value)
            for attribute in _WRAPPERS[type(value)]:
                self.reach(getattr(value, attribute), name + "()" * (attribute == "__self__"))
        elif isinstance(value, type | ModuleType):
            self.namespaces.append((value, name, 0, set()))
            for base in value.__bases__ if isinstance(value, type) else ():
                self.reach(base, base.__name__)
        else:
            self.instance(value, name, inside)

    def note_if_unrepeatable(self, value: Any) -> None:
        if any(value is source for source in _UNREPEATABLE):
            self.unrepeatable = f"calls `{value.__name__}`"

    def function(self, function: FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.follow(partial(_contents, cell), name)
        if is_users(namespace.get("__name__")):
            self.mentions.update(mentions(code))
            for name in sorted(mentions(code).globals):
                self.follow(partial(namespace.get, name, _MISSING), name)
            for name in sorted(mentions(code).imports):
                self.follow(partial(sys.modules.get, name, _MISSING), name)
            self.reach(function.__defaults__, f"{function.__name__}'s defaults")
            self.reach(function.__kwdefaults__, f"{function.__name__}'s defaults")
            self.namespaces.append((function, function.__name__, 0, set()))

    def instance(self, value: Any, name: str, inside: int) -> None:
        kind = type(value)
        if isinstance(value, dict | list | deque | tuple | set | frozenset):
            self.container(value, name, inside)
        elif isinstance(value, bytearray | array.array):
            self.always.add_summary(partial(bytes, value), name)
        elif hasattr(kind, "__next__") and not isinstance(value, IOBase):
            self.iterators.append(name)
        if is_builtin(kind):
            return
        self.reach(kind, kind.__name__)
        own = getattr(value, "__dict__", {})
        if "__wrapped__" in own:
            self.reach(own["__wrapped__"], name)
            return
        if isinstance(value, Watched) or (hasattr(value, "__dict__") and not is_ours(kind.__module__)):
            self.probe(own.__len__, f"the attributes of {name}", watched=isinstance(value, Watched))
        self.namespaces.append((value, name, inside if is_ours(kind.__module__) else 0, set()))

    def container(self, value: Any, name: str, inside: int) -> None:
        deeper = inside and inside + 1
        if isinstance(value, set | frozenset):
            if isinstance(value, set):
                self.always.add_summary(value.copy, name)
        elif isinstance(value, dict) and not inside:
            self.always.add_summary(lambda: list(map(id, value)), name)  # the keys, in order
        elif not isinstance(value, tuple):
            self.probe(value.__len__, name, watched=inside > 1)
        if isinstance(value, dict):
            for key in value:
                label = f"{name}[{key!r}]" if isinstance(key, PLAIN) else f"{name}[…]"
                self.reach(key, label, deeper)
                self.follow(partial(dict.get, value, key, _MISSING), label, inside > 0, deeper)
        elif isinstance(value, list | deque):
            for index in range(len(value)):
                self.follow(partial(_item, value, index), f"{name}[{index}]", inside > 0, deeper)
        else:
            for item in value:
                self.reach(item, f"{name}[…]", deeper)

    def attributes(self, owner: Any, name: str, inside: int, done: set[str]) -> None:
        own, watched = getattr(owner, "__dict__", {}), isinstance(owner, Watched)
        if watched and is_ours(type(owner).__module__):
            inside = 1
        for attribute in sorted(self.relevant(owner, own) - done):
            done.add(attribute)
            slotted = isinstance(getattr(type(owner), attribute, None), MemberDescriptorType)
            read = partial(getattr, owner) if slotted else own.get
            self.follow(
                partial(read, attribute, _MISSING), f"{name}.{attribute}", watched or inside > 0, inside
            )

    def relevant(self, owner: Any, own: Mapping[str, Any]) -> set[str]:
        """The attributes of a module, class, function or instance that traced code may read."""
        named = self.mentions.names
        if isinstance(owner, ModuleType):
            if is_users(owner.__name__):
                return named & own.keys()
            for attribute in named & own.keys():
                self.note_if_unrepeatable(own[attribute])
            return set()
        if isinstance(owner, type):
            return {a for a in own if a in named or _is_hook(owner, a)} if is_users_class(owner) else set()
        kind = type(owner)
        slots = {a for base in kind.__mro__ for a in vars(base).get("__slots__", ()) if a[:2] != "__"}
        present = {attribute for attribute in own.keys() | slots if isinstance(attribute, str)}
        if isinstance(owner, Watched) or is_ours(kind.__module__):
            return present
        if hasattr(kind, "__getattr__") or not _REFLECTION.isdisjoint(named):
            return present
        # An attribute that the class provides may yet be set on the instance.
        inherited = {a for a in named if is_users_class(kind) and hasattr(kind, a) and a[:2] != "__"}
        return (named & present) | inherited


def _item(sequence: Any, index: int) -> Any:
    return sequence[index] if index < len(sequence) else _MISSING


def _is_hook(kind: type, attribute: str) -> bool:
    """Whether Python or a schuss base class uses this attribute without the user's code naming it."""
    if attribute.startswith("__"):
        return attribute not in ("__init__", "__repr__") and isinstance(vars(kind)[attribute], FunctionType)
    bases = [base for base in kind.__mro__ if is_ours(base.__module__)]
    return any(attribute in vars(base) or attribute in base.__annotations__ for base in bases)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING
