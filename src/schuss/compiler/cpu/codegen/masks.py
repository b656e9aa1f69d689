"""Emits the scans that find a sparse product's masks: a bit for each term of a block that must be summed."""

from functools import reduce
from operator import or_

from schuss.compiler.cpu.codegen.emitter import TileEmitter
from schuss.compiler.cpu.codegen.shuffles import resized
from schuss.compiler.cpu.schedule.sparse.loops import ALL_UNLESS_FINITE, MASK, NONZERO
from schuss.compiler.llvm.builder import Type, Value
from schuss.compiler.loopir.kernel import Axis, Expr

SCANS = NONZERO, ALL_UNLESS_FINITE
BITS, _HALF = Type.of(MASK), Type("u", 32)


def emit_scan(emitter: TileEmitter) -> None:
    ((access, scan, _),) = emitter.nest.kernel.stores
    (source,), along, start = scan.args, scan.payload, emitter.box.pointers[access]
    assert isinstance(along, Axis)
    if scan.op is ALL_UNLESS_FINITE:
        start.store(_all_unless_finite(emitter, source, along))
    elif along is emitter.nest.vector:
        start.store(_nonzero_along(emitter, source, along))
    else:
        for number, masks in enumerate(_nonzero_across(emitter, source, along)):
            start.offset(number * emitter.nest.lanes * MASK.itemsize).store(masks)


def _nonzero_along(emitter: TileEmitter, source: Expr, along: Axis) -> Value:
    """One mask, from whole vectors of its terms."""
    pieces, lanes = [], Type("u", emitter.nest.lanes)
    for point in emitter.points([along], along):
        nonzero = ~emitter.widened(emitter.value(source, point), lanes.bits).equals(0)
        bits = emitter.function.emit(lanes, f"bitcast {nonzero} to {lanes}").convert("zext", BITS)
        pieces.append(bits << point.offsets[along])
    return reduce(or_, pieces) & (1 << emitter.box.extents[along]) - 1


def _nonzero_across(emitter: TileEmitter, source: Expr, along: Axis) -> list[Value]:
    """A mask in each lane, shifted in from the last term to the first. Each half fits a lane of a float."""
    function, vector, steps = emitter.function, emitter.nest.vector, emitter.box.extents[along]
    assert vector is not None
    points, half = emitter.points([vector], vector), _HALF.with_lanes(emitter.nest.lanes)
    halves = []
    for first in range(0, steps, half.bits):
        count = min(half.bits, steps - first)
        with function.loop(count, [function.constant(half, 0)] * len(points)) as loop:
            row = emitter.moved(along, first + count - 1 - loop.index, 1)
            nonzero = (~row.widened(row.value(source, point), half.lanes).equals(0) for point in points)
            loop.carried = [
                m + m - x.convert("sext", half) for m, x in zip(loop.carried, nonzero, strict=True)
            ]
        halves.append([mask.convert("zext", BITS) << first for mask in loop.carried])
    return [reduce(or_, parts) for parts in zip(*halves, strict=True)]


def _all_unless_finite(emitter: TileEmitter, source: Expr, along: Axis) -> Value:
    """A sum is finite only if all its terms are. One that overflows costs time, and changes no result."""
    function, vector, steps = emitter.function, emitter.nest.vector, emitter.box.extents[along]
    assert vector is not None
    points, zero = (
        emitter.points([vector], vector),
        function.constant(Type.of(source.dtype, emitter.nest.lanes), 0),
    )
    with function.loop(steps, [zero] * len(points)) as loop:
        row = emitter.moved(along, loop.index, 1)
        loop.carried = [total + row.value(source, at) for total, at in zip(loop.carried, points, strict=True)]
    *whole, last = loop.carried
    total = reduce(Value.__add__, whole, resized(resized(last, points[-1].width), zero.type.lanes))
    return (total - total).is_nan().any().select(function.constant(BITS, (1 << steps) - 1), 0)
