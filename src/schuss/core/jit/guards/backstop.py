"""Tracing again now and then, in case something has changed that no guard covers."""

import time
import warnings

from schuss.compiler.unit import CompileUnit
from schuss.core.jit.alerts import StaleTraceWarning
from schuss.core.jit.guards.checks import fingerprint
from schuss.ir.graph import Graph
from schuss.ir.storage import Storage

_FIRST_SHARE, _LAST_SHARE = 0.008, 0.002  # of the time, that tracing again may take
_NARROWING = 0.9
_MOST_CALLS = 1024  # between two looks at the time


class Backstop:
    """Says when to trace again. Its owner counts `calls_left` down, and asks `is_due` once that is negative.

    Both the calls and the seconds between two traces widen, so neither a tight loop nor a rare caller pays.
    """

    __slots__ = ("_calls", "_due_at", "_share", "calls_left")

    def __init__(self, began: float, cost: float) -> None:
        """The first trace began at `began`, and took `cost` seconds."""
        self.calls_left, self._calls, self._share = 0, 0, _FIRST_SHARE
        self._due_at = began + cost / self._share

    def is_due(self) -> bool:
        if time.perf_counter() >= self._due_at:
            return True
        self._wait()
        return False

    def traced(self, began: float) -> None:
        self._due_at = began + (time.perf_counter() - began) / self._share
        self._share = max(self._share * _NARROWING, _LAST_SHARE)
        self._wait()

    def _wait(self) -> None:
        self.calls_left = self._calls = min(2 * self._calls + 1, _MOST_CALLS)


class Computation:
    """What a graph computes, and from which state. Equal ones can stand for each other."""

    def __init__(self, graph: Graph) -> None:
        source = CompileUnit(graph)
        self.text, self._states = (source.structure, source.constants.tobytes()), source.storages

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Computation) or self.text != other.text:
            return False
        return self._states.keys() == other._states.keys() and all(
            _interchangeable(storage, other._states[slot]) for slot, storage in self._states.items()
        )

    def structure_hash(self) -> int:
        """The same for graphs that share their machine code."""
        return hash(self.text[0])

    def shares_state_with(self, other: "Computation") -> bool:
        return self._states == other._states


def _interchangeable(a: Storage, b: Storage) -> bool:
    """Each trace makes a tensor of its own from a list or an array."""
    return a is b or fingerprint(a.array) == fingerprint(b.array)


def warn_of_stale_trace(subject: str, stacklevel: int) -> None:
    warnings.warn(
        f"{subject} now computes something else, though nothing that it was seen to read has changed. Recent "
        "results may have come from the old code. From now on it is traced at every call, which is right but "
        "slow. Keep what varies in a tensor, an argument or an ordinary attribute.",
        StaleTraceWarning,
        stacklevel=stacklevel + 1,
    )
