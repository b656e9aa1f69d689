"""Packs the operands of large float32 contractions as bfloat16, two neighbours to a 32-bit word.

    y[i, j] = Σ_{k<64} a[i, k] b[k, j]    →    A[i, k] = pair(a[i, 2k], a[i, 2k + 1]), and B likewise
                                               y[i, j] = Σ_{k<32} dot(A[i, k], B[k, j])

The result is an ordinary contraction of 32-bit elements, so later passes need no case for it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div
from schuss.compiler.loopir.dependences import writes
from schuss.compiler.loopir.kernel import (
    LOAD,
    Access,
    Axis,
    Buffer,
    Index,
    Kernel,
    LoopIndex,
    Store,
    expression,
    load,
)
from schuss.compiler.loopir.loops import insert_before
from schuss.compiler.loopir.view_indexing import Indices
from schuss.compiler.lowering.invariants import Invariance
from schuss.compiler.lowering.lower import build_kernel
from schuss.compiler.passes.builders import replaced
from schuss.ir import primitives as p
from schuss.ir.primitives import OpKind, Primitive, Shape

PAIRS = np.dtype(np.uint32)

# Rounds two float32, and puts the first in the low half of a word.
PAIR = Primitive("pair", OpKind.ELEMENTWISE, NotImplemented, NotImplemented)
# Of two pairs, low times low plus high times high, in float32. Its payload says whether this is for x86.
DOT = Primitive("dot", OpKind.ELEMENTWISE, NotImplemented, NotImplemented)


class _Footprint(NamedTuple):
    """The part of a buffer that a contraction reads, to be paired along `dimension`."""

    buffer: Buffer
    starts: Shape
    shape: Shape
    dimension: int


def pack_bfloat16(kernels: list[Kernel], target: Target) -> list[Kernel]:
    """Each footprint is converted once, just before the first contraction that reads it, or its loop."""
    result: list[Kernel] = []
    converted: dict[Buffer, dict[tuple[_Footprint, LoopIndex | None], Buffer]] = {}
    invariance = Invariance(kernels)

    def packed(access: Access, footprint: _Footprint, axis: Axis, half: Axis) -> Access:
        known, key = converted.setdefault(footprint.buffer, {}), (footprint, kernel.loop)
        if key not in known:
            length = ceil_div(footprint.shape[footprint.dimension], 2)
            known[key] = Buffer(replaced(footprint.shape, footprint.dimension, length), PAIRS)
            if loop := invariance.outermost(footprint.buffer, kernel):
                insert_before(loop, result, _conversions(footprint, known[key]))
            else:
                result.extend(replace(each, loop=kernel.loop) for each in _conversions(footprint, known[key]))
        return Access(known[key], _in_pairs(access, footprint, axis, half))

    for kernel in kernels:
        if choice := _best_packing(kernel, target):
            axis, footprints = choice
            (total,), half = kernel.reductions, Axis(ceil_div(axis.extent, 2))
            factors = zip(total.args[0].args, footprints, strict=True)
            operands = tuple(load(packed(factor.payload, own, axis, half)) for factor, own in factors)
            term = expression(DOT, operands, total.dtype, target.x86)
            kernel = kernel.rewritten(exprs={total: expression(p.SUM, (term,), total.dtype, total.payload)})
            kernel = kernel.rewritten({axis: Index.of(half)})
        result.append(kernel)
        for buffer in writes(kernel):
            converted.pop(buffer, None)
    return result


def _best_packing(kernel: Kernel, target: Target) -> tuple[Axis, list[_Footprint]] | None:
    """The reduced axis that saves most, if any saves more than converting costs."""
    factors = kernel.reductions[0].args[0].args if kernel.contraction else ()
    if [(factor.op, factor.dtype) for factor in factors] != [(LOAD, np.dtype(np.float32))] * 2:
        return None
    if math.prod(axis.extent for axis in kernel.reduced) < target.costs.bf16_min_sum:
        return None
    best, most = None, target.costs.bf16_start
    for axis in kernel.reduced:
        footprints = [footprint for factor in factors if (footprint := _footprint(factor.payload, axis))]
        saved = kernel.points // axis.extent * (axis.extent // 2)
        gain = saved - target.costs.bf16_element * sum(math.prod(footprint.shape) for footprint in footprints)
        if len(footprints) == 2 and axis.extent > 2 and gain > most:
            best, most = (axis, footprints), gain
    return best


def _footprint(access: Access, axis: Axis) -> _Footprint | None:
    """None unless `axis` steps through neighbours along one dimension, and never starts within a pair."""
    dimensions = [dimension for dimension, index in enumerate(access.indices) if index.factor(axis)]
    if len(dimensions) != 1 or access.indirects:
        return None
    index = access.indices[dimensions[0]]
    others = [factor for term, factor in index.terms if term is not axis]
    if index.factor(axis) != 1 or any(factor % 2 or axis.extent % 2 for factor in others):
        return None
    bounds = [index.bounds for index in access.indices]
    starts, shape = zip(*((least, greatest - least + 1) for least, greatest in bounds), strict=True)
    return _Footprint(access.buffer, starts, shape, dimensions[0])


def _in_pairs(access: Access, footprint: _Footprint, axis: Axis, half: Axis) -> Indices:
    indices = [Index.sum([(i, 1)], -start) for i, start in zip(access.indices, footprint.starts, strict=True)]
    terms, constant = indices[footprint.dimension]
    halved = [(Index.of(half), 1) if term is axis else (Index.of(term), f // 2) for term, f in terms]
    indices[footprint.dimension] = Index.sum(halved, constant // 2)
    return tuple(indices)


def _conversions(footprint: _Footprint, pairs: Buffer) -> Iterator[Kernel]:
    """The kernels that fill `pairs`. An odd length ends in a pair whose second half is zero."""
    whole, odd = divmod(footprint.shape[footprint.dimension], 2)
    zero = expression(p.CONSTANT, (), footprint.buffer.dtype, 0)

    def element(at: Indices, half: int) -> Access:
        at = replaced(at, footprint.dimension, Index.sum([(at[footprint.dimension], 2)], half))
        indices = (Index.sum([(index, 1)], start) for index, start in zip(at, footprint.starts, strict=True))
        return Access(footprint.buffer, tuple(indices))

    def full(at: Indices, _: Indices) -> Store:
        return Store(Access(pairs, at), expression(PAIR, (load(element(at, 0)), load(element(at, 1))), PAIRS))

    def last(at: Indices, _: Indices) -> Store:
        at = replaced(at, footprint.dimension, Index((), whole))
        return Store(Access(pairs, at), expression(PAIR, (load(element(at, 0)), zero), PAIRS))

    yield build_kernel(replaced(footprint.shape, footprint.dimension, whole), (), full)
    if odd:
        yield build_kernel(replaced(footprint.shape, footprint.dimension, 1), (), last)
