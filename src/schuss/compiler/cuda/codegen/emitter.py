"""Emits what one thread computes at the points of its tile, each value and each load once."""

from dataclasses import dataclass

from schuss.compiler.llvm.builder import I64, Function, Type, Value
from schuss.compiler.llvm.elementwise import OPERATIONS, cast
from schuss.compiler.llvm.load_store import checked, read, write
from schuss.compiler.loopir.kernel import LOAD, POSITION, Access, Axis, Buffer, Expr, Index, Store
from schuss.ir import primitives as p

Point = dict[Axis, int]  # from the tile's origin


@dataclass
class Frame:
    """What the kernels of one launch share."""

    function: Function
    pointers: dict[Buffer, Value]
    failures: Value | None  # the record of failed checks, if the program has checks
    shared: Value
    thread: Value
    known: dict[Expr, Value]  # where this block's strip lies

    def barrier(self) -> None:
        self.function.effect("nvvm.barrier.cta.sync.aligned.all", self.thread.like(0))


class Points:
    def __init__(
        self, frame: Frame, origin: dict[Axis, Value], widths: dict[Access, int] | None = None
    ) -> None:
        self._frame, self._origin, self._widths = frame, origin, widths or {}
        self._values: dict[tuple[object, ...], Value] = {}

    def define(self, expr: Expr, value: Value) -> None:
        self._values[expr, _along(expr.axes, {})] = value

    def value(self, expr: Expr, point: Point) -> Value:
        if expr in self._frame.known:
            return self._frame.known[expr]
        key = expr, _along(expr.axes, point)
        if key not in self._values:
            self._values[key] = self._computed(expr, point)
        return self._values[key]

    def prepared(self, store: Store, point: Point) -> tuple[Value, Value]:
        """The address and the value. Get them all before the first store, which may overwrite an operand."""
        base, distance = self._address(store.access, point)
        return base.offset(distance * store.access.buffer.dtype.itemsize), self.value(store.value, point)

    def _computed(self, expr: Expr, point: Point) -> Value:
        type = Type.of(expr.dtype)
        if expr.op is LOAD:
            return self._load(expr.detail, point)
        if expr.op is POSITION:
            return cast(self._moving_part(expr.detail, point) + _distance(expr.detail, point), type)
        if expr.op is p.CONSTANT:
            return self._frame.function.constant(type, expr.detail)
        args = [self.value(arg, point) for arg in expr.args]
        if expr.op is p.CAST:
            return cast(args[0], type)
        if expr.op is p.CHECK:
            assert self._frame.failures is not None
            return checked(args[0], self._frame.failures, *expr.detail)
        return OPERATIONS[expr.op](*args)

    def _load(self, access: Access, point: Point) -> Value:
        dtype, width = access.buffer.dtype, self._widths.get(access, 1)
        base, distance = self._address(access, point)
        vector, lane = divmod(distance, width)
        if (base, vector, width) not in self._values:
            pointer = base.offset(vector * width * dtype.itemsize)
            self._values[base, vector, width] = read(pointer, Type.of(dtype, width), aligned=True)
        return self._values[base, vector, width].lane(lane)

    def _address(self, access: Access, point: Point) -> tuple[Value, int]:
        """A pointer that the whole tile shares, unless it is looked up, and a distance in elements."""
        index = access.indices[0]
        key = access.buffer, index.terms, *(_along(lookup.axes, point) for lookup in access.lookups)
        if key not in self._values:
            offset = self._moving_part(index, point) * access.buffer.dtype.itemsize
            self._values[key] = self._frame.pointers[access.buffer].offset(offset)
        return self._values[key], _distance(index, point)

    def _moving_part(self, index: Index, point: Point) -> Value:
        """The sum is taken in 32 bits if it fits, which is several times quicker."""
        narrow = max(map(abs, Index(index.terms).bounds)) < 1 << 31
        total = self._frame.function.constant(self._frame.thread.type if narrow else I64, 0)
        for term, factor in index.terms:
            value = self._origin[term] if isinstance(term, Axis) else self.value(term.expr, point)
            total += cast(value, total.type) * factor
        return cast(total, I64)


def commit(store: Store, pointer: Value, value: Value, atomically: bool) -> None:
    """The only colliding stores that do not add are of rising numbers, of which the last is the greatest."""
    if not atomically:
        write(pointer, value)
        return
    assert store.add or value.type.kind == "i"
    operation = "max" if not store.add else "fadd" if value.type.kind == "f" else "add"
    pointer.function.emit(value.type, f"atomicrmw {operation} {pointer}, {value} monotonic")


def _along(axes: frozenset[Axis], point: Point) -> frozenset[tuple[Axis, int]]:
    return frozenset(item for item in point.items() if item[1] and item[0] in axes)


def _distance(index: Index, point: Point) -> int:
    return index.constant + sum(index.factor(axis) * offset for axis, offset in point.items())
