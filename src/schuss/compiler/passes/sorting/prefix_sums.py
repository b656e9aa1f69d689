"""Running sums in linear time: within small groups by a masked sum, and between the groups by recursion."""

import numpy as np

from schuss.compiler.passes.builders import sliced
from schuss.compiler.passes.sorting.rows import RowBuilder
from schuss.ir import primitives as p
from schuss.ir.graph import Node

_GROUP = 8  # a vector of results takes one addition for each of them
_SHORT = 32  # a row that is one group
_INT32, _FLOAT64 = np.dtype(np.int32), np.dtype(np.float64)


def prefix_sums(b: RowBuilder, x: Node, inclusive: bool = True) -> Node:
    """Long rows of floats are added in float64, so that the order of the additions hardly ever shows."""
    graph, (rows, length), wide = b.graph, x.shape, _FLOAT64 if x.dtype.kind == "f" else x.dtype
    if length <= _SHORT:
        return _masked_sums(b, x, x.dtype, inclusive)
    groups = b.grouped(x, _GROUP, 0)
    before = prefix_sums(b, graph.apply(p.SUM, b.cast(groups, wide), axes=(2,)), inclusive=False)
    sums = b.do(p.ADD, _masked_sums(b, groups, wide, inclusive), graph.reshape(before, (*before.shape, 1)))
    sums = graph.reshape(b.cast(sums, x.dtype), (rows, groups.shape[1] * _GROUP))
    return sliced(graph, sums, {1: range(length)})


def _masked_sums(b: RowBuilder, x: Node, dtype: p.DType, inclusive: bool) -> Node:
    length, graph, precedes = x.shape[-1], b.graph, p.LESS_EQUAL if inclusive else p.LESS
    counted = b.do(precedes, b.positions(length, _INT32, after=1), b.positions(length, _INT32))
    terms = b.cast(graph.broadcast(graph.reshape(x, (*x.shape, 1)), (*x.shape, length)), dtype)
    return graph.apply(p.SUM, b.do(p.WHERE, counted, terms, 0), axes=(len(x.shape) - 1,))
