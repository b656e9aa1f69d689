"""Emits one kernel as a function: the loops over tiles, and for each tile its reduction and its epilogue."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from schuss.compiler.cpu.nest import Level, Nest
from schuss.compiler.cpu.points import Block, Frame, Point, Points, points
from schuss.compiler.cpu.routines import Routine
from schuss.compiler.cpu.tiles import BUSY_ACCUMULATORS, ceil_div, even_pieces, outer_exprs, weight
from schuss.compiler.cpu.vectors import totals
from schuss.compiler.elementwise import STEPS, identity
from schuss.compiler.kernel import PARAMETER, POSITION, Axis, Buffer, Expr
from schuss.compiler.llvm import I64, POINTER, Function, Module, Type, Value
from schuss.ir import primitives as p

_MOST_UNROLLED_EPILOGUE = 160  # instructions
_STEPS_AHEAD = 16


def emit_routine(module: Module, routine: Routine, nest: Nest, attributes: str) -> str:
    """The function's name."""
    function = Function(module, [I64] * routine.starts + [POINTER] * (routine.pointers + 2), noalias=True)
    *bases, scratch, failures = function.parameters[routine.starts :]
    kernels = [nest.kernel, *([nest.packer.nest.kernel] if nest.packer else [])]

    frame = Frame(function, {}, failures)
    exprs = [expr for kernel in kernels for expr in kernel.exprs]
    positions = frozenset[Axis]().union(*(expr.axes for expr in exprs if expr.op is POSITION))
    axes = nest.kernel.free + nest.kernel.reduced
    origins = {axis: function.constant(I64, 0) for axis in axes if axis in positions}
    accesses = (access for kernel in kernels for access in kernel.accesses)
    pointers = {access: bases[access.buffer.slot] for access in accesses if access.buffer.slot is not None}
    block = Block({axis: axis.extent for axis in axes}, origins, pointers)
    _hoist_invariants(frame, nest, block, exprs)
    _Loops(frame, nest, scratch).emit(block)
    return module.define(function, attributes=attributes)


def _hoist_invariants(frame: Frame, nest: Nest, block: Block, exprs: list[Expr]) -> None:
    """Compute once whatever is the same at every point, and move the block's pointers by it."""
    scalars = Points(frame, nest, block)
    for expr in exprs:
        if expr.axes or expr.reduced or expr in frame.invariants:
            continue
        value = (
            frame.function.parameters[expr.detail] if expr.op is PARAMETER else scalars.value(expr, Point({}))
        )
        frame.invariants[expr] = value
        for access, pointer in block.pointers.items():
            for lookup, factor in access.indices[0].lookups:
                if lookup is expr:
                    block.pointers[access] = pointer.offset(value * (factor * access.buffer.dtype.itemsize))


