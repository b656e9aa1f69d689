"""What a kernel's addresses imply for its loops."""

import math
from typing import NamedTuple

from schuss.compiler.loopir.kernel import LOAD, Access, Axis, Index, Kernel, extents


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

    if len(axes) < 2:
        return list(axes)
    reach = dict.fromkeys(axes, 0)
    for access in kernel.accesses:
        index, elements = address(access), access.elements
        for axis in index.axes.intersection(axes):
            reach[axis] += (abs(index.factor(axis)) or index.bounds[1]) * elements  # or it is looked up
    return sorted(axes, key=lambda axis: -1 if axis is vector else reach[axis], reverse=True)


def operands(kernel: Kernel, vector: Axis | None) -> tuple[Access, Access] | None:
    """A contraction's broadcast operand and its vector operand, if `vector` runs along only one."""
    factors = kernel.reductions[0].args[0].args if kernel.contraction and vector in kernel.free else ()
    if len(factors) != 2:
        return None
    scalars, vectors = factors[::-1] if vector in factors[0].axes else factors
    suited = scalars.op is LOAD and vectors.op is LOAD and vector in vectors.axes - scalars.axes
    return (scalars.payload, vectors.payload) if suited else None


def write_conflict(kernel: Kernel, vector: Axis | None) -> WriteConflict:
    def worth_tiling(axis: Axis) -> tuple[bool, bool, int]:
        pair = operands(kernel, vector)
        return axis is vector, pair is not None and axis not in pair[1].axes, axis.extent

    serial: set[Axis] = set()
    sliding: set[Axis] = set()
    for access, _, combine in kernel.outer_stores:
        serial |= set(kernel.free) - access.axes
        for indirect in access.indirects:
            serial |= indirect.axes
        for index in access.indices:
            if len(index.terms) < 2:
                continue
            axes = [term for term, _ in index.terms if isinstance(term, Axis)]
            least, greatest = index.bounds
            if len(axes) > 1 and (combine or math.prod(extents(axes)) > greatest - least + 1):
                *others, last = sorted(axes, key=worth_tiling)
                serial.update(others)
                sliding.add(last)
    if not serial:
        return WriteConflict([], [])
    return WriteConflict(*([a for a in kernel.free if a in axes] for axes in (serial, sliding - serial)))
