"""Cuts long reductions into chunks whose partial results a second kernel combines.

A chunk's operands stay in cache, threads can share the chunks, and rounding errors grow more slowly. The cuts
depend on the shapes alone, so the number of threads does not change the result.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from schuss.compiler.cpu.addresses import address, by_stride, overlap
from schuss.compiler.cpu.layout import Vectorised, set_strides
from schuss.compiler.cpu.target import Target
from schuss.compiler.cpu.tiles import ceil_div, lanes_of
from schuss.compiler.kernel import Access, Axis, Buffer, Index, Kernel, Store, expression, load

# In steps of the inner loop, each a scalar or a vector.
_SHORTEST_CHUNK, _LONGEST_CHUNK = 256, 1024
_LEAST_CHUNKS = 3


class _Cut(NamedTuple):
    """A chunk is one point of the `outer` axes, `length` points of `axis`, and all of the `inner` axes."""

    outer: list[Axis]
    axis: Axis
    length: int
    inner: list[Axis]


def chunk_long_reductions(kernels: list[Vectorised], target: Target) -> list[Vectorised]:
    return [part for kernel in kernels for part in _chunked(*kernel, target)]


def _where_to_cut(kernel: Kernel, vector: Axis | None, target: Target) -> _Cut | None:
    lanes = lanes_of(kernel, vector, target)
    steps = {axis: ceil_div(axis.extent, lanes if axis is vector else 1) for axis in kernel.reduced}
    # The more results there are, the longer a chunk must be for its partial results to be small beside it.
    results = math.prod(axis.extent for axis in kernel.free)
    shortest = _SHORTEST_CHUNK // 2 if vector in kernel.reduced else _SHORTEST_CHUNK
    wanted = min(max(shortest, 2 * math.isqrt(results)), _LONGEST_CHUNK)
    if math.prod(steps.values()) <= _LEAST_CHUNKS * wanted:
        return None

    outer, inner, taken = by_stride(kernel, kernel.reduced, vector), list[Axis](), 1
    # Overshoot to keep an axis whole: a chunk that is one image stays with the thread that made the image.
    while len(outer) > 1 and taken * steps[outer[-1]] <= (4 * wanted if taken < wanted / 2 else wanted):
        taken *= steps[outer[-1]]
        inner.insert(0, outer.pop())
    axis = outer.pop()
    length = _near_divisor(steps[axis], max(1, wanted // taken))
    return _Cut(outer, axis, length * (lanes if axis is vector else 1), inner)


def _chunked(kernel: Kernel, vector: Axis | None, target: Target) -> list[Vectorised]:
    cut = _where_to_cut(kernel, vector, target)
    if cut is None:
        return [Vectorised(kernel, vector)]
    chunks = Axis(ceil_div(cut.axis.extent, cut.length))
    across = vector if vector in kernel.free else _result_axis(kernel) or chunks
    axes = (*cut.outer, chunks, *kernel.free)
    partials = {}
    for reduction in kernel.reductions:
        buffer = Buffer(tuple(axis.extent for axis in axes), reduction.dtype)
        set_strides(buffer, axes.index(across), target)
        partials[reduction] = Access(buffer, tuple(map(Index.of, axes)))
    stores = (*kernel.inner_stores, *(Store(access, reduction) for reduction, access in partials.items()))

    def part(first: int, count: int, length: int) -> Vectorised:
        chunk, step = Axis(count), Axis(length)
        number = Index.sum([(Index.of(chunk), 1)], first)
        position = Index.sum([(number, cut.length), (Index.of(step), 1)])
        loops = Kernel((*cut.outer, chunk, *kernel.free), (step, *cut.inner), stores, kernel.product)
        own = loops.rewritten({chunks: number, cut.axis: position})
        if not own.reduced:  # a single term was left over
            terms = {reduction: reduction.args[0] for reduction in own.reductions}
            own = replace(own.rewritten(exprs=terms), product=False)
        return Vectorised(own, vector if vector is not cut.axis else step if length > 1 else None)

    whole, rest = divmod(cut.axis.extent, cut.length)
    parts = [part(0, whole, cut.length), *([part(whole, 1, rest)] if rest else [])]
    over = (*cut.outer, chunks)
    totals = {r: expression(r.op, (load(at),), r.dtype, frozenset(over)) for r, at in partials.items()}
    last = Kernel(kernel.free, kernel.reduced, tuple(kernel.outer_stores)).rewritten(exprs=totals)
    return parts + _chunked(replace(last, reduced=over), across, target)


def _near_divisor(steps: int, wanted: int) -> int:
    """Equal chunks need only one kernel."""
    return next((n for n in range(wanted, wanted // 2, -1) if steps % n == 0), wanted)


def _result_axis(kernel: Kernel) -> Axis | None:
    index = address(kernel.outer_stores[0].access)
    axes = [axis for axis in kernel.free if axis not in overlap(kernel, axis).serial]
    return min(axes, key=lambda axis: abs(index.factor(axis)), default=None)
