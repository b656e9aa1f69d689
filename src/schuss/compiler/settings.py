"""How many threads programs may use, and which processor they are compiled for."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

from schuss.compiler.cpu.target import Target, host

MOST_THREADS = 1024

_threads: int | None = None
_target: ContextVar[Target | None] = ContextVar("target", default=None)


def set_num_threads(count: int) -> None:
    """Set the most threads that a compiled step may use. Results do not depend on it."""
    global _threads
    if not isinstance(count, int) or not 1 <= count <= MOST_THREADS:
        raise ValueError(
            f"The number of threads must be a whole number from 1 to {MOST_THREADS}, not {count!r}."
        )
    _threads = count


def get_num_threads() -> int:
    """By default, the cores that affinity, the cgroup's quota and `OMP_NUM_THREADS` leave to this process."""
    return _threads or _usable_cores()


@cache
def _usable_cores() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"].split(",")[0]))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroups v2 and v1
        with suppress(OSError, ValueError):
            quota, period = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split()
            limits.append(math.ceil(int(quota) / int(period)))
    return min(MOST_THREADS, *(limit for limit in limits if limit > 0))


def current_target() -> Target:
    return _target.get() or host()


@contextmanager
def compiling_for(target: Target) -> Iterator[None]:
    """Programs made within use `target`, whose instructions this processor must have."""
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)
