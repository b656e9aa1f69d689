"""Which kernels must wait for which, and over which accesses."""

from collections import defaultdict
from typing import NamedTuple

from schuss.compiler.loopir.kernel import Access, Buffer, Kernel


class Hazard(NamedTuple):
    """Without accesses, it is a check that an update waits for."""

    earlier: Kernel
    theirs: Access | None = None
    ours: Access | None = None
    flows: bool = True  # we only read what they wrote


def find_hazards(kernels: list[Kernel]) -> dict[Kernel, list[Hazard]]:
    uses: dict[Buffer, list[tuple[Kernel, Access, bool]]] = defaultdict(list)
    checks: list[Kernel] = []
    hazards = {}
    for kernel in kernels:
        own = [(access, False) for access in kernel.loads] + [(store.access, True) for store in kernel.stores]
        hazards[kernel] = [Hazard(check) for check in checks if kernel.updates] + [
            Hazard(earlier, theirs, ours, flows=not writes)
            for ours, writes in own
            for earlier, theirs, wrote in uses[ours.buffer]
            if (writes or wrote) and _overlap(ours, theirs)
        ]
        for access, writes in own:
            uses[access.buffer].append((kernel, access, writes))
        if kernel.checks:
            checks.append(kernel)
    return hazards


def _overlap(first: Access, second: Access) -> bool:
    (low, high), (other_low, other_high) = first.indices[0].bounds, second.indices[0].bounds
    return low <= other_high and other_low <= high
