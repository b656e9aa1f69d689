"""Writes sorts and running sums out in operations that lowering knows.

argsort(x), short        →    rank[i] = Σ_j (x[j] comes before x[i]);  order[r] = Σ_i i (rank[i] == r)
argsort(x), long         →    the back end's own sort, of integer keys in the order of x
argsort(x, count=k)      →    the first k of those k groups of elements whose own first come first
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from schuss.compiler.passes.builders import sliced
from schuss.compiler.passes.forms import BITS
from schuss.compiler.passes.simplify import rewrite
from schuss.compiler.passes.sorting.prefix_sums import prefix_sums
from schuss.compiler.passes.sorting.rows import RowBuilder
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import INT64, DType
from schuss.ir.sorting import ARGSORT, CUMSUM

LongSort = Callable[[RowBuilder, Node, DType], Node]

_MOST_PAIRS = 192  # the longest row in which every pair is compared
_LEAST_GROUPED = 64  # the shortest in which the first few are sought by groups
_MIN_GROUP = 4
_INT32 = np.dtype(np.int32)


def expand_sorts(graph: Graph, long_sort: LongSort) -> Graph:
    def visit(result: Graph, _: Node, node: Node) -> Node:
        if node.op not in (ARGSORT, CUMSUM):
            return node
        (x,), b = node.args, _Sorter(result, long_sort)
        rows = result.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
        if node.op is CUMSUM:
            return result.reshape(prefix_sums(b, rows), node.shape)
        keys = b.do(p.XOR, b.keys(rows), -1) if node.attrs["descending"] else b.keys(rows)
        return result.reshape(b.cast(b.first(keys, node.shape[-1]), INT64), node.shape)

    return rewrite(graph, visit) if any(node.op in (ARGSORT, CUMSUM) for node in graph.nodes) else graph


@dataclass
class _Sorter(RowBuilder):
    long_sort: LongSort

    def keys(self, x: Node) -> Node:
        """Signed integers in the same order. The two zeros are equal, and so are all NaNs."""
        if x.dtype == np.uint64:
            return self.do(p.XOR, self.cast(x, INT64), np.iinfo(INT64).min)
        if x.dtype.kind != "f":
            return self.cast(x, np.promote_types(x.dtype, _INT32))
        bits = self.graph.apply(BITS, x)
        largest = np.iinfo(bits.dtype).max
        size = self.do(p.AND, bits, largest)
        signed = self.do(p.WHERE, self.do(p.LESS, bits, 0), self.do(p.NEG, size), size)
        return self.do(p.WHERE, self.do(p.EQUAL, x, x), signed, largest)

    def first(self, keys: Node, count: int) -> Node:
        """The positions of each row's `count` least keys, in order."""
        length = keys.shape[1]
        group = 1 << math.isqrt(length // count).bit_length() - 1
        if length >= _LEAST_GROUPED and group >= _MIN_GROUP:
            return self._by_groups(keys, count, group)
        if length <= _MOST_PAIRS:
            return self._by_pairs(keys, count)
        order = self.long_sort(self, keys, _INT32 if length < 1 << 30 else INT64)
        return sliced(self.graph, order, {1: range(count)})

    def _by_pairs(self, keys: Node, count: int) -> Node:
        graph, (rows, length) = self.graph, keys.shape
        own, other = graph.reshape(keys, (rows, 1, length)), graph.reshape(keys, (rows, length, 1))
        place = self.positions(length, _INT32, after=1)
        earlier = self.do(p.LESS, place, self.positions(length, _INT32))
        before = self.do(
            p.OR, self.do(p.LESS, other, own), self.do(p.AND, self.do(p.EQUAL, other, own), earlier)
        )
        ranks = graph.apply(p.SUM, self.cast(before, _INT32), axes=(1,))
        found = self.do(p.EQUAL, graph.reshape(ranks, (rows, length, 1)), self.positions(count, _INT32))
        return graph.apply(p.SUM, self.do(p.WHERE, found, place, 0), axes=(1,))

    def _by_groups(self, keys: Node, count: int, size: int) -> Node:
        """`size` is a power of two."""
        groups = self.grouped(keys, size, np.iinfo(keys.dtype).max)
        best = self.first(self.graph.apply(p.MIN, groups, axes=(2,)), count)
        best = self.taken(best, self.first(best, count))  # back in their own order, which settles ties
        candidates = self.graph.reshape(self.taken(groups, best), (keys.shape[0], count * size))
        chosen = self.cast(self.first(candidates, count), INT64)
        group = self.cast(self.taken(best, self.do(p.SHIFT_RIGHT, chosen, size.bit_length() - 1)), INT64)
        return self.do(p.ADD, self.do(p.MUL, group, size), self.do(p.AND, chosen, size - 1))
