"""The limits that Linux's control groups set, as containers, Slurm and systemd use them."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def core_limits() -> Iterator[int]:
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2 and v1
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit, and the bytes that the group's processes hold apart from cached files, which give way."""
    for group in _groups("memory"):
        for name, held in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):  # v2 and v1
            counts = []
            with suppress(OSError):
                counts = re.findall(rf"^{held} (\d+)", (group / "memory.stat").read_text(), re.MULTILINE)
            with suppress(OSError, ValueError):
                yield int((group / name).read_text()), sum(map(int, counts))


def _groups(controller: str) -> set[Path]:
    """This process's group and all above it. A container may see only the top one, which is then its own."""
    groups = {_MOUNT, _MOUNT / controller}
    with suppress(OSError):
        for line in os.fsdecode(_MEMBERSHIPS.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # v2 names none
                own = PurePosixPath(path.lstrip("/"))
                tops = [_MOUNT / controllers, _MOUNT / controller] if controllers else [_MOUNT]
                groups |= {top / level for top in tops for level in (own, *own.parents)}
    return groups
