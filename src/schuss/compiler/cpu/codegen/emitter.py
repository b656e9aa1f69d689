"""Emits straight-line code for the points of one box of a loop nest, each value and each load once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from schuss.compiler.cpu.codegen.bfloat16 import add_dot, pair
from schuss.compiler.cpu.codegen.shuffles import from_lanes, interleaved, resized, transposed
from schuss.compiler.cpu.cost_model import CpuCostModel
from schuss.compiler.cpu.schedule.bf16_packing import DOT, PAIR
from schuss.compiler.cpu.schedule.loop_nest import TRANSPOSED_TOGETHER, LoopNest
from schuss.compiler.llvm.builder import I32, I64, IRFunction, Type, Value
from schuss.compiler.llvm.elementwise import OPERATIONS, cast
from schuss.compiler.llvm.expr_emitter import ExprEmitter, Point
from schuss.compiler.llvm.load_store import read, write
from schuss.compiler.loopir.kernel import MIX, Access, Axis, Expr, Index, Store, Unrolled
from schuss.ir.storage import CACHE_LINE


@dataclass(frozen=True)
class IterationBox:
    """A box in a kernel's iteration space: its extents, and the indices and addresses of its first point."""

    extents: dict[Axis, int]
    origins: dict[Axis, Value]  # only of axes whose position is itself a value in the kernel
    pointers: dict[Access, Value]

    def moved(self, axis: Axis, offset: Value | int, extent: int) -> "IterationBox":
        origins, pointers = dict(self.origins), dict(self.pointers)
        if offset != 0:
            if axis in origins:
                origins[axis] += offset
            for access, pointer in pointers.items():
                if stride := access.indices[0].factor(axis):
                    pointers[access] = pointer.offset(offset * (stride * access.buffer.dtype.itemsize))
        return IterationBox(self.extents | {axis: extent}, origins, pointers)

    def pointing(self, access: Access, pointer: Value) -> "IterationBox":
        return replace(self, pointers=self.pointers | {access: pointer})


@dataclass
class KernelContext:
    """The values that hold throughout one kernel's function."""

    function: IRFunction
    invariants: dict[Expr, Value]
    failures: Value  # a flag for all the checks, then a flag and the refused value for each
    scratch: Value
    first_strip: Value  # if not, scratch memory is as the last call left it
    queue: Value  # of what to prefetch for later kernels
    costs: CpuCostModel


