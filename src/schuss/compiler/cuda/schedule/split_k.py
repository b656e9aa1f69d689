"""Chooses where split-K pays: it spreads a long reduction with few results over more blocks."""

import math

from schuss.compiler.cuda.schedule.gemm_match import as_gemm
from schuss.compiler.cuda.schedule.mapping_search import best_mapping
from schuss.compiler.cuda.schedule.normalize import canonical
from schuss.compiler.cuda.target import Gpu
from schuss.compiler.loopir.kernel import Kernel
from schuss.compiler.lowering.split_k import Chunking, split_reduction


def split_k(kernel: Kernel, gpu: Gpu) -> list[Kernel]:
    """The kernel itself, or its parts and then the one that combines them, whichever is quicker."""

    def price(kernels: list[Kernel]) -> float:
        second_launch = gpu.costs.split_launch * (len(kernels) > 1)
        return sum(best_mapping(each, gpu).price(gpu.sm_count) for each in kernels) + second_launch

    results = math.prod(axis.extent for axis in kernel.free)
    best, costs = [kernel], gpu.costs
    for count in () if as_gemm(kernel, costs) else costs.chunk_counts:
        if kernel.points < results * count * costs.min_chunk or results * count > costs.max_split_results:
            break
        if price(best) < costs.min_split_time:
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
