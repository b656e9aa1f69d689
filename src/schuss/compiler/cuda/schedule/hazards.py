"""The dependences that hold on a GPU: those between accesses whose ranges of addresses overlap."""

from typing import NamedTuple

from schuss.compiler.loopir.dependences import AccessLog, Dependence
from schuss.compiler.loopir.kernel import Access, Kernel


class Hazard(NamedTuple):
    """Without accesses, it is a check that an update waits for."""

    earlier: Kernel
    theirs: Access | None = None
    ours: Access | None = None
    is_raw: bool = True  # we only read what they wrote


def find_hazards(kernels: list[Kernel]) -> dict[Kernel, list[Hazard]]:
    log: AccessLog[list[tuple[Kernel, Access]]] = AccessLog(list)
    checks: list[Kernel] = []
    hazards = {}
    for kernel in kernels:
        hazards[kernel] = [Hazard(check) for check in checks if kernel.updates or kernel.all_reduce] + [
            Hazard(earlier, theirs, ours, is_raw=kind is Dependence.RAW)
            for kind, ours, uses in log.dependences(kernel)
            for earlier, theirs in uses
            if _overlap(ours, theirs) or kernel.all_reduce or earlier.all_reduce  # which takes a whole buffer
        ]
        for access, uses in log.entries(kernel):
            uses.append((kernel, access))
        if kernel.checks:
            checks.append(kernel)
    return hazards


def _overlap(first: Access, second: Access) -> bool:
    (low, high), (other_low, other_high) = first.indices[0].bounds, second.indices[0].bounds
    return low <= other_high and other_low <= high