class _Loops:
    def __init__(self, frame: Frame, nest: Nest, scratch: Value) -> None:
        self.frame, self.function, self.scratch = frame, frame.function, scratch
        self.nest, self.kernel = nest, nest.kernel

    def emit(self, block: Block, depth: int = 0) -> None:
        packer, panels = self.nest.packer, self.nest.panels
        if packer and depth == packer.depth:
            _Loops(self.frame, packer.nest, self.scratch).emit(block)
        if depth == len(self.nest.levels):
            self._tile(block)
            return
        level = self.nest.levels[depth]
        start = done = 0
        for size, count in _pieces(block.extents[level.axis], level):
            with self.function.loop(count) as loop:
                inner = block.moved(level.axis, start if count == 1 else loop.index * size + start, size)
                if panels and depth == panels.depth:
                    inner = inner.pointing(
                        panels.access, self.scratch.offset((loop.index + done) * panels.size)
                    )
                self.emit(inner, depth + 1)
            start, done = start + size * count, done + count

    def _tile(self, block: Block) -> None:
        kernel, nest = self.kernel, self.nest
        axes = self._tile_axes(block)
        tile = list(points(block, axes, nest.vector, nest.lanes))
        for access in nest.prefetched:
            Points(self.frame, nest, block).prefetch(access, tile)
        results = self._reduce(block, tile) if kernel.reduced else [{} for _ in tile]
        if nest.vector in kernel.reduced:
            self._finish_across_lanes(block, axes, tile, results)
        elif kernel.reduced and weight(outer_exprs(kernel)) * len(tile) > _MOST_UNROLLED_EPILOGUE:
            self._finish_row_by_row(block, axes, tile, results)
        else:
            self._finish(block, tile, results)

    def _tile_axes(self, block: Block) -> list[Axis]:
        """The longer one outermost: the values along the shorter one then stay in registers."""

        def count(axis: Axis) -> int:
            return ceil_div(block.extents[axis], self.nest.lanes if axis is self.nest.vector else 1)

        axes = [axis for axis in self.kernel.free if block.extents[axis] > 1 or axis is self.nest.vector]
        return sorted(axes, key=count, reverse=True)

    def _reduce(self, block: Block, tile: list[Point]) -> list[dict[Expr, Value]]:
        reductions, ways = self.kernel.reductions, self.nest.ways
        types = [Type.of(reduction.dtype, self.nest.lanes) for reduction in reductions]
        firsts = [
            self.function.constant(t, identity(r.op, t)) for r, t in zip(reductions, types, strict=True)
        ]
        sums = iter(self._reduction_loops(block, tile, list(self.nest.unrolled), firsts * (len(tile) * ways)))
        parts = [[{reduction: next(sums) for reduction in reductions} for _ in tile] for _ in range(ways)]
        return [
            {r: reduce(STEPS[r.op], (way[r] for way in own)) for r in reductions}
            for own in zip(*parts, strict=True)
        ]

    def _reduction_loops(
        self, block: Block, tile: list[Point], axes: list[Axis], sums: list[Value]
    ) -> list[Value]:
        """`sums` has one value for each way, each point of the tile and each reduction, nested in that order."""
        if not axes:
            return self._steps(block, tile, list(sums))
        axis, size = axes[0], self.nest.unrolled[axes[0]]
        count, rest = divmod(axis.extent, size)
        if count:
            with self.function.loop(count, sums) as loop:
                inner = block.moved(axis, 0 if count == 1 else loop.index * size, size)
                loop.carried = self._reduction_loops(inner, tile, axes[1:], loop.carried)
            sums = loop.carried
        return (
            self._reduction_loops(block.moved(axis, count * size, rest), tile, axes[1:], sums)
            if rest
            else sums
        )

    def _steps(self, block: Block, tile: list[Point], sums: list[Value]) -> list[Value]:
        kernel, nest = self.kernel, self.nest
        last = kernel.reduced[-1]
        for step in points(block, kernel.reduced, nest.vector, nest.lanes):
            code = Points(self.frame, nest, block)
            way = step.offsets[last] // (nest.lanes if last is nest.vector else 1) % nest.ways
            if nest.far_rows:
                code.prefetch(
                    nest.far_rows,
                    [Point(tile[-1].offsets | step.offsets | {last: step.offsets[last] + _STEPS_AHEAD})],
                )
            at = way * len(tile) * len(kernel.reductions)
            for own in tile:
                point = (step if step.vector else own)._replace(offsets=own.offsets | step.offsets)
                for reduction in kernel.reductions:
                    sums[at] = self._step(
                        code, reduction, point, sums[at], step.width if step.vector else nest.lanes
                    )
                    at += 1
                code.store(kernel.inner_stores, point)
            if kernel.product and len(tile) >= BUSY_ACCUMULATORS:
                # No instruction: it keeps LLVM from holding one step's loads for the next, and spilling sums.
                self.function.write('fence syncscope("singlethread") seq_cst')
        return sums

    def _step(self, code: Points, reduction: Expr, point: Point, total: Value, live: int) -> Value:
        term, lanes = reduction.args[0], self.nest.lanes
        if reduction.op is p.SUM and term.op is p.MUL and total.type.kind == "f":
            x, y = (code.widened(code.value(factor, point), lanes) for factor in term.args)
            result = x.fma(y, total)
        else:
            result = STEPS[reduction.op](total, code.widened(code.value(term, point), lanes))
        return (
            result
            if live == lanes
            else result.shuffle([n + lanes * (n >= live) for n in range(lanes)], total)
        )

    def _finish(self, block: Block, tile: list[Point], results: list[dict[Expr, Value]]) -> None:
        code = Points(self.frame, self.nest, block)
        for point, own in zip(tile, results, strict=True):
            for reduction, value in own.items():
                code.define(reduction, point, value)
            code.store(self.kernel.outer_stores, point)

    def _finish_row_by_row(
        self, block: Block, axes: list[Axis], tile: list[Point], results: list[dict[Expr, Value]]
    ) -> None:
        """A long epilogue is emitted for one row of the tile, and takes the results from the stack."""
        along = next((axis for axis in axes if axis is not self.nest.vector), None)
        if along is None:
            self._finish(block, tile, results)
            return
        rows = [
            [n for n, point in enumerate(tile) if point.offsets[along] == r]
            for r in range(block.extents[along])
        ]
        spilled = [value for row in rows for n in row for value in results[n].values()]
        size = max(max(8, value.type.bits) * value.type.lanes // 8 for value in spilled)
        stack = self.function.stack(size * len(spilled))
        for at, value in enumerate(spilled):
            stack.offset(size * at).store(value)
        with self.function.loop(len(rows)) as loop:
            first = stack.offset(loop.index * (size * len(spilled) // len(rows)))
            slots = (first.offset(size * at) for at in range(len(spilled)))
            loaded = [{r: next(slots).load(value.type) for r, value in results[n].items()} for n in rows[0]]
            self._finish(block.moved(along, loop.index, 1), [tile[n] for n in rows[0]], loaded)

    def _finish_across_lanes(
        self, block: Block, axes: list[Axis], tile: list[Point], results: list[dict[Expr, Value]]
    ) -> None:
        """Each result is still spread over a vector's lanes. Summing several at once gives a vector of results."""
        written = self.kernel.outer_stores[0].access.indices[0]
        along = min(axes, key=lambda axis: abs(written.factor(axis)), default=None)
        by_offsets = {frozenset(point.offsets.items()): own for point, own in zip(tile, results, strict=True)}

        def members(point: Point) -> Iterator[dict[Expr, Value]]:
            for lane in range(point.width):
                moved = {along: point.offsets[along] + lane} if along else {}
                yield by_offsets[frozenset((point.offsets | moved).items())]

        def combined(point: Point, reduction: Expr) -> Value:
            total = totals([own[reduction] for own in members(point)], STEPS[reduction.op])
            return total if along else total.lane(0)

        groups = list(points(block, axes, along, self.nest.lanes))
        self._finish(
            block, groups, [{r: combined(point, r) for r in self.kernel.reductions} for point in groups]
        )


def _pieces(extent: int, level: Level) -> list[tuple[int, int]]:
    """(size, how many). Only the last piece may end off a multiple of the level's unit."""
    units, most = ceil_div(extent, level.unit), level.most // level.unit
    pieces = [(size * level.unit, count) for size, count in even_pieces(units, most)]
    if excess := units * level.unit - extent:
        size, count = pieces.pop()
        pieces += [(size, count - 1), (size - excess, 1)]
    return [piece for piece in pieces if piece[1]]
