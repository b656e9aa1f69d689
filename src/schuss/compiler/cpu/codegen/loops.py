"""Emits a canonical kernel as a function: the loops of its tiling levels, down to single register tiles."""

from contextlib import nullcontext
from typing import NamedTuple

from schuss.compiler.cpu.codegen.emitter import IterationBox, KernelContext, TileEmitter
from schuss.compiler.cpu.codegen.epilogue import emit_epilogue
from schuss.compiler.cpu.codegen.masks import SCANS, emit_scan
from schuss.compiler.cpu.codegen.microkernel import Results, reduce_tile
from schuss.compiler.cpu.codegen.prefetch import EpiloguePrefetcher, Lookahead, prefetch_later_rows
from schuss.compiler.cpu.codegen.prefetch_queue import prefetch_piece
from schuss.compiler.cpu.cost_model import CpuCostModel
from schuss.compiler.cpu.schedule.loop_nest import CanonicalKernel, LoopNest, TilingLevel
from schuss.compiler.cpu.schedule.tile_search import even_sizes
from schuss.compiler.intmath import ceil_div
from schuss.compiler.llvm.builder import BOOL, I64, POINTER, Effort, IRFunction, IRModule, Value
from schuss.compiler.llvm.elementwise import STEPS
from schuss.compiler.llvm.expr_emitter import Point
from schuss.compiler.llvm.load_store import read, write
from schuss.compiler.loopir.kernel import IOTA, PARAMETER, Axis, Expr, load


class _Ends(NamedTuple):
    """Where a block of a long sum lies."""

    is_first: Value
    is_last: Value | None  # None where it cannot be, so that no epilogue is compiled there

    def within(self, outer: "_Ends | None") -> "_Ends":
        if outer is None:
            return self
        is_last = self.is_last & outer.is_last if self.is_last and outer.is_last else None
        return _Ends(self.is_first & outer.is_first, is_last)


def emit_kernel(
    module: IRModule, canonical: CanonicalKernel, nest: LoopNest, effort: Effort, costs: CpuCostModel
) -> str:
    """Returns its name. It takes the partition's starts, the pointers, and four fields of the context."""
    parameters = [I64] * canonical.starts + [POINTER] * (canonical.pointers + 2) + [BOOL, POINTER]
    function = IRFunction(module, parameters, noalias=True, effort=effort)
    *bases, failures, scratch, first_strip, queue = function.parameters[canonical.starts :]
    context = KernelContext(function, {}, failures, scratch, first_strip, queue, costs)

    kernels = [nest.kernel, *(packer.nest.kernel for packer in nest.packers)]
    exprs = [expr for kernel in kernels for expr in kernel.exprs]
    accesses = [access for kernel in kernels for access in kernel.accesses]
    axes = nest.kernel.free + nest.kernel.reduced
    counted = frozenset[Axis]().union(*(expr.axes for expr in exprs if expr.op is IOTA))
    counted |= {nest.levels[0].axis} if nest.gathered else set()
    counted |= {nest.prefetch_distance[0]} if nest.prefetch_distance else set()
    whole = IterationBox(
        extents={axis: axis.extent for axis in axes},
        origins={axis: function.constant(I64, 0) for axis in axes if axis in counted},
        pointers={access: bases[access.buffer.slot] for access in accesses if access.buffer.slot is not None},
    )
    _hoist_invariants(TileEmitter(context, nest, whole), exprs)
    _emit_levels(context, nest, whole)
    return module.define(function)


def _hoist_invariants(emitter: TileEmitter, exprs: list[Expr]) -> None:
    """Compute once whatever is the same at every point, and move the box's pointers by it."""
    invariants, pointers = emitter.context.invariants, emitter.box.pointers
    parameters = emitter.function.parameters
    counters = {load(store.access) for store in emitter.nest.kernel.stores if store.combine}
    for expr in exprs:
        if expr.axes or expr.reduced or expr in invariants or expr in counters:
            continue
        if not all(arg in invariants for arg in expr.args):
            continue
        value = parameters[expr.payload] if expr.op is PARAMETER else emitter.value(expr, Point({}))
        invariants[expr] = value
        for access, pointer in pointers.items():
            if expr in access.indirects:
                factor = sum(factor for each, factor in access.indices[0].indirects if each is expr)
                pointers[access] = pointer.offset(value * (factor * access.buffer.dtype.itemsize))


