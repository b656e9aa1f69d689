"""Emits a canonical kernel as a function: the loops of its tiling levels, down to single register tiles."""

from contextlib import nullcontext

from schuss.compiler.cpu.codegen.emitter import IterationBox, KernelContext, TileEmitter
from schuss.compiler.cpu.codegen.epilogue import emit_epilogue
from schuss.compiler.cpu.codegen.microkernel import reduce_tile
from schuss.compiler.cpu.cost_model import CpuCostModel
from schuss.compiler.cpu.schedule.loop_nest import CanonicalKernel, LoopNest, TilingLevel
from schuss.compiler.cpu.schedule.tile_search import even_sizes
from schuss.compiler.intmath import ceil_div
from schuss.compiler.llvm.builder import BOOL, I64, POINTER, IRFunction, IRModule
from schuss.compiler.llvm.expr_emitter import Point
from schuss.compiler.loopir.kernel import IOTA, PARAMETER, Access, Axis, Expr, Index, load


def emit_kernel(
    module: IRModule, canonical: CanonicalKernel, nest: LoopNest, attributes: str, costs: CpuCostModel
) -> str:
    """Returns its name. It takes the partition's starts, the pointers, and three fields of the context."""
    parameters = [I64] * canonical.starts + [POINTER] * (canonical.pointers + 2) + [BOOL]
    function = IRFunction(module, parameters, noalias=True)
    *bases, failures, scratch, first_strip = function.parameters[canonical.starts :]
    context = KernelContext(function, {}, failures, scratch, first_strip, costs)

    kernels = [nest.kernel, *([nest.packer.nest.kernel] if nest.packer else [])]
    exprs = [expr for kernel in kernels for expr in kernel.exprs]
    accesses = [access for kernel in kernels for access in kernel.accesses]
    axes = nest.kernel.free + nest.kernel.reduced
    counted = frozenset[Axis]().union(*(expr.axes for expr in exprs if expr.op is IOTA))
    counted |= {nest.levels[0].axis} if nest.gathered else set()
    whole = IterationBox(
        extents={axis: axis.extent for axis in axes},
        origins={axis: function.constant(I64, 0) for axis in axes if axis in counted},
        pointers={access: bases[access.buffer.slot] for access in accesses if access.buffer.slot is not None},
    )
    _hoist_invariants(TileEmitter(context, nest, whole), exprs)
    _emit_levels(context, nest, whole)
    return module.define(function, attributes=attributes)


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
            if factor := dict(access.indices[0].indirects).get(expr):
                pointers[access] = pointer.offset(value * (factor * access.buffer.dtype.itemsize))


def _emit_levels(context: KernelContext, nest: LoopNest, box: IterationBox, depth: int = 0) -> None:
    if nest.packer and depth == nest.packer.depth:
        with context.function.when(context.first_strip) if nest.packer.lasting else nullcontext():
            _emit_levels(context, nest.packer.nest, box)
    if depth == len(nest.levels):
        _emit_tile(TileEmitter(context, nest, box))
        return
    level = nest.levels[depth]
    start = done = 0
    for size, count in _sizes(box.extents[level.axis], level):
        with context.function.loop(count) as loop:
            inner = box.moved(level.axis, start if count == 1 else loop.index * size + start, size)
            if nest.panels and depth == nest.panels.depth:
                panel = context.scratch.offset((loop.index + done) * nest.panels.size)
                inner = inner.pointing(nest.panels.access, panel)
            for access in nest.gathered if depth == 0 else ():
                _prefetch_later_rows(TileEmitter(context, nest, inner), level.axis, access)
            _emit_levels(context, nest, inner, depth + 1)
        start, done = start + size * count, done + count


def _prefetch_later_rows(emitter: TileEmitter, rows: Axis, access: Access) -> None:
    """Prefetches their starts, from which the hardware foresees the rest. No index past the last is read."""
    costs = emitter.context.costs
    row = Index(tuple(term for term in access.indices[0].terms if isinstance(term[0], Axis)))
    size = min((row.bounds[1] + 1) * access.buffer.dtype.itemsize, costs.gather_row_bytes)
    left = rows.extent - 1 - emitter.box.origins[rows]
    ahead = min(costs.gather_bytes_ahead // size, costs.gather_rows_ahead)
    for later in range(ahead, ahead + emitter.box.extents[rows]):
        emitter.moved(rows, (left < later).select(left, later), 1).prefetch_run(access, size)


def _emit_tile(emitter: TileEmitter) -> None:
    tile = emitter.tile(emitter.nest.vector)
    for access in emitter.nest.prefetched:
        emitter.prefetch(access, tile)
    for access, distance in emitter.nest.next_rows.items():
        emitter.prefetch(access, tile, distance)
    emit_epilogue(emitter, tile, reduce_tile(emitter, tile))


def _sizes(extent: int, level: TilingLevel) -> list[tuple[int, int]]:
    """The level's iterations, as pairs of a length and a count. Only the last may end within a unit."""
    units, most = ceil_div(extent, level.unit), level.most // level.unit
    sizes = [(size * level.unit, count) for size, count in even_sizes(units, most)]
    if excess := units * level.unit - extent:
        size, count = sizes.pop()
        sizes += [(size, count - 1), (size - excess, 1)]
    return [(size, count) for size, count in sizes if count]
