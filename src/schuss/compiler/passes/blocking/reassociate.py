"""Moves work from a large matrix to the small product that is made of it, which saves passes over each block.

y = (e / Σ e) @ v    →    y = (e @ v) / Σ e
Σ (g @ v.T) * w      →    Σ g * y            # where y = w @ v, as in a softmax's gradient
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import product

from schuss.compiler.passes.blocking.order import Dependences
from schuss.compiler.passes.builders import base_of
from schuss.compiler.passes.simplify import rewrite
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import Shape

_Operand = tuple[Node, Shape]  # of a contraction, with its labels
_Users = Mapping[Node, list[Node]]


def reassociate(graph: Graph, is_large: Callable[[Node], bool]) -> Graph:
    users, copies = Dependences(graph).users, dict[Node, Node]()

    def visit(result: Graph, original: Node, node: Node) -> Node:
        if not copies:
            copies.update(zip(graph.inputs, result.inputs, strict=False))
        if original.op is p.CONTRACT and any(map(is_large, original.args)):
            node = _normalised_last(result, node) or node
        elif original.op is p.SUM and original.args[0].op is p.MUL and is_large(original.args[0]):
            for g, y, axes in _shorter_sums(original, users):
                if y in copies:
                    node = result.apply(p.SUM, result.apply(p.MUL, copies[g], copies[y]), axes=axes)
        if original.op is p.SUM and is_large(original.args[0]):
            node = _summed_scatter(result, node) or node
        copies[original] = node
        return node

    return rewrite(graph, visit)


def _either_way(contraction: Node) -> list[tuple[_Operand, _Operand]]:
    left, right = zip(contraction.args, (contraction.attrs["left"], contraction.attrs["right"]), strict=True)
    return [(left, right), (right, left)]


def _normalised_last(graph: Graph, y: Node) -> Node | None:
    """Only a division by the matrix's own sum is moved: another may be what keeps the product finite."""
    out = y.attrs["out"]
    for (weights, labels), (values, others) in _either_way(y):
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


def _shorter_sums(total: Node, users: _Users) -> Iterator[tuple[Node, Node, Shape]]:
    """For `Σ (g @ v.T) * w`: `g`, the graph's own `y = w @ v`, and the axes to sum `g * y` over."""
    back, weights = total.args[0].args
    while back.op is not p.CONTRACT:  # factors and masks, such as dropout's, may as well apply to `w`
        masks = back.op is p.WHERE and base_of(back.args[2]).attrs.get("value") == 0
        if not masks and back.op is not p.MUL:
            return
        moved = (back.args[0], weights, back.args[2]) if masks else (weights, back.args[1])
        if not (found := [user for user in users[weights] if user.op is back.op and user.args == moved]):
            return
        back, weights = back.args[masks], found[0]
    kept = [label for axis, label in enumerate(back.attrs["out"]) if axis not in total.attrs["axes"]]
    for y in (user for user in users[weights] if user.op is p.CONTRACT):
        for ((g, rows), (v, columns)), ((w, ours), (u, theirs)) in product(_either_way(back), _either_way(y)):
            if w is not weights or u is not v or len(rows) != len(y.shape):
                continue
            renaming = set(
                zip(ours + theirs + y.attrs["out"], back.attrs["out"] + columns + rows, strict=True)
            )
            one_to_one = len(renaming) == len(dict(renaming)) == len({new for _, new in renaming})
            if one_to_one and len(kept) < len(rows) and kept == [label for label in rows if label in kept]:
                yield g, y, tuple(axis for axis, label in enumerate(rows) if label not in kept)
