"""The guards of one trace, and the objects and code that it has come across.

An object is *lasting* once it has been reached from the traced function, from a global or from another
lasting object. Every other one was made by the trace, and needs no guard.
"""

import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from schuss.core.jit.guards import natives
from schuss.core.jit.guards.checks import MISSING, PLAIN, Guard, identity
from schuss.core.jit.guards.classes import Lineage, is_descriptor, is_foreign_function, is_own, is_patch
from schuss.core.jit.guards.variables import Attribute, Entry, Items, Variable, cell_contents, differs
from schuss.core.jit.versioned import WATCHED_CONTAINERS, Watched, namespace_of

UNKNOWN: Any = object()  # a value that is on the stack, and nowhere that a tracer can see

_MOST_GUARDS = 50_000
_LONGEST_NAME = 120

Place = tuple[type, str]  # of a member, in its class


class Ledger:
    def __init__(self) -> None:
        self.guards: dict[object, Guard] = {}
        self.outputs: dict[object, Variable] = {}  # what was written before it was read, by its guard's key
        self.originals: dict[object, tuple[Variable, Any]] = {}  # what may be written, as it was at first
        self.opaque: str | None = None  # what the code does that no guard covers
        self.varies = False  # whether that is sure to come out differently each time
        self.asks_types = False  # of what may be a symbolic size, which cannot pass for an `int` there
        self.compared_bytes = 0
        self.ran: dict[int, CodeType] = {}
        self.ran_unobserved = False  # whether foreign code has run that a summary stands for
        self._lasting: dict[int, tuple[Any, str]] = {}  # each with its name in messages
        self._touched: set[object] = set()
        self._snapshots: dict[int, dict[str, Any]] = {}
        self._lineages: dict[int, Lineage] = {}
        self._members: dict[int, Mapping[str, Any]] = {}  # by class, since `vars` makes a new view each time
        self._extended: set[int] = set()  # the ids of the classes that have foreign methods
        self._expected: dict[int, list[tuple[FunctionType, Place | None]]] = {}  # by the id of their code
        self._cells: defaultdict[str, list[CellType]] = defaultdict(list)

    def give_up(self, cause: str, varies: bool = False) -> None:
        if self.opaque is None or varies > self.varies:
            self.opaque, self.varies = cause, varies

    # Objects

    def meet(self, value: Any, name: str, place: Place | None = None) -> None:
        """`value` is lasting. Nothing in it is guarded until it is read."""
        kind = type(value)
        if value is MISSING or (issubclass(kind, PLAIN) and not kind.__dictoffset__):
            return
        if self.lasts(value) and place is None:
            return
        if len(self.guards) > _MOST_GUARDS:
            self.guards.clear()
            raise OverflowError(f"it reads over {_MOST_GUARDS:,} things")
        self._lasting.setdefault(id(value), (value, name[-_LONGEST_NAME:]))
        if is_foreign_function(value):
            self._expected.setdefault(id(value.__code__), []).append((value, place))
        elif place is not None:  # Python or schuss may call what it wraps, with no instruction to show for it
            self.lineage(kind)
            for part in held_by(value):
                if callable(part) and not isinstance(part, type) and not self.lasts(part):
                    self.meet(part, name, place)

    def lasts(self, value: Any) -> bool:
        return id(value) in self._lasting

    def name(self, value: Any) -> str:
        return self._lasting[id(value)][1]

    def lineage(self, kind: type) -> Lineage:
        """Asking for it makes the class and its methods lasting."""
        if (lineage := self._lineages.get(id(kind))) is None:
            lineage = self._lineages[id(kind)] = Lineage.of(kind)
            self.meet(kind, kind.__name__)
            for base in (*lineage.foreign, *lineage.own):
                if id(base) not in self._members:
                    self._meet_methods(base, base in lineage.foreign)
        return lineage

    def _meet_methods(self, kind: type, foreign: bool) -> None:
        members = self._members[id(kind)] = vars(kind)
        if foreign:  # it may come to override what it now inherits
            self.guard(f"the attributes of {kind.__name__}", "len({})", members, expected=len(members))
        for name, member in list(members.items()):
            if (callable(member) or is_descriptor(member)) if foreign else is_patch(member):
                self.meet(member, f"{kind.__name__}.{name}", (kind, name))
                self._extended.add(id(kind))

    def extends(self, kinds: tuple[type, ...]) -> bool:
        """Whether the code has come across a subclass of one of these, or a patch of one."""
        lineages = (each for each in self._lineages.values() if any(base in kinds for base in each.own))
        return any(each.foreign or not self._extended.isdisjoint(map(id, each.own)) for each in lineages)

    # Guards. The first on each thing stays, as it has the value from before the trace.

    def guard(self, name: str, reading: str, *operands: Any, expected: Any, clocked: bool = False) -> object:
        key = reading, *map(id, operands)
        self.guards.setdefault(key, Guard(name, reading, operands, expected, clocked))
        return key

    def guard_summary(self, value: Any, summary: Callable[[Any], object], clocked: bool = False) -> None:
        if (key := (summary, id(value))) not in self.guards:
            operands = summary, value, summary(value)
            self.guards[key] = Guard(self.name(value), "({}({}) == {})", operands, True, clocked)

    def guard_type(self, value: Any) -> None:
        name, clocked = f"the class of {self.name(value)}", is_watched(value)
        self.guard(name, "type({})", value, expected=type(value), clocked=clocked)

    def guard_entry_type(self, namespace: dict[str, Any], name: str, label: str, clocked: bool) -> None:
        guard = Guard(label, "type({}[{}])", (namespace, name), type(namespace[name]), clocked)
        self.guards.setdefault(_type_key(namespace, name), guard)

    def entry(
        self, holder: Any, key: Any, name: str, writes: bool | None = None, clocked: bool = False
    ) -> Any:
        """Guard an item of a dictionary or list, and return it. `writes` is None if no instruction asks."""
        value = holder[key] if isinstance(holder, list) else holder.get(key, MISSING)
        if (place := (id(holder), identity(key))) not in self.guards:
            first = self._snapshots[id(holder)].get(key, MISSING) if id(holder) in self._snapshots else value
            clocked = clocked or type(holder) in WATCHED_CONTAINERS
            if first is MISSING:
                self.guards[place] = Guard(name, "({1} in {0})", (holder, key), False, clocked)
            else:
                reading = "{0}.get({1}, {0})" if isinstance(holder, defaultdict) else "{}[{}]"
                self.guards[place] = Guard(name, reading, (holder, key), first, clocked)
            self.meet(first, name)
            if isinstance(holder, dict | list):
                self.originals[place] = Entry(holder, key), first
        self._touch(place, writes and (Items, id(holder)) not in self._touched, Entry(holder, key))
        return UNKNOWN if value is MISSING else value

    def namespace(self, owner: Any) -> Any:
        """The dictionary of an object's attributes, with guards that it stays so."""
        name, namespace, clocked = self.name(owner), namespace_or_none(owner), is_watched(owner)
        if type(owner) not in natives.KEEP_THEIR_NAMESPACE:
            self.guard_type(owner)
            reading: tuple[Any, ...] = ("{}({})", namespace_of, owner) if clocked else ("{}.__dict__", owner)
            self.guard(f"the attributes of {name}", *reading, expected=namespace, clocked=clocked)
        self.meet(namespace, f"vars({name})")
        return namespace

    def snapshot(self, namespace: dict[str, Any]) -> None:
        """For attributes that unobserved code may set for a while, as `predict` sets `training`."""
        self._snapshots.setdefault(id(namespace), dict(namespace))
        self.remember(Items(namespace, dict))

    def instance_entry(self, owner: Any, name: str, writes: bool | None = None) -> Any:
        label = f"{self.name(owner)}.{name}"
        return self.entry(self.namespace(owner), name, label, writes, is_watched(owner))

    def class_entry(self, kind: type, name: str) -> Any:
        self.remember(Attribute(kind, name), read=True)
        return self.entry(self._members[id(kind)], name, f"{kind.__name__}.{name}")

    def inherited(self, name: str) -> list[Any]:
        """Guard and return all that `super()` may find under a name."""
        bases = {base: None for each in self._lineages.values() for base in (*each.foreign, *each.own)}
        return [self.class_entry(base, name) for base in bases if name in vars(base)]

    def field(self, owner: Any, name: str, writes: bool | None = None) -> Any:
        """Guard and return a slot, or a native attribute such as an array's shape. MISSING if that varies."""
        value, again = getattr(owner, name, UNKNOWN), getattr(owner, name, UNKNOWN)
        if identity(value) != identity(again):
            return MISSING
        label = f"{self.name(owner)}.{name}"
        guard = Guard(label, "getattr({}, {}, {})", (owner, name, UNKNOWN), value, False)
        if self.guards.setdefault(key := (id(owner), name), guard) is guard and value is not UNKNOWN:
            self.meet(value, label)
        if writes:
            self.originals.setdefault(key, (Attribute(owner, name), MISSING if value is UNKNOWN else value))
        self._touch(key, writes, Attribute(owner, name))
        return value

    def cell(self, name: str, writes: bool = False) -> None:
        """Guard the variable of this name in the closure of each function that has run."""
        for cell in self._cells.pop(name, ()):
            value = cell_contents(cell)
            reading = ("{}({})", cell_contents, cell) if value is MISSING else ("{}.cell_contents", cell)
            if (key := self.guard(name, *reading, expected=value)) not in self._touched:
                self.meet(value, name)
                self.originals[key] = Attribute(cell, "cell_contents"), value
                self._touch(key, writes, self.originals[key][0])

    # Writes

    def remember(self, variable: Variable, read: bool = False) -> None:
        """For one that stands for a whole object, or for a member of a class."""
        if (key := _key(variable)) not in self.originals:
            self.originals[key] = variable, variable.get()
        if read:
            self._touched.add(key)

    def _touch(self, key: object, writes: bool | None, variable: Variable) -> None:
        if writes is not None and key not in self._touched:
            self._touched.add(key)
            if writes:
                self.outputs[key] = variable

    def overwritten(self) -> dict[object, tuple[Variable, Any]]:
        """The originals that no longer hold, the earliest last. An import does not count."""
        changed = ((key, each) for key, each in reversed(self.originals.items()) if differs(*each))
        return {key: each for key, each in changed if not isinstance(each[0].get(), ModuleType)}

    def is_input(self, key: object) -> bool:
        """Whether observed code has read this original. schuss's own containers are only bookkeeping."""
        holder = self.originals[key][0].holder
        return key in self._touched and key not in self.outputs and type(holder) not in WATCHED_CONTAINERS

    def inputs(self) -> dict[object, Any]:
        """The present values of the variables that have been read."""
        return {key: variable.get() for key, (variable, _) in self.originals.items() if self.is_input(key)}

    def claim_outputs(self, accepts: Callable[[Any, Any], bool]) -> list[Variable]:
        claimed = []
        for key, variable in list(self.outputs.items()):
            _, old = self.originals.get(key) or self.originals[_key(variable)]
            if accepts(old, variable.get()):
                claimed.append(self.outputs.pop(key))
                self.guards.pop(key, None)
                if isinstance(variable, Entry):
                    self.guards.pop(_type_key(*variable), None)
        return claimed

    # Code

    def expects_any(self) -> bool:
        return bool(self._expected)

    def expects(self, code: CodeType) -> bool:
        """Whether it belongs to a lasting function, or to one that observed code may have made."""
        return id(code) in self._expected

    def run(self, code: CodeType) -> list[Any]:
        """Guard the functions that have this code, and return their defaults."""
        if id(code) not in self.ran:
            self.ran[id(code)] = code
            for constant in code.co_consts:
                if isinstance(constant, CodeType):
                    self._expected.setdefault(id(constant), [])
        functions, self._expected[id(code)] = self._expected.get(id(code), []), []
        return [defaults for each in functions for defaults in self._guard_function(*each)]

    def _guard_function(self, function: FunctionType, place: Place | None) -> list[Any]:
        name, code = function.__qualname__, function.__code__
        self.guard(f"the code of {name}", "{}.__code__", function, expected=code)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._cells[variable].append(cell)
        if place is not None:
            self.class_entry(*place)
        defaults = "__defaults__", "__kwdefaults__"
        return [self.field(function, each) for each in defaults if getattr(function, each)]


def _key(variable: Variable) -> object:
    return (variable.name if isinstance(variable, Attribute) else type(variable)), id(variable.holder)


def _type_key(holder: Any, key: Any) -> object:
    return type, id(holder), identity(key)


def is_watched(value: Any) -> bool:
    """Whatever it claims as its `__class__`."""
    return issubclass(type(value), Watched)


def namespace_or_none(value: Any) -> Any:
    if is_watched(value):
        return namespace_of(value)
    return value.__dict__ if type(value).__dictoffset__ or issubclass(type(value), threading.local) else None


def held_by(value: Any) -> list[Any]:
    """What a wrapper passes on to. Functions and objects of schuss's own count as wrappers."""
    kind, namespace = type(value), namespace_or_none(value)
    if kind is FunctionType:
        return [] if is_foreign_function(value) else list(map(cell_contents, value.__closure__ or ()))
    if issubclass(kind, weakref.ref):
        return [value()]
    if issubclass(kind, natives.WRAPPERS):
        return [part for part in gc.get_referents(value) if part is not namespace and part is not kind]
    return list(namespace.values()) if namespace and is_own(kind.__module__) else []
