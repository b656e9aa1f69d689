"""How a kernel's points are dealt to blocks, threads and registers.

With threads (8, 32) and tiles (1, 4), `for i<64 reduce k<512` takes 8 blocks of 8 rows. The 32 reduction
threads of a row each load 4 terms on each of 4 trips, and then add their sums through shared memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from schuss.compiler.cost_model import SHARED_COSTS
from schuss.compiler.cuda.cost_model import CudaCostModel
from schuss.compiler.cuda.target import BLOCK, VECTOR_BYTES, WARP
from schuss.compiler.intmath import ceil_div
from schuss.compiler.loopir.kernel import LOAD, Access, Axis, Expr, Kernel, extents, walk
from schuss.ir.primitives import Shape


class AccessPattern(NamedTuple):
    """An access, by what its speed depends on."""

    strides: Shape
    itemsize: int
    grain: int  # its indirect and loop indices move it by multiples of this
    stored: bool

    @staticmethod
    def of(access: Access, axes: tuple[Axis, ...], costs: CudaCostModel, stored: bool) -> "AccessPattern":
        index, far = access.indices[0], costs.indirect_distance
        strides = (
            abs(index.factor(axis)) + sum(far * abs(f) for expr, f in index.indirects if axis in expr.axes)
            for axis in axes
        )
        grain = math.gcd(*(factor for term, factor in index.terms if not isinstance(term, Axis)))
        return AccessPattern(tuple(strides), access.buffer.dtype.itemsize, grain, stored)


class LoopBody(NamedTuple):
    patterns: tuple[AccessPattern, ...]
    operations: int  # for each point
    waits: int  # the longest run of loads that each need the one before


class KernelSignature(NamedTuple):
    """A kernel, by what its speed depends on. Its axes are numbered, the free ones first."""

    extents: Shape
    free: int
    inner: LoopBody
    outer: LoopBody
    result_bytes: int  # of all its reductions, for one point
    costs: CudaCostModel

    @staticmethod
    def of(kernel: Kernel, costs: CudaCostModel) -> "KernelSignature":
        axes = kernel.free + kernel.reduced

        def body(exprs: list[Expr], stores: list[Access]) -> LoopBody:
            loads = [expr.payload for expr in exprs if expr.op is LOAD]
            patterns = [AccessPattern.of(access, axes, costs, stored=False) for access in loads]
            patterns += [AccessPattern.of(access, axes, costs, stored=True) for access in stores]
            operations = sum(SHARED_COSTS.of(expr.op) for expr in exprs if expr.args and expr.op is not LOAD)
            return LoopBody(tuple(patterns), operations, max(map(_waits, loads), default=0))

        terms = [reduction.args[0] for reduction in kernel.reductions]
        inner = walk(terms + [store.value for store in kernel.inner_stores])
        roots = [expr for store in kernel.outer_stores for expr in (*store.access.indirects, store.value)]
        outer = [expr for expr in walk(roots, kernel.reductions) if expr not in kernel.reductions]
        loop = body(inner, [store.access for store in kernel.inner_stores])
        loop = loop._replace(operations=1 if kernel.contraction else loop.operations + len(terms))
        epilogue = body(outer, [store.access for store in kernel.outer_stores])
        size = result_bytes(kernel.reductions)
        return KernelSignature(extents(axes), len(kernel.free), loop, epilogue, size, costs)


def result_bytes(reductions: list[Expr]) -> int:
    """What their results for one point take in shared memory."""
    return sum(max(4, reduction.dtype.itemsize) for reduction in reductions)


def _waits(access: Access) -> int:
    return 1 + max((_waits(expr.payload) for expr in walk(access.indirects) if expr.op is LOAD), default=0)


@dataclass(frozen=True)
class Mapping:
    """Along each axis a block has `threads`, and each thread a `tile` of adjacent points.

    What that span leaves of a free axis goes to other blocks, and of a reduced axis to a loop. A block's
    threads then combine their partial results in shared memory, and run the epilogue in memory's order.
    """

    signature: KernelSignature
    threads: Shape  # along a reduced axis, a power of two
    tiles: Shape  # along a reduced axis, a divisor of its extent
    reduction_first: bool  # neighbouring threads differ along the reduced axes, not the free ones

    @cached_property
    def spans(self) -> Shape:
        return tuple(threads * tile for threads, tile in zip(self.threads, self.tiles, strict=True))

    @cached_property
    def counts(self) -> Shape:
        """How many spans cover each axis."""
        return tuple(map(ceil_div, self.signature.extents, self.spans))

    @property
    def blocks(self) -> int:
        return math.prod(self.counts[: self.signature.free])

    @property
    def points(self) -> int:
        """How many results a block stores."""
        return math.prod(self.spans[: self.signature.free])

    @property
    def output_threads(self) -> int:
        """How many threads work on different points."""
        return math.prod(self.threads[: self.signature.free])

    @property
    def reduction_threads(self) -> int:
        """How many threads work on the same points."""
        return math.prod(self.threads[self.signature.free :])

    @property
    def accumulators(self) -> int:
        """How many points a thread works on."""
        return math.prod(self.tiles[: self.signature.free])

    @property
    def sums(self) -> int:
        """How many results of each reduction a thread holds in registers."""
        return self.accumulators

    @property
    def warps(self) -> int:
        return ceil_div(math.prod(self.threads), WARP)

    @property
    def lanes(self) -> Shape:
        """How many of the first warp's threads lie along each axis."""
        free, axes = self.signature.free, range(len(self.threads))
        order = axes[::-1] if self.reduction_first else [*axes[:free][::-1], *axes[free:][::-1]]
        return first_warp(self.threads, order)

    @property
    def operations(self) -> int:
        """A thread's arithmetic in one trip."""
        return math.prod(self.tiles) * self.signature.inner.operations

    @property
    def trips(self) -> int:
        """The trip count of the main loop, over the reduced axes."""
        return math.prod(self.counts[self.signature.free :])

    @property
    def uses_shared(self) -> bool:
        return bool(self.signature.result_bytes) and self.reduction_threads * self.accumulators > 1

    @property
    def partials(self) -> int:
        """How many partial results are left for the epilogue's thread to add up."""
        most = self.signature.costs.max_partials
        return self.reduction_threads if self.reduction_threads <= most else most // 2

    @property
    def pitch(self) -> int:
        """Between a thread's registers in shared memory, such that neighbouring points are in other banks."""
        slots = self.reduction_threads * (self.output_threads | 1)
        last_tile = self.tiles[self.signature.free - 1] if self.signature.free else 1
        return slots + (WARP // last_tile - slots) % WARP

    @property
    def slots(self) -> int:
        """That each reduction has in shared memory: an even number, so that the next starts on 8 bytes."""
        return self.accumulators * (self.pitch + self.pitch % 2)

    @property
    def shared_bytes(self) -> int:
        return self.uses_shared * self.slots * self.signature.result_bytes

    @cached_property
    def loaded(self) -> int:
        """How many values a thread loads in one trip."""
        return sum(math.prod(cover(s.strides, self.tiles, 1)) for s in self.signature.inner.patterns)

    @property
    def unroll(self) -> int:
        """How many trips the main loop's body holds. Their loads are all in flight at once."""
        costs = self.signature.costs
        limits = costs.max_loads // max(1, self.loaded), costs.max_operations // max(1, self.operations)
        return balanced(self.trips, max(1, min(costs.max_unroll, *limits)))

    @property
    def epilogue_trips(self) -> int:
        """In each of which every thread stores one result."""
        return ceil_div(self.points, BLOCK)

    @property
    def epilogue_unroll(self) -> int:
        costs, (patterns, operations, _) = self.signature.costs, self.signature.outer
        by_accesses = costs.max_epilogue_accesses // len(patterns)
        by_operations = costs.max_epilogue_operations // (operations + self.partials)
        most = min(costs.max_epilogue_unroll, by_accesses, by_operations)
        return balanced(self.epilogue_trips, max(1, most))

    def __str__(self) -> str:
        return f"{self.blocks} blocks, threads {self.threads}, tiles {self.tiles}"

    def width(self, pattern: AccessPattern) -> int:
        """How many elements a thread can take in one aligned load of the inner loop."""
        runs = any(stride == 1 < tile for stride, tile in zip(pattern.strides, self.tiles, strict=True))
        if pattern.stored or pattern.itemsize < 4 or not runs:
            return 1
        width = math.gcd(VECTOR_BYTES // pattern.itemsize, pattern.grain)
        for stride, extent, tile in zip(pattern.strides, self.signature.extents, self.tiles, strict=True):
            if extent > tile:  # the last span is moved back to end with the axis
                width = math.gcd(width, stride * tile, stride * extent)
        return width


def first_warp(counts: Shape, fastest_first: Sequence[int], left: int = WARP) -> Shape:
    """The box that the first `left` threads of a grid cover."""
    lanes = [1] * len(counts)
    for axis in fastest_first:
        lanes[axis] = min(counts[axis], left)
        left = ceil_div(left, lanes[axis])
    return tuple(lanes)


def balanced(total: int, most: int) -> int:
    """The least size of part that needs no more parts than `most` does."""
    return ceil_div(total, ceil_div(total, most))


@lru_cache(maxsize=1 << 14)
def cover(strides: Shape, counts: Shape, gap: int, run: int = 1) -> tuple[int, int]:
    """The elements that a box of points touches, as a number of runs and their length.

    Runs start `run` long, and merge where they start within `gap` of each other.
    """
    runs, last = 1, (0, 1)
    for stride, count in sorted(zip(strides, counts, strict=True)):
        if count == 1:
            continue
        if stride <= run or (runs == 1 and stride <= gap):
            run += stride * (count - 1)
        elif stride < last[0] * last[1]:  # windows that overlap
            longer = last[1] + stride // last[0] * (count - 1)
            runs, last = runs // last[1] * longer, (last[0], longer)
        else:
            runs, last = runs * count, (stride, count)
    return runs, run
