"""Emits a tile's epilogue: the elementwise work on its reductions' results, and the stores."""

from schuss.compiler.cpu.codegen.emitter import TileEmitter
from schuss.compiler.cpu.codegen.microkernel import Results
from schuss.compiler.cpu.codegen.shuffles import totals
from schuss.compiler.cpu.schedule.register_tile import outer_exprs, weight
from schuss.compiler.llvm.builder import Value
from schuss.compiler.llvm.elementwise import STEPS
from schuss.compiler.llvm.expr_emitter import Point
from schuss.compiler.loopir.kernel import Axis, Expr


def emit_epilogue(emitter: TileEmitter, tile: list[Point], results: list[Results]) -> None:
    kernel, vector = emitter.nest.kernel, emitter.nest.vector
    most = emitter.context.costs.max_epilogue_instructions
    rows = [axis for axis in tile[0].offsets if axis is not vector]
    if vector in kernel.reduced:
        written = kernel.outer_stores[0].access.indices[0]
        along = min(rows, key=lambda axis: abs(written.factor(axis)), default=None)
        _horizontal(emitter, along, tile, results)
    elif kernel.reduced and rows and weight(outer_exprs(kernel)) * len(tile) > most:
        _row_by_row(emitter, rows[0], tile, results)
    else:
        _unrolled(emitter, tile, results)


def _unrolled(emitter: TileEmitter, tile: list[Point], results: list[Results]) -> None:
    for point, own in zip(tile, results, strict=True):
        for reduction, value in own.items():
            emitter.define(reduction, point, value)
        emitter.store(emitter.nest.kernel.outer_stores, point)


def _row_by_row(emitter: TileEmitter, along: Axis, tile: list[Point], results: list[Results]) -> None:
    """A long epilogue is emitted for one row of the tile, and takes each row's results from the stack."""
    height = emitter.box.extents[along]
    ordered = sorted(zip(tile, results, strict=True), key=lambda pair: pair[0].offsets[along])
    values = [value for _, own in ordered for value in own.values()]
    size = 8 * emitter.nest.lanes
    stack = emitter.function.stack(size * len(values))
    for number, value in enumerate(values):
        stack.offset(size * number).store(value)

    first_row = ordered[: len(tile) // height]
    with emitter.function.loop(height) as loop:
        start = stack.offset(loop.index * (size * len(values) // height))
        slots = (start.offset(size * number) for number in range(len(values)))
        loaded = [{r: next(slots).load(value.type) for r, value in own.items()} for _, own in first_row]
        _unrolled(emitter.moved(along, loop.index, 1), [point for point, _ in first_row], loaded)


def _horizontal(emitter: TileEmitter, along: Axis | None, tile: list[Point], results: list[Results]) -> None:
    """Combines the lanes of each result first. Several results then make one vector `along` the tile."""
    by_offsets = {frozenset(point.offsets.items()): own for point, own in zip(tile, results, strict=True)}

    def combined(point: Point, reduction: Expr) -> Value:
        moves = [{along: point.offsets[along] + lane} for lane in range(point.width)] if along else [{}]
        vectors = [by_offsets[frozenset((point.offsets | move).items())][reduction] for move in moves]
        total = totals(vectors, STEPS[reduction.op])
        return total if along else total.lane(0)

    points, reductions = emitter.tile(along), emitter.nest.kernel.reductions
    _unrolled(emitter, points, [{r: combined(point, r) for r in reductions} for point in points])
