"""Spends LLVM's time where a step spends its own. In a large network, half of the code takes a hundredth of
the cycles: the sums of biases' gradients, their updates, running statistics, counters.
"""

import math
from collections import defaultdict
from itertools import accumulate

from schuss.compiler.cpu.cost_model import CpuCostModel
from schuss.compiler.cpu.schedule.barriers import Superstep
from schuss.compiler.cpu.schedule.dedup import Calls
from schuss.compiler.cpu.schedule.loop_nest import CanonicalKernel
from schuss.compiler.llvm.builder import Effort
from schuss.compiler.loopir.loops import loops_of


def choose_efforts(
    supersteps: list[Superstep], calls: Calls, costs: CpuCostModel
) -> tuple[dict[CanonicalKernel, Effort], Effort]:
    """One for each kernel, the costliest first, and one for the functions that call them."""
    groups = [group for superstep in supersteps for group in superstep.groups]
    few = len(calls) <= costs.max_optimised_calls
    if few and sum(group.cycles for group in groups) < costs.max_inlined_cycles:
        return {call.canonical: Effort.INLINE for own in calls.values() for call in own}, Effort.INLINE

    most: dict[CanonicalKernel, float] = defaultdict(float)  # cycles, over all its calls
    least = 0.0  # of the step: a loop whose count is data may end after one turn
    for group in groups:
        for member in group.members:
            cycles = member.cycles * group.strips
            least += cycles * math.prod(loop.extent for loop in loops_of(member.kernel) if not loop.count)
            for call in calls[member.kernel]:
                most[call.canonical] += cycles * member.kernel.repeats

    def effort(cycles: float) -> Effort:
        if cycles <= least * costs.unoptimised_share:
            return Effort.NONE
        return Effort.LOW if cycles <= least * costs.low_effort_share else Effort.FULL

    kernels = sorted(most, key=most.__getitem__)
    efforts = zip(kernels, map(effort, accumulate(map(most.__getitem__, kernels))), strict=True)
    return dict(reversed(list(efforts))), Effort.FULL if few else Effort.NONE
