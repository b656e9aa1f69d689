"""Turns a kernel's expressions into straight-line LLVM IR, for either back end."""

from abc import ABC, abstractmethod
from itertools import repeat
from typing import Any, NamedTuple

from schuss.compiler.llvm.builder import IRFunction, Type, Value
from schuss.compiler.llvm.elementwise import OPERATIONS, cast
from schuss.compiler.llvm.load_store import checked
from schuss.compiler.loopir.kernel import IOTA, LOAD, Axis, Expr, Index
from schuss.ir import primitives as p

_ZEROS = repeat(0)


class Point(NamedTuple):
    """An element of a tile, by its offsets from the first; or `width` elements from there along `vector`."""

    offsets: dict[Axis, int]
    vector: Axis | None = None
    width: int = 1

    def along(self, axes: frozenset[Axis]) -> frozenset[tuple[Axis, int]]:
        """A key that is equal for points that differ only along other axes."""
        return frozenset([item for item in self.offsets.items() if item[1] and item[0] in axes])

    def distance(self, index: Index) -> int:
        """How much greater `index` is here than at the tile's first element."""
        offsets: dict[Any, int] = self.offsets
        distance = 0
        for term, factor in index.terms:
            distance += factor * offsets.get(term, 0)
        return distance


class ExprEmitter(ABC):
    """Emits each value of one tile once. A back end supplies the loads and the indices."""

    def __init__(self, function: IRFunction, invariants: dict[Expr, Value], failures: Value | None) -> None:
        """`invariants` are already computed. `failures` points to the record of failed checks, if any."""
        self.function, self._invariants, self._failures = function, invariants, failures
        self._values: dict[tuple[object, ...], Value] = {}

    def define(self, expr: Expr, point: Point, value: Value) -> None:
        self._values[expr, *map(point.offsets.get, expr.axes, _ZEROS)] = value

    def value(self, expr: Expr, point: Point) -> Value:
        """A scalar, unless it differs from lane to lane."""
        if expr in self._invariants:
            return self._invariants[expr]
        key = expr, *map(point.offsets.get, expr.axes, _ZEROS)
        if (value := self._values.get(key)) is None:
            own = point if point.vector in expr.axes else Point(point.offsets)
            value = self._values[key] = self._emit(expr, own)
        return value

    def _emit(self, expr: Expr, point: Point) -> Value:
        if expr.op is LOAD:
            return self._load(expr, point)
        type = Type.of(expr.dtype)
        if expr.op is IOTA:
            return self._iota(expr.payload, type, point)
        if expr.op is p.CONSTANT:
            return self.function.constant(type, expr.payload)
        args = [self.value(arg, point) for arg in expr.args]
        if expr.op is p.CAST:
            return cast(args[0], type)
        if expr.op is p.CHECK:
            assert self._failures is not None
            return checked(args[0], point.width, self._failures, *expr.payload)
        return self._apply(expr, args)

    def _apply(self, expr: Expr, args: list[Value]) -> Value:
        return OPERATIONS[expr.op](*args)

    @abstractmethod
    def _load(self, expr: Expr, point: Point) -> Value: ...

    @abstractmethod
    def _iota(self, index: Index, type: Type, point: Point) -> Value: ...
