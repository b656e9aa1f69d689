"""Cuts long reductions into chunks whose partial results a second kernel combines.

A chunk's operands stay in cache, threads can share the chunks, and rounding errors grow more slowly. The cuts
depend on the shapes alone, so the number of threads does not change the result.
"""

import math
from dataclasses import replace

from schuss.compiler.cpu.addresses import address, by_stride, overlap
from schuss.compiler.cpu.layout import Vectorised, set_strides
from schuss.compiler.cpu.target import Target
from schuss.compiler.cpu.tiles import ceil_div, lanes_of
from schuss.compiler.kernel import Access, Axis, Buffer, Index, Kernel, Store, expression, load

# In steps of the inner loop, each a scalar or a vector.
_SHORTEST_CHUNK = 128
_LONGEST_CHUNK = 1024
_FEW_RESULTS = 4096


def chunk_long_reductions(kernels: list[Vectorised], target: Target) -> list[Vectorised]:
    return [part for kernel in kernels for part in _chunked(*kernel, target)]


def _chunked(kernel: Kernel, vector: Axis | None, target: Target) -> list[Vectorised]:
    lanes = lanes_of(kernel, vector, target)
    steps = {axis: ceil_div(axis.extent, lanes if axis is vector else 1) for axis in kernel.reduced}
    results = math.prod(axis.extent for axis in kernel.free)
    # Partial results must stay small beside the operands.
    shortest = 128 if vector in kernel.reduced else 256
    wanted = min(max(shortest, 2 * math.isqrt(results)), _LONGEST_CHUNK)
    if math.prod(steps.values()) <= 3 * wanted:
        return [Vectorised(kernel, vector)]

    outer, inner = by_stride(kernel, kernel.reduced, vector), list[Axis]()
    length = 1
    while len(outer) > 1 and length * steps[outer[-1]] <= (4 * wanted if length < wanted / 2 else wanted):
        length *= steps[outer[-1]]
        inner.insert(0, outer.pop())
    cut = outer.pop()
    length = _near_divisor(steps[cut], max(1, wanted // length)) * (lanes if cut is vector else 1)
    chunks = Axis(ceil_div(cut.extent, length))

    across = vector if vector in kernel.free else _result_axis(kernel) or chunks
    axes = (*outer, chunks, *kernel.free)
    partials = {}
    for reduction in kernel.reductions:
        buffer = Buffer(tuple(axis.extent for axis in axes), reduction.dtype)
        set_strides(buffer, axes.index(across), target)
        partials[reduction] = Access(buffer, tuple(map(Index.of, axes)))
    stores = (*kernel.inner_stores, *(Store(access, reduction) for reduction, access in partials.items()))

    def part(first: int, count: int, extent: int) -> Vectorised:
        chunk, step = Axis(count), Axis(extent)
        number = Index.sum([(Index.of(chunk), 1)], first)
        loops = Kernel((*outer, chunk, *kernel.free), (step, *inner), stores, kernel.product)
        own = loops.rewritten({chunks: number, cut: Index.sum([(number, length), (Index.of(step), 1)])})
        if not own.reduced:
            own = replace(
                own.rewritten(expr=lambda e: e.args[0] if e in own.reductions else e), product=False
            )
        return Vectorised(own, vector if vector is not cut else step if extent > 1 else None)

    whole, rest = divmod(cut.extent, length)
    parts = [part(0, whole, length)] + ([part(whole, 1, rest)] if rest else [])
    over = frozenset((*outer, chunks))
    totals = {old: expression(old.op, (load(at),), old.dtype, over) for old, at in partials.items()}
    last = Kernel(kernel.free, kernel.reduced, tuple(kernel.outer_stores)).rewritten(
        expr=lambda e: totals.get(e, e)
    )
    return parts + _chunked(replace(last, reduced=(*outer, chunks)), across, target)


def _near_divisor(steps: int, wanted: int) -> int:
    """Equal chunks need only one kernel."""
    return next((n for n in range(wanted, wanted // 2, -1) if steps % n == 0), wanted)


def _result_axis(kernel: Kernel) -> Axis | None:
    index = address(kernel.outer_stores[0].access)
    axes = [axis for axis in kernel.free if axis not in overlap(kernel, axis).serial]
    return min(axes, key=lambda axis: abs(index.factor(axis)), default=None)
