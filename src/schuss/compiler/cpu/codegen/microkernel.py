"""Emits the microkernel: the reduction loops of one tile, which keep all its sums in registers."""

from functools import reduce

from schuss.compiler.cpu.codegen.bfloat16 import add_dot
from schuss.compiler.cpu.codegen.emitter import TileEmitter
from schuss.compiler.cpu.codegen.masks import BITS
from schuss.compiler.cpu.codegen.prefetch import EpiloguePrefetcher
from schuss.compiler.cpu.schedule.bf16_packing import DOT
from schuss.compiler.cpu.schedule.loop_nest import Masks
from schuss.compiler.llvm.builder import BOOL, I64, Type, Value
from schuss.compiler.llvm.elementwise import STEPS, cast, identity
from schuss.compiler.llvm.expr_emitter import Point
from schuss.compiler.loopir.kernel import Axis, Expr
from schuss.ir import primitives as p

F64 = Type("f", 64)
Results = dict[Expr, Value]  # of one point's reductions


def reduce_tile(emitter: TileEmitter, tile: list[Point]) -> list[Results]:
    nest, reductions = emitter.nest, emitter.nest.kernel.reductions
    axes, prefetcher = list(nest.unrolled), EpiloguePrefetcher(emitter, tile)
    iterations = emitter.box.extents[axes[0]] // nest.unrolled[axes[0]] if axes else 0
    spread = 1 < prefetcher.rows <= iterations // emitter.context.costs.min_prefetch_gap
    if not spread and not nest.masks:
        prefetcher.emit()
    if not reductions:
        return [{} for _ in tile]

    def first(reduction: Expr) -> Value:
        type = Type.of(reduction.dtype, nest.lanes)
        return emitter.function.constant(type, identity(reduction.op, type))

    # One sum for each accumulator, each point of the tile and each reduction, nested in that order.
    each = reductions * len(tile)
    sums = [*map(first, each)] * nest.accumulators
    if nest.kernel.segment:
        sums = _segment(emitter, tile, sums)
    elif nest.masks:
        sums = _nonzero_terms(emitter, tile, nest.masks, sums)
    else:
        sums = _loops(emitter, tile, axes, sums, prefetcher if spread else None)
    totals = (reduce(STEPS[r.op], sums[at :: len(each)]) for at, r in enumerate(each))
    return [{reduction: next(totals) for reduction in reductions} for _ in tile]


