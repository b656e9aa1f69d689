"""Emits the prefetches that go with a tile, or with a row of a gather."""

from typing import NamedTuple

from schuss.compiler.cpu.codegen.emitter import IterationBox, TileEmitter
from schuss.compiler.cpu.schedule.loop_nest import NextBlock
from schuss.compiler.llvm.builder import I64, Value
from schuss.compiler.llvm.expr_emitter import Point
from schuss.compiler.loopir.kernel import Access, Axis, Index
from schuss.ir.storage import CACHE_LINE


class EpiloguePrefetcher(NamedTuple):
    """A core stalls on a burst of prefetches, or drops them. So a reduction takes one row now and then."""

    emitter: TileEmitter
    tile: list[Point]

    @property
    def rows(self) -> int:
        """In how many parts its work can be done."""
        is_idle = not self.emitter.nest.prefetched and not self.emitter.nest.partial_sums
        return 1 if is_idle or self._along is None else self.emitter.box.extents[self._along]

    @property
    def _along(self) -> Axis | None:
        return next((axis for axis in self.tile[0].offsets if axis is not self.emitter.nest.vector), None)

    def emit(self, row: Value | None = None) -> None:
        """For one row, or for all."""
        emitter, points, nest = self.emitter, self.tile, self.emitter.nest
        if row and (along := self._along):
            emitter, points = emitter.moved(along, row, 1), [at for at in points if not at.offsets[along]]
        if nest.partial_sums and not nest.masks:
            emitter.prefetch(nest.partial_sums, points)
        if nest.prefetch_distance:
            axis, distance = nest.prefetch_distance
            origin, extent = emitter.box.origins[axis], emitter.box.extents[axis]
            within = origin <= axis.extent - extent - distance  # further on lie another thread's lines
            emitter = emitter.moved(axis, within.select(distance, origin.like(0)), extent)
        for access in nest.prefetched:
            emitter.prefetch(access, points)


class Lookahead(NamedTuple):
    """Follows the loops down to a tile, which prefetches its share of an operand's next block."""

    plan: NextBlock
    source: Value  # of the next block
    tile: Value  # its number among those that read the present one

    @staticmethod
    def first(plan: NextBlock, box: IterationBox) -> "Lookahead":
        start = box.pointers[plan.source]
        return Lookahead(plan, start, start.function.constant(I64, 0))

    def within(self, depth: int, axis: Axis, box: IterationBox, number: Value, count: int) -> "Lookahead":
        """For one of the `count` iterations of the loop at `depth`."""
        if count == 1:
            return self
        if depth >= self.plan.depth:
            return self._replace(tile=self.tile * count + number)
        following = box.moved(axis, box.extents[axis], 1).pointers[self.plan.source]
        return self._replace(source=number.equals(count - 1).select(self.source, following))

    def emit(self, emitter: TileEmitter) -> None:
        _, _, rows, stride, height, width, across = self.plan
        first, column = self.tile // across * height, self.tile % across * width
        with emitter.function.when(first < rows):
            lines = [row * stride + line for row in range(height) for line in range(0, width, CACHE_LINE)]
            emitter.prefetch_lines(self.source.offset(first * stride + column), lines)


def prefetch_later_rows(emitter: TileEmitter, rows: Axis, access: Access) -> None:
    """Prefetches their starts, from which the hardware foresees the rest. No index past the last is read."""
    costs = emitter.context.costs
    row = Index(tuple(term for term in access.indices[0].terms if isinstance(term[0], Axis)))
    size = min((row.bounds[1] + 1) * access.buffer.dtype.itemsize, costs.gather_row_bytes)
    left = rows.extent - 1 - emitter.box.origins[rows]
    ahead = min(costs.gather_bytes_ahead // size, costs.gather_rows_ahead)
    for later in range(ahead, ahead + emitter.box.extents[rows]):
        emitter.moved(rows, (left < later).select(left, later), 1).prefetch_run(access, size)
