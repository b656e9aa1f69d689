"""PyTorch's worker processes, played in turn by this one, for data sets that ask which worker they are in."""

import contextvars
import copy
import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from schuss import core


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_current: contextvars.ContextVar[WorkerInfo | None] = contextvars.ContextVar("worker", default=None)


def get_worker_info() -> WorkerInfo | None:
    """The worker that is being played, if any."""
    return _current.get()


def started(info: WorkerInfo, init: Callable[[int], object] | None) -> contextvars.Context:
    """A context in which code runs as this worker."""
    context = contextvars.copy_context()
    context.run(_current.set, info)
    if init is not None:
        # It usually seeds the global generators. Here those are the program's own, and must go on.
        states = random.getstate(), np.random.get_state()
        try:
            with core.random.using(core.Generator(info.seed)):
                context.run(init, info.id)
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
    return context


def in_turn(
    dataset: Any,
    count: int,
    seed: int,
    init: Callable[[int], object] | None,
    batches: Callable[[Any], Iterator[Any]],
) -> Iterator[Any]:
    """Each worker makes `batches` of its own copy of a stream, and they take turns to give one."""
    waiting: deque[tuple[contextvars.Context, Iterator[Any]]] = deque()
    for number in range(count):
        context = started(WorkerInfo(number, count, seed + number, own := copy.copy(dataset)), init)
        waiting.append((context, context.run(batches, own)))
    while waiting:
        context, stream = waiting.popleft()
        try:
            batch = context.run(next, stream)
        except StopIteration:
            continue
        waiting.append((context, stream))
        yield batch