def _loops(
    emitter: TileEmitter,
    tile: list[Point],
    axes: list[Axis],
    sums: list[Value],
    prefetcher: EpiloguePrefetcher | None = None,
) -> list[Value]:
    if not axes:
        return _steps(emitter, tile, list(sums))
    axis, *inner = axes
    function, size = emitter.function, emitter.nest.unrolled[axis]
    count, rest = divmod(emitter.box.extents[axis], size)

    def run(first: Value | int, count: Value | int, sums: list[Value]) -> list[Value]:
        with function.loop(count, sums) as loop:
            start = 0 if count == 1 else (loop.index + first) * size
            loop.carried = _loops(emitter.moved(axis, start, size), tile, inner, loop.carried)
        return loop.carried

    if prefetcher:
        with function.loop(prefetcher.rows, sums) as row:
            prefetcher.emit(row.index)
            first, end = ((row.index + n) * count // prefetcher.rows for n in (0, 1))
            row.carried = run(first, end - first, row.carried)
        sums = row.carried
    elif count:
        sums = run(0, count, sums)
    if rest:
        sums = _loops(emitter.moved(axis, count * size, rest), tile, inner, sums)
    return sums


def _nonzero_terms(emitter: TileEmitter, tile: list[Point], masks: Masks, zeros: list[Value]) -> list[Value]:
    """The loop over the bits runs well ahead of the arithmetic, which hides its mispredicted end."""
    function, pointers = emitter.function, emitter.box.pointers
    mask = pointers[masks.nonzero].load(BITS) | pointers[masks.unsafe].load(BITS)
    with function.replacing(mask > 0, zeros) as sums:
        with function.loop(-1, [mask, *zeros]) as loop:
            left, *totals = loop.carried
            step = function.intrinsic("cttz.i64", I64, left, function.constant(BOOL, 1))
            left &= left - 1
            loop.carried = [left, *_steps(emitter.moved(masks.axis, step, 1), tile, totals)]
            loop.done = left.equals(0)
        sums[:] = loop.carried[1:]
    return sums


def _segment(emitter: TileEmitter, tile: list[Point], zeros: list[Value]) -> list[Value]:
    """A loop whose bounds are data. It may be very long, so the sums of its blocks are added in float64."""
    function, block = emitter.function, emitter.context.costs.max_plain_terms
    start, end = (emitter.value(bound, Point({})) for bound in emitter.nest.kernel.segment)

    def block_from(first: Value) -> list[Value]:
        with function.loop((end - first < block).select(end - first, block), zeros) as loop:
            loop.carried = _term(emitter, tile, first + loop.index, list(loop.carried))
        return loop.carried

    with function.replacing(start < end, zeros) as sums:
        with function.rarely(end - start > block, block_from(start)) as totals:
            with function.loop((end - start - 1) // block, [cast(x, F64) for x in totals]) as loop:
                parts = block_from(start + (loop.index + 1) * block)
                loop.carried = [x + cast(part, F64) for x, part in zip(loop.carried, parts, strict=True)]
            totals[:] = [cast(x, zeros[0].type) for x in loop.carried]
        sums[:] = totals
    return sums


def _term(emitter: TileEmitter, tile: list[Point], position: Value, sums: list[Value]) -> list[Value]:
    """The next segments follow this one, so their rows are on the way while its end is mispredicted."""
    nest, (axis,) = emitter.nest, emitter.nest.kernel.reduced
    later = position + emitter.context.costs.segment_terms_ahead
    ahead = emitter.moved(axis, (later < axis.extent).select(later, position), 1)
    for access in nest.kernel.loads:
        if axis in access.axes and access.indices[0].factor(nest.vector) == 1:
            ahead.prefetch_rows(access, tile)
    return _steps(emitter.moved(axis, position, 1), tile, sums)


def _steps(emitter: TileEmitter, tile: list[Point], sums: list[Value]) -> list[Value]:
    nest, kernel, costs = emitter.nest, emitter.nest.kernel, emitter.context.costs
    last, fences = kernel.reduced[-1], []
    if kernel.contraction and len(tile) >= costs.busy_accumulators:
        # They are no instructions, but keep LLVM from spilling sums: it would load later rows' operands
        # before the first row's, and hold one step's for the next.
        outer = next(iter(tile[0].offsets))
        fences = [[own for own in tile if not own.offsets[outer]][-1], tile[-1]]
    for step in emitter.points(kernel.reduced, nest.vector):
        if nest.far_rows:
            ahead = step.offsets | {last: step.offsets[last] + costs.steps_ahead}
            emitter.prefetch(nest.far_rows, [Point(tile[-1].offsets | ahead)])
        if nest.far_vectors:
            access, distance = nest.far_vectors
            emitter.prefetch(access, [Point(own.offsets | step.offsets) for own in tile], distance)
        accumulator = step.offsets[last] // (nest.lanes if last is nest.vector else 1) % nest.accumulators
        at = accumulator * len(tile) * len(kernel.reductions)
        for own in tile:
            _, vector, width = step if step.vector else own
            point = Point(own.offsets | step.offsets, vector, width)
            for reduction in kernel.reductions:
                total = _with_term(emitter, reduction, point, sums[at])
                sums[at] = _blend(total, sums[at], step.width) if step.vector else total
                at += 1
            if kernel.inner_stores:
                emitter.store(kernel.inner_stores, point)
            if own in fences:
                emitter.function.write('fence syncscope("singlethread") seq_cst')
    return sums


def _with_term(emitter: TileEmitter, reduction: Expr, point: Point, total: Value) -> Value:
    term, lanes = reduction.args[0], emitter.nest.lanes
    if emitter.nest.kernel.contraction and term.op in (p.MUL, DOT) and total.type.kind == "f":
        x, y = [emitter.widened(emitter.value(factor, point), lanes) for factor in term.args]
        return add_dot(total, x, y, term.payload) if term.op is DOT else x.fma(y, total)
    return STEPS[reduction.op](total, emitter.widened(emitter.value(term, point), lanes))


def _blend(new: Value, old: Value, width: int) -> Value:
    """Lanes past the end of a row keep their old value."""
    lanes = new.type.lanes
    return new if width == lanes else new.shuffle([n if n < width else lanes + n for n in range(lanes)], old)
