"""Chooses the axis along which each kernel runs its vectors, and the dimension that each buffer keeps
innermost. Batch-last, channels-last and transposed weights are all outcomes of this one choice.
"""

import math
from typing import NamedTuple

from schuss.compiler.cpu.labelling import Option, Wish, solve
from schuss.compiler.cpu.target import Target
from schuss.compiler.cpu.tiles import K, best_tile, inner_exprs, operands, round_up
from schuss.compiler.kernel import LOAD, Access, Axis, Buffer, Index, Kernel
from schuss.ir.storage import CACHE_LINE

# Cycles for each element that is not where its kernel wants it.
_TRANSPOSED = 0.4
_GATHERED = 1.2
_SCATTERED = 1.8
_STRIDED_SCALARS = 0.1

_CONFLICTING_STRIDE = 512  # bytes: rows a multiple of this apart crowd into a few of the cache's sets


class Vectorised(NamedTuple):
    kernel: Kernel
    vector: Axis | None


def lay_out(kernels: list[Kernel], target: Target) -> list[Vectorised]:
    """Also gives strides to every buffer that has none."""
    vectors, innermost = solve([_options(kernel, target) for kernel in kernels])
    for kernel in kernels:
        for buffer, _ in kernel.accesses:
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
        if buffer.shape[dimension] > 1 and size * buffer.dtype.itemsize % _CONFLICTING_STRIDE == 0:
            size += CACHE_LINE // buffer.dtype.itemsize
        strides[dimension] = size
        size *= buffer.shape[dimension]
    buffer.strides, buffer.size, buffer.padded = tuple(strides), size, True


def address(access: Access) -> Index:
    """In elements from the start of the buffer."""
    assert access.buffer.strides is not None
    return Index.sum(zip(access.indices, access.buffer.strides, strict=True))


def by_stride(kernel: Kernel, axes: tuple[Axis, ...], vector: Axis | None) -> list[Axis]:
    """Outermost first: the axes that move furthest through the most memory, and `vector` last."""
    weighted = [(address(access), access.elements) for access in kernel.accesses]

    def reach(axis: Axis) -> float:
        jumps = [
            (abs(index.factor(axis)) or index.bounds[1] * (axis in index.axes)) * n for index, n in weighted
        ]
        return -1 if axis is vector else sum(jumps)

    return sorted(axes, key=reach, reverse=True)


def overlapping_axes(kernel: Kernel) -> tuple[list[Axis], list[Axis]]:
    """Where several points write one element: the axes that must run in order, and those that then may not be
    shared among threads, but are free to be tiled.
    """
    serial: set[Axis] = set()
    private: set[Axis] = set()
    for store in kernel.outer_stores:
        serial |= set(kernel.free) - store.access.axes
        serial.update(*(lookup.axes for lookup in store.access.lookups))
        for index in store.access.indices:
            least, greatest = index.bounds
            axes = sorted((term for term, _ in index.terms if isinstance(term, Axis)), key=lambda a: a.extent)
            if len(axes) > 1 and (
                store.add or math.prod(axis.extent for axis in axes) > greatest - least + 1
            ):
                serial.update(axes[:-1])
                private.add(axes[-1])
    return [a for a in kernel.free if a in serial], [a for a in kernel.free if a in private - serial]


def _longest(buffer: Buffer) -> int | None:
    longest = max(range(len(buffer.shape)), key=buffer.shape.__getitem__, default=None)
    return longest if math.prod(buffer.shape) > 1 else None


def _options(kernel: Kernel, target: Target) -> list[Option[Axis | None]]:
    serial, _ = overlapping_axes(kernel)
    axes = (
        [] if kernel.checks else [axis for axis in (kernel.reduced + kernel.free)[::-1] if axis not in serial]
    )
    return [
        Option(vector, best_tile(kernel, vector, target, serial).cycles, _wishes(kernel, vector))
        for vector in axes or [None]
    ]


def _wishes(kernel: Kernel, vector: Axis | None) -> list[Wish]:
    pair = operands(kernel, vector)
    inner = {expr.detail for expr in inner_exprs(kernel) if expr.op is LOAD}
    stored = {store.access for store in kernel.stores}
    wishes = []
    for access in kernel.accesses:
        elements = access.elements
        if vector in access.axes:
            if pair and access == pair[1]:
                penalty = math.prod(axis.extent for axis in access.axes) * _TRANSPOSED
            elif access in stored:
                penalty = elements * _SCATTERED
            elif access in inner:
                penalty = kernel.points * _GATHERED
            else:
                penalty = elements * (_GATHERED if kernel.reduced else _TRANSPOSED)
            wishes.append(_contiguous(access, [vector], penalty))
        elif pair and access == pair[0]:
            own = [axis for axis in kernel.free if axis not in pair[1].axes]
            wishes.append(
                _contiguous(
                    access,
                    list(kernel.reduced),
                    elements * _STRIDED_SCALARS
                    + kernel.points
                    * K.get("sp", 0)
                    * (256 <= math.prod(a.extent for a in kernel.reduced) <= 2048),
                )
            )
            wishes.append(_contiguous(access, [*kernel.reduced, *own], elements * _GATHERED))
    return wishes


def _contiguous(access: Access, axes: list[Axis], penalty: float) -> Wish:
    """A wish that `access` steps through adjacent elements along one of `axes`."""
    axes = [axis for axis in axes if not any(axis in lookup.axes for lookup in access.lookups)]
    if access.buffer.strides is not None:
        met = any(address(access).factor(axis) == 1 for axis in axes)
        return Wish(access.buffer, (), 0 if met else penalty)
    dimensions = []
    for axis in axes:
        factors = [index.factor(axis) for index in access.indices]
        if sum(map(abs, factors)) == sum(factors) == 1:
            dimensions.append(factors.index(1))
    return Wish(access.buffer, dimensions, penalty)
