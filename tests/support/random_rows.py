"""Seeded random graphs that write to a few rows or slices of their arrays, and read them before and after."""

import math

import numpy as np
from random_graphs import RandomGraph
from random_loops import RandomLoops

from schuss.compiler.passes import sparse_updates
from schuss.ir import primitives as p
from schuss.ir.primitives import BOOL, INT64, Region
from schuss.ir.storage import Storage


def rewrite_at_any_size(monkeypatch):
    costs = sparse_updates.SHARED_COSTS._replace(min_sparse_elements=1, min_rows_per_index=2)
    monkeypatch.setattr(sparse_updates, "SHARED_COSTS", costs)


class RandomRows(RandomGraph):
    """Without NaN and infinity, whose product with zero an update of a few rows leaves out."""

    def __init__(self, seed, operations, **options):
        self.tables = {}  # each state, with its latest contents
        super().__init__(seed, 2 * operations, **options | {"specials": False})
        self.graph.updates |= {old: new for old, new in self.tables.items() if new.step is None}
        self.graph.updates = {old: new for old, new in self.graph.updates.items() if old is not new}

    def pick(self, choices):
        if callable(choices[0]) and self.chance(0.5):
            choices = [self.make_update, self.make_index_write, self.make_slice_writes, self.make_sparse_read]
        return super().pick(choices)

    def table(self, x):
        """An array to write to, and the state that it stands for, if any."""
        if math.prod(x.shape) > 1 and self.chance(0.4):
            return self.pick([node for node in self.nodes if node.shape == x.shape]), None
        usable = [old for old, new in self.tables.items() if new in self.nodes]
        if not usable or self.chance(0.3):
            shape = (
                self.pick([7, 24, 100]),
                *(self.pick([1, 3, 16, 20]) for _ in range(self.pick([0, 1, 1, 2]))),
            )
            old = self.graph.state(Storage(self.rng.integers(-3, 4, shape).astype(self.dtype)))
            self.nodes.append(self.tables.setdefault(old, old))
            usable = [old]
        return self.tables[old := self.pick(usable)], old

    def written(self, old, new):
        if old is not None and new.step is None:
            self.tables[old] = new
        return new

    def indices(self, lengths):
        shape = self.pick([(), (1,), (2,), (3,), (2, 3), (11,)])
        indices = [
            self.input(shape, self.rng.integers(min(n, self.pick([2, n])), size=shape)) for n in lengths
        ]
        if self.chance(0.5):
            indices[0] = self.apply(p.CHECK, indices[0], low=0, high=lengths[0], message="{}")
        return indices

    def rows_for(self, table, indices):
        rows = self.apply(p.GATHER, table, *indices)
        return self.tamed(self.make_binary(rows)) if self.chance(0.8) else rows

    def gradient(self, table, rank):
        total = None
        for _ in range(self.pick([1, 1, 2, 3])):
            at = self.indices(table.shape[:rank])
            part = self.apply(
                p.SCATTER, self.rows_for(table, at), *at, shape=table.shape, add=self.chance(0.85)
            )
            total = part if total is None else self.apply(p.ADD, total, part)
        return total

    def turned(self, table):
        """The table with its axes in any order, how many to index, and the way back."""
        order = self.rng.permutation(len(table.shape)) if self.chance(0.3) else np.arange(len(table.shape))
        forth, back = (tuple(each.tolist()) for each in (order, np.argsort(order)))
        rank = min(len(order), self.pick([1, 1, 2]))
        return self.apply(p.PERMUTE, table, order=forth), rank, lambda x: self.apply(p.PERMUTE, x, order=back)

    def make_update(self, x):
        table, old = self.table(x)
        source, rank, back = self.turned(table)
        step = back(self.gradient(source, rank))
        if self.chance(0.3):
            axes = tuple(axis for axis in range(len(step.shape)) if self.chance(0.5))
            kept = tuple(1 if axis in axes else n for axis, n in enumerate(step.shape))
            size = self.apply(self.pick([p.SUM, p.MAX]), self.apply(p.ABS, step), axes=axes)
            step = self.apply(p.MUL, step, self.tamed(self.graph.reshape(size, kept)))
        if self.chance(0.6):
            step = self.apply(p.MUL, step, self.tamed(self.partner(step)))
        return self.written(old, self.apply(self.pick([p.ADD, p.SUB]), table, self.tamed(step)))

    def tamed(self, x):
        """With limits that the compiler knows, so that it sees zero stay zero."""
        if self.chance(0.5):
            return super().tamed(x)
        return self.apply(p.MINIMUM, self.apply(p.MAXIMUM, x, self.constant(-1)), self.constant(1))

    def make_sparse_read(self, x):
        source, rank, _ = self.turned(self.table(x)[0])
        if self.chance(0.3):
            at, combine = self.indices(source.shape[:rank]), self.pick([p.MAXIMUM, p.MINIMUM, p.MUL])
            operands = (
                self.tamed(source),
                self.apply(p.MINIMUM, self.apply(p.ABS, self.rows_for(source, at)), self.constant(2)),
            )
            return self.tamed(
                self.apply(p.SCATTER_ONTO, *operands, *at, axes=tuple(range(rank)), combine=combine)
            )
        gradient = self.gradient(source, rank)
        if self.chance(0.5):
            return self.apply(p.GATHER, gradient, *self.indices(source.shape[:rank]))
        axes = tuple(axis for axis in range(len(source.shape)) if axis < rank or self.chance(0.5))
        return self.tamed(self.apply(self.pick([p.SUM, p.MAX]), gradient, axes=axes))

    def make_index_write(self, x):
        table, old = self.table(x)
        source, rank, back = self.turned(table)
        at, lengths = self.indices(source.shape[:rank]), source.shape[:rank]
        marks = self.graph.broadcast(self.graph.constant(1, INT64), at[0].shape)
        hit = self.apply(
            p.LESS, self.graph.constant(0, INT64), self.apply(p.SCATTER, marks, *at, shape=lengths, add=False)
        )
        placed = self.apply(p.SCATTER, self.rows_for(source, at), *at, shape=source.shape, add=False)
        hit = self.graph.reshape(hit, lengths + (1,) * (len(source.shape) - rank))
        return self.written(old, back(self.apply(p.WHERE, hit, placed, source)))

    def row(self, shape, axis):
        start = tuple(int(self.rng.integers(min(n, 3))) * (a == axis) for a, n in enumerate(shape))
        return Region(start, (1,) * len(shape)), tuple(1 if a == axis else n for a, n in enumerate(shape))

    def make_slice_writes(self, x):
        table, old = self.table(x)
        axis = int(self.rng.integers(len(table.shape)))
        for _ in range(self.pick([1, 2, 4])):
            region, shape = self.row(table.shape, axis) if self.chance(0.7) else self.region(table.shape)
            read, own = self.row(table.shape, axis) if self.chance(0.5) else self.region(table.shape)
            self.nodes.append(self.apply(p.SLICE, table, region=read, shape=own))
            part = self.nodes[-1] if own == shape else self.apply(p.SLICE, table, region=region, shape=shape)
            part = self.tamed(self.make_binary(part)) if self.chance(0.8) else part
            inside, placed = (
                self.apply(p.PLACE, block, regions=(region,), shape=table.shape)
                for block in (self.graph.broadcast(self.graph.constant(True, BOOL), shape), part)
            )
            self.nodes.append(table := self.apply(p.WHERE, inside, placed, table))
        return self.written(old, table)


class RandomRowsInLoops(RandomRows, RandomLoops):
    def next_value(self, carry, body):
        if math.prod(carry.shape) < 2 or self.chance(0.4):
            return super().next_value(carry, body)
        return self.apply(p.ADD, carry, self.tamed(self.gradient(carry, 1)))
