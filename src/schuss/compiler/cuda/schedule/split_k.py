"""Spreads a long reduction with few results over more blocks."""

import math

from schuss.compiler.cuda.schedule.estimate import LAUNCH
from schuss.compiler.cuda.schedule.mapping import KernelSignature
from schuss.compiler.cuda.schedule.mapping_search import best_mapping
from schuss.compiler.cuda.schedule.normalize import canonical
from schuss.compiler.cuda.target import Gpu
from schuss.compiler.loopir.kernel import Kernel
from schuss.compiler.lowering.split_k import Chunking, split_reduction

_COUNTS = (4, 16, 64, 256, 1024)
_SHORTEST_CHUNK = 64
_MOST_PARTIALS = 1 << 21


def split_k(kernel: Kernel, gpu: Gpu) -> list[Kernel]:
    """The kernel itself, or its parts and then the one that combines them, whichever is quicker."""

    def price(kernels: list[Kernel]) -> float:
        plans = (best_mapping(KernelSignature.of(each), gpu.sm_count) for each in kernels)
        # The second launch is often shared with other kernels.
        return sum(plan.price(gpu.sm_count) for plan in plans) + LAUNCH / 2 * (len(kernels) > 1)

    results = math.prod(axis.extent for axis in kernel.free)
    best = [kernel]
    for count in _COUNTS:
        if kernel.points < results * count * _SHORTEST_CHUNK or results * count > _MOST_PARTIALS:
            break
        if price(best) < 2 * LAUNCH:
            break
        parts, total, *_ = split_reduction(kernel, _chunking(kernel, count))
        best = min(best, [*(canonical(part) for part, _ in parts), canonical(total)], key=price)
    return best


def _chunking(kernel: Kernel, count: int) -> Chunking:
    """Into about `count` chunks: 64 of 32 images by 900 pixels are each half of one image."""
    outer, (axis, *inner) = [], kernel.reduced
    while inner and count >= 2 * axis.extent:
        count //= axis.extent
        outer.append(axis)
        axis, *inner = inner
    return Chunking(outer, axis, max(1, axis.extent // count), inner)
