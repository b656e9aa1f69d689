"""Follows an axis through an operation: if this array is cut into blocks here, where are the others cut?"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from schuss.ir import primitives as p
from schuss.ir.graph import Node
from schuss.ir.primitives import OpKind, Region, Shape
from schuss.ir.sorting import ARGSORT, CUMSUM

# As in an einsum, one for each axis. None marks one that cannot be cut, and those below 0 are looked up.
Labels = Sequence[int | None]


class Cut(NamedTuple):
    """Where an array is cut. A reshape may have merged that axis with `outer` and `inner` elements."""

    axis: int
    outer: int = 1
    inner: int = 1

    def exposed(self, shape: Shape, *lengths: int) -> Shape:
        """`shape` with the merged axes apart, and `lengths` in place of the one that is cut."""
        return (*shape[: self.axis], self.outer, *lengths, self.inner, *shape[self.axis + 1 :])

    def shortened(self, shape: Shape, length: int) -> Shape:
        return (*shape[: self.axis], self.outer * length * self.inner, *shape[self.axis + 1 :])


class Piece(NamedTuple):
    """What one block needs of a node. Without a cut, that is all of it."""

    node: Node
    cut: Cut | None


def pieces(node: Node, cut: Cut, operand: int | None = None) -> tuple[Piece, tuple[Piece, ...]] | None:
    """Of the result and the operands, given the cut of either. A result that has none sums over the cut."""
    nodes, known = (node, *node.args), 0 if operand is None else 1 + operand
    cuts: list[Cut | None]
    if node.op is p.RESHAPE:
        cuts = [_reshaped(cut, nodes[known].shape, each.shape) for each in nodes]
        if None in cuts:
            return None
    else:
        labels = _labels(node)
        if labels is None or (label := labels[known][cut.axis]) is None:
            return None
        if label < 0 and cut.outer * cut.inner > 1:
            return None
        cuts = [cut._replace(axis=own.index(label)) if label in own else None for own in labels]
    result, *operands = map(Piece, nodes, cuts)
    return result, tuple(operands)


def varies(node: Node, axis: int) -> bool:
    """Whether it is more than a broadcast along `axis`."""
    labels = _labels(node) if node.op is p.BROADCAST else None
    return labels is None or axis in labels[1]


def _reshaped(cut: Cut, old: Shape, new: Shape) -> Cut | None:
    before, after = math.prod(old[: cut.axis]) * cut.outer, math.prod(old[cut.axis + 1 :]) * cut.inner
    for axis in range(len(new)):
        outer, inner = divmod(before, math.prod(new[:axis])), divmod(after, math.prod(new[axis + 1 :]))
        if outer[1] == inner[1] == 0:
            return Cut(axis, outer[0], inner[0])
    return None


def _labels(node: Node) -> list[Labels] | None:
    """Of the result, then of each operand."""
    op, attrs, own = node.op, node.attrs, range(len(node.shape))
    if op is p.ARANGE or (op.kind is OpKind.ELEMENTWISE and op is not p.CHECK):
        return [own] * (1 + len(node.args))
    if op is p.CONTRACT:
        return [attrs["out"], attrs["left"], attrs["right"]]
    if op in (p.SUM, p.PROD, p.MAX, p.MIN):
        source = range(len(node.args[0].shape))
        return [[axis for axis in source if axis not in attrs["axes"]], source]
    if op in (ARGSORT, CUMSUM):
        return [[*own[:-1], None]] * 2
    if op is p.PERMUTE:
        return [attrs["order"], own]
    if op is p.BROADCAST:
        added = len(own) - len(node.args[0].shape)
        return [own, [axis if n > 1 else None for axis, n in enumerate(node.args[0].shape, added)]]
    if op is p.SLICE:
        return [_taken_whole(node.args[0].shape, [(node, attrs["region"])])] * 2
    if op is p.PLACE:
        parts = list(zip(node.args, attrs["regions"], strict=True))
        return [_taken_whole(node.shape, parts)] * (1 + len(parts))
    if op in (p.GATHER, p.SCATTER) and node.args[1].shape and attrs.get("add", True):
        rows, indices = (node if op is p.GATHER else node.args[0]), node.args[1:]
        picked, rank = range(len(rows.shape)), len(indices[0].shape)
        table = [*range(-len(indices), 0), *picked[rank:]]
        return [*((picked, table) if op is p.GATHER else (table, picked)), *[picked[:rank]] * len(indices)]
    return None


def _taken_whole(shape: Shape, parts: list[tuple[Node, Region]]) -> Labels:
    return [
        axis if all(part.shape[axis] == length and at.steps[axis] == 1 for part, at in parts) else None
        for axis, length in enumerate(shape)
    ]
