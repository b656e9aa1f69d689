"""Takes the sum in a softmax's gradient over attention's small result, and not over its weights.

    Σ (g @ v.T) * w    →    Σ g * y    # where y = w @ v

The sum then comes before `g @ v.T`, whose epilogue can finish the gradient.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product

from schuss.compiler.passes.builders import base_of, either_way
from schuss.compiler.passes.simplify import rewrite
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import Shape


def shorten_sums(graph: Graph) -> Graph:
    live, users = graph.live(), defaultdict[Node, list[Node]](list)
    for node in live:
        for arg in node.args:
            users[arg].append(node)
    sums = (node for node in live if node.op is p.SUM and node.args[0].op is p.MUL)
    found = {total: shorter for total in sums for shorter in _shorter_sums(total, users)}
    copies: dict[Node, Node] = {}

    def visit(result: Graph, original: Node, node: Node) -> Node:
        if not copies:
            copies.update(zip(graph.inputs, result.inputs, strict=True))
        if original in found:
            g, y, axes = found[original]
            node = result.apply(p.SUM, result.apply(p.MUL, copies[g], copies[y]), axes=axes)
        copies[original] = node
        return node

    return rewrite(graph, visit) if found else graph


def _shorter_sums(total: Node, users: Mapping[Node, list[Node]]) -> Iterator[tuple[Node, Node, Shape]]:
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
    for y in users[weights]:
        if y.op is not p.CONTRACT or y.number > total.number or math.prod(y.shape) > math.prod(back.shape):
            continue
        for ((g, rows), (v, columns)), ((w, ours), (u, theirs)) in product(either_way(back), either_way(y)):
            if w is not weights or u is not v or len(rows) != len(y.shape):
                continue
            renaming = set(
                zip(ours + theirs + y.attrs["out"], back.attrs["out"] + columns + rows, strict=True)
            )
            one_to_one = len(renaming) == len(dict(renaming)) == len({new for _, new in renaming})
            if one_to_one and len(kept) < len(rows) and kept == [label for label in rows if label in kept]:
                yield g, y, tuple(axis for axis, label in enumerate(rows) if label not in kept)
