"""The conditions under which a trace still stands for the code that was traced."""

import pickle
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from schuss.core.reach import Walk
from schuss.core.watched import clock


class Guards:
    """Everything that `roots` can reach, as it is now. The keys name them in messages.

    What only `Watched` objects and tensors can change is compared when their clock has moved, and the rest
    at every call.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._verdict: tuple[int, str | None] = clock.ticks, None
        self._roots = roots  # kept alive, since some are known by their ids
        walk = Walk(roots)
        self._always, self._watched = walk.always, walk.watched
        self.mentions, self.unrepeatable = walk.mentions, walk.unrepeatable
        self.compared_bytes = walk.compared_bytes
        self._streams = [random, np.random, *walk.streams]
        self._stream_states = list(map(_stream_state, self._streams))

    def changed(self, thorough: bool = False) -> str | None:
        """The name of something that has changed since, if anything has."""
        if self._verdict[0] != clock.ticks or thorough:
            self._verdict = clock.ticks, self._watched.changed()
        return self._verdict[1] or (self._always.changed() if self._always else None)

    def drew_at_random(self) -> bool:
        """Whether one of NumPy's or Python's generators has advanced. Between calls they are free to."""
        return list(map(_stream_state, self._streams)) != self._stream_states


def _stream_state(stream: Any) -> object:
    if stream is random:
        return random.getstate()
    return pickle.dumps(np.random.get_state(legacy=False) if stream is np.random else stream)
