"""Winograd's minimal filtering: along a window of three taps, two results take four products instead of six.

    y₀ = x₀w₀ + x₁w₁ + x₂w₂  →  m₀ + m₁ + m₂      m₀ = (x₀ − x₂) w₀      m₁ = (x₁ + x₂)(w₀ + w₁ + w₂) / 2
    y₁ = x₁w₀ + x₂w₁ + x₃w₂  →  m₃ + m₁ − m₂      m₃ = (x₃ − x₁) w₂      m₂ = (x₂ − x₁)(w₀ − w₁ + w₂) / 2

The four become a batch axis of the contraction, and the sums around them elementwise work. The weights'
gradient is the same identity, transposed. Larger forms save more, but round worse, and would let an input
reach results outside its windows.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from schuss.compiler.intmath import ceil_div
from schuss.compiler.passes.builders import padded, parts_of, placed, region_of, replaced, sliced, spread
from schuss.compiler.passes.simplify import rewrite
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import INT64, Shape, Window

# Each row says how much of one element goes into each of the four.
_WEIGHTS = (1, 0.5, 0.5, 0), (0, 0.5, -0.5, 0), (0, 0.5, 0.5, 1)
_GRADIENTS = (1, 1, 1, 0), (0, 1, -1, 1)


class _Filtering(NamedTuple):
    """A contraction of windows with weights, which have the taps, or a gradient, which has the positions."""

    patches: Node
    left: Shape
    other: Node
    right: Shape
    out: Shape
    window: Window  # the one of three taps

    @property
    def windows(self) -> tuple[Window, ...]:
        windows: tuple[Window, ...] = self.patches.attrs["windows"]
        return windows

    def labels(self, window: Window) -> tuple[int, int]:
        """The labels of a window's positions and of its taps."""
        return self.left[window.axis], self.left[self.windows.index(window) - len(self.windows)]

    def sums_taps(self, window: Window) -> bool:
        position, tap = self.labels(window)
        return position not in self.right and tap not in self.out

    def sums_positions(self, window: Window) -> bool:
        position, tap = self.labels(window)
        return position not in self.out and tap not in self.right


_Chooser = Callable[[Node], _Filtering | None]


def apply_winograd(graph: Graph, start_cost: float, element_cost: float) -> Graph:
    """The costs are multiply-adds: for each contraction that is rewritten, and each element transformed."""

    def choose(node: Node) -> _Filtering | None:
        gains = {each: _gain(each, node, element_cost) for each in _filterings(node)}
        return max((each for each in gains if gains[each] > start_cost), key=gains.__getitem__, default=None)

    def visit(result: Graph, _: Node, node: Node) -> Node:
        filtering = choose(node)
        return (filtering and _mirrored(result, filtering, choose)) or _minimised(result, node, choose)

    return rewrite(graph, visit) if any(map(choose, graph.nodes)) else graph


def _minimised(graph: Graph, node: Node, choose: _Chooser) -> Node:
    """The contraction, rewritten along one window after another for as long as that pays."""
    if (filtering := choose(node)) is None:
        return node
    patches, left, other, right, out, window = filtering
    (position, tap), length = filtering.labels(window), patches.shape[window.axis]
    inputs = _of_inputs(graph, patches.args[0], window.axis, length)
    if rest := tuple(w._replace(axis=w.axis + 1) for w in filtering.windows if w != window):
        inputs = graph.apply(p.UNFOLD, inputs, windows=rest)

    def products(factors: Node, right: Shape, out: Shape) -> Node:
        """The axis of the four takes the taps' label."""
        labels = (tap, *(label for label in left if label != tap))
        contraction = graph.apply(p.CONTRACT, inputs, factors, left=labels, right=right, out=out)
        return _minimised(graph, contraction, choose)

    if filtering.sums_taps(window):
        weights = _mixed(graph, other, right.index(tap), _WEIGHTS)
        return _results(graph, products(weights, right, (tap, *out)), out.index(position), length)
    pairs = _in_steps_of_two(graph, other, right.index(position), length, size=2)
    sums = products(_mixed(graph, pairs, 0, _GRADIENTS), (tap, *right), out)
    return _mixed(graph, sums, out.index(tap), list(zip(*_WEIGHTS, strict=True)))


def _mirrored(graph: Graph, filtering: _Filtering, choose: _Chooser) -> Node | None:
    """Where padding keeps the size, the weights' gradient can slide its windows over the result's gradient.

    The input's gradient does so too. They then share one transform, and none is kept from the forward pass.
    """
    patches, left, gradient, right, out, _ = filtering
    windows, ((x, region), *more) = filtering.windows, parts_of(patches.args[0])
    plain = all(filtering.sums_positions(w) and w.step == w.dilation == 1 for w in windows)
    if more or not plain or x.shape != patches.shape[: -len(windows)] or set(region.steps) != {1}:
        return None
    moved = tuple(w._replace(axis=right.index(left[w.axis])) for w in windows)
    reads = {}
    for old, new in zip(windows, moved, strict=True):
        start = region.starts[old.axis]
        reads[new.axis] = [range(start - old.size + 1, start + x.shape[old.axis])]
    own, taps = left[: -len(windows)], left[-len(windows) :]
    slid = graph.apply(p.UNFOLD, padded(graph, gradient, reads)[0], windows=moved)
    contraction = graph.apply(p.CONTRACT, slid, x, left=right + taps, right=own, out=out)
    flipped = _minimised(graph, contraction, choose)
    return sliced(graph, flipped, {axis: range(flipped.shape[axis])[::-1] for axis in map(out.index, taps)})


