"""Turns a scatter that adds whole rows into a counting sort of its indices, and a sum for each row.

    for e, j:                      →    for r, j reduce starts[r] ≤ k < ends[r]:
        y[i[e], j] += x[e, j]               y[r, j] = sum(x[order[k], j])

The sums then run in registers and in the order of the indices, threads share the rows, and what follows fuses
in. Scatters with the same indices share the sort. One that is too narrow for that adds in float64 instead, if
many terms may meet in one place.
"""

import math

import numpy as np

from schuss.compiler.passes.builders import base_of, parts_of, placed, widened_scatter
from schuss.compiler.passes.forms import FETCH_ADD, SEGMENT_SUM, UNDEFINED
from schuss.compiler.passes.simplify import rewrite
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import INT64, Shape


def sum_by_segments(graph: Graph, min_width: int, min_elements: int, max_terms: int) -> Graph:
    def is_sum(node: Node) -> bool:
        return node.op is p.SCATTER and node.attrs["add"] and node.dtype.kind == "f"

    def visit(result: Graph, _: Node, node: Node) -> Node:
        if not is_sum(node):
            return node
        indices = node.args[1:]
        terms, width = _most_terms(indices), math.prod(node.shape[len(indices) :])
        elements = max(math.prod(node.shape), math.prod(node.args[0].shape))
        if width >= min_width and terms > 1 and elements >= min_elements:
            return _segmented(result, node)
        return widened_scatter(result, node) if terms > max_terms and node.dtype.itemsize < 8 else node

    return rewrite(graph, visit) if any(map(is_sum, graph.nodes)) else graph


def _most_terms(indices: tuple[Node, ...]) -> int:
    """That can meet in one place. An index that only counts along an axis keeps that axis's terms apart."""
    shape, counted = indices[0].shape, set()
    for index in indices:
        small = index.args[0] if index.op is p.BROADCAST else index
        counter = small.args[0] if small.op is p.RESHAPE else small
        if counter.op is p.ARANGE and counter.shape[0] in small.shape:
            counted.add(small.shape.index(counter.shape[0]) - len(small.shape))
    return math.prod(shape) // math.prod(shape[axis] for axis in counted)


def _segmented(graph: Graph, scatter: Node) -> Node:
    x, key, *others = scatter.args
    for index, length in zip(others, scatter.shape[1:], strict=False):
        key = graph.apply(p.ADD, graph.apply(p.MUL, key, graph.constant(length, INT64)), index)
    starts, ends, order = _counting_sort(graph, key, math.prod(scatter.shape[: 1 + len(others)]))
    total = graph.apply(SEGMENT_SUM, _rearranged(graph, x), starts, ends, *order)
    return graph.reshape(total, scatter.shape)


def _rearranged(graph: Graph, x: Node, depth: int = 4) -> Node:
    """With a copy of each large permuted operand. A sum reads whole rows, and only a copy transposes fast."""
    if x.op is p.PERMUTE and math.prod(base_of(x).shape) >= math.prod(x.shape):
        return placed(graph, parts_of(x), x.shape)
    if depth and x.op in (p.MUL, p.WHERE, p.BROADCAST, p.RESHAPE):
        return graph.apply(x.op, *(_rearranged(graph, arg, depth - 1) for arg in x.args), **x.attrs)
    return x


def _counting_sort(graph: Graph, key: Node, rows: int) -> tuple[Node, Node, list[Node]]:
    """Where each key's run starts and ends; and by axis of `key`, the position of each in sorted order."""
    count = math.prod(key.shape)
    small = np.dtype(np.int32) if count < 1 << 31 else INT64  # so that more of it stays in cache

    def filled(value: int, length: int, dtype: p.DType = small) -> Node:
        return graph.broadcast(graph.constant(value, dtype), (length,))

    def in_order(places: Node, axis: int) -> Node:
        own: Shape = tuple(length if other == axis else 1 for other, length in enumerate(key.shape))
        positions = graph.reshape(graph.apply(p.ARANGE, length=key.shape[axis], dtype=small), own)
        operands = graph.apply(UNDEFINED, shape=(count,), dtype=small), graph.broadcast(positions, key.shape)
        return wide(graph.apply(p.SCATTER_ONTO, *operands, places, axes=(0,), combine=None))

    def wide(x: Node) -> Node:
        return x if x.dtype == INT64 else graph.apply(p.CAST, x, dtype=INT64)

    keys = graph.reshape(key, (count,))
    counts = graph.apply(p.SCATTER, filled(1, count), keys, shape=(rows,), add=True)
    starts = graph.apply(FETCH_ADD, filled(0, 1), counts, filled(0, rows, INT64))
    places = graph.reshape(wide(graph.apply(FETCH_ADD, starts, filled(1, count), keys)), key.shape)
    order = [in_order(places, axis) for axis in range(len(key.shape))]
    return wide(starts), wide(graph.apply(p.ADD, starts, counts)), order
