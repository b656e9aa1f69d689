"""Brings fused kernels into the form that the later passes take: flat addresses and few, ordered axes.

for j<6, i<4: y[i, j] = x[i, j] + 1    becomes    for k<24: y[k] = x[k] + 1
"""

import math
from dataclasses import replace
from itertools import pairwise

from schuss.compiler.cuda.cost_model import CudaCostModel
from schuss.compiler.cuda.target import VECTOR_BYTES
from schuss.compiler.loopir.access import address, by_stride
from schuss.compiler.loopir.dependences import writes
from schuss.compiler.loopir.kernel import Access, Buffer, Expr, Kernel, load
from schuss.compiler.loopir.loops import loops_of
from schuss.compiler.loopir.view_indexing import dense_strides
from schuss.compiler.lowering.coalesce import coalesce


def normalize(kernels: list[Kernel], costs: CudaCostModel) -> list[Kernel]:
    kernels = _without_scalars(kernels, costs.max_inlined_scalar)
    return [canonical(part) for kernel in kernels for part in _split_inner_stores(canonical(kernel))]


def canonical(kernel: Kernel) -> Kernel:
    """The free axes follow the first store, so the batch comes first. Loops are coalesced."""
    kernel = kernel.rewritten(access=_flat)
    stored = kernel.stores[0].access.indices[0]
    free = sorted(kernel.free, key=lambda axis: -(abs(stored.factor(axis)) or math.inf))
    kernel = replace(kernel, free=tuple(free), reduced=tuple(by_stride(kernel, kernel.reduced, None)))
    return coalesce(kernel, pairwise)[0]


def _flat(access: Access) -> Access:
    if access.buffer.strides is None:
        _lay_out(access.buffer)
    return Access(access.buffer, (address(access),), flat=True)


def _lay_out(buffer: Buffer) -> None:
    """In C's order, with all but the shortest rows starting on whole vectors."""
    shape, lanes = list(buffer.shape), VECTOR_BYTES // buffer.dtype.itemsize
    if shape and shape[-1] > 2 * lanes:
        shape[-1] += -shape[-1] % lanes
    buffer.strides, buffer.size = dense_strides(tuple(shape)), math.prod(shape)


def _without_scalars(kernels: list[Kernel], most_exprs: int) -> list[Kernel]:
    """A cheap scalar is computed by those who read it, which is quicker than waiting for it."""
    known: dict[Expr, Expr] = {}
    result, counts = [], {loop.count for kernel in kernels for loop in loops_of(kernel)}
    for kernel in kernels:
        kernel = kernel.rewritten(exprs=known) if any(expr in known for expr in kernel.exprs) else kernel
        if (
            len(kernel.exprs) <= most_exprs
            and _is_steady_scalar(kernel)
            and counts.isdisjoint(writes(kernel))
        ):
            known[load(kernel.stores[0].access)] = kernel.stores[0].value
        else:
            result.append(kernel)
    return result


def _is_steady_scalar(kernel: Kernel) -> bool:
    """Whether it makes one temporary number, whose operands are still the same when its readers run."""
    buffer = kernel.stores[0].access.buffer
    alone = len(kernel.stores) == 1 and not (kernel.free or kernel.reduced or kernel.checks or buffer.shape)
    steady = not any(access.buffer.overwritten for access in kernel.accesses)
    return alone and steady and buffer.slot is None and kernel.loop is None


def _split_inner_stores(kernel: Kernel) -> list[Kernel]:
    """Loop fission: what a sum over rows stores for each row becomes a kernel of its own, in parallel."""
    stores = kernel.inner_stores
    if not stores or any(store.access.buffer.overwritten for store in stores):
        return [kernel]
    index = stores[0].access.indices[0]
    if max(kernel.free + kernel.reduced, key=lambda axis: abs(index.factor(axis))) in kernel.free:
        return [kernel]
    total = replace(kernel, stores=tuple(kernel.outer_stores))
    if kernel.free:  # a lone number is found afresh, so that every block can find it for itself
        reloaded = {store.value: load(store.access) for store in stores if store.value.axes}
        total = total.rewritten(exprs=reloaded)
    axes = kernel.free + kernel.reduced
    return [Kernel(axes, (), tuple(stores), loop=kernel.loop, origins=kernel.origins), total]
