"""Computes only the part of an array that is read, as when a model's caller keeps the last position.

    %2: [200, 65] = contract(tanh(%0), %1)                %2: [1, 96] = %0[199:]
    %3: [1, 65] = %2[199:]                    becomes     %3: [1, 65] = contract(tanh(%2), %1)

A slice or a gather moves back through whatever treats each position of that axis on its own, and stops at an
array of which anything else is read.
"""

import math
from typing import NamedTuple

from schuss.compiler.passes.builders import permuted, replaced, sliced
from schuss.ir import primitives as p
from schuss.ir.collectives import ALL_REDUCE
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import OpKind, Region

_LEAST_GAIN = 4  # in length. Less would not make up for a faster form that a whole convolution may have


class _Part(NamedTuple):
    axis: int
    positions: range | Node  # or the indices of a gather

    @property
    def length(self) -> int:
        return len(self.positions) if isinstance(self.positions, range) else math.prod(self.positions.shape)


def narrow(graph: Graph) -> Graph:
    nodes = graph.live()
    parts = _needed_parts(graph, nodes)
    # Other work is fused into its reader anyway.
    useful = {part.positions for node, part in parts.items() if node.op.kind is OpKind.REDUCTION}
    parts = {node: part for node, part in parts.items() if part.positions in useful}
    if not parts:
        return graph

    def turn(node: Node) -> float:
        """A part waits for its indices."""
        positions = parts[node].positions if node in parts else None
        return max(node.number, positions.number + 0.5) if isinstance(positions, Node) else node.number

    result = Graph()
    copies = {node: result.argument(node.shape, node.dtype) for node in graph.inputs}
    for node in sorted((node for node in nodes if node.op is not p.INPUT), key=turn):
        result.origin = node.origin
        operands, attrs = [copies[x] for x in node.args], dict(node.attrs)
        if (part := parts.get(node)) is not None:
            for place, wanted in enumerate(_operand_parts(node, part)):
                if wanted is not None and node.args[place] not in parts:
                    operands[place] = _taken(result, operands[place], wanted, copies)
            if "shape" in attrs:
                attrs["shape"] = replaced(node.shape, part.axis, part.length)
        elif node.args and node.args[0] in parts:
            copies[node] = _rest_of_selection(result, node, operands[0], parts[node.args[0]].axis)
            continue
        copies[node] = result.apply(node.op, *operands, **attrs)
    result.outputs = [copies[node] for node in graph.outputs]
    result.updates = {copies[old]: copies[new] for old, new in graph.updates.items()}
    return result


def _needed_parts(graph: Graph, nodes: list[Node]) -> dict[Node, _Part]:
    """Of the nodes whose readers all want the same one, and that can compute it alone."""
    wanted: dict[Node, _Part | None] = dict.fromkeys(graph.results())
    parts = {}
    for node in reversed(nodes):
        if (part := wanted.get(node)) and node.step is None and (reads := _operand_parts(node, part)):
            parts[node] = part
        else:
            reads = [_selected(node) if place == 0 else None for place in range(len(node.args))]
        for x, read in zip(node.args, reads, strict=True):
            wanted[x] = read if wanted.get(x, read) == read else None
    return parts


def _selected(node: Node) -> _Part | None:
    """What a slice or a gather reads of its operand, if that is little."""
    if node.step is not None or 0 in node.shape:
        return None
    if node.op is p.GATHER and len(node.args) == 2:
        part = _Part(0, node.args[1])
    elif node.op is p.SLICE and node.shape:
        axis = min(range(len(node.shape)), key=lambda axis: node.shape[axis] / node.args[0].shape[axis])
        start, step = (each[axis] for each in node.attrs["region"])
        part = _Part(axis, range(start, start + step * node.shape[axis], step))
    else:
        return None
    return part if _LEAST_GAIN * part.length <= node.args[0].shape[part.axis] else None


def _operand_parts(node: Node, part: _Part) -> list[_Part | None]:
    """What that part of the node needs of each operand, where None is all of it. Empty if unknown."""
    axes = _operand_axes(node, part.axis) or ()
    return [None if axis is None else part._replace(axis=axis) for axis in axes]


def _operand_axes(node: Node, axis: int) -> list[int | None] | None:
    """The axis of each operand that runs along this one of the node. None if the node mixes its positions."""
    if not node.args or node.op in (p.CHECK, ALL_REDUCE) or 0 in node.shape:
        return None
    attrs, length, source = node.attrs, node.shape[axis], node.args[0].shape
    if node.op.kind is OpKind.ELEMENTWISE:
        return [axis] * len(node.args)
    match node.op:
        case p.CONTRACT:
            label = attrs["out"][axis]
            return [side.index(label) if label in side else None for side in (attrs["left"], attrs["right"])]
        case p.SUM | p.PROD | p.MAX | p.MIN:
            return [[each for each in range(len(source)) if each not in attrs["axes"]][axis]]
        case p.PERMUTE:
            return [attrs["order"][axis]]
        case p.BROADCAST:
            own = axis - len(node.shape) + len(source)
            return [own if own >= 0 and source[own] == length else None]
        case p.RESHAPE:
            place = math.prod(node.shape[:axis]), length
            return [own for own, n in enumerate(source) if (math.prod(source[:own]), n) == place] or None
        case p.SLICE | p.PLACE:
            pairs = zip(node.args, attrs.get("regions") or [attrs["region"]], strict=True)
            if all((at.starts[axis], at.steps[axis], x.shape[axis]) == (0, 1, length) for x, at in pairs):
                return [axis] * len(node.args)
    return None


def _taken(graph: Graph, x: Node, part: _Part, copies: dict[Node, Node]) -> Node:
    if isinstance(part.positions, range):
        return sliced(graph, x, {part.axis: part.positions})
    order = part.axis, *(axis for axis in range(len(x.shape)) if axis != part.axis)
    indices = graph.reshape(copies[part.positions], (part.length,))
    rows = graph.apply(p.GATHER, permuted(graph, x, order), indices)
    return permuted(graph, rows, tuple(map(order.index, range(len(order)))))


def _rest_of_selection(graph: Graph, node: Node, narrowed: Node, axis: int) -> Node:
    """A slice or a gather, given an operand that holds only what it reads along `axis`."""
    if node.op is p.GATHER:
        return graph.reshape(narrowed, node.shape)
    starts, steps = node.attrs["region"]
    region = Region(replaced(starts, axis, 0), replaced(steps, axis, 1))
    return graph.apply(p.SLICE, narrowed, region=region, shape=node.shape)
