"""Finds the arrays that are one number, or another array, everywhere but in the rows that some indices name.

g = scatter(x, i)      is 0 but in the rows i
d = g * rate           is 0 but in the rows i, if the rate is finite
v = w - d              is w but in the rows i
"""

import math
from typing import NamedTuple

import numpy as np

from schuss.compiler.passes.builders import constant_of
from schuss.ir import primitives as p
from schuss.ir.graph import Node
from schuss.ir.primitives import OpKind, Shape

Indices = tuple[Node, ...]  # one for each indexed axis, all of one shape
Rest = Node | float


class Sparse(NamedTuple):
    rest: Rest  # what it is elsewhere
    axes: Shape
    lookups: tuple[Indices, ...]
    exact: bool = True  # otherwise zero times, or divided by, an unknown number was taken to be zero


def sparsity(node: Node, known: dict[Node, Sparse]) -> Sparse | None:
    """`known` has the earlier nodes whose rest is a number."""
    if node.op is p.SCATTER:
        return Sparse(0, tuple(range(len(node.args) - 1)), (node.args[1:],))
    first = next((known[arg] for arg in node.args if arg in known), None)
    if first is None or node.op is p.CHECK:
        return None
    if node.op.kind is OpKind.ELEMENTWISE:
        return _elementwise(
            node, {a: known[a] for a in node.args if a in known and known[a].axes == first.axes}
        )
    if node.op in (p.MAX, p.MIN) or node.op.kind is OpKind.VIEW or (node.op is p.SUM and first.rest == 0):
        moves = kept_axes(node)
        if all(axis in moves for axis in first.axes):
            return first._replace(axes=tuple(moves[axis] for axis in first.axes))
    return None


def kept_axes(node: Node) -> dict[int, int]:
    """From its operand's axes to its own, for those that a view or a reduction leaves as they are."""
    old, new = node.args[0].shape, node.shape
    if node.op is p.PERMUTE:
        return {axis: place for place, axis in enumerate(node.attrs["order"])}
    if node.op is p.BROADCAST:
        extra = len(new) - len(old)
        return {axis: axis + extra for axis, length in enumerate(old) if length == new[axis + extra]}
    if node.op is p.RESHAPE:
        places = {(math.prod(new[:axis]), length): axis for axis, length in enumerate(new) if length > 1}
        keys = {axis: (math.prod(old[:axis]), length) for axis, length in enumerate(old)}
        return {axis: places[key] for axis, key in keys.items() if key in places}
    if node.op in (p.SUM, p.MAX, p.MIN):
        kept = [axis for axis in range(len(old)) if axis not in node.attrs["axes"]]
        return {axis: place for place, axis in enumerate(kept)}
    return {}


def _elementwise(node: Node, operands: dict[Node, Sparse]) -> Sparse | None:
    def rest_of(arg: Node) -> Rest:
        return operands[arg].rest if arg in operands else arg if (c := constant_of(arg)) is None else c

    rests, exact = [rest_of(arg) for arg in node.args], all(each.exact for each in operands.values())
    if (rest := _folded(node, rests)) is None:
        if not (node.op in (p.MUL, p.DIV) and 0 in rests[: 1 if node.op is p.DIV else 2]):
            return None
        rest, exact = 0, exact and node.dtype.kind != "f"
    lookups = dict.fromkeys(indices for each in operands.values() for indices in each.lookups)
    return Sparse(rest, next(iter(operands.values())).axes, tuple(lookups), exact)


def _folded(node: Node, rests: list[Rest]) -> Rest | None:
    if not any(isinstance(rest, Node) for rest in rests):
        with np.errstate(all="ignore"):
            numbers = (np.array(rest, arg.dtype) for rest, arg in zip(rests, node.args, strict=True))
            value: float = np.asarray(node.op.run(*numbers, **node.attrs)).item()
        return value
    if node.op is p.WHERE:
        condition, chosen, other = rests
        if isinstance(condition, Node):
            return chosen if chosen == other else None
        return chosen if condition else other
    if node.op in (p.ADD, p.SUB) and rests[1] == 0:
        return rests[0]
    if node.op is p.ADD and rests[0] == 0:
        return rests[1]
    return 0 if node.op is p.AND and 0 in rests else None
