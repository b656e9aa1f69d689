"""Keeps of a kernel's share only what its code depends on, so that identical layers share one function."""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from schuss.compiler.cpu.schedule.partition import PartitionedKernel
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
    Store,
    expression,
)
from schuss.ir.primitives import INT64, DType


class CanonicalKernel(NamedTuple):
    """Its function takes the share's starts, a pointer for each buffer, and the rest of a `Frame`.

    Its loops are in the order of their strides, and its accesses are flat.
    """

    free: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    stores: tuple[Store, ...]
    contraction: bool
    vector: Axis | None
    serial: tuple[Axis, ...]
    starts: int
    pointers: int
    rows: tuple[tuple[Buffer, int], ...]  # the length of each buffer's rows, if their padding may be written
    # These two set the order of a sum, so they follow from the whole kernel, and are the same for any share.
    lanes: int
    accumulators: int

    @property
    def kernel(self) -> Kernel:
        return Kernel(self.free, self.reduced, self.stores, self.contraction)


class KernelCall(NamedTuple):
    canonical: CanonicalKernel
    pointers: list[tuple[Buffer, int]]  # each is so many elements into a buffer


class Canonicaliser:
    """Names axes and buffers by their order of appearance, which makes equal kernels the same objects."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._axis = cache(lambda number, extent: Axis(extent))
        self._buffer = cache(_pointer_parameter)

    def call(self, member: PartitionedKernel, extents: tuple[int, ...]) -> KernelCall:
        """For a share with these `extents` along the split axes."""
        whole, target = member.kernel, self._target
        free, reduced = tuple(by_stride(whole, whole.free, member.vector)), whole.reduced
        own = {split.axis: extent for split, extent in zip(member.splits, extents, strict=True)}
        axes = {axis: self._axis(n, own.get(axis, axis.extent)) for n, axis in enumerate(free + reduced)}
        indices = {old: Index.of(new) for old, new in axes.items()}
        for number, axis in enumerate(own):
            start = Indirect(expression(PARAMETER, (), INT64, number), axis.extent)
            indices[axis] = Index.sum([(indices[axis], 1), (Index.of(start), 1)])

        parameters: dict[tuple[Buffer, int], Buffer] = {}

        def flat(access: Access) -> Access:
            buffer, (terms, offset) = access.buffer, address(access)
            fresh = self._buffer(len(parameters), buffer.dtype, buffer.size, buffer.padded)
            return Access(parameters.setdefault((buffer, offset), fresh), (Index(terms),), flat=True)

        kernel = replace(whole, free=free).rewritten(indices, flat)
        stores = zip(whole.stores, kernel.stores, strict=True)
        vector = axes[member.vector] if member.vector and axes[member.vector].extent > 1 else None
        canonical = CanonicalKernel(
            kernel.free,
            kernel.reduced,
            kernel.stores,
            kernel.contraction,
            vector,
            serial=tuple(axes[axis] for axis in write_conflict(whole, member.vector).serial),
            starts=len(own),
            pointers=len(parameters),
            rows=tuple((new.access.buffer, _padded_row(old.access, target)) for old, new in stores),
            lanes=lanes_of(whole if vector in kernel.reduced else kernel, vector, target),
            accumulators=_accumulators(member, target),
        )
        return KernelCall(canonical, list(parameters))


def _pointer_parameter(slot: int, dtype: DType, size: int, padded: bool) -> Buffer:
    return Buffer((size,), dtype, slot, (1,), padded, size=size)


def _padded_row(access: Access, target: Target) -> int:
    buffer, dimension = access.buffer, access.buffer.innermost
    if not buffer.padded or dimension is None or buffer.strides is None:
        return 0
    index, length = access.indices[dimension], buffer.shape[dimension]
    pitches = [stride for stride, n in zip(buffer.strides, buffer.shape, strict=True) if n > 1 and stride > 1]
    whole = len(index.terms) == 1 and not index.indirects and index.bounds == (0, length - 1)
    return length if whole and all(pitch >= round_up(length, target.lanes) for pitch in pitches) else 0


def _accumulators(member: PartitionedKernel, target: Target) -> int:
    """Few results are each summed in several parts, so that no addition waits for the one before."""
    kernel, costs = member.kernel, target.costs
    results = math.prod(ceil_div(a.extent, target.lanes if a is member.vector else 1) for a in kernel.free)
    return min(
        costs.max_accumulators, max(1, costs.busy_accumulators // (results * max(1, len(kernel.reductions))))
    )
