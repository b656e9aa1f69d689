"""How many threads programs may use, and which processor they are compiled for."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

from schuss.compiler.cpu.runtime.topology import fast_cores
from schuss.compiler.cpu.target import Target, host
from schuss.ir import cgroups

T = TypeVar("T")

MOST_THREADS = 1024

_threads: int | None = None
_target: ContextVar[Target | None] = ContextVar("target", default=None)
_processes = ContextVar("processes", default=1)


def set_num_threads(count: int) -> None:
    """Set the most threads that a compiled step may use. Results do not depend on it."""
    global _threads
    if not isinstance(count, int) or not 1 <= count <= MOST_THREADS:
        raise ValueError(
            f"The number of threads must be a whole number from 1 to {MOST_THREADS}, not {count!r}."
        )
    _threads = count


def get_num_threads() -> int:
    """By default, the fast cores that affinity, the cgroup's quota and `OMP_NUM_THREADS` leave to it."""
    return _threads or _usable_cores(_processes.get())


def sharing_cores(processes: int) -> AbstractContextManager[None]:
    """Within, the default number of threads leaves an equal part of the cores to each of `processes`."""
    return _holding(_processes, processes)


@cache
def _usable_cores(processes: int) -> int:
    limits = [max(1, cores // processes) for cores in (fast_cores(), *cgroups.core_limits())]
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"].split(",")[0]))
    return min(MOST_THREADS, *(limit for limit in limits if limit > 0))


def current_target() -> Target:
    return _target.get() or host()


def compiling_for(target: Target) -> AbstractContextManager[None]:
    """Programs made within use `target`, whose instructions this processor must have."""
    return _holding(_target, target)


@contextmanager
def _holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