class TileEmitter(ExprEmitter):
    def __init__(self, context: KernelContext, nest: LoopNest, box: IterationBox) -> None:
        super().__init__(context.function, context.invariants, context.failures)
        self.context, self.nest, self.box = context, nest, box
        self._splats: dict[Value, Value] = {}

    def moved(self, axis: Axis, offset: Value | int, extent: int) -> "TileEmitter":
        return TileEmitter(self.context, self.nest, self.box.moved(axis, offset, extent))

    def points(self, axes: Sequence[Axis], vector: Axis | None) -> list[Point]:
        """The box's points along `axes`, the first outermost."""
        points = []
        for offsets in product(*(self._offsets(axis, vector) for axis in axes)):
            at = dict(zip(axes, offsets, strict=True))
            if vector in at:
                width = min(self.nest.lanes, self.box.extents[vector] - at[vector])
                points.append(Point(at, vector, width))
            else:
                points.append(Point(at))
        return points

    def tile(self, vector: Axis | None) -> list[Point]:
        """The tile's points, longer side outermost: values along the shorter then stay in registers."""
        axes = [axis for axis in self.nest.kernel.free if self.box.extents[axis] > 1 or axis is vector]
        return self.points(sorted(axes, key=lambda axis: -len(self._offsets(axis, vector))), vector)

    def _offsets(self, axis: Axis, vector: Axis | None) -> range:
        return range(0, self.box.extents[axis], self.nest.lanes if axis is vector else 1)

    def widened(self, value: Value, lanes: int) -> Value:
        if value.type.lanes >= lanes:
            return value
        if value not in self._splats:
            self._splats[value] = value.splat(lanes)
        return self._splats[value]

    def store(self, stores: Sequence[Store], point: Point) -> None:
        if not self.nest.kernel.unrolled:
            self._store(stores, point)
            return
        points = [point]
        for axis in self.nest.kernel.unrolled:
            points = [each for outer in points for each in _along(outer, axis)]
        woven = [store for store in stores if self._fills_its_gaps(store, point)]
        values = {store: [self._stored(store, each) for each in points] for store in woven}
        for each in points:
            self._store([store for store in stores if store not in woven], each)
        for store, own in values.items():
            self._store_interleaved(store.access, points, own)

    def _fills_its_gaps(self, store: Store, point: Point) -> bool:
        axis = self._interleaving_axis(store.access, point)
        return axis is not None and axis.extent == store.access.indices[0].factor(point.vector)

    def _stored(self, store: Store, point: Point) -> Value:
        return self.widened(self.value(store.value, point), self._lanes(point))

    def _store_interleaved(self, access: Access, points: list[Point], values: list[Value]) -> None:
        axis = self._interleaving_axis(access, points[0])
        assert axis
        by_offsets = {point.along(access.axes): value for point, value in zip(points, values, strict=True)}
        for first in (point for point in points if not point.offsets[axis]):
            group = [by_offsets[point.along(access.axes)] for point in _along(first, axis)]
            (pointer,) = self._addresses(access, Point(first.offsets))
            write(pointer, interleaved(group, first.width))

    def _store(self, stores: Sequence[Store], point: Point) -> None:
        # Every value first: a store may overwrite what another's value is computed from.
        values = [self._stored(store, point) for store in stores]
        addresses = [self._addresses(store.access, point) for store in stores]
        for store, value, pointers in zip(stores, values, addresses, strict=True):
            row = self.nest.rows.get(store.access.buffer)
            roomy = row == point.width or (row and point.vector is self.nest.vector)
            if not self._contiguous(store.access, point):
                pieces = [value.lane(lane) for lane in range(point.width)]
            else:
                pieces = [value if roomy else resized(value, point.width)]
            for pointer, piece in zip(pointers, pieces, strict=True):
                if store.combine:
                    piece = OPERATIONS[store.combine](read(pointer, piece.type), piece)
                write(pointer, piece)

    def prefetch(self, access: Access, tile: Sequence[Point], ahead: int = 0) -> None:
        index, size = access.indices[0], access.buffer.dtype.itemsize
        self._prefetch(
            access, self.box.pointers[access], [point.distance(index) * size + ahead for point in tile]
        )

    def prefetch_rows(self, access: Access, tile: Sequence[Point]) -> None:
        """Like `prefetch`, for an access whose row is looked up."""
        (start,), index = self._addresses(access, Point({})), access.indices[0]
        self._prefetch(
            access, start, [point.distance(index) * access.buffer.dtype.itemsize for point in tile]
        )

    def prefetch_run(self, access: Access, size: int) -> None:
        """Prefetches `size` bytes, from the box's first point on."""
        (start,) = self._addresses(access, Point({}))
        self._prefetch(access, start, range(0, size + CACHE_LINE - 1, CACHE_LINE))

    def _prefetch(self, access: Access, start: Value, distances: Sequence[int]) -> None:
        self.prefetch_lines(
            start, distances, any(store.access == access for store in self.nest.kernel.stores)
        )

    def prefetch_lines(self, start: Value, distances: Sequence[int], written: bool = False) -> None:
        options = [self.function.constant(I32, n) for n in (written, 3, 1)]  # into the nearest data cache
        for distance in {distance // CACHE_LINE: distance for distance in distances}.values():
            self.function.effect("prefetch.p0", start.offset(distance), *options)

    def _lanes(self, point: Point) -> int:
        return self.nest.lanes if point.vector else 1

    def _emit(self, expr: Expr, point: Point) -> Value:
        return self._mix(expr, point) if expr.op is MIX else super()._emit(expr, point)

    def _mix(self, expr: Expr, point: Point) -> Value:
        """Finds the values along the whole target axis at once, which frees the operands' registers."""
        source, target, factors = expr.payload
        values = [self.value(expr.args[0], each) for each in _along(point, source)]
        for matrix in factors:
            values = [_weighted_sum(values, row) for row in matrix]
        for each, value in zip(_along(point, target), values, strict=True):
            self.define(expr, each, value)
        return values[point.offsets[target]]

    def _apply(self, expr: Expr, args: list[Value]) -> Value:
        lanes = max([arg.type.lanes for arg in args])
        args = [arg if arg.type.lanes == lanes else self.widened(arg, lanes) for arg in args]
        if expr.op is DOT:
            zero = self.function.constant(Type.of(expr.dtype, lanes), 0)
            return add_dot(zero, args[0], args[1], expr.payload)
        return pair(*args) if expr.op is PAIR else super()._apply(expr, args)

    def _iota(self, index: Index, type: Type, point: Point) -> Value:
        first = self.function.constant(I64, index.constant + point.distance(index))
        for axis, origin in self.box.origins.items():
            first = first + origin * index.factor(axis) if index.factor(axis) else first
        whole = type if type.kind in "iu" else I64
        result = cast(first, whole).splat(self._lanes(point))
        if point.vector:
            step = index.factor(point.vector)
            result += self.function.vector(whole, [step * lane for lane in range(self.nest.lanes)])
        for indirect, factor in index.indirects:
            result += self.widened(cast(self.value(indirect, point) * factor, whole), self._lanes(point))
        return cast(result, type)

    def _contiguous(self, access: Access, point: Point, step: int = 1) -> bool:
        if point.vector is None:
            return True
        for indirect in access.indirects:
            if point.vector in indirect.axes:
                return False
        return access.indices[0].factor(point.vector) == step

    def _addresses(self, access: Access, point: Point) -> list[Value]:
        """One address for a contiguous vector, and otherwise one for each lane."""
        index, size = access.indices[0], access.buffer.dtype.itemsize
        start, first = self.box.pointers[access], point.distance(index)
        lanes = 1 if self._contiguous(access, point) else point.width
        addresses, step = [], index.factor(point.vector) if lanes > 1 else 0
        for lane in range(lanes):
            pointer = start
            for indirect, factor in index.indirects if access.indirects else ():
                if indirect not in self.context.invariants:
                    pointer = pointer.offset(self.value(indirect, point).lane(lane) * (factor * size))
            addresses.append(pointer.offset((first + lane * step) * size))
        return addresses

    def _load(self, expr: Expr, point: Point) -> Value:
        access, type, lanes = expr.payload, Type.of(expr.dtype), self._lanes(point)
        if self._contiguous(access, point):
            (pointer,) = self._addresses(access, point)
            safe = lanes if access.buffer.padded else point.width
            return resized(read(pointer, type.with_lanes(safe)), lanes)
        if self._contiguous(access, point, step=-1):
            backwards = read(self._addresses(access, point)[-1], type.with_lanes(point.width))
            return resized(
                backwards.shuffle(range(point.width)[::-1]) if point.width > 1 else backwards, lanes
            )
        if axis := self._interleaving_axis(access, point):
            return self._load_interleaved(expr, point, axis)
        if self._contiguous(access, point, step=2) and point.width >= TRANSPOSED_TOGETHER:
            (pointer,) = self._addresses(access, Point(point.offsets))
            return resized(_read_every_other(pointer, type.with_lanes(point.width)), lanes)
        along = self._transposable_axis(access, point)
        if along is None:
            return from_lanes([read(pointer, type) for pointer in self._addresses(access, point)], lanes)
        first = point.offsets[along] // TRANSPOSED_TOGETHER * TRANSPOSED_TOGETHER
        offsets = range(first, first + TRANSPOSED_TOGETHER)
        group = [point._replace(offsets=point.offsets | {along: offset}) for offset in offsets]
        starts = self._addresses(access, group[0])
        rows = [read(start, type.with_lanes(len(group))) for start in starts]
        if any(point.vector in indirect.axes for indirect in access.indirects):
            for start in starts:  # more rows are in progress than the processor can follow
                self._prefetch(access, start, [2 * CACHE_LINE])
        for member, column in zip(group, transposed(rows, lanes), strict=True):
            self.define(expr, member, column)
        return self.value(expr, point)

    def _interleaving_axis(self, access: Access, point: Point) -> Axis | None:
        """An unrolled axis that fills the gaps between the lanes, as `k<4` does in `x[4 * lane + k]`."""
        if not self.nest.kernel.unrolled or access.indirects:
            return None
        index = access.indices[0]
        step = index.factor(point.vector)
        fills = (axis for axis in access.axes if isinstance(axis, Unrolled) and index.factor(axis) == 1)
        return next((axis for axis in fills if 1 < step <= axis.extent), None)

    def _load_interleaved(self, expr: Expr, point: Point, axis: Axis) -> Value:
        step = expr.payload.indices[0].factor(point.vector)
        first = min(point.offsets[axis] // step * step, axis.extent - step)
        group = _along(point, axis)[first : first + step]
        (pointer,) = self._addresses(expr.payload, Point(group[0].offsets))
        elements = read(pointer, Type.of(expr.dtype, step * point.width))
        for number, member in enumerate(group):
            picks = [step * min(lane, point.width - 1) + number for lane in range(self.nest.lanes)]
            self.define(expr, member, elements.shuffle(picks))
        return self.value(expr, point)

    def _transposable_axis(self, access: Access, point: Point) -> Axis | None:
        """An axis along which each lane's next few elements are adjacent, and all are in this box."""
        for axis, offset in point.offsets.items():
            end = (offset // TRANSPOSED_TOGETHER + 1) * TRANSPOSED_TOGETHER
            fits = axis is not point.vector and end <= self.box.extents.get(axis, axis.extent)
            if fits and self.nest.lanes >= TRANSPOSED_TOGETHER and self._contiguous(access, Point({}, axis)):
                return axis
        return None


def _along(point: Point, axis: Axis) -> list[Point]:
    return [point._replace(offsets=point.offsets | {axis: offset}) for offset in range(axis.extent)]


def _weighted_sum(values: Sequence[Value], weights: Sequence[float]) -> Value:
    terms = [(weight, value) for weight, value in zip(weights, values, strict=True) if weight]
    (weight, value), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = value if weight == 1 else value * weight
    for weight, value in rest:
        total = total + value if weight == 1 else total - value if weight == -1 else value.fma(weight, total)
    return total


def _read_every_other(pointer: Value, type: Type) -> Value:
    """Two reads overlap by one element, so that the second ends on the last one that is wanted."""
    lanes = type.lanes
    first, second = read(pointer, type), read(pointer.offset((lanes - 1) * type.size), type)
    return first.shuffle([at + (at >= lanes) for at in range(0, 2 * lanes, 2)], second)
