"""Multiplies a small table once, where a product would meet each of its rows many times.

A linear layer over an embedding of characters, and its two gradients:

    table[ids] @ w              →    (table @ w)[ids]
    table[ids].T @ g            →    table.T @ scatter(g, ids)
    scatter(g @ w.T, ids)       →    scatter(g, ids) @ w.T
"""

import math

from schuss.compiler.cost_model import SHARED_COSTS
from schuss.compiler.passes.builders import spread
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import Shape


def _is_worthwhile(table: Shape, ids: Node) -> bool:
    is_wide = math.prod(table[1:]) >= SHARED_COSTS.min_table_width
    return is_wide and math.prod(ids.shape) >= SHARED_COSTS.min_lookups_per_row * table[0]


def _sides(product: Node) -> list[tuple[Node, Shape, Node, Shape]]:
    """Each operand with its labels, before the other with its own."""
    (a, b), left, right = product.args, product.attrs["left"], product.attrs["right"]
    return [(a, left, b, right), (b, right, a, left)]


def _summed_by_row(graph: Graph, x: Node, ids: Node, rows: int) -> Node:
    return graph.apply(p.SCATTER, x, ids, shape=(rows, *x.shape[len(ids.shape) :]), add=True)


def _used_rows(graph: Graph, table: Node, ids: Node) -> Node:
    """With zeros in the others, which may hold what a product with zero would not hide."""
    marks = graph.broadcast(graph.constant(1, p.INT64), ids.shape)
    hits = graph.apply(p.SCATTER, marks, ids, shape=table.shape[:1], add=True)
    is_used = graph.apply(p.LESS, graph.constant(0, p.INT64), hits)
    return graph.apply(p.WHERE, spread(graph, is_used, table.shape, 0), table, graph.constant(0, table.dtype))


def multiply_table_first(graph: Graph, node: Node) -> Node | None:
    for rows, own, other, labels in _sides(node) if node.op is p.CONTRACT else ():
        if rows.op is not p.GATHER or len(rows.args) != 2:
            continue
        (table, ids), out = rows.args, node.attrs["out"]
        if not _is_worthwhile(table.shape, ids):
            continue
        rank = len(ids.shape)
        looked_up, left = own[:rank], own[rank - 1 :]  # the table's rows take the last label of the ids
        if out[:rank] == looked_up and set(looked_up).isdisjoint(labels):
            products = graph.apply(p.CONTRACT, table, other, left=left, right=labels, out=out[rank - 1 :])
            return graph.apply(p.GATHER, products, ids)
        if labels[:rank] == looked_up and set(looked_up).isdisjoint(out):
            sums = _summed_by_row(graph, other, ids, table.shape[0])
            used = _used_rows(graph, table, ids)
            return graph.apply(p.CONTRACT, used, sums, left=left, right=labels[rank - 1 :], out=out)
    return None


def scatter_before_multiplying(graph: Graph, node: Node) -> Node | None:
    if node.op is not p.SCATTER or len(node.args) != 2 or not node.attrs["add"]:
        return None
    product, ids = node.args
    if product.op is not p.CONTRACT or not _is_worthwhile(node.shape, ids):
        return None
    rank, out = len(ids.shape), product.attrs["out"]
    for x, own, other, labels in _sides(product):
        if own[:rank] == out[:rank] and set(out[:rank]).isdisjoint(labels):
            sums = _summed_by_row(graph, x, ids, node.shape[0])
            return graph.apply(
                p.CONTRACT, sums, other, left=own[rank - 1 :], right=labels, out=out[rank - 1 :]
            )
    return None
