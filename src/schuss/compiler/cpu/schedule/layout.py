"""Chooses each kernel's vector axis, and each buffer's innermost dimension, for the whole program at once.
Batch-last, channels-last and transposed weights are all outcomes of this. For a layer of 3 units:

    h[i<64, j<3] = tanh(Σ_k x[i, k] w[k, j])    →    vectors run along i, and h has the strides (1, 64)
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from schuss.compiler.cpu.schedule.bf16_packing import PAIR
from schuss.compiler.cpu.schedule.min_sum import Candidate, Preference, solve
from schuss.compiler.cpu.schedule.register_tile import best_tile, inner_exprs
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import round_up
from schuss.compiler.loopir.access import address, operands, write_conflict
from schuss.compiler.loopir.kernel import LOAD, Access, Axis, Buffer, Kernel, copies
from schuss.ir.storage import CACHE_LINE


class Vectorised(NamedTuple):
    kernel: Kernel
    vector: Axis | None

    def __str__(self) -> str:
        strides = {access.buffer: access.buffer.strides for access in self.kernel.accesses if access.indices}
        return f"# vector {self.vector}; strides {strides}\n{self.kernel}"


def choose_layouts(kernels: list[Kernel], target: Target) -> list[Vectorised]:
    """Gives each kernel its vector axis, and strides to every buffer that has none."""
    vectors, innermost = solve([list(_candidates(kernel, target)) for kernel in kernels])
    for kernel in kernels:
        for buffer, *_ in kernel.accesses:
            if buffer.strides is None:
                dimension = innermost.get(buffer)
                set_strides(buffer, dimension if isinstance(dimension, int) else _longest(buffer), target)
    return list(map(Vectorised, kernels, vectors))


def set_strides(buffer: Buffer, innermost: int | None, target: Target) -> None:
    order = [dimension for dimension in reversed(range(len(buffer.shape))) if dimension != innermost]
    strides, size = [1] * len(buffer.shape), 1
    if innermost is not None:
        size = round_up(buffer.shape[innermost], target.lanes)
    for dimension in order:
        if buffer.shape[dimension] > 1 and size * buffer.dtype.itemsize % target.costs.aliasing_stride == 0:
            size += CACHE_LINE // buffer.dtype.itemsize
        strides[dimension] = size
        size *= buffer.shape[dimension]
    buffer.strides, buffer.size, buffer.padded = tuple(strides), size, True


def _longest(buffer: Buffer) -> int | None:
    longest = max(range(len(buffer.shape)), key=buffer.shape.__getitem__, default=None)
    return longest if math.prod(buffer.shape) > 1 else None


def _candidates(kernel: Kernel, target: Target) -> Iterator[Candidate[Axis | None]]:
    is_short_check = kernel.checks and kernel.points < target.costs.min_vector_check
    axes = () if is_short_check else (kernel.reduced + kernel.free)[::-1]
    if kernel.segment:
        axes = tuple(axis for axis in reversed(kernel.free) if axis not in kernel.segment_axes)
    serial: dict[Axis | None, list[Axis]] = {axis: write_conflict(kernel, axis).serial for axis in axes}
    vectors = [axis for axis in serial if axis not in serial[axis]]
    for vector in vectors or [None]:
        cycles = best_tile(kernel, vector, target, serial[vector], {}).cycles if len(vectors) > 1 else 0
        yield Candidate(vector, cycles, list(_preferences(kernel, vector, target))).times(kernel.repeats)


def _preferences(kernel: Kernel, vector: Axis | None, target: Target) -> Iterator[Preference]:
    scalars, vectors = operands(kernel, vector) or (None, None)
    inner = {expr.payload for expr in inner_exprs(kernel) if expr.op is LOAD}
    stored, costs = {store.access for store in kernel.stores}, target.costs
    for access in kernel.accesses:
        if _needs_thin_strips(access.buffer, target):
            yield Preference(
                access.buffer, range(1, len(access.indices)), access.elements * costs.thick_strip
            )
        if access == scalars and vectors:
            near = [*kernel.reduced, *(axis for axis in kernel.free if axis not in vectors.axes)]
            yield _contiguous(access, kernel.reduced, access.elements * costs.across_rows)
            yield _contiguous(access, near, kernel.points / target.lanes * costs.line_each)
        elif vector in access.axes and access not in stored and kernel.stores[0].value.op is PAIR:
            step = max(index.factor(vector) for index in access.indices)
            yield _contiguous(access, [vector], access.elements * costs.gathered, step)
        elif vector in access.axes and kernel.unrolled:
            step = max(abs(index.factor(vector)) for index in access.indices)
            price = costs.scattered if access in stored else costs.gathered
            if step > 1:
                yield Preference(access.buffer, (), access.elements * costs.interleaved)
            yield _contiguous(
                access, [vector], access.elements * price, step if _has_tiles(access, vector) else 1
            )
        elif vector in access.axes:
            if access == vectors:
                penalty = math.prod(axis.extent for axis in access.axes) * costs.transposed
            elif access in stored:
                penalty = access.elements * (
                    costs.scattered_far if _is_far(access, vector, target) else costs.scattered
                )
            elif access in inner:
                penalty = kernel.points * costs.gathered
            else:
                penalty = access.elements * (costs.gathered if kernel.reduced else costs.transposed)
            yield _contiguous(access, [vector], penalty)


def _has_tiles(access: Access, vector: Axis | None) -> bool:
    """Whether an unrolled axis shares the vector's dimension, so that shuffles can take the lanes apart."""
    return any(index.factor(vector) and copies(index.axes) > 1 for index in access.indices)


def _needs_thin_strips(buffer: Buffer, target: Target) -> bool:
    """Whether vectors along its first dimension, as a rule the batch, make one strip overflow the cache."""
    if buffer.slot is not None or len(buffer.shape) <= 2:
        return False
    return (
        math.prod(buffer.shape[1:]) * target.vector_bytes * target.costs.thick_strips_in_l2 >= target.l2_bytes
    )


def _is_far(access: Access, vector: Axis | None, target: Target) -> bool:
    """Whether each lane is known to have a line of its own, in an array that the cache does not hold."""
    if access.buffer.strides is None or access.bytes <= target.l2_bytes:
        return False
    return abs(address(access).factor(vector)) * access.buffer.dtype.itemsize >= CACHE_LINE


def _contiguous(access: Access, axes: Sequence[Axis], penalty: float, step: int = 1) -> Preference:
    """A preference that `access` takes every element, or every `step`th, along one of `axes`."""
    for indirect in access.indirects:
        axes = [axis for axis in axes if axis not in indirect.axes]
    if access.buffer.strides is not None:
        met = any(abs(address(access).factor(axis)) == step for axis in axes)
        return Preference(access.buffer, (), 0 if met else penalty)
    dimensions = []
    for axis in axes:
        factors = [abs(index.factor(axis)) for index in access.indices]
        if sum(factors) == step and step in factors:
            dimensions.append(factors.index(step))
    return Preference(access.buffer, dimensions, penalty)
