"""Moves work from a large matrix to the small product that is made of it, which saves passes over each block.

y = (e / Σ e) @ v    →    y = (e @ v) / Σ e
"""

from collections.abc import Callable

from schuss.compiler.passes.builders import base_of, either_way
from schuss.compiler.passes.simplify import rewrite
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node


def reassociate(graph: Graph, is_large: Callable[[Node], bool]) -> Graph:
    def visit(result: Graph, original: Node, node: Node) -> Node:
        if original.op is p.CONTRACT and any(map(is_large, original.args)):
            return _normalised_last(result, node) or node
        if original.op is p.SUM and is_large(original.args[0]):
            return _summed_scatter(result, node) or node
        return node

    return rewrite(graph, visit)


def _normalised_last(graph: Graph, y: Node) -> Node | None:
    """Only a division by the matrix's own sum is moved: another may be what keeps the product finite."""
    out = y.attrs["out"]
    for (weights, labels), (values, others) in either_way(y):
        if weights.op is not p.MUL or weights.args[1].op is not p.BROADCAST:
            continue
        terms, (inverse,) = weights.args[0], weights.args[1].args
        if inverse.op is not p.DIV or (total := base_of(inverse.args[1])).op is not p.SUM:
            continue
        rows = {label: n for label, n in zip(labels[::-1], inverse.shape[::-1], strict=False) if n > 1}
        if total.args[0] is terms and [label for label in out[::-1] if label in rows] == list(rows):
            plain = graph.apply(p.CONTRACT, terms, values, left=labels, right=others, out=out)
            return graph.apply(p.MUL, plain, graph.reshape(inverse, tuple(rows.get(x, 1) for x in out)))
    return None


def _summed_scatter(graph: Graph, total: Node) -> Node | None:
    """A sum along a scatter's axis is the scatter without that index."""
    (scatter,), axes = total.args, total.attrs["axes"]
    if scatter.op is not p.SCATTER or not scatter.attrs["add"]:
        return None
    values, *indices = scatter.args
    kept = [index for axis, index in enumerate(indices) if axis not in axes]
    if not kept or any(axis >= len(indices) for axis in axes):
        return None
    return graph.apply(p.SCATTER, values, *kept, shape=total.shape, add=True)
