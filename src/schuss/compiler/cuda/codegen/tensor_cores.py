"""Emits one block of a contraction whose warps multiply with `mma.sync.m16n8k16`.

Thread 4g + t of a warp loads the g-th tile of rows and the g-th of columns, at the t-th tile of terms. It
gets the sums of those rows for the tiles of columns 2t and 2t + 1.
"""

import operator
from functools import reduce
from itertools import product

from schuss.compiler.cuda.codegen.block import BlockEmitter, Conditions, digits, joined, least
from schuss.compiler.cuda.codegen.emitter import ThreadEmitter
from schuss.compiler.cuda.schedule.tensor_cores import FRAGMENT, WARP_SHAPE, Side, TensorCoreMapping
from schuss.compiler.cuda.target import WARP
from schuss.compiler.llvm.builder import I32, Type, Value
from schuss.compiler.llvm.expr_emitter import Point
from schuss.compiler.llvm.load_store import write
from schuss.compiler.loopir.kernel import Axis, Expr

_Offsets = dict[Axis, int]

_PAIR = Type("B", 16, 2)
_MMA, _SUMS = "@llvm.nvvm.mma.m16n8k16.row.col.bf16", "{float, float, float, float}"


class TensorCoreEmitter(BlockEmitter):
    _mapping: TensorCoreMapping

    def emit(self) -> None:
        mapping, thread = self._mapping, self._thread
        warp = digits(thread // WARP, mapping.warp_grid)
        batch, row, column, term = (at * size for at, size in zip(warp, WARP_SHAPE, strict=True))
        group, member = digits(thread % WARP, WARP_SHAPE[Side.COLUMNS :])
        with self._when(self._below(thread, mapping.warps * WARP)):
            lanes, (*_, has_terms) = self._lanes(batch, row + group, column + group, term + member)
            totals = self._reduce(lanes, has_terms)
            for half in range(2):
                lanes, exists = self._lanes(batch, row + group, column + member * 2 + half)
                with self._when([condition for side in exists for condition in side]):
                    self._share(lanes, warp[Side.TERMS], totals[half::2])
        self._context.barrier()
        self._epilogue_loop()

    def _axes(self, side: Side) -> tuple[Axis, ...]:
        axes = self._kernel.free + self._kernel.reduced
        return tuple(axis for axis, own in zip(axes, self._mapping.sides, strict=True) if own is side)

    def _lanes(self, *numbers: Value) -> tuple[dict[Axis, Value], list[Conditions]]:
        """From a thread's number on each side, its place along each axis, and whether the mapping has it."""
        lanes: dict[Axis, Value] = {}
        exists = []
        for side, number, count in zip(Side, numbers, self._mapping.thread_grid, strict=False):
            exists.append([number < count] if count % WARP_SHAPE[side] else [])
            lanes |= self._digits(least(number, count - 1), self._axes(side), self._threads)
        return lanes, exists

    def _fragments(self, side: Side) -> list[list[_Offsets | None]]:
        size = FRAGMENT[side]
        points = [*self._offsets(self._axes(side)), *[None] * (size - 1)]
        return [points[n * size : (n + 1) * size] for n in range(self._mapping.fragments[side])]

    def _instructions(self) -> list[tuple[list[_Offsets | None], ...]]:
        """For each, the tile's points along the free sides. Each has four sums."""
        return list(product(*map(self._fragments, (Side.BATCH, Side.ROWS, Side.COLUMNS))))

    def _empty_sums(self) -> list[Value]:
        return [self._function.constant(Type("f", 32), 0)] * self._mapping.sums

    def _accumulated(self, emitter: ThreadEmitter, totals: list[Value], inside: Conditions) -> list[Value]:
        totals, (left, right) = list(totals), self._kernel.reductions[0].args[0].args
        keep = reduce(operator.and_, inside) if inside else None
        words: dict[tuple[Value | None, ...], Value] = {}

        def word(factor: Expr, terms: list[_Offsets | None], *place: _Offsets | None) -> Value:
            pair = tuple(_element(emitter, factor, term, *place) for term in terms)
            if pair not in words:
                zero = totals[0].like(0)
                rounded = self._function.intrinsic("nvvm.ff2bf16x2.rn", _PAIR, *(x or zero for x in pair))
                packed = self._function.emit(I32, f"bitcast {rounded} to {I32}")
                words[pair] = keep.select(packed, 0) if keep else packed
            return words[pair]

        for terms in self._fragments(Side.TERMS):
            halves = terms[:2], terms[2:]
            for n, ((batch,), rows, (column,)) in enumerate(self._instructions()):
                operands = [word(left, half, batch, row) for half in halves for row in rows]
                operands += [word(right, half, batch, column) for half in halves]
                totals[4 * n : 4 * n + 4] = _multiplied(operands, totals[4 * n : 4 * n + 4])
        return totals

    def _share(self, lanes: dict[Axis, Value], part: Value, totals: list[Value]) -> None:
        """Puts sums where the epilogue looks for those of an ordinary thread."""
        free, mapping = self._kernel.free, self._mapping
        x = joined([lanes[axis] for axis in free], [self._threads[axis] for axis in free], part.like(0))
        slot, registers = part * (mapping.output_threads | 1) + x, self._offsets(free)
        points = [(batch, row, column) for (batch,), rows, (column,) in self._instructions() for row in rows]
        for parts, total in zip(points, totals, strict=True):
            if (point := _merged(*parts)) is not None:
                place = slot + registers.index(point) * mapping.pitch
                write(self._shared_slot(self._kernel.reductions[0], place), total)


def _merged(*parts: _Offsets | None) -> _Offsets | None:
    """None if any part only fills a fragment."""
    return None if None in parts else {axis: n for part in parts if part for axis, n in part.items()}


def _element(emitter: ThreadEmitter, factor: Expr, *parts: _Offsets | None) -> Value | None:
    point = _merged(*parts)
    return None if point is None else emitter.value(factor, Point(point))


def _multiplied(operands: list[Value], sums: list[Value]) -> list[Value]:
    function, arguments, type = sums[0].function, [*operands, *sums], sums[0].type
    types = ", ".join(str(argument.type) for argument in arguments)
    function.module.declarations[_MMA] = f"declare {_SUMS} {_MMA}({types})"
    result = function.emit(type, f"call {_SUMS} {_MMA}({', '.join(map(str, arguments))})")
    return [function.emit(type, f"extractvalue {_SUMS} {result.name}, {n}") for n in range(len(sums))]
