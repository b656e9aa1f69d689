"""What is known of native code, whose reading cannot be observed. Anything not listed here is opaque.

Everything goes by identity, so no name and no place of installation plays a part.
"""

import _abc  # type: ignore[import-not-found]
import array
import bisect
import builtins
import cmath
import collections
import contextvars
import datetime
import decimal
import functools
import gc
import heapq
import itertools
import math
import operator
import os
import random
import re
import struct
import sys
import threading
import time
import types
import typing
import warnings
import weakref
from typing import Any

import numpy as np

_HEAP_TYPE = 1 << 9
_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_BUILT_IN = (types.BuiltinFunctionType, type(re.compile("").match))
FUNCTIONS = (*_BUILT_IN, *_METHODS)
FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)

_ANY: dict[Any, Any] = {}
_cached = functools.lru_cache(maxsize=1)(abs)
_cached(0)
LRU_CACHE = type(_cached)
_LRU_LINK = next(type(part[0]) for part in gc.get_referents(_cached) if type(part) is dict and 0 in part)

NUMPY_FUNCTION = type(np.sum)  # native, and runs Python that is as pure as the rest of NumPy
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
BUFFERS = (bytearray, memoryview, array.array)
# All that these do is pass on to the objects that they hold.
WRAPPERS = (
    *(functools.partial, property, staticmethod, classmethod, slice, LRU_CACHE),
    *(types.MethodType, types.MethodWrapperType, types.MappingProxyType),
    *map(type, (_ANY.keys(), _ANY.values(), _ANY.items())),
)
KEEP_THEIR_NAMESPACE = (types.ModuleType, types.FunctionType)
# These have no state but their attributes, or none that can change.
INERT = frozenset(
    (
        *(object, types.FunctionType, types.SimpleNamespace, threading.local, typing.Generic, typing.TypeVar),
        *(types.GenericAlias, types.UnionType, types.EllipsisType, types.NotImplementedType, types.CodeType),
        *(np.ufunc, re.Pattern, struct.Struct, operator.itemgetter, *FIELDS, _LRU_LINK),
        *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone, decimal.Decimal),
        *(type(threading.Lock()), type(threading.RLock()), type(datetime.datetime_CAPI)),
        type(vars(collections.namedtuple("Named", "field"))["field"]),
    )
)


def _ids(*values: Any) -> dict[int, Any]:
    return {id(value): value for value in values}


_NUMPY_CORE = np.empty.__self__  # type: ignore[attr-defined]
_PURE_MODULES = (
    *(builtins, math, cmath, operator, itertools, functools, collections, heapq, bisect, struct, types),
    *(typing, weakref, contextvars, _abc, np, _NUMPY_CORE),
)
_IMPURE = _ids(print, input, open, breakpoint, eval, exec, globals, locals, __import__, np.fromfile)
_IMPURE |= _ids(np.save, np.savez, np.savez_compressed, np.savetxt)
_PURE = _ids(
    *(value for module in _PURE_MODULES for value in vars(module).values() if id(value) not in _IMPURE),
    *(sys.intern, sys.getrecursionlimit, sys.exc_info, sys.exception, warnings.warn, os.fspath),
    *(threading.get_ident, threading.local, re.Pattern),
)

# These look at an argument's class or identity, and at nothing in it.
INCURIOUS = _ids(isinstance, issubclass, type, id, callable, super, _abc._abc_instancecheck)
ITERATING = _ids(len, iter, next, enumerate, zip, reversed, list, tuple)  # and these at no attribute
REFLECTIVE = _ids(getattr, hasattr, vars, operator.attrgetter)

_VARYING = _ids(os.urandom, input, print, *vars(time).values(), datetime.datetime, datetime.date)


def is_pure(function: Any) -> bool:
    """Whether a native function or class reads nothing but its arguments, and changes nothing else."""
    return id(function) not in _IMPURE if type(function) is NUMPY_FUNCTION else id(_owner(function)) in _PURE


def varies(value: Any) -> bool:
    """Whether something opaque is sure to give another answer each time, as clocks and iterators do."""
    kind = value if isinstance(value, type) else type(value)
    pytorchs = getattr(sys.modules.get("torch"), "Generator", random.Random)
    generators = random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator, pytorchs
    return id(_owner(value)) in _VARYING or issubclass(kind, generators) or hasattr(kind, "__next__")


def pytorch_random_state() -> bytes | None:
    """Its functions draw from a generator that no Python code shows."""
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return None if generator is None else bytes(generator.get_state().tolist())


def bound_to(function: Any) -> Any:
    """The object of which a native function is a method, or None."""
    owner = getattr(function, "__self__", None)
    return owner if type(getattr(type(owner), function.__name__, None)) in _METHODS else None


def _owner(function: Any) -> Any:
    """A method stands for its class."""
    if type(function) in _METHODS:
        return function.__objclass__
    bound = function.__self__ if type(function) in _BUILT_IN else None
    return bound if isinstance(bound, type) else function


def is_native(kind: type) -> bool:
    if not kind.__flags__ & _HEAP_TYPE:
        return True
    return any(type(member) in FUNCTIONS and _owner(member) is kind for member in vars(kind).values())
