"""Puts kernels in a canonical form, so that identical layers call one function.

b = a @ v;  c = b @ w    →    f(p, q, r): r = p @ q;  f(a, v, b);  f(b, w, c)
"""

import math
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

from schuss.compiler.cpu.schedule.loop_nest import CanonicalKernel
from schuss.compiler.cpu.schedule.partition import Members, PartitionedKernel
from schuss.compiler.cpu.schedule.register_tile import lanes_of
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div, round_up
from schuss.compiler.loopir.access import address, by_stride, write_conflict
from schuss.compiler.loopir.kernel import (
    PARAMETER,
    Access,
    Axis,
    Buffer,
    Index,
    Indirect,
    Kernel,
    LoopIndex,
    Term,
    expression,
)
from schuss.compiler.loopir.loops import loops_of
from schuss.ir.primitives import INT64, DType


class KernelCall(NamedTuple):
    canonical: CanonicalKernel
    extents: tuple[int, ...]  # of the partitions that it serves, along the split axes
    pointers: list[tuple[Buffer, int]]  # each is so many elements into a buffer


Calls = dict[Kernel, list[KernelCall]]  # several, where the last partition along an axis is shorter


def deduplicate(members: Members, target: Target) -> tuple[Calls, list[CanonicalKernel]]:
    """Axes and buffers are named by their order of appearance, which makes equal kernels the same objects."""
    nth_axis, nth_buffer = cache(lambda number, extent: Axis(extent)), cache(_pointer_parameter)

    def call(member: PartitionedKernel, extents: tuple[int, ...]) -> KernelCall:
        whole = member.kernel
        free, reduced = tuple(by_stride(whole, whole.free, member.vector)), whole.reduced
        own = {split.axis: extent for split, extent in zip(member.splits, extents, strict=True)}
        axes = {axis: nth_axis(n, own.get(axis, axis.extent)) for n, axis in enumerate(free + reduced)}
        indices: dict[Term, Index] = {old: Index.of(new) for old, new in axes.items()}
        starts: list[Axis | LoopIndex] = [*own, *loops_of(whole)]
        for number, term in enumerate(starts):
            start = Indirect(expression(PARAMETER, (), INT64, number), term.extent)
            indices[term] = Index.sum([(indices.get(term, Index()), 1), (Index.of(start), 1)])

        parameters: dict[tuple[Buffer, int], Buffer] = {}

        def flat(access: Access) -> Access:
            buffer, (terms, offset) = access.buffer, address(access)
            fresh = nth_buffer(len(parameters), buffer.dtype, buffer.size, buffer.padded)
            return Access(parameters.setdefault((buffer, offset), fresh), (Index(terms),), flat=True)

        kernel = (whole if free == whole.free else replace(whole, free=free)).rewritten(indices, flat)
        stores = zip(whole.stores, kernel.stores, strict=True)
        vector = axes[member.vector] if member.vector and axes[member.vector].extent > 1 else None
        serial = [axes[axis] for axis in write_conflict(whole, member.vector).serial]
        canonical = CanonicalKernel(
            kernel.free,
            kernel.reduced,
            kernel.stores,
            kernel.contraction,
            vector,
            serial=tuple(axis for axis in serial if axis.extent > 1),  # a partition may be a single row
            starts=len(starts),
            pointers=len(parameters),
            rows=tuple((new.access.buffer, _padded_row(old.access, target)) for old, new in stores),
            lanes=lanes_of(whole if vector in kernel.reduced else kernel, vector, target),
            accumulators=_accumulators(member, target),
            moving=tuple(
                (flat(access).buffer, distance)
                for access in whole.accesses
                if (distance := _distance_to_next_step(access, whole.loop, target))
            ),
        )
        return KernelCall(canonical, extents, list(parameters))

    calls: Calls = {member.kernel: [] for member in members}
    for member in (member for member in members if not member.kernel.all_reduce):
        extents = (dict.fromkeys((size, axis.extent % size or size)) for axis, size in member.splits)
        calls[member.kernel] = [call(member, own) for own in product(*extents)]
    return calls, list(dict.fromkeys(each.canonical for own in calls.values() for each in own))


def _pointer_parameter(slot: int, dtype: DType, size: int, padded: bool) -> Buffer:
    return Buffer((size,), dtype, slot, (1,), padded, size=size)


def _distance_to_next_step(access: Access, loop: LoopIndex | None, target: Target) -> int:
    """In bytes, if the next step's row is worth prefetching: a row is too short for hardware to foresee."""
    itemsize = access.buffer.dtype.itemsize
    if loop is None or access.indirects or access.buffer.size * itemsize < target.costs.min_prefetched_bytes:
        return 0
    fits = access.bytes <= target.l2_bytes // target.costs.strips_in_l2
    return fits * address(access).factor(loop) * itemsize * (-1 if loop.reverse else 1)


def _padded_row(access: Access, target: Target) -> int:
    buffer, dimension = access.buffer, access.buffer.innermost
    if not buffer.padded or dimension is None or buffer.strides is None:
        return 0
    index, length = access.indices[dimension], buffer.shape[dimension]
    pitches = [stride for stride, n in zip(buffer.strides, buffer.shape, strict=True) if n > 1 and stride > 1]
    whole = [type(term) for term, _ in index.terms] == [Axis] and index.bounds == (0, length - 1)
    return length if whole and all(pitch >= round_up(length, target.lanes) for pitch in pitches) else 0


def _accumulators(member: PartitionedKernel, target: Target) -> int:
    """How many each result has: several if results are few, so that no addition waits for the last."""
    kernel, costs = member.kernel, target.costs
    results = math.prod(ceil_div(a.extent, target.lanes if a is member.vector else 1) for a in kernel.free)
    busy = costs.busy_accumulators // (results * max(1, len(kernel.reductions)))
    return min(costs.max_accumulators, max(1, busy))
