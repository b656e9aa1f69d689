"""What a kernel's addresses imply for its loops."""

import math
from typing import NamedTuple

from schuss.compiler.loopir.kernel import LOAD, Access, Axis, Index, Kernel


class WriteConflict(NamedTuple):
    """The axes along which several points write one element, as in a scatter. Threads may not split them."""

    serial: list[Axis]  # must run in order, one point at a time
    sliding: list[Axis]  # within the serial loops, these no longer conflict


def address(access: Access) -> Index:
    """In elements from the start of the buffer."""
    assert access.buffer.strides is not None
    if access.flat:
        return access.indices[0]
    return Index.sum(zip(access.indices, access.buffer.strides, strict=True))


def by_stride(kernel: Kernel, axes: tuple[Axis, ...], vector: Axis | None) -> list[Axis]:
    """Outermost first: the axes that move furthest through the most memory, and `vector` last."""

    def jump(index: Index, axis: Axis) -> int:
        looked_up = index.bounds[1] if axis in index.axes else 0
        return abs(index.factor(axis)) or looked_up

    def reach(axis: Axis) -> float:
        return -1 if axis is vector else sum(jump(index, axis) * elements for index, elements in weighted)

    weighted = [(address(access), access.elements) for access in kernel.accesses]
    return sorted(axes, key=reach, reverse=True)


def operands(kernel: Kernel, vector: Axis | None) -> tuple[Access, Access] | None:
    """A contraction's broadcast operand and its vector operand, if `vector` runs along only one."""
    factors = kernel.reductions[0].args[0].args if kernel.contraction else ()
    if [factor.op for factor in factors] != [LOAD, LOAD] or vector not in kernel.free:
        return None
    scalars, vectors = sorted(factors, key=lambda factor: vector in factor.axes)
    return (scalars.payload, vectors.payload) if vector in vectors.axes - scalars.axes else None


def write_conflict(kernel: Kernel, vector: Axis | None) -> WriteConflict:
    pair = operands(kernel, vector)

    def worth_tiling(axis: Axis) -> tuple[bool, bool, int]:
        return axis is vector, pair is not None and axis not in pair[1].axes, axis.extent

    serial: set[Axis] = set()
    sliding: set[Axis] = set()
    for store in kernel.outer_stores:
        serial |= set(kernel.free) - store.access.axes
        serial.update(*(indirect.axes for indirect in store.access.indirects))
        for index in store.access.indices:
            axes = sorted((term for term, _ in index.terms if isinstance(term, Axis)), key=worth_tiling)
            least, greatest = index.bounds
            crowded = math.prod(axis.extent for axis in axes) > greatest - least + 1
            if len(axes) > 1 and (store.combine or crowded):
                serial.update(axes[:-1])
                sliding.add(axes[-1])
    return WriteConflict(*([a for a in kernel.free if a in axes] for axes in (serial, sliding - serial)))