def _emit_levels(
    context: KernelContext,
    nest: LoopNest,
    box: IterationBox,
    depth: int = 0,
    ends: _Ends | None = None,
    lookahead: Lookahead | None = None,
) -> None:
    for scratch in (each for each in nest.scratch if each.depth == depth):
        box = box.pointing(scratch.access, context.scratch.offset(scratch.start))
    for packer in (each for each in nest.packers if each.depth == depth):
        with context.function.when(context.first_strip) if packer.lasting else nullcontext():
            _emit_levels(context, packer.nest, box)
    if nest.next_block and not lookahead:
        lookahead = Lookahead.first(nest.next_block, box)
    if depth == len(nest.levels):
        _emit_tile(TileEmitter(context, nest, box), ends, lookahead)
        return
    level = nest.levels[depth]
    sizes = _sizes(box.extents[level.axis], level)
    start, done, total = 0, 0, sum(count for _, count in sizes)
    for size, count in sizes:
        with context.function.loop(count) as loop:
            inner = box.moved(level.axis, start if count == 1 else loop.index * size + start, size)
            number = loop.index + done if done else loop.index
            for panels in (each for each in nest.panels if each.depth == depth):
                inner = inner.pointing(
                    panels.access, box.pointers[panels.access].offset(number * panels.size)
                )
            for access in nest.gathered if depth == 0 else ():
                prefetch_later_rows(TileEmitter(context, nest, inner), level.axis, access)
            own = ends
            if level.axis in nest.kernel.reduced and total > 1:
                last = number.equals(total - 1) if done + count == total else None
                own = _Ends(number.equals(0), last).within(ends)
            ahead = lookahead and lookahead.within(depth, level.axis, inner, number, total)
            _emit_levels(context, nest, inner, depth + 1, own, ahead)
        start, done = start + size * count, done + count


def _emit_tile(emitter: TileEmitter, ends: _Ends | None, lookahead: Lookahead | None) -> None:
    nest = emitter.nest
    if nest.kernel.stores[0].value.op in SCANS:
        emit_scan(emitter)
        return
    tile = emitter.tile(nest.vector)
    for access, distance in nest.next_rows.items():
        emitter.prefetch(access, tile, distance)
    if nest.queued_lines:
        prefetch_piece(emitter.context.queue, nest.queued_lines)
    if lookahead:
        lookahead.emit(emitter)
    if nest.masks and (not ends or ends.is_last):  # its blocks are many, and too short to prefetch within
        with emitter.function.when(ends.is_last) if ends and ends.is_last else nullcontext():
            EpiloguePrefetcher(emitter, tile).emit()
    results = reduce_tile(emitter, tile)
    if ends:
        _finish_block(emitter, tile, results, ends)
    else:
        emit_epilogue(emitter, tile, results)


def _finish_block(emitter: TileEmitter, tile: list[Point], results: list[Results], ends: _Ends) -> None:
    """Adds the earlier blocks' sums, and keeps the totals for the next block or for the epilogue."""
    function, access = emitter.function, emitter.nest.partial_sums
    (reduction,) = emitter.nest.kernel.reductions
    assert access is not None
    start, size = emitter.box.pointers[access], access.buffer.dtype.itemsize
    places = [start.offset(point.distance(access.indices[0]) * size) for point in tile]
    with function.replacing(~ends.is_first, [own[reduction] for own in results]) as sums:
        sums[:] = [STEPS[reduction.op](read(at, new.type), new) for at, new in zip(places, sums, strict=True)]
    with function.when(~ends.is_last) if ends.is_last else nullcontext():
        for at, total in zip(places, sums, strict=True):
            write(at, total)
    if ends.is_last:
        with function.when(ends.is_last):
            emit_epilogue(emitter, tile, [{reduction: total} for total in sums])


def _sizes(extent: int, level: TilingLevel) -> list[tuple[int, int]]:
    """The level's iterations, as pairs of a length and a count. Only the last may end within a unit."""
    units, most = ceil_div(extent, level.unit), level.most // level.unit
    sizes = [(size * level.unit, count) for size, count in even_sizes(units, most)]
    if excess := units * level.unit - extent:
        size, count = sizes.pop()
        sizes += [(size, count - 1), (size - excess, 1)]
    return [(size, count) for size, count in sizes if count]
