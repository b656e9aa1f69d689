"""Refuses work that memory cannot hold. The system would promise it, and end the process once it is used."""

import gc
import math
import os
import re
from contextlib import suppress
from pathlib import Path

from schuss.ir import cgroups

_SURELY_FREE = 64 << 20


def require_memory(size: int, what: str, advice: str) -> None:
    if size > _SURELY_FREE and size > free_memory():
        make_room(size)
        if size > (free := free_memory()):
            raise MemoryError(
                f"{what} needs {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free. {advice}"
            )


def make_room(size: int) -> None:
    """A dropped model or optimiser is in a cycle with its programs, and Python counts objects, not bytes."""
    if size > _SURELY_FREE and gc.isenabled():
        gc.collect()


def free_memory() -> float:
    """In bytes. Only Linux says how much is in use, and Windows never promises more than it has."""
    limits = [math.inf]
    with suppress(AttributeError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, KeyError):
        text = Path("/proc/meminfo").read_text() + Path("/proc/self/status").read_text()
        sizes = {name: int(count) << 10 for name, count in re.findall(r"(\w+):\s+(\d+) kB", text)}
        limits.append(sizes["MemAvailable"] + sizes["SwapFree"])
        limits += [max(0, limit - max(held, sizes["RssAnon"])) for limit, held in cgroups.memory_limits()]
    return min(limits)
