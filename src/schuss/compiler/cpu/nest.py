"""Settles the loops of one thread's share of a kernel: their order, their blocks, and what is packed."""

import math
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import NamedTuple

from schuss.compiler.cpu.chunks import by_stride
from schuss.compiler.cpu.layout import address, overlapping_axes
from schuss.compiler.cpu.partition import Task
from schuss.compiler.cpu.target import Target
from schuss.compiler.cpu.tiles import (
    BUSY_ACCUMULATORS,
    best_tile,
    ceil_div,
    inner_exprs,
    lanes_of,
    operands,
    outer_exprs,
    round_up,
    weight,
)
from schuss.compiler.indexing import dense_strides
from schuss.compiler.kernel import (
    PARAMETER,
    POSITION,
    Access,
    Axis,
    Buffer,
    Index,
    Kernel,
    Lookup,
    Store,
    expression,
    load,
)
from schuss.ir.primitives import INT64

TRANSPOSED_TOGETHER = 4  # elements that one load brings when vectors run across the rows in memory
_L1_BYTES = 32 * 1024
_MOST_UNROLLED = 64  # instructions
_LEAST_PANEL_USES = 6  # tiles that must read a packed panel, to repay packing it
_MOST_ROW_BLOCK_BYTES = 4 << 20


class Level(NamedTuple):
    """A loop that cuts `axis` into nearly equal pieces of at most `most`, in multiples of `unit`."""

    axis: Axis
    most: int
    unit: int = 1


class Packing(NamedTuple):
    """Before level `depth`, `copy` brings a block of one operand into consecutive panels, one for each tile."""

    depth: int
    copy: "Nest"
    panels: Access
    panel_bytes: int
    size: int  # in bytes, of all the panels


@dataclass(frozen=True)
class Nest:
    kernel: Kernel  # every access has one index, its address
    vector: Axis | None
    lanes: int
    levels: list[Level]  # over the free axes, outermost first; within the last is one tile
    unrolled: dict[Axis, int] = field(default_factory=dict)  # the reduced axes, outermost first
    ways: int = 1  # partial results that each reduction keeps, so as not to wait on one
    rows: dict[Buffer, int] = field(default_factory=dict)  # the length of rows whose padding may be written
    packing: Packing | None = None


