"""Which of this machine's cores are worth a thread.

Partitions are equal, so a step goes at the pace of its slowest core. Hyperthreads count as cores: they hide
one another's cache misses, and where they do not pay, the thread tuner halves the team.
"""

import ctypes
import os
import sys
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")


def fast_cores() -> int:
    """Those that this process may run on, but for efficiency cores that would hold the others up."""
    if sys.platform == "darwin":
        levels = range(_integer(_sysctl("hw.nperflevels")))
        slow = [n for n in levels if _sysctl(f"hw.perflevel{n}.name").startswith(b"Efficiency")]
        return (os.cpu_count() or 1) - sum(_integer(_sysctl(f"hw.perflevel{n}.logicalcpu")) for n in slow)
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    capacities = sorted(map(_capacity, os.sched_getaffinity(0)), reverse=True)
    return max(range(1, len(capacities) + 1), key=lambda count: count * capacities[count - 1])


def _capacity(cpu: int) -> int:
    """Its speed, if Linux knows that the cores differ."""
    try:
        return int((_CPUS / f"cpu{cpu}" / "cpu_capacity").read_text())
    except (OSError, ValueError):
        return 1024


def _sysctl(name: str) -> bytes:
    """Zeros, if macOS has no such value."""
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.raw


def _integer(value: bytes) -> int:
    return int.from_bytes(value, "little")
