"""Emits one block of a kernel: the main loop, the block reduction in shared memory, and the epilogue."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from itertools import product

from schuss.compiler.cuda.codegen.emitter import LaunchContext, ThreadEmitter, commit
from schuss.compiler.cuda.schedule.mapping import AccessPattern, Mapping, result_bytes
from schuss.compiler.cuda.target import BLOCK
from schuss.compiler.intmath import ceil_div
from schuss.compiler.llvm.builder import I64, Type, Value
from schuss.compiler.llvm.elementwise import STEPS, cast, identity
from schuss.compiler.llvm.expr_emitter import Point
from schuss.compiler.llvm.load_store import read, write
from schuss.compiler.loopir.kernel import Axis, Expr, Kernel, Store

Conditions = list[Value]  # all of which must hold
Pending = list[tuple[Store, Value, Value]]  # with its address and its value


def digits(number: Value, radices: Sequence[int]) -> list[Value]:
    """The most significant comes first, and takes whatever the others leave."""
    result = []
    for radix in reversed(radices[1:]):
        result.append(number % radix)
        number //= radix
    return [number, *reversed(result)][: len(radices)]


def joined(figures: Sequence[Value], radices: Sequence[int], zero: Value) -> Value:
    return reduce(lambda total, pair: total * pair[1] + pair[0], zip(figures, radices, strict=True), zero)


def least(value: Value, limit: int) -> Value:
    return (value < limit).select(value, limit)


class BlockEmitter:
    """Where a span does not divide its axis, the last block moves back to end with the axis. It then repeats
    some of its neighbour's points, but stores only its own.
    """

    def __init__(self, context: LaunchContext, kernel: Kernel, mapping: Mapping, number: Value) -> None:
        self._context, self._function = context, context.function
        self._kernel, self._mapping = kernel, mapping
        axes = kernel.free + kernel.reduced
        self._tile, self._span = (dict(zip(axes, n, strict=True)) for n in (mapping.tiles, mapping.spans))
        self._threads = dict(zip(axes, mapping.threads, strict=True))
        self._count = dict(zip(axes, mapping.counts, strict=True))
        narrow = max(mapping.trips, *mapping.signature.extents, 0) < 1 << 30
        self._integer = context.thread.type if narrow else I64
        self._thread = cast(context.thread, self._integer)
        places = digits(cast(number, self._integer), [self._count[axis] for axis in kernel.free])
        self._first = {axis: at * self._span[axis] for axis, at in zip(kernel.free, places, strict=True)}
        self._ragged = [axis for axis in axes if axis.extent % self._span[axis]]
        self._corner = {
            axis: least(first, axis.extent - self._span[axis]) if axis in self._ragged else first
            for axis, first in self._first.items()
        }
        self._may_update: Conditions = []
        if context.failures is not None and kernel.updates:
            self._may_update.append(context.failures.load(I64).equals(0))

    def emit(self) -> None:
        mapping, thread = self._mapping, self._thread
        if not self._kernel.reduced:
            self._epilogue_loop()
            return
        # The threads form a grid: `x` says which results are this one's, and `y` which of their terms.
        width, height = mapping.output_threads, mapping.reduction_threads
        if mapping.reduction_first:
            x, y = thread // height, thread % height
        else:
            x, y = thread % width, thread // width
        active, slot = self._below(thread, width * height), y * (width | 1) + x
        with self._when(active):
            free, reduced = self._kernel.free, self._kernel.reduced
            lanes = self._digits(x, free, self._threads) | self._digits(y, reduced, self._threads)
            totals = self._reduce(lanes, [])
            if not mapping.uses_shared:
                self._commit(*self._epilogue(thread, dict(zip(self._kernel.reductions, totals, strict=True))))
                return
            for (reduction, register), total in zip(self._accumulators(), totals, strict=True):
                write(self._shared_slot(reduction, slot + register * mapping.pitch), total)
        self._context.barrier()
        if mapping.partials < height:
            with self._when([*active, y < mapping.partials]):
                for reduction, register in self._accumulators():
                    own = self._shared_slot(reduction, slot + register * mapping.pitch)
                    write(own, self._combined(reduction, own, height // mapping.partials, mapping.partials))
            self._context.barrier()
        self._epilogue_loop()

    # The main loop

    def _accumulators(self) -> list[tuple[Expr, int]]:
        return list(product(self._kernel.reductions, range(self._mapping.accumulators)))

    def _empty_sums(self) -> list[Value]:
        types = [(reduction.op, Type.of(reduction.dtype)) for reduction, _ in self._accumulators()]
        return [self._function.constant(type, identity(op, type)) for op, type in types]

    def _reduce(self, lanes: dict[Axis, Value], has_terms: Conditions) -> list[Value]:
        kernel, mapping = self._kernel, self._mapping
        origin = {axis: self._corner[axis] + lanes[axis] * self._tile[axis] for axis in kernel.free}
        unroll = mapping.unroll
        with self._function.loop(ceil_div(mapping.trips, unroll), self._empty_sums()) as loop:
            stores: list[tuple[Conditions, Pending]] = []
            for n in range(unroll):
                place, inside = self._trip(cast(loop.index, self._integer) * unroll + n, lanes)
                emitter = self._emitter(origin | place)
                loop.carried = self._accumulated(emitter, loop.carried, has_terms + inside)
                stores += self._inner_stores(emitter, origin, inside)
            for pending in stores:
                self._commit(*pending)
        return loop.carried

    def _trip(self, trip: Value, lanes: dict[Axis, Value]) -> tuple[dict[Axis, Value], Conditions]:
        """Where this thread is along the reduced axes. One that has run past the end is put back inside."""
        reduced, place, inside = self._kernel.reduced, {}, []
        overruns = self._mapping.trips % self._mapping.unroll
        for axis, span in self._digits(trip, reduced, self._count).items():
            place[axis] = span * self._span[axis] + lanes[axis] * self._tile[axis]
            if axis in self._ragged or (overruns and axis is reduced[0]):
                inside.append(place[axis] < axis.extent)
                place[axis] = least(place[axis], axis.extent - self._tile[axis])
        return place, inside

    def _emitter(self, origin: dict[Axis, Value]) -> ThreadEmitter:
        axes = self._kernel.free + self._kernel.reduced
        pattern = partial(AccessPattern.of, axes=axes, costs=self._mapping.signature.costs, stored=False)
        widths = {access: self._mapping.width(pattern(access)) for access in self._kernel.loads}
        return ThreadEmitter(self._context, origin, widths)

    def _offsets(self, axes: tuple[Axis, ...]) -> list[dict[Axis, int]]:
        return [dict(zip(axes, at, strict=True)) for at in product(*(range(self._tile[a]) for a in axes))]

    def _accumulated(self, emitter: ThreadEmitter, before: list[Value], inside: Conditions) -> list[Value]:
        kernel, totals = self._kernel, list(before)
        targets = list(product(kernel.reductions, self._offsets(kernel.free)))
        for step in self._offsets(kernel.reduced):
            for n, (reduction, point) in enumerate(targets):
                (term,) = reduction.args
                if kernel.contraction and term.dtype.kind == "f":
                    left, right = (emitter.value(factor, Point(point | step)) for factor in term.args)
                    totals[n] = left.fma(right, totals[n])
                else:
                    totals[n] = STEPS[reduction.op](totals[n], emitter.value(term, Point(point | step)))
        if not inside:
            return totals
        keep = reduce(operator.and_, inside)
        return [keep.select(new, old) for new, old in zip(totals, before, strict=True)]

    def _inner_stores(
        self, emitter: ThreadEmitter, origin: dict[Axis, Value], inside: Conditions
    ) -> Iterator[tuple[Conditions, Pending]]:
        stores, steps = self._kernel.inner_stores, self._offsets(self._kernel.reduced)
        for point in self._offsets(self._kernel.free) if stores else ():
            own = self._owns({axis: origin[axis] + offset for axis, offset in point.items()})
            tile = [Point(point | step) for step in steps]
            yield inside + own, [(store, *emitter.prepared(store, at)) for at in tile for store in stores]

    # The block reduction

    def _shared_slot(self, reduction: Expr, slot: Value) -> Value:
        """Each reduction has a row for each register, and in it a slot for each thread."""
        reductions = self._kernel.reductions
        start = result_bytes(reductions[: reductions.index(reduction)]) * self._mapping.slots
        return self._context.shared.offset(start).offset(slot * reduction.dtype.itemsize)

    def _combined(self, reduction: Expr, first: Value, count: int, spacing: int) -> Value:
        step = spacing * (self._mapping.output_threads | 1) * reduction.dtype.itemsize
        parts = [read(first.offset(n * step), Type.of(reduction.dtype)) for n in range(count)]
        while len(parts) > 1:
            parts = list(map(STEPS[reduction.op], parts[::2], parts[1::2]))
        return parts[0]

    def _shared_totals(self, point: Value) -> dict[Expr, Value]:
        free, zero = self._kernel.free, point.like(0)
        local = self._digits(point, free, self._span)
        x = joined([local[a] // self._tile[a] for a in free], [self._threads[a] for a in free], zero)
        register = joined([local[a] % self._tile[a] for a in free], [self._tile[a] for a in free], zero)
        slot, count = register * self._mapping.pitch + x, self._mapping.partials
        return {r: self._combined(r, self._shared_slot(r, slot), count, 1) for r in self._kernel.reductions}

    # The epilogue

    def _epilogue_loop(self) -> None:
        count, unroll = self._mapping.points, self._mapping.epilogue_unroll
        overruns = count > BLOCK and count % (BLOCK * unroll)
        with (
            self._when(self._below(self._thread, count)),
            self._function.loop(ceil_div(self._mapping.epilogue_trips, unroll)) as loop,
        ):
            stores = []
            for n in range(unroll):
                point = (cast(loop.index, self._integer) * unroll + n) * BLOCK + self._thread
                inside, point = ([point < count], least(point, count - 1)) if overruns else ([], point)
                own, pending = self._epilogue(point, self._shared_totals(point))
                stores.append((inside + own, pending))
            for conditions, pending in stores:
                self._commit(conditions, pending)

    def _epilogue(self, point: Value, totals: dict[Expr, Value]) -> tuple[Conditions, Pending]:
        local = self._digits(point, self._kernel.free, self._span)
        place = {axis: self._corner[axis] + offset for axis, offset in local.items()}
        emitter = ThreadEmitter(self._context, place)
        for reduction, total in totals.items():
            emitter.define(reduction, Point({}), total)
        stores = self._kernel.outer_stores
        return self._owns(place), [(store, *emitter.prepared(store, Point({}))) for store in stores]

    def _commit(self, conditions: Conditions, pending: Pending) -> None:
        for state in (False, True):
            if chosen := [entry for entry in pending if entry[0].access.buffer.state == state]:
                with self._when(conditions + self._may_update if state else conditions):
                    for store, pointer, value in chosen:
                        commit(store, pointer, value)

    # Places and conditions

    def _digits(self, number: Value, axes: tuple[Axis, ...], radix: dict[Axis, int]) -> dict[Axis, Value]:
        return dict(zip(axes, digits(number, [radix[axis] for axis in axes]), strict=True))

    def _owns(self, place: dict[Axis, Value]) -> Conditions:
        return [at >= self._first[axis] for axis, at in place.items() if axis in self._ragged]

    def _below(self, thread: Value, count: int) -> Conditions:
        return [thread < count] if count < BLOCK else []

    def _when(self, conditions: Conditions) -> AbstractContextManager[None]:
        return self._function.when(reduce(operator.and_, conditions)) if conditions else nullcontext()
