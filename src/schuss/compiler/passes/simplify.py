"""Algebraic rewrites of the graph. A rule gives a better node or None; `_PASSES` lists the rules."""

import math
from collections.abc import Callable, Iterable
from functools import partial

from schuss.compiler.passes.builders import constant_of, parts_of, permuted, placed
from schuss.compiler.passes.conv_grad import col2im_to_conv, cropped_col2im_to_conv
from schuss.compiler.passes.lookups import multiply_table_first, scatter_before_multiplying
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import OpKind, Region, Spec

Rule = Callable[[Graph, Node], Node | None]


def rewrite(
    graph: Graph, visit: Callable[[Graph, Node, Node], Node], more_inputs: Iterable[Spec] = ()
) -> Graph:
    """Copy the live part of `graph`. `visit(new graph, node, its copy)` gives what stands for each node."""
    result = Graph()
    copies = {node: result.argument(node.shape, node.dtype) for node in graph.inputs}
    for shape, dtype in more_inputs:
        result.argument(shape, dtype)
    for node in graph.live():
        if node.op is not p.INPUT:
            result.origin = node.origin
            copy = result.copy(node, tuple([copies[arg] for arg in node.args]))
            copies[node] = new = visit(result, node, copy)
            assert new is copy or (new.shape == node.shape and new.dtype == node.dtype), node
    result.outputs = [copies[node] for node in graph.outputs]
    result.updates = {copies[old]: copies[new] for old, new in graph.updates.items() if new is not old}
    return result


def simplify(graph: Graph) -> Graph:
    def visit(rules: tuple[Rule, ...], result: Graph, _: Node, node: Node) -> Node:
        for rule in rules:
            node = rule(result, node) or node
        return node

    for rules in _PASSES:
        graph = rewrite(graph, partial(visit, rules))
    return graph


def _filled(graph: Graph, value: float, like: Node) -> Node:
    return graph.broadcast(graph.constant(value, like.dtype), like.shape)


def _drop_empty_arrays(graph: Graph, node: Node) -> Node | None:
    if 0 in node.shape:
        return _filled(graph, 0, node)
    if node.op.kind is OpKind.LOOP or all(0 not in arg.shape for arg in node.args):
        return None
    if node.op is p.SCATTER_ONTO:
        return node.args[0]
    if node.op is p.PLACE:
        parts = [(part, at) for part, at in parts_of(node) if 0 not in part.shape]
        return placed(graph, parts, node.shape) if parts else _filled(graph, 0, node)
    return _filled(graph, int(node.op is p.PROD), node)


def _drop_identities(graph: Graph, node: Node) -> Node | None:
    if node.op is p.MUL and constant_of(node.args[0]) == 1:
        return node.args[1]
    if node.op in (p.MUL, p.DIV) and constant_of(node.args[1]) == 1:
        return node.args[0]
    if node.op is p.CAST and node.args[0].dtype == node.dtype:
        return node.args[0]
    if node.op in (p.SUM, p.PROD, p.MAX, p.MIN) and math.prod(node.args[0].shape) == math.prod(node.shape):
        return graph.reshape(node.args[0], node.shape)
    return None


def _join_reshapes(graph: Graph, node: Node) -> Node | None:
    if node.op is not p.RESHAPE:
        return None
    source = node.args[0]
    return graph.reshape(source.args[0] if source.op is p.RESHAPE else source, node.shape)


def _join_permutes(graph: Graph, node: Node) -> Node | None:
    return permuted(graph, node.args[0], node.attrs["order"]) if node.op is p.PERMUTE else None


def _compute_before_broadcasting(graph: Graph, node: Node) -> Node | None:
    if node.op.kind is not OpKind.ELEMENTWISE or node.op is p.CHECK:
        return None
    if any(arg.op is not p.BROADCAST for arg in node.args):
        return None
    small = graph.apply(node.op, *(arg.args[0] for arg in node.args), **node.attrs)
    return graph.broadcast(small, node.shape)


def _disjoint(first: tuple[Node, Region], second: tuple[Node, Region]) -> bool:
    spans = (at.spans(part.shape) for part, at in (first, second))
    return any(a[1] < b[0] or b[1] < a[0] for a, b in zip(*spans, strict=True))


def _join_placements(graph: Graph, node: Node) -> Node | None:
    """The gradients of an array's separate slices are laid side by side, not padded and added."""
    if node.op is not p.ADD or node.args[1].op is not p.PLACE:
        return None
    first, second = node.args
    rest, first = first.args if first.op is p.ADD else (None, first)
    if first.op is not p.PLACE:
        return None
    old, new = parts_of(first), parts_of(second)
    if not all(_disjoint(a, b) for a in old for b in new):
        return None
    joined = placed(graph, old + new, node.shape)
    return graph.apply(p.ADD, rest, joined) if rest else joined


_PASSES: tuple[tuple[Rule, ...], ...] = (
    (
        _drop_empty_arrays,
        _drop_identities,
        _join_reshapes,
        _join_permutes,
        _compute_before_broadcasting,
        _join_placements,
        cropped_col2im_to_conv,
    ),
    (col2im_to_conv, multiply_table_first, scatter_before_multiplying),
)
