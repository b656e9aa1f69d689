"""Seeded random graphs with loops, whose bodies are random graphs themselves."""

import math

import numpy as np
from random_graphs import RandomGraph

from schuss.ir import primitives as p
from schuss.ir.loops import CARRY, FINAL, STACK


class RandomLoops(RandomGraph):
    def __init__(self, seed, operations, **options):
        self.step, self.depth = None, 0
        super().__init__(seed, operations, **options)

    def recent(self):
        if self.depth == 0 and not self.graph.ends and len(self.nodes) > 1:
            self.nodes.append(self.make_loop(super().recent()) or self.nodes[-1])
        return super().recent()

    def make_loop(self, x):
        if self.depth > 1 or math.prod(x.shape) > 5000:
            return None
        has_rows = bool(x.shape) and x.shape[0] < 20 and self.chance(0.6)
        length = x.shape[0] if has_rows else self.pick([0, 1, 2, 3, 3, 5])
        count = self.input((), self.rng.integers(length + 1)) if self.chance(0.4) else None
        outer, known = self.step, len(self.nodes)
        step = self.step = self.graph.loop(count, length, self.chance(0.5), outer)
        self.depth += 1
        row = self.apply(p.GATHER, x, step) if has_rows else x
        starts = [self.constant(1) if self.chance(0.2) else self.input(row.shape), self.pick(self.nodes), row]
        starts = [node for node in starts if node.step is not step]
        carries = [self.apply(CARRY, step, node) for node in starts[: self.pick([0, 1, 1, 2, 3])]]
        self.nodes += [self.apply(p.ADD, row, self.apply(p.CAST, step, dtype=self.dtype)), *carries]
        if carries:
            self.nodes.append(self.apply(p.SUB, row, carries[0]))
        self.grow(len(self.nodes) + self.pick([1, 3, 6]))

        body = self.nodes[known:]
        end = self.graph.close(step, {carry: self.next_value(carry, body) for carry in carries})
        results = [self.apply(FINAL, end, carry) for carry in carries]
        for value in (self.pick(body), body[-1]):
            if math.prod(value.shape) * length <= 60_000 and len(value.shape) < 6:
                results.append(self.valid_rows(self.apply(STACK, end, value), step.args[0]))
        self.step, self.depth = outer, self.depth - 1
        self.nodes[known:] = results[:-1]
        return results[-1] if results else None

    def next_value(self, carry, body):
        alike = [node for node in body if node.shape == carry.shape]
        if self.chance(0.2):  # itself, say, or another carry
            return self.pick(alike)
        value = body[-1]
        if value.shape != carry.shape:
            value = self.apply(p.SUM, self.tamed(value), axes=tuple(range(len(value.shape))))
        return self.tamed(self.apply(p.SUB, alike[-1], value))

    def valid_rows(self, stack, count):
        rows = self.apply(p.ARANGE, length=stack.shape[0], dtype=np.dtype(np.int64))
        valid = self.graph.reshape(
            self.apply(p.LESS, rows, count), stack.shape[:1] + (1,) * (len(stack.shape) - 1)
        )
        return stack if count.op is p.CONSTANT else self.apply(p.WHERE, valid, stack, self.constant(0))
