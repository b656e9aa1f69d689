"""Emits what one thread computes at the points of its tile, each value and each load once."""

from collections.abc import Mapping
from dataclasses import dataclass

from schuss.compiler.llvm.builder import I64, IRFunction, Type, Value
from schuss.compiler.llvm.elementwise import OPERATIONS, cast
from schuss.compiler.llvm.expr_emitter import ExprEmitter, Point
from schuss.compiler.llvm.load_store import read, write
from schuss.compiler.loopir.kernel import Access, Axis, Buffer, Expr, Index, Indirect, LoopIndex, Store
from schuss.ir import primitives as p
from schuss.ir.primitives import Primitive

# By operation and kind of number. The others compare and swap, in the 64 bits that they were widened to.
_ATOMIC: dict[tuple[Primitive | None, str], str] = {
    (p.ADD, "f"): "fadd",
    (p.ADD, "i"): "add",
    (p.MAXIMUM, "i"): "max",
    (p.MINIMUM, "i"): "min",
}


@dataclass
class LaunchContext:
    """What the kernels of one launch share."""

    function: IRFunction
    pointers: dict[Buffer, Value]
    failures: Value | None  # the record of failed checks, if the program has checks
    shared: Value
    thread: Value
    steps: dict[LoopIndex, Value]
    known: dict[Expr, Value]  # where this block's strip lies

    def barrier(self) -> None:
        self.function.effect("nvvm.barrier.cta.sync.aligned.all", self.thread.like(0))


class ThreadEmitter(ExprEmitter):
    def __init__(self, context: LaunchContext, origin: dict[Axis, Value], widths: Mapping[Access, int] = {}):
        super().__init__(context.function, context.known, context.failures)
        self._context, self._origin, self._widths = context, origin, widths

    def prepared(self, store: Store, point: Point) -> tuple[Value, Value]:
        """The address and the value. Get them all before the first store, which may overwrite an operand."""
        base, distance = self._address(store.access, point)
        return base.offset(distance * store.access.buffer.dtype.itemsize), self.value(store.value, point)

    def _iota(self, index: Index, type: Type, point: Point) -> Value:
        return cast(self._moving_part(index, point) + (index.constant + point.distance(index)), type)

    def _load(self, expr: Expr, point: Point) -> Value:
        access = expr.payload
        dtype, width = access.buffer.dtype, self._widths.get(access, 1)
        base, distance = self._address(access, point)
        vector, lane = divmod(distance, width)
        if (base, vector, width) not in self._values:
            pointer = base.offset(vector * width * dtype.itemsize)
            self._values[base, vector, width] = read(pointer, Type.of(dtype, width), aligned=True)
        return self._values[base, vector, width].lane(lane)

    def _address(self, access: Access, point: Point) -> tuple[Value, int]:
        """A pointer that the whole tile shares, unless it is indirect, and a distance in elements."""
        index = access.indices[0]
        key = access.buffer, index.terms, *(point.along(indirect.axes) for indirect in access.indirects)
        if key not in self._values:
            offset = self._moving_part(index, point) * access.buffer.dtype.itemsize
            self._values[key] = self._context.pointers[access.buffer].offset(offset)
        return self._values[key], index.constant + point.distance(index)

    def _moving_part(self, index: Index, point: Point) -> Value:
        """The sum is taken in 32 bits if it fits, which is several times quicker."""
        narrow = max(map(abs, Index(index.terms).bounds)) < 1 << 31
        total = self.function.constant(self._context.thread.type if narrow else I64, 0)
        for term, factor in index.terms:
            if isinstance(term, Indirect):
                value = self.value(term.expr, point)
            else:
                value = self._origin[term] if isinstance(term, Axis) else self._context.steps[term]
            total += cast(value, total.type) * factor
        return cast(total, I64)


def commit(store: Store, pointer: Value, value: Value) -> None:
    """One that combines is atomic. Of plain stores to one place, any may stay."""
    function, instruction = pointer.function, _ATOMIC.get((store.combine, value.type.kind))
    if store.combine is None:
        write(pointer, value)
    elif instruction:
        function.emit(value.type, f"atomicrmw {instruction} {pointer}, {value} monotonic")
    else:
        with function.loop(-1, [pointer.load(I64)]) as loop:
            (seen,) = loop.carried
            wanted = OPERATIONS[store.combine](seen.convert("bitcast", value.type), value).convert(
                "bitcast", I64
            )
            pair = function.emit(I64, f"cmpxchg {pointer}, {seen}, {wanted} monotonic monotonic")
            loop.carried = [function.emit(I64, f"extractvalue {{i64, i1}} {pair.name}, 0")]
            loop.done = loop.carried[0].equals(seen)
