"""Remembered readings of Python state, and the generated function that tests whether they still hold."""

import dataclasses
import datetime
import functools
import numbers
import operator
import pathlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from types import BuiltinMethodType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from schuss.core.jit.versioned import clock
from schuss.ir.arrays import to_host
from schuss.ir.primitives import Array

PLAIN = (bool, int, float, complex, str, bytes, type(None), range, np.generic, np.dtype)
MISSING: Any = object()

_BY_VALUE = (str, bytes, range, np.dtype, pathlib.PurePath)
_BY_TEXT = (float, np.generic, datetime.date, datetime.timedelta, numbers.Number)  # as 0.0 == -0.0
_LARGEST_COPIED = 1 << 16  # bytes

Check = Callable[[], str | None]  # gives the name of something that has changed, if anything has


def identity(value: Any) -> Any:
    """A key that is equal for two values only if traced code cannot tell them apart."""
    kind = type(value)
    if value is None or kind is int or kind is bool or issubclass(kind, _BY_VALUE):
        return kind, value
    if issubclass(kind, _BY_TEXT):
        return kind, repr(value)
    if issubclass(kind, tuple) and not hasattr(value, "__dict__"):
        return kind, *map(identity, value)
    if kind is frozenset:
        return kind, frozenset(map(identity, value))
    if kind is slice:
        return kind, identity((value.start, value.stop, value.step))
    if kind is MethodType or kind is BuiltinMethodType:
        return kind, value  # equal only if bound to the same object
    if getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
        return kind, *[identity(getattr(value, field.name)) for field in dataclasses.fields(value)]
    return id(value)


def _alike(value: Any, expected: Any) -> bool:
    return bool(identity(value) == identity(expected))


def all_alike(values: Collection[Any], expected: Collection[Any]) -> bool:
    if len(values) != len(expected):
        return False
    return all(map(operator.is_, values, expected)) or all(map(_alike, values, expected))


def fingerprint(array: Array) -> object:
    array = np.asarray(to_host(array))
    small = array.nbytes <= _LARGEST_COPIED or array.dtype.hasobject
    contents = array.tobytes() if small else zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)
    return layout(array), contents


def layout(array: Array) -> object:
    return array.shape, array.strides, array.dtype


class Guard(NamedTuple):
    """`reading` is Python source, in which each `{}` stands for an operand. It must give `expected`."""

    name: str
    reading: str
    operands: tuple[Any, ...]
    expected: Any
    clocked: bool  # whether it can change only along with the clock


def compiled(guards: Iterable[Guard]) -> Check:
    """One function for all the guards, which is several times as fast as calling one for each.

        def check():
            if (ticks := clock.ticks) != passed[0]:
                for name, expected, x0, x1 in v0:
                    if (value := x0[x1]) is not expected and not alike(value, expected): return name
                passed[0] = ticks
            if (value := v1.cell_contents) is not v2 and not alike(value, v2): return names[7]

    Those with a clock are many and seldom run. They share loops, since Python is slow to compile a line each.
    """
    scope: dict[str, Any] = {"clock": clock, "passed": [None], "alike": _alike, "names": {}}
    lines = ["def check():", " try:", "  if (ticks := clock.ticks) != passed[0]:"]

    def variable(value: Any) -> str:
        scope[name := f"v{len(scope)}"] = value
        return name

    def test(reading: str, expected: str) -> str:
        return f"if (value := {reading}) is not {expected} and not alike(value, {expected}):"

    clocked: dict[tuple[str, int], list[tuple[Any, ...]]] = defaultdict(list)
    others: list[Guard] = []
    for guard in guards:
        if guard.clocked:
            clocked[guard.reading, len(guard.operands)].append((guard.name, guard.expected, *guard.operands))
        else:
            others.append(guard)
    for (reading, count), rows in clocked.items():
        operands = [f"x{place}" for place in range(count)]
        lines.append(f"   for name, expected, {', '.join(operands)} in {variable(rows)}:")
        lines.append(f"    {test(reading.format(*operands), 'expected')} return name")
    lines.append("   passed[0] = ticks")
    for guard in others:
        reading, number = guard.reading.format(*map(variable, guard.operands)), len(lines) + 1
        scope["names"][number] = guard.name
        lines.append(f"  {test(reading, variable(guard.expected))} return names[{number}]")
    lines.append(" except Exception as error:")  # what was read has gone
    lines.append("  return names[line] if (line := error.__traceback__.tb_lineno) in names else name")
    return FunctionType(_code("\n".join(lines)).replace(), scope)  # a copy, which Python specialises anew


@functools.lru_cache(maxsize=64)
def _code(source: str) -> CodeType:
    scope: dict[str, Any] = {}
    exec(source, scope)
    code: CodeType = scope["check"].__code__
    return code
