"""Split-K: cuts a long reduction into chunks, whose partial results a second kernel combines.

    y[j] = Σ_{i<4096} x[i, j]    →    p[c, j] = Σ_{i<256} x[256c + i, j];    y[j] = Σ_{c<16} p[c, j]

A chunk's operands stay in cache, threads can divide the chunks, and rounding errors grow more slowly. The
cuts depend on the shapes alone, so the number of threads does not change the result.
"""

import math
from dataclasses import replace

from schuss.compiler.cpu.schedule.caches.blocking import sum_blocks
from schuss.compiler.cpu.schedule.layout import Vectorised, set_strides
from schuss.compiler.cpu.schedule.register_tile import lanes_of
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div
from schuss.compiler.loopir.access import address, by_stride, write_conflict
from schuss.compiler.loopir.kernel import Axis, Kernel, extents
from schuss.compiler.lowering.split_k import Chunking, split_reduction


def split_reductions(kernels: list[Vectorised], target: Target) -> list[Vectorised]:
    """Also fixes the order of each sum's axes, before tile fusion changes any stride."""
    return [_ordered(*part) for kernel in kernels for part in _chunked(*kernel, target)]


def _ordered(kernel: Kernel, vector: Axis | None) -> Vectorised:
    reduced = tuple(by_stride(kernel, kernel.reduced, vector))
    return Vectorised(kernel if reduced == kernel.reduced else replace(kernel, reduced=reduced), vector)


def _where_to_cut(kernel: Kernel, vector: Axis | None, target: Target) -> Chunking | None:
    lanes, costs = lanes_of(kernel, vector, target), target.costs
    steps = {axis: ceil_div(axis.extent, lanes if axis is vector else 1) for axis in kernel.reduced}
    # The more results there are, the longer a chunk must be for its partial results to be small beside it.
    long_enough, shortest = 2 * math.isqrt(math.prod(extents(kernel.free))), costs.min_chunk
    if long_enough >= costs.max_chunk and _is_summed_in_blocks(kernel, vector, target):
        return None  # threads can share the results, of which each chunk would need a copy
    if vector in kernel.reduced:
        long_enough, shortest = long_enough // lanes, shortest // 2
    if kernel.contraction and len(kernel.reduced) > 1:
        shortest //= 2  # a convolution rereads its chunk for each tap, at best from the nearest cache
    wanted = min(max(shortest, long_enough), costs.max_chunk)
    if math.prod(steps.values()) <= costs.min_chunks * wanted:
        return None if kernel.loop else _short_cut(kernel, vector, max(costs.min_short_chunk, long_enough))
    # With few results, chunks may be shorter still, so that each of many threads can sum its own rows.
    each_thread = math.prod(steps.values()) // costs.shared_chunks
    wanted = min(wanted, max(each_thread, costs.min_short_chunk, long_enough))

    outer, inner, taken = by_stride(kernel, kernel.reduced, vector), list[Axis](), 1
    # Overshoot to keep an axis whole: a chunk that is one image stays with the thread that made the image.
    while len(outer) > 1 and taken * steps[outer[-1]] <= (4 * wanted if taken < wanted / 2 else wanted):
        taken *= steps[outer[-1]]
        inner.insert(0, outer.pop())
    axis = outer.pop()
    length = _near_divisor(steps[axis], max(1, wanted // taken))
    return Chunking(outer, axis, length * (lanes if axis is vector else 1), inner)


def _is_summed_in_blocks(kernel: Kernel, vector: Axis | None, target: Target) -> bool:
    """Whether the loop plan will cut it into pieces that are short enough."""
    reduced = by_stride(kernel, kernel.reduced, vector)
    blocks = sum_blocks(replace(kernel, reduced=tuple(reduced)), vector, target.costs)
    return blocks is not None and math.prod(extents(reduced[1:])) <= target.costs.max_chunk


def _by_images(kernel: Kernel, vector: Axis | None, target: Target) -> Chunking | None:
    """For Winograd's weight gradients. A chunk of an image or a few joins the strips that make its operands.

    That pays as long as its partial results are smaller than those, which then never reach memory.
    """
    if not _has_products_within_terms(kernel, vector):
        return None
    (images, *inner), costs = by_stride(kernel, kernel.reduced, vector), target.costs
    (total,), count = kernel.reductions, images.extent
    results = math.prod(extents(kernel.free)) * total.dtype.itemsize
    each = sum(access.bytes for access in kernel.loads if images in access.axes) / count
    # Two threads must be able to share the chunks as they share the images.
    several = (n for n in range(2, int(target.l2_bytes / each) + 1) if count % (2 * n) == 0)
    length = min([1, *several], key=lambda n: abs(n * each - costs.operands_per_partial * results))
    pays = results <= length * each and results * count / length <= costs.max_partial_bytes
    return Chunking([], images, length, inner) if inner and pays else None


def _has_products_within_terms(kernel: Kernel, vector: Axis | None) -> bool:
    """Whether several matrix products have their operands side by side, in each step of the outer sum."""
    factors = [factor.axes for factor in kernel.reductions[0].args[0].args]
    if not kernel.contraction or len(factors) != 2 or (shared := factors[0] & factors[1]) in factors:
        return False
    axes = by_stride(kernel, kernel.free + kernel.reduced, vector)
    inner = axes[min(map(axes.index, kernel.reduced)) : -1]
    return any(axis in shared and axis in kernel.free for axis in inner)


def _short_cut(kernel: Kernel, vector: Axis | None, shortest: int) -> Chunking | None:
    """For a narrow layer's gradient: threads then exchange its few results, not rows."""
    if len(kernel.reduced) != 1 or not kernel.free or vector in kernel.reduced:
        return None
    (axis,) = kernel.reduced
    chunks = next((n for n in (8, 4, 2) if axis.extent >= n * shortest), None)
    return Chunking([], axis, ceil_div(axis.extent, chunks), []) if chunks else None


def _chunked(kernel: Kernel, vector: Axis | None, target: Target) -> list[Vectorised]:
    is_plain = kernel.reduced and not kernel.segment
    cut = is_plain and (_by_images(kernel, vector, target) or _where_to_cut(kernel, vector, target))
    if not cut:
        return [Vectorised(kernel, vector)]
    parts, total, partials, axes = split_reduction(kernel, cut)
    across = vector if vector in kernel.free else _result_axis(kernel) or axes[len(cut.outer)]
    for buffer in partials:
        set_strides(buffer, axes.index(across), target)
    vectors = [vector if vector is not cut.axis else step if step.extent > 1 else None for _, step in parts]
    return [*map(Vectorised, (part for part, _ in parts), vectors), *_chunked(total, across, target)]


def _near_divisor(steps: int, wanted: int) -> int:
    """A chunk's length, if possible one that leaves no remainder, which would need a kernel of its own."""
    return next((n for n in range(wanted, wanted // 2, -1) if steps % n == 0), wanted)


def _result_axis(kernel: Kernel) -> Axis | None:
    index = address(kernel.outer_stores[0].access)
    axes = [axis for axis in kernel.free if axis not in write_conflict(kernel, axis).serial]
    return min(axes, key=lambda axis: abs(index.factor(axis)), default=None)
