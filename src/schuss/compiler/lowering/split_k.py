"""Split-K: turns a reduction into kernels that reduce chunks of it, and one that combines the results.

reduce k<1000: s = sum(x[k])    becomes    for c<4 reduce k<250: t[c] = sum(x[250*c+k])
                                           reduce c<4: s = sum(t[c])
"""

from dataclasses import replace
from typing import NamedTuple

from schuss.compiler.intmath import ceil_div
from schuss.compiler.loopir.kernel import (
    Access,
    Axis,
    Buffer,
    Index,
    Kernel,
    Store,
    expression,
    extents,
    load,
)


class Chunking(NamedTuple):
    """A chunk is one point of the `outer` axes, `length` points of `axis`, and all of the `inner` axes."""

    outer: list[Axis]
    axis: Axis
    length: int
    inner: list[Axis]


class SplitReduction(NamedTuple):
    parts: list[tuple[Kernel, Axis]]  # the whole chunks and the rest, each with its piece of the split axis
    total: Kernel
    partials: list[Buffer]  # without strides yet
    axes: tuple[Axis, ...]  # of their dimensions: the outer axes, the chunks, then the free axes


def split_reduction(kernel: Kernel, chunking: Chunking) -> SplitReduction:
    chunks = Axis(ceil_div(chunking.axis.extent, chunking.length))
    axes = (*chunking.outer, chunks, *kernel.free)
    shape, indices = extents(axes), tuple(map(Index.of, axes))
    partials = {r: Access(Buffer(shape, r.dtype), indices) for r in kernel.reductions}
    stores = (*kernel.inner_stores, *(Store(access, reduction) for reduction, access in partials.items()))

    def part(first: int, count: int, length: int) -> tuple[Kernel, Axis]:
        chunk, step = Axis(count), Axis(length)
        number = Index.sum([(Index.of(chunk), 1)], first)
        position = Index.sum([(number, chunking.length), (Index.of(step), 1)])
        free, reduced = (*chunking.outer, chunk, *kernel.free), (step, *chunking.inner)
        loops = replace(kernel, free=free, reduced=reduced, stores=stores)
        own = loops.rewritten({chunks: number, chunking.axis: position})
        if not own.reduced:  # a single term was left over
            terms = {reduction: reduction.args[0] for reduction in own.reductions}
            own = replace(own.rewritten(exprs=terms), contraction=False)
        return own, step

    whole, rest = divmod(chunking.axis.extent, chunking.length)
    parts = [part(0, whole, chunking.length), *([part(whole, 1, rest)] if rest else [])]
    over = (*chunking.outer, chunks)
    totals = {r: expression(r.op, (load(at),), r.dtype, frozenset(over)) for r, at in partials.items()}
    total = replace(kernel, stores=tuple(kernel.outer_stores), contraction=False).rewritten(exprs=totals)
    return SplitReduction(parts, replace(total, reduced=over), [at.buffer for at in partials.values()], axes)