def _filterings(node: Node) -> Iterator[_Filtering]:
    if node.op is not p.CONTRACT or node.dtype.kind != "f":
        return
    operands = list(zip(node.args, (node.attrs["left"], node.attrs["right"]), strict=True))
    for (patches, left), (other, right) in (operands, operands[::-1]):
        for window in patches.attrs["windows"] if patches.op is p.UNFOLD else ():
            found = _Filtering(patches, left, other, right, node.attrs["out"], window)
            if window == Window(window.axis, 3) and (found.sums_taps(window) or found.sums_positions(window)):
                yield found


def _gain(filtering: _Filtering, node: Node, element_cost: float) -> float:
    """The multiply-adds that it saves, less those that its transforms are worth."""
    patches, left, other, right, _, window = filtering
    lengths = dict(zip(left + right, patches.shape + other.shape, strict=True))
    positions = patches.shape[window.axis]
    growth = 4 * ceil_div(positions, 2) / positions
    weights, signal = (other, node) if filtering.sums_taps(window) else (node, other)
    elements = growth * (math.prod(patches.args[0].shape) + math.prod(signal.shape))
    elements += 4 * math.prod(weights.shape)  # they come from further away
    return math.prod(lengths.values()) * (1 - growth / 3) - element_cost * elements


def _in_steps_of_two(graph: Graph, node: Node, axis: int, results: int, size: int) -> Node:
    """A window for each pair of results; zeros fill an odd one's. Taps come first, so each lies together."""
    if results % 2:
        node = placed(graph, parts_of(node), replaced(node.shape, axis, node.shape[axis] + 1))
    order = len(node.shape), *range(len(node.shape))
    return graph.apply(p.PERMUTE, graph.apply(p.UNFOLD, node, windows=(Window(axis, size, 2),)), order=order)


def _of_inputs(graph: Graph, signal: Node, axis: int, results: int) -> Node:
    """The inputs' four factors. The second terms, x₂, x₂, x₁ and x₁, are a view like the first."""
    x = _in_steps_of_two(graph, signal, axis, results, size=4)
    middle = graph.reshape(sliced(graph, x, {0: range(2, 0, -1)}), (2, 1, *x.shape[1:]))
    partners = graph.reshape(graph.broadcast(middle, (2, 2, *x.shape[1:])), x.shape)
    return graph.apply(p.FMA, partners, _table(graph, partners, 0, (-1, 1, -1, -1)), x)


def _results(graph: Graph, products: Node, axis: int, length: int) -> Node:
    shape, parts = replaced(products.shape[1:], axis, length), []
    for first, own, op in (0, 0, p.ADD), (1, 3, p.SUB):
        if places := range(first, length, 2):
            picks = ({0: range(n, n + 1), 1 + axis: range(len(places))} for n in (own, 1, 2))
            m, m1, m2 = (sliced(graph, products, pick) for pick in picks)
            y = graph.apply(op, graph.apply(p.ADD, m, m1), m2)
            parts.append((graph.reshape(y, y.shape[1:]), region_of(shape, {axis: places})))
    return placed(graph, parts, shape)


def _mixed(graph: Graph, node: Node, axis: int, matrix: Sequence[Sequence[float]]) -> Node:
    """The product with a small matrix along `axis`, as elementwise work."""
    elements = (sliced(graph, node, {axis: range(number, number + 1)}) for number in range(len(matrix)))
    first, *rest = ((x, _table(graph, x, axis, row)) for x, row in zip(elements, matrix, strict=True))
    return reduce(lambda total, term: graph.apply(p.FMA, *term, total), rest, graph.apply(p.MUL, *first))


def _table(graph: Graph, like: Node, axis: int, factors: Sequence[float]) -> Node:
    """The factors along `axis`, spread over the other axes of `like`."""
    numbers = graph.apply(p.ARANGE, length=len(factors), dtype=INT64)
    commonest = max(factors, key=factors.count)
    table = graph.constant(commonest, like.dtype)
    for number, factor in enumerate(factors):
        if factor != commonest:
            here = graph.apply(p.EQUAL, numbers, graph.constant(number, INT64))
            table = graph.apply(p.WHERE, here, graph.constant(factor, like.dtype), table)
    return spread(graph, table, replaced(like.shape, axis, len(factors)), axis)
