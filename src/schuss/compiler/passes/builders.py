"""Views and padding along given axes, for the passes that rewrite a graph."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TypeVar

import numpy as np

from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import Region, Shape

T = TypeVar("T")


def replaced(items: tuple[T, ...], position: int, new: T) -> tuple[T, ...]:
    return (*items[:position], new, *items[position + 1 :])


def base_of(node: Node) -> Node:
    while node.op.kind is p.OpKind.VIEW:
        node = node.args[0]
    return node


def constant_of(node: Node) -> float | None:
    """The value of all its elements, if the compiler knows it."""
    node = base_of(node)
    return node.attrs["value"] if node.op is p.CONSTANT else None


def either_way(contraction: Node) -> list[tuple[tuple[Node, Shape], tuple[Node, Shape]]]:
    """Its operands, each with its labels, in both orders."""
    left, right = zip(contraction.args, (contraction.attrs["left"], contraction.attrs["right"]), strict=True)
    return [(left, right), (right, left)]


def permuted(graph: Graph, node: Node, order: Shape) -> Node:
    if node.op is p.PERMUTE:
        node, order = node.args[0], tuple(node.attrs["order"][axis] for axis in order)
    return node if order == tuple(range(len(order))) else graph.apply(p.PERMUTE, node, order=order)


def joined(graph: Graph, nodes: Sequence[Node], row: Shape = ()) -> Node:
    """All their rows, one after another. Their shapes end in that of a `row`."""
    flat = [graph.reshape(node, (math.prod(node.shape) // math.prod(row), *row)) for node in nodes]
    *starts, length = accumulate((part.shape[0] for part in flat), initial=0)
    parts = [
        (x, region_of(x.shape, {0: range(start, length)})) for x, start in zip(flat, starts, strict=True)
    ]
    return placed(graph, parts, (length, *row)) if flat[1:] else flat[0]


def widened_scatter(graph: Graph, scatter: Node) -> Node:
    """The same SCATTER or SCATTER_ONTO, working in 64 bits."""
    wide, count = (
        np.dtype(np.float64) if scatter.dtype.kind == "f" else p.INT64,
        1 + (scatter.op is p.SCATTER_ONTO),
    )
    values = [graph.apply(p.CAST, x, dtype=wide) for x in scatter.args[:count]]
    return graph.apply(
        p.CAST, graph.apply(scatter.op, *values, *scatter.args[count:], **scatter.attrs), dtype=scatter.dtype
    )


def region_of(shape: Shape, picks: Mapping[int, range]) -> Region:
    """The elements at `picks` along those axes, and all of them along the others."""
    ranges = [picks.get(axis, range(length)) for axis, length in enumerate(shape)]
    return Region(tuple(own.start for own in ranges), tuple(own.step for own in ranges))


def sliced(graph: Graph, node: Node, picks: Mapping[int, range]) -> Node:
    if all(own == range(node.shape[axis]) for axis, own in picks.items()):
        return node
    shape = tuple(len(picks[axis]) if axis in picks else length for axis, length in enumerate(node.shape))
    return graph.apply(p.SLICE, node, region=region_of(node.shape, picks), shape=shape)


def placed(graph: Graph, parts: list[tuple[Node, Region]], shape: Shape) -> Node:
    nodes, regions = zip(*parts, strict=True)
    return graph.apply(p.PLACE, *nodes, regions=regions, shape=shape)


def padded(graph: Graph, node: Node, reads: Mapping[int, list[range]]) -> tuple[Node, list[int]]:
    """With zeros wherever `reads` pass its ends along an axis; and where the original then starts."""
    starts, shape = [0] * len(node.shape), list(node.shape)
    for axis, spans in reads.items():
        starts[axis] = -min(0, *(span.start for span in spans))
        shape[axis] = starts[axis] + max(shape[axis], *(span.stop for span in spans))
    if tuple(shape) != node.shape:
        node = placed(graph, [(node, Region(tuple(starts), (1,) * len(shape)))], tuple(shape))
    return node, starts


def parts_of(node: Node) -> list[tuple[Node, Region]]:
    """What a placement is made of. Any other node is its own one part."""
    if node.op is p.PLACE:
        return list(zip(node.args, node.attrs["regions"], strict=True))
    return [(node, region_of(node.shape, {}))]


def spread(graph: Graph, node: Node, shape: Shape, first: int) -> Node:
    """Broadcast to `shape`, with the node's own axes from `first` on."""
    after = len(shape) - first - len(node.shape)
    return graph.broadcast(graph.reshape(node, node.shape + (1,) * after), shape)
