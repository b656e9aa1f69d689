"""What each kind of instruction reads, by Python's own rules, without running any of the user's code.

Where code reads one variable, attribute or item, only that gets a guard. Each method gives what the
instruction will give, or UNKNOWN.
"""

import operator
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import BuiltinMethodType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from schuss.core import creation
from schuss.core.base import TensorBase
from schuss.core.dispatch import from_numpy, is_shareable
from schuss.core.jit.guards import natives
from schuss.core.jit.guards.checks import MISSING, layout
from schuss.core.jit.guards.classes import is_descriptor, is_foreign_function, lookup
from schuss.core.jit.guards.contents import ContentGuards
from schuss.core.jit.guards.ledger import UNKNOWN, Ledger, namespace_or_none
from schuss.ir.arrays import is_array
from schuss.ir.sizes import is_symbolic

SUPER: Any = object()  # stands for any result of `super()`

_READ_IN_PLACE = (from_numpy, creation.tensor, creation.as_tensor)


class Sought(Enum):
    """Which attributes of a given name a search guards."""

    CALLABLE = auto()
    PRESENT = auto()
    ANY = auto()  # and that there is none
    WRITTEN = auto()


class Reads:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self._contents = ledger, ContentGuards(ledger)
        self.use = self._contents.use
        self._searched: dict[tuple[str, Sought], int] = {}  # how many anonymous objects, for each attribute
        ledger.lineage(TensorBase.public)  # the user may have given it methods

    def enter(self, frame: FrameType, called_by_observed: bool) -> bool:
        """Whether to observe a frame. A library that schuss itself calls is as good as schuss's own code."""
        code, ledger = frame.f_code, self.ledger
        if not ledger.expects(code):
            name = code.co_qualname.partition(".")[0]
            if not called_by_observed or type(frame.f_globals.get(name)) is natives.NUMPY_FUNCTION:
                return False
            if any(isinstance(each, weakref.ref) and each() is None for each in frame.f_locals.values()):
                return False  # a finaliser, which merely happens to run now
            # Native code has called it, as `isinstance` calls a metaclass. Look where it was defined.
            if isinstance(definition := self.variable(frame, name), type):
                ledger.lineage(definition)
            if not ledger.expects(code):
                ledger.give_up(f"runs `{code.co_qualname}`, which only native code holds")
        for defaults in ledger.run(code):
            self._contents.items(defaults)
        return True

    def variable(self, frame: FrameType, name: str, writes: bool = False) -> Any:
        value = self.ledger.entry(frame.f_globals, name, name, writes)
        if value is UNKNOWN and name in frame.f_builtins:
            self.ledger.meet(value := frame.f_builtins[name], name)
        return value

    def module(self, name: str) -> Any:
        return self.ledger.entry(sys.modules, name, name)

    def item(self, container: Any, key: Any, writes: bool = False) -> Any:
        in_dict = type(container) is dict and type(key) in (str, int)
        in_list = type(container) is list and type(key) is int and 0 <= key < len(container)
        if (in_dict or in_list) and self.ledger.lasts(container):
            return self.ledger.entry(container, key, f"{self.ledger.name(container)}[{key!r}]", writes)
        self.use(container)
        self.use(key)
        return UNKNOWN

    # Attributes

    def method(self, owner: Any, name: str) -> Any:
        """An attribute that is about to be called."""
        if type(owner) in (dict, list) and name in ("get", "clear") and self.ledger.lasts(owner):
            return getattr(owner, name, UNKNOWN)  # `call` knows how little these read
        if owner is UNKNOWN:
            self._search(name, Sought.CALLABLE)
            return UNKNOWN
        return self.attribute(owner, name)

    def missing(self, name: str) -> None:
        """An unknown object may lack this attribute, and gain it."""
        self._search(name, Sought.ANY)

    def attribute(self, owner: Any, name: str, writes: bool = False) -> Any:
        ledger, kind = self.ledger, type(owner)
        if kind is str:
            return getattr(owner, name, UNKNOWN)
        if owner is SUPER:
            for member in ledger.inherited(name):
                self.use(self._bound(member))
        elif owner is UNKNOWN and name == "__dict__":
            self._contents.reflect()
        elif owner is UNKNOWN:
            self._search(name, Sought.WRITTEN if writes else Sought.PRESENT)
        elif ledger.lasts(owner) and issubclass(kind, type):
            return self._of_class(owner, name)
        elif ledger.lasts(owner):
            return self._of_instance(owner, name, writes)
        elif ledger.lasts(kind) and ledger.lineage(kind).foreign:
            namespace = namespace_or_none(owner) or {}
            if name in namespace and not is_descriptor(lookup(kind, name), "__set__"):
                return namespace[name]
            return self._bound(self._member(kind, name))
        return UNKNOWN

    def _of_instance(self, owner: Any, name: str, writes: bool) -> Any:
        ledger, kind, namespace = self.ledger, type(owner), namespace_or_none(owner)
        lineage, member = ledger.lineage(kind), lookup(kind, name)
        if type(lookup(kind, "__getattribute__")) is FunctionType:
            self.use(owner, wholly=True)
            return UNKNOWN
        if namespace is not None and name == "__dict__":
            return ledger.namespace(owner)
        tensors_method = member is not MISSING and issubclass(kind, TensorBase) and not lineage.foreign
        if namespace is not None and not is_descriptor(member, "__set__") and not tensors_method:
            value = ledger.instance_entry(owner, name, writes)
            if value is not UNKNOWN or writes:
                return value
            if member is MISSING and lineage.own and "__wrapped__" in namespace:  # a compiled module
                return self.attribute(ledger.instance_entry(owner, "__wrapped__"), name)
        self._member(kind, name)
        is_field = type(member) in natives.FIELDS and not self._contents.is_opaque(owner)
        if is_field and (value := ledger.field(owner, name, writes)) is not MISSING:
            return value
        runs_natively = type(member) in natives.FUNCTIONS
        partly_observed = runs_natively or lineage.own or lineage.native not in (object, ModuleType)
        if partly_observed and (member is MISSING or is_descriptor(member)):  # some of its code will run
            self.use(owner, wholly=runs_natively)
        return self._bound(member)

    def _of_class(self, kind: type, name: str) -> Any:
        if name == "__dict__":
            self.use(kind, wholly=True)
            return UNKNOWN
        if (member := self._member(kind, name)) is MISSING:
            self.use(kind)
            return self._bound(self._member(type(kind), name))
        return member if type(member) in natives.FUNCTIONS else self._bound(member)

    def _member(self, kind: type, name: str) -> Any:
        """What a class or its bases hold under a name."""
        lineage, member = self.ledger.lineage(kind), lookup(kind, name)
        bases = lineage.foreign if is_descriptor(member) else (*lineage.foreign, *lineage.own)
        if (holder := next((base for base in bases if name in vars(base)), None)) is not None:
            self.ledger.class_entry(holder, name)
        self.ledger.meet(member, f"{kind.__name__}.{name}")
        return member

    def _bound(self, member: Any) -> Any:
        """What stands for the attribute that a member of a class gives. For a method, its function does."""
        if not is_descriptor(member):
            return UNKNOWN if member is MISSING else member
        if type(member) not in natives.FUNCTIONS:
            self.use(member)
        function = member.__func__ if type(member) in (staticmethod, classmethod) else member
        return function if type(function) is FunctionType else UNKNOWN

    def _search(self, name: str, sought: Sought) -> None:
        """An attribute of an unknown object may be that of any anonymous one."""
        anonymous, start = self._contents.anonymous, self._searched.get((name, sought), 0)
        self._searched[name, sought] = len(anonymous)
        for owner in anonymous[start:]:
            if isinstance(owner, type) and is_descriptor(lookup(owner, name)):
                continue  # a method gets its guards when it runs
            classes = self.ledger.lineage(owner if isinstance(owner, type) else type(owner)).foreign
            holders: list[Any] = [namespace_or_none(owner) or (), *map(vars, classes)]
            member = next((holder[name] for holder in holders if name in holder), MISSING)
            if member is MISSING:
                computed = any("__getattr__" in vars(each) for each in classes)
                wanted = computed or sought in (Sought.ANY, Sought.WRITTEN)
            else:
                wanted = sought is not Sought.CALLABLE or callable(member) or is_descriptor(member)
            if wanted:
                self.use(self.attribute(owner, name, writes=sought is Sought.WRITTEN))

    # Calls

    def call(self, function: Any, arguments: list[Any]) -> Any:
        ledger, first = self.ledger, arguments[0] if arguments else None
        ledger.asks_types |= (
            function is type and len(arguments) == 1 and (first is UNKNOWN or is_symbolic(first))
        )
        goes_by_class = id(function) in natives.INCURIOUS or id(function) in natives.ITERATING
        if goes_by_class and ledger.lasts(first) and ledger.lineage(type(first)).foreign:
            ledger.guard_type(first)
        if id(function) in natives.INCURIOUS and (function is not type or len(arguments) == 1):
            if function is super:
                return SUPER
            return type(first) if function is type and first is not UNKNOWN else UNKNOWN
        if type(function) is BuiltinMethodType or function is str:
            owner = natives.bound_to(function) if function is not str else ""
            if type(owner) is str:
                return self.text(function, arguments)
            if ledger.lasts(owner) and type(owner) in (dict, list) and function.__name__ == "clear":
                self._contents.emptied(owner)
                return UNKNOWN
            if ledger.lasts(owner) and type(owner) is dict and function.__name__ == "get" and arguments:
                self.use(arguments[-1])
                return self.item(owner, first)
        if (function is getattr or function is hasattr) and arguments[1:] and type(arguments[1]) is str:
            value = self._named(*arguments)
            return value if function is getattr else UNKNOWN
        if function is setattr and len(arguments) == 3 and type(arguments[1]) is str:
            self.attribute(first, arguments[1], writes=True)
            self.use(arguments[2])
            return UNKNOWN
        if len(arguments) == 1 and ledger.lasts(first) and (measure := _measure(function, first)):
            ledger.guard_summary(first, measure)
            return UNKNOWN
        if id(function) not in natives.REFLECTIVE or function is operator.attrgetter or first is UNKNOWN:
            self._contents.use_as_function(function)
        if not _is_observed_with_its_arguments(function):
            wholly = self._reads_attributes(function)
            for argument in arguments:
                self.use(argument, wholly)
        return UNKNOWN

    def text(self, function: Callable[..., Any], operands: list[Any], wholly: bool = True) -> Any:
        """Work out a string, since it may be the name of an attribute."""
        if all(type(operand) in (str, int) for operand in operands):
            with suppress(Exception):  # the user's code is about to raise it too
                return result if type(result := function(*operands)) is str else UNKNOWN
        for operand in operands:
            self.use(operand, wholly)
        return UNKNOWN

    def _named(self, owner: Any, name: str, default: Any = None) -> Any:
        if owner is UNKNOWN:
            self.missing(name)
        self.use(default)
        return self.attribute(owner, name)

    def _reads_attributes(self, function: Any) -> bool:
        if type(function) in (FunctionType, MethodType) or id(function) in natives.ITERATING:
            return False
        if isinstance(function, type):
            return self.ledger.lineage(function).native is not object or natives.is_native(function)
        return type(lookup(type(function), "__call__")) is not FunctionType


def _measure(function: Any, value: Any) -> Any:
    """For a call that depends only on a size: `len`, or making a tensor that reads an array in place."""
    if function is len and (type(value) in natives.CONTAINERS or is_array(value)):
        return len
    if type(function) is FunctionType and not is_foreign_function(function):
        function = getattr(function, "__wrapped__", function)  # exported with its other spellings
    in_place = any(function is each for each in _READ_IN_PLACE) and is_array(value) and is_shareable(value)
    return layout if in_place else None


def _is_observed_with_its_arguments(function: Any) -> bool:
    function = function.__func__ if type(function) is MethodType else function
    return is_foreign_function(function) and not function.__code__.co_flags & (CO_VARARGS | CO_VARKEYWORDS)