def plan_nest(task: Task, extents: tuple[int, ...], target: Target) -> Nest:
    """For a share with these `extents` along the split axes. Its starts are the kernel's parameters."""
    kernel, vector = task.kernel, task.vector
    serial, _ = overlapping_axes(kernel)
    # The order of a sum follows from the whole kernel, and so is the same for any share.
    reduced = tuple(by_stride(kernel, kernel.reduced, vector))
    results = math.prod(ceil_div(a.extent, target.lanes if a is vector else 1) for a in kernel.free)
    ways = min(4, max(1, BUSY_ACCUMULATORS // (results * len(kernel.reductions) or 1)))

    kernel = replace(kernel, free=tuple(by_stride(kernel, kernel.free, vector)), reduced=reduced)
    shares = {}
    for number, (split, extent) in enumerate(zip(task.splits, extents, strict=True)):
        start, own = Lookup(expression(PARAMETER, (), INT64, number), split.axis.extent), Axis(extent)
        shares[split.axis] = Index.sum([(Index.of(own), 1), (Index.of(start), 1)])
        vector = vector if vector is not split.axis else own if extent > 1 else None
    kernel = kernel.rewritten(shares, lambda access: Access(access.buffer, (address(access),)))
    kernel, vector = _coalesced(kernel, vector, serial)

    lanes, tile = lanes_of(kernel, vector, target), best_tile(kernel, vector, target, serial).shape
    if not kernel.reduced and (across := _transposed_axis(kernel, vector, serial)):
        tile = {**dict.fromkeys(tile, lanes), across: TRANSPOSED_TOGETHER}
    order = _loop_order(kernel, vector, serial)
    levels = [Level(axis, tile.get(axis, 1), lanes if axis is vector else 1) for axis in order]
    nest = Nest(kernel, vector, lanes, levels, rows=_padded_rows(task.kernel, target))
    if kernel.reduced:
        nest = _unrolled(nest, tile, ways)
    return _blocked(nest, tile, target) if operands(kernel, vector) and not serial else nest


def _coalesced(kernel: Kernel, vector: Axis | None, serial: list[Axis]) -> tuple[Kernel, Axis | None]:
    """Two loops become one where every address runs on from the inner one's end to the outer one's next step."""
    indices = [access.indices[0] for access in kernel.accesses]
    indices += [expr.detail for expr in kernel.exprs if expr.op is POSITION]
    for outer, inner in (*permutations(kernel.free, 2), *permutations(kernel.reduced, 2)):
        if outer is vector or outer in serial or inner in serial:
            continue
        if all(index.factor(outer) == index.factor(inner) * inner.extent for index in indices):
            both = Axis(outer.extent * inner.extent)
            kernel = kernel.rewritten({outer: Index(), inner: Index.of(both)})
            return _coalesced(kernel, both if vector is inner else vector, serial)
    return kernel, vector


def _transposed_axis(kernel: Kernel, vector: Axis | None, serial: list[Axis]) -> Axis | None:
    """An axis along which a load is contiguous, although the vectors run across it."""
    if vector is None or weight(outer_exprs(kernel)) > _MOST_UNROLLED:
        return None
    across = [i for _, (i,) in kernel.loads if vector in i.axes and i.factor(vector) != 1]
    axes = (axis for axis in kernel.free if axis not in serial and axis.extent >= TRANSPOSED_TOGETHER)
    return next((axis for axis in axes if any(index.factor(axis) == 1 for index in across)), None)


def _loop_order(kernel: Kernel, vector: Axis | None, serial: list[Axis]) -> list[Axis]:
    order = list(kernel.free)
    if kernel.product:
        # Stay on one part of the costlier operand while the other passes by.
        factors = kernel.reductions[0].args[0].args
        cheap, costly = sorted(factors, key=lambda f: (vector in f.axes, math.prod(a.extent for a in f.axes)))
        order.sort(key=lambda axis: (axis is vector, axis not in costly.axes, axis not in cheap.axes))
    if serial:
        # Inside all the serial loops no element is written twice, so tiles cannot reorder a sum.
        written = [store.access.indices[0] for store in kernel.stores]
        reach = max(abs(index.factor(axis)) * axis.extent for index in written for axis in serial) or math.inf
        outer = [a for a in order if a is not vector and a not in serial and _private(a, kernel, reach)]
        order = outer + serial + [axis for axis in order if axis not in outer + serial]
    return order


def _private(axis: Axis, kernel: Kernel, reach: float) -> bool:
    return all(abs(store.access.indices[0].factor(axis)) >= reach for store in kernel.stores)


def _padded_rows(kernel: Kernel, target: Target) -> dict[Buffer, int]:
    def row(access: Access) -> int:
        buffer = access.buffer
        dimensions = sorted(
            (s, n, i)
            for s, n, i in zip(buffer.strides or (), buffer.shape, access.indices, strict=True)
            if n > 1
        )
        if not buffer.padded or not dimensions:
            return 0
        (_, length, index), *outer = dimensions
        whole = len(index.terms) == 1 and not index.lookups and index.bounds == (0, length - 1)
        return (
            length if whole and all(stride >= round_up(length, target.lanes) for stride, *_ in outer) else 0
        )

    stored = [store.access for store in kernel.stores]
    return {
        access.buffer: min(row(other) for other in stored if other.buffer is access.buffer)
        for access in stored
    }


def _unrolled(nest: Nest, tile: dict[Axis, int], ways: int) -> Nest:
    def units(axis: Axis, extent: int) -> int:
        return ceil_div(extent, nest.lanes if axis is nest.vector else 1)

    kernel = nest.kernel
    points = math.prod(units(axis, min(most, axis.extent)) for axis, most in tile.items())
    room = max(1, _MOST_UNROLLED // (points * (1 if kernel.product else weight(inner_exprs(kernel)) + 1)))
    length = units(kernel.reduced[-1], kernel.reduced[-1].extent)
    ways = max(1, min(ways, length // 2))
    unrolled = {}
    for axis in reversed(kernel.reduced):
        steps, multiple = units(axis, axis.extent), ways if axis is kernel.reduced[-1] else 1
        choices = range(multiple, max(min(room, 4), multiple) + 1, multiple)
        factor = steps if steps <= room else max(choices, key=lambda n: (steps % n == 0, n))
        unrolled[axis] = factor * (nest.lanes if axis is nest.vector else 1)
        room = max(1, room // steps)
    return replace(nest, unrolled=dict(reversed(unrolled.items())), ways=ways)


def _blocked(nest: Nest, tile: dict[Axis, int], target: Target) -> Nest:
    """Blocks a product for the caches, and packs the operand that it reads as vectors where that pays."""
    kernel, vector = nest.kernel, nest.vector
    pair = operands(kernel, vector)
    assert pair and vector
    (scalars, vectors), width = pair, min(tile[vector], round_up(vector.extent, nest.lanes))
    size, length = vectors.buffer.dtype.itemsize, math.prod(axis.extent for axis in kernel.reduced)
    outer = [level for level in nest.levels[:-1] if level.axis in vectors.axes]
    rows = nest.levels[len(outer) : -1]

    panel_bytes = length * width * size
    block = Level(vector, max(1, target.l2_bytes // 2 // panel_bytes) * width, width)
    row_bytes = length * size * math.prod(level.axis.extent for level in rows[1:])
    if rows and vector.extent > block.most and rows[0].axis.extent * row_bytes > _MOST_ROW_BLOCK_BYTES:
        tiles = max(_LEAST_PANEL_USES * 8, _MOST_ROW_BLOCK_BYTES // (row_bytes * rows[0].most))
        outer.append(Level(rows[0].axis, tiles * rows[0].most, rows[0].most))
    nest = replace(nest, levels=[*outer, block, *rows, nest.levels[-1]])

    index = vectors.indices[0]
    uses = math.prod(ceil_div(level.axis.extent, level.most) for level in rows)
    spread = length * min(abs(index.factor(axis)) for axis in kernel.reduced) * size
    scattered = uses >= _LEAST_PANEL_USES and spread > _L1_BYTES and spread > 1.5 * panel_bytes
    shares_tile = any(level.most > 1 and level.unit == 1 for level in outer)
    if (index.factor(vector) == 1 and not scattered) or shares_tile or vectors.lookups != _invariant(vectors):
        return nest

    strides = dense_strides((*(axis.extent for axis in kernel.reduced), width))
    packed = Index.sum(zip(map(Index.of, (*kernel.reduced, vector)), strides, strict=True))
    panels = Access(Buffer((length * width,), vectors.buffer.dtype, strides=(1,), padded=True), (packed,))
    copy = Kernel((vector, *kernel.reduced), (), (Store(panels, load(vectors)),))
    steps = sorted(kernel.reduced, key=lambda axis: -abs(index.factor(axis)))
    together = TRANSPOSED_TOGETHER if index.factor(vector) != 1 else 1
    levels = [Level(axis, together, together) if axis is steps[-1] else Level(axis, 1) for axis in steps]
    copier = Nest(copy, vector, nest.lanes, [nest.levels[-1], *levels], rows={panels.buffer: width})
    total = ceil_div(min(block.most, vector.extent), width) * panel_bytes
    kernel = kernel.rewritten(expr=lambda expr: _reading(expr, kernel, scalars, vectors, panels))
    return replace(nest, kernel=kernel, packing=Packing(len(outer) + 1, copier, panels, panel_bytes, total))


def _invariant(access: Access) -> list:
    return [lookup for lookup in access.lookups if not lookup.axes]


def _reading(expr, kernel, scalars, vectors, panels):
    if expr is kernel.reductions[0]:
        term = expression(expr.args[0].op, (load(scalars), load(panels)), expr.dtype)
        return expression(expr.op, (term,), expr.dtype, expr.detail)
    return expr
