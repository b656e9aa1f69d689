"""The Python state that a trace may depend on, and a quick test that it has not changed.

A probe reads one thing, such as a closure cell, a global, an attribute or a list's length. `reach.py`
decides where the probes go.
"""

import operator
import pickle
import random
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from schuss.core.base import TensorBase
from schuss.core.bytecode import Mentions
from schuss.core.watched import clock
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
    small = array.nbytes <= _LARGEST_COPIED or array.dtype.hasobject
    return layout(array), array.tobytes() if small else zlib.crc32(
        np.ascontiguousarray(array).view(np.uint8).data
    )


def layout(array: Array) -> object:
    return array.shape, array.strides, array.dtype


class _Probes:
    def __init__(self) -> None:
        self.readers: list[Callable[[], Any]] = []
        self.expected: list[Any] = []
        self.names: list[str] = []

    def changed(self) -> str | None:
        """The first thing that differs. A container's length comes before its items, so none can fail."""
        if all(map(operator.is_, map(operator.call, self.readers), self.expected)):
            return None
        for place, read in enumerate(self.readers):
            value = read()
            if value is not self.expected[place] and identity(value) != identity(self.expected[place]):
                return self.names[place]
            if isinstance(value, PLAIN):
                self.expected[place] = value  # so that the quick test passes next time
        return None


class Guards:
    """Probes into what `roots` can reach.

    What only `Watched` objects and tensors can change is compared when their clock has moved, and the rest
    at every call.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._always, self._watched = _Probes(), _Probes()
        self._verdict: tuple[int, str | None] = clock.ticks, None
        self._roots = roots  # kept alive, since some are known by their ids
        self.mentions = Mentions()
        self.unrepeatable: str | None = None
        self.compared_bytes = 0

    def changed(self, thorough: bool = False) -> str | None:
        """The name of something that has changed since, if anything has."""
        if self._verdict[0] != clock.ticks or thorough:
            self._verdict = clock.ticks, self._watched.changed()
        return self._verdict[1] or self._always.changed()

    def probe(self, read: Callable[[], Any], name: str, watched: bool) -> Any:
        probes, value = self._watched if watched else self._always, read()
        probes.readers.append(read)
        probes.expected.append(value)
        probes.names.append(name)
        return value

    def probe_summary(self, summary: Callable[[], object], name: str) -> None:
        before = summary()
        self.probe(lambda: summary() == before, name, watched=False)

    def watch_streams(self, streams: Iterable[Any]) -> None:
        self._streams = [random, np.random, *streams]
        self._stream_states = list(map(_stream_state, self._streams))

    def drew_at_random(self) -> bool:
        """Whether one of NumPy's or Python's generators has advanced. Between calls they are free to."""
        return list(map(_stream_state, self._streams)) != self._stream_states


def _stream_state(stream: Any) -> object:
    if stream is random:
        return random.getstate()
    return pickle.dumps(np.random.get_state(legacy=False) if stream is np.random else stream)
