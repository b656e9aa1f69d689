"""Rewrites col2im and scatters, so that their results do not depend on the order in which threads run.

for i, k<3: y[i+k] += x[i, k]    becomes    for j reduce k<3: y[j] = sum(x[j-k, k] if j-k is a row of x)
"""

import math

from schuss.compiler.passes.builders import spread, widened_scatter
from schuss.compiler.passes.simplify import rewrite
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import INT64, Primitive, Window


def deterministic_scatter(graph: Graph) -> Graph:
    def visit(result: Graph, _: Node, node: Node) -> Node:
        if node.op is p.COL2IM:
            return _col2im_by_gathering(result, node)
        if node.op is p.SCATTER and not node.attrs["add"]:
            return _keep_the_last(result, node)
        if node.op is p.SCATTER or (node.op is p.SCATTER_ONTO and node.attrs["combine"]):
            # Atomic operations come in any order. In float64 that is lost in the rounding to float32.
            return widened_scatter(result, node)
        return node

    return rewrite(graph, visit)


def _col2im_by_gathering(graph: Graph, col2im: Node) -> Node:
    """Each element sums the taps that cover it, where col2im has each tap add to an element."""
    (x,), windows, rank = col2im.args, col2im.attrs["windows"], len(col2im.shape)
    sliding, taps = [window.axis for window in windows], list(range(rank, len(x.shape)))
    others = [axis for axis in range(rank) if axis not in sliding]
    tables = [_taps_over(graph, w, col2im.shape[w.axis], x.shape[w.axis]) for w in windows]

    # Two axes for each window: the element's place, and the taps that may cover it.
    grid = tuple(length for table, *_ in tables for length in table.shape)
    gridded = [[spread(graph, table, grid, 2 * n) for table in three] for n, three in enumerate(tables)]
    positions, offsets, covers = zip(*gridded, strict=True)
    leading = graph.apply(p.PERMUTE, x, order=(*sliding, *taps, *others))
    terms = graph.apply(p.GATHER, leading, *positions, *offsets)
    for cover in covers:
        terms = graph.apply(p.WHERE, spread(graph, cover, terms.shape, 0), terms, graph.constant(0, x.dtype))
    places = [2 * sliding.index(a) if a in sliding else len(grid) + others.index(a) for a in range(rank)]
    terms = graph.apply(p.PERMUTE, terms, order=(*places, *range(1, len(grid), 2)))
    return graph.apply(p.SUM, terms, axes=tuple(taps))


def _taps_over(graph: Graph, window: Window, length: int, positions: int) -> tuple[Node, Node, Node]:
    """By element and candidate: a window's position, its tap, and whether that tap does cover the element."""

    def do(op: Primitive, x: Node, y: Node | int) -> Node:
        return graph.apply(op, x, y if isinstance(y, Node) else graph.constant(y, INT64))

    # Without dilation only every `step`th tap can reach an element.
    every = window.step if window.dilation == 1 else 1
    element = graph.reshape(graph.apply(p.ARANGE, length=length, dtype=INT64), (length, 1))
    candidate = graph.apply(p.ARANGE, length=math.ceil(window.size / every), dtype=INT64)
    skipped = do(p.MUL, do(p.SUB, candidate, do(p.FLOOR_DIV, element, every)), every)
    wanted = do(p.ADD, element, skipped)
    tap = do(p.MINIMUM, wanted, window.size - 1)
    start = do(p.SUB, element, do(p.MUL, tap, window.dilation))
    position = do(p.MINIMUM, do(p.FLOOR_DIV, do(p.MAXIMUM, start, 0), window.step), positions - 1)
    covers = do(p.AND, do(p.EQUAL, tap, wanted), do(p.EQUAL, do(p.MUL, position, window.step), start))
    return position, tap, covers


def _keep_the_last(graph: Graph, scatter: Node) -> Node:
    """Scatter the values' numbers, of which an atomic maximum keeps the last, and then fetch the values."""
    x, indices = scatter.args[0], scatter.args[1:]
    count, places = math.prod(indices[0].shape), scatter.shape[: len(indices)]
    zero, one = graph.constant(0, INT64), graph.constant(1, INT64)
    numbers = graph.apply(p.ADD, graph.apply(p.ARANGE, length=count, dtype=INT64), one)
    operands = graph.broadcast(zero, places), graph.reshape(numbers, indices[0].shape), *indices
    last = graph.apply(p.SCATTER_ONTO, *operands, axes=tuple(range(len(places))), combine=p.MAXIMUM)
    rows = graph.reshape(x, (count, *scatter.shape[len(indices) :]))
    values = graph.apply(p.GATHER, rows, graph.apply(p.MAXIMUM, graph.apply(p.SUB, last, one), zero))
    written = spread(graph, graph.apply(p.LESS, zero, last), scatter.shape, 0)
    return graph.apply(p.WHERE, written, values, graph.constant(0, x.dtype))
