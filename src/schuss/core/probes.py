"""Remembered readings of Python state, and a quick test that they still hold."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from schuss.core.base import TensorBase
from schuss.ir.devices import to_host
from schuss.ir.primitives import Array

PLAIN = (bool, int, float, complex, str, bytes, type(None), range, np.generic, np.dtype)

_LARGEST_COPIED = 1 << 16  # bytes


def identity(value: Any) -> Any:
    """A key that is equal for two values only if traced code cannot tell them apart."""
    kind = type(value)
    if isinstance(value, float | complex | np.generic):
        return kind, repr(value)  # as text, since 0.0 == -0.0 and nan != nan
    if kind is tuple:
        return kind, *map(identity, value)
    if isinstance(value, TensorBase) or kind.__hash__ is None:
        return id(value)
    try:
        hash(value)
    except TypeError:
        return id(value)
    return kind, value


def fingerprint(array: Array) -> object:
    array = to_host(array)
    small = array.nbytes <= _LARGEST_COPIED or array.dtype.hasobject
    contents = array.tobytes() if small else zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)
    return layout(array), contents


def layout(array: Array) -> object:
    return array.shape, array.strides, array.dtype


@dataclass(slots=True)
class _Probe:
    """Reads one thing, such as a closure cell, a global, an attribute or a list's length."""

    read: Callable[[], Any]
    expected: Any
    name: str


class Probes(list[_Probe]):
    def add(self, read: Callable[[], Any], name: str) -> Any:
        self.append(_Probe(read, read(), name))
        return self[-1].expected

    def add_summary(self, summary: Callable[[], object], name: str) -> None:
        before = summary()
        self.add(lambda: summary() == before, name)

    def changed(self) -> str | None:
        """The first thing that differs. A container's length comes before its items, so none can fail."""
        for probe in self:
            if (value := probe.read()) is not probe.expected:
                if identity(value) != identity(probe.expected):
                    return probe.name
                if isinstance(value, PLAIN):
                    probe.expected = value  # so that the quick test passes next time
        return None
