"""Guards on all that unobserved code can see in an object, once it has been handed the object.

Such code is native, or schuss's own. An object that it may get is *used*. Both kinds look into containers and
arrays, and schuss's code into its own objects. Only native code reads every attribute: it uses them *wholly*.
"""

import contextvars
import operator
import weakref
from collections import defaultdict
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from schuss.core.base import TensorBase
from schuss.core.jit.guards import natives
from schuss.core.jit.guards.checks import MISSING, PLAIN, all_alike, fingerprint
from schuss.core.jit.guards.classes import Lineage, declared, is_descriptor, is_foreign_function
from schuss.core.jit.guards.ledger import Ledger, held_by, is_watched, namespace_or_none
from schuss.core.jit.guards.variables import CachedResults, Items
from schuss.core.jit.versioned import WATCHED_CONTAINERS, Bookkeeping, Watched
from schuss.ir.arrays import is_array

_MOST_SPELLED_OUT = 64  # items of one container that get a guard each
_ITEM_BYTES = 100  # that compare in the time of one item
_TRANSPARENT = (*natives.CONTAINERS, *natives.BUFFERS, *natives.WRAPPERS, weakref.ref, contextvars.ContextVar)


class ContentGuards:
    def __init__(self, ledger: Ledger) -> None:
        self.anonymous: list[Any] = []  # used objects with attributes: any of them may come back unseen
        self._ledger = ledger
        self._used: dict[int, bool] = {}  # with whether wholly
        self._reflects = False

    def use(self, value: Any, wholly: bool = False) -> None:
        kind = type(value)
        wholly = wholly or (self._reflects and kind is not ModuleType)
        if id(value) in natives.REFLECTIVE or kind is operator.attrgetter:
            self.reflect()
        elif kind in natives.FUNCTIONS:
            self._use_native_function(value)
        elif self._ledger.lasts(value) and not issubclass(kind, Bookkeeping):
            if (before := self._used.get(id(value))) is None:
                self._used[id(value)] = False
                self._use_class(value) if issubclass(kind, type) else self._use_instance(value)
            if wholly and not before:
                self._used[id(value)] = True
                self._use_class_wholly(value) if issubclass(kind, type) else self._use_wholly(value)

    def use_as_function(self, function: Any) -> None:
        native = self._ledger.lineage(function).native if isinstance(function, type) else object
        if not natives.is_pure(native):
            self._ledger.give_up(f"makes a `{function.__name__}`", natives.varies(native))
        self.use(function)

    def is_opaque(self, value: Any) -> bool:
        """Whether it has native state that no guard can read."""
        native = self._ledger.lineage(type(value)).native
        return not (native in (object, ModuleType) or issubclass(native, _TRANSPARENT) or is_array(value))

    def reflect(self) -> None:
        """Native code reads attributes of unknown objects, by unknown names."""
        if not self._reflects:
            self._reflects = True
            for value in list(self.anonymous):
                self.use(value)

    def _use_part(self, part: Any, whole: Any) -> None:
        self._ledger.meet(part, self._ledger.name(whole))
        self.use(part)

    # Functions and classes

    def _use_native_function(self, function: Any) -> None:
        if (owner := natives.bound_to(function)) is not None:
            if self._ledger.lasts(function):
                self._ledger.meet(owner, self._ledger.name(function))
            self.use(owner, wholly=True)
        elif not natives.is_pure(function):
            cause = "prints" if function is print else f"calls `{function.__name__}`, which is native code"
            self._ledger.give_up(cause, natives.varies(function))

    def _use_class(self, kind: type) -> None:
        self._ledger.lineage(type(kind))
        if self._ledger.lineage(kind).foreign:
            self.anonymous.append(kind)

    def _use_class_wholly(self, kind: type) -> None:
        self.use_as_function(kind)
        for base in self._ledger.lineage(kind).foreign:
            for name, member in list(vars(base).items()):
                is_code = name.startswith("__") or callable(member) or is_descriptor(member)
                if not (is_code or self.is_opaque(member)):
                    self.use(self._ledger.class_entry(base, name))

    # Instances

    def _use_instance(self, value: Any) -> None:
        lineage, namespace = self._ledger.lineage(type(value)), namespace_or_none(value)
        self._use_native_state(value, lineage.native)
        if lineage.foreign or (namespace if type(value) is FunctionType else namespace is not None):
            self.anonymous.append(value)
        if lineage.foreign and callable(value):
            self._ledger.guard_type(value)
        if issubclass(type(value), TensorBase):
            for name in ("storage", "_trainable", "is_sparse", "_hooks"):
                label, expected = self._ledger.name(value), getattr(value, name)
                self._ledger.guard(label, "{}." + name, value, expected=expected, clocked=True)
            self._ledger.guard(
                label, "{}.histories", value.storage, expected=value.storage.histories, clocked=True
            )
            self._use_part(value._viewed, value)
            self._use_part(value._hooks or None, value)
        elif lineage.own and namespace is not None:
            self._use_own(value, lineage, namespace)

    def _use_wholly(self, value: Any) -> None:
        lineage, namespace = self._ledger.lineage(type(value)), namespace_or_none(value)
        if lineage.native not in (object, ModuleType) or isinstance(value, TensorBase | FunctionType):
            return
        for base in lineage.foreign:
            for name, member in list(vars(base).items()):
                if type(member) in natives.FIELDS and not name.startswith("__"):
                    self.use(self._ledger.field(value, name))
        self.use(type(value), wholly=True)
        if namespace is not None:
            self._ledger.remember(Items(namespace, dict), read=True)
            self._use_attributes(value, list(namespace), writes=False)

    def _use_own(self, value: Any, lineage: Lineage, namespace: dict[str, Any]) -> None:
        """schuss's code reads the attributes that it names, and finds layers and tensors among the rest."""
        ledger, kind, names = self._ledger, type(value), declared(lineage.own)
        ledger.snapshot(namespace)
        members = Watched | TensorBase
        read = [name for name, item in namespace.items() if name in names or isinstance(item, members)]
        for name in namespace.keys() - read:
            ledger.guard_entry_type(namespace, name, f"{ledger.name(value)}.{name}", is_watched(value))
        self._use_attributes(value, read)
        for base in lineage.foreign:
            for name, member in list(vars(base).items()):
                if name in names and not name.startswith("__") and not is_foreign_function(member):
                    self.use(ledger.class_entry(base, name))
        for name in getattr(kind, "_entry_points", ()):
            if not is_foreign_function(method := getattr(kind, name)):
                ledger.guard(f"{kind.__name__}.{name}", "{}." + name, kind, expected=method)

    def _use_attributes(self, owner: Any, names: Iterable[str], writes: bool | None = None) -> None:
        ledger, clocked = self._ledger, is_watched(owner)
        summary = tuple if clocked else len  # the order of a module's layers counts
        ledger.guard_summary(ledger.namespace(owner), summary, clocked)
        for name in names:
            value = ledger.instance_entry(owner, name, writes)
            # From a Python module's imports and built-ins, everything can be reached.
            leads_away = name.startswith("__") or isinstance(value, ModuleType)
            if not (leads_away and isinstance(owner, ModuleType)):
                self.use(value)

    def _use_native_state(self, value: Any, native: type) -> None:
        ledger, name = self._ledger, self._ledger.name(value)
        if self.is_opaque(value):
            if not natives.is_pure(value):
                kind = type(value).__name__
                ledger.give_up(f"uses `{name}`, a {kind} whose state cannot be seen", natives.varies(value))
        elif issubclass(native, natives.CONTAINERS):
            for item in self.items(value):
                self.use(item)
        elif issubclass(native, natives.BUFFERS):
            ledger.guard_summary(value, bytes)
        elif is_array(value) and value.dtype == object:
            items = tuple(value.flat)
            ledger.guard(name, "{}([*{}.flat], {})", all_alike, value, items, expected=True)
            for item in items:
                self._use_part(item, value)
        elif is_array(value):
            ledger.guard_summary(value, fingerprint)
            ledger.compared_bytes += value.nbytes
        elif native is contextvars.ContextVar:
            ledger.guard(name, "{}.get({})", value, MISSING, expected=value.get(MISSING))
            self._use_part(value.get(MISSING), value)
        elif native is natives.LRU_CACHE:
            known = dict(ledger.originals)
            for part in held_by(value):
                self._use_part(part, value)
            ledger.originals = known  # its own records must stay in step with each other
            ledger.remember(CachedResults(value), read=True)
        elif native is not object or type(value) is FunctionType:
            for part in held_by(value):
                self._use_part(part, value)
                if isinstance(part, type):  # as `partial` would
                    self.use_as_function(part)

    def emptied(self, container: Any) -> None:
        """If nothing has read it yet, what it comes to hold is an output of the trace."""
        ledger = self._ledger
        if id(container) not in self._used:
            self._used[id(container)], items = False, Items(container, type(container))
            reading = "{}({}.get(), {})"
            key = ledger.guard(ledger.name(container), reading, all_alike, items, items.get(), expected=True)
            ledger.remember(items)
            ledger.outputs[key] = items

    def items(self, container: Any) -> list[Any]:
        """Guard and return what a container holds, whatever its subclass has overridden."""
        ledger, name, kind = self._ledger, self._ledger.name(container), type(container)
        native: Any = ledger.lineage(kind).native
        views = (native.keys, native.values) if issubclass(native, dict) else (native.__iter__,)
        parts, clocked = [tuple(view(container)) for view in views], kind in WATCHED_CONTAINERS
        if (clocked or kind in (dict, defaultdict, list)) and len(container) <= _MOST_SPELLED_OUT:
            ledger.guard_summary(container, len if native is list or len(container) < 2 else list, clocked)
            for key in range(len(container)) if native is list else parts[0]:
                label = f"{name}[{key!r}]" if isinstance(key, PLAIN) else f"{name}[…]"
                ledger.entry(container, key, label, writes=False)
        elif native not in (tuple, frozenset):
            for view, part in zip(views, parts, strict=True):
                reading = "{}([*{}({})], {})"
                ledger.guard(name, reading, all_alike, view, container, part, expected=True, clocked=clocked)
                ledger.compared_bytes += 0 if clocked else _ITEM_BYTES * len(part)
        if native not in (tuple, frozenset):
            ledger.remember(Items(container, native), read=True)
        found = [item for part in parts for item in part if type(item) not in PLAIN]
        for item in found:
            ledger.meet(item, f"{name}[…]")
        return found
