"""Winograd's minimal filtering: along a window of three taps, two results take four products instead of six.

    y₀ = x₀w₀ + x₁w₁ + x₂w₂  →  m₁ + m₂ + m₀      m₀ = (x₀ − x₂) w₀      m₁ = (x₂ + x₁)(w₀ + w₁ + w₂) / 2
    y₁ = x₁w₀ + x₂w₁ + x₃w₂  →  m₁ − m₂ + m₃      m₃ = (x₃ − x₁) w₂      m₂ = (x₂ − x₁)(w₀ − w₁ + w₂) / 2

The four become a batch axis of the contraction, and the sums around them transforms of small tiles. The
weights' gradient is the same identity, transposed. Along two windows at once, the savings multiply.

Six products give four results, or two of five taps. But they round worse, and an input reaches, as a NaN or
a rounding error, results outside its windows. So they are only for steps that train the weights, which a NaN
spoils anyway.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from schuss.compiler.intmath import ceil_div, round_up
from schuss.compiler.passes.builders import base_of, either_way, padded, parts_of, permuted, placed, sliced
from schuss.compiler.passes.forms import TRANSFORM, Factors
from schuss.compiler.passes.simplify import rewrite
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import Array, Shape, Window

# Polynomials are multiplied at 0, at these with either sign, and at infinity. The usual 1 and 2 would round
# twice as badly as 2/3 and 3/2.
_FOUR_POINTS, _SIX_POINTS = (1.0,), (2 / 3, 3 / 2)
_MOST_RESULTS = 8  # in a tile. One of 4 by 4 would be faster still, with over twice the direct sum's error


class WinogradCosts(NamedTuple):
    """In multiply-adds."""

    start: float  # for each contraction that is rewritten
    element: float  # for each one that a transform writes or reads on the products' side
    weight: float  # the same for the weights, which come from further away
    cached_element: float  # the same for an element of a strip that stays in the core's cache
    cached_bytes: float  # of such a strip, at most


class _Form(NamedTuple):
    """The transforms from a tile of each of the three arrays to the factors of its products."""

    results: int
    products: int
    of_signal: Factors
    of_weights: Factors
    of_results: Factors


class _Filtering(NamedTuple):
    """A contraction of a signal's windows with weights, which gives results; or the other way round."""

    signal: Node
    windows: tuple[Window, ...]
    left: Shape  # labels of the signal's axes, and then of the taps
    other: Node
    right: Shape
    out: Shape
    gives_weights: bool
    forms: Mapping[Window, _Form]

    @property
    def weight_labels(self) -> Shape:
        return self.out if self.gives_weights else self.right

    @property
    def result_labels(self) -> Shape:
        return self.right if self.gives_weights else self.out

    def position(self, window: Window) -> int:
        return self.left[window.axis]

    def tap(self, window: Window) -> int:
        return self.left[self.windows.index(window) - len(self.windows)]

    def length(self, window: Window) -> int:
        return window.positions(self.signal.shape[window.axis])

    def tiles(self, window: Window) -> int:
        return ceil_div(self.length(window), self.forms[window].results)


class _Labelled(NamedTuple):
    node: Node
    labels: Shape


def apply_winograd(graph: Graph, costs: WinogradCosts, lanes: int) -> Graph:
    filterings = {node: found for node in graph.live() if (found := list(_filterings(node)))}
    trained = {node for node, found in filterings.items() if base_of(found[0].other) in graph.updates}

    def choose(original: Node, node: Node) -> _Filtering | None:
        def may_leak(filtering: _Filtering) -> bool:
            return bool(trained) if filtering.gives_weights else original in trained

        def cost(filtering: _Filtering) -> float:
            return _cost(filtering, costs, lanes)

        choices = [each for found in _filterings(node) for each in _choices(found, may_leak(found))]
        return best if choices and (best := min(choices, key=cost)).forms else None

    def visit(result: Graph, original: Node, node: Node) -> Node:
        filtering = choose(original, node)
        return (_mirrored(result, filtering) or _minimised(result, filtering)) if filtering else node

    return rewrite(graph, visit) if any(choose(node, node) for node in filterings) else graph


def _filterings(node: Node) -> Iterator[_Filtering]:
    if node.op is not p.CONTRACT or node.dtype.kind != "f":
        return
    for (patches, left), (other, right) in either_way(node):
        for gives_weights in (False, True) if patches.op is p.UNFOLD else ():
            signal, windows, out = patches.args[0], patches.attrs["windows"], node.attrs["out"]
            filtering = _Filtering(signal, windows, left, other, right, out, gives_weights, {})
            if any(_slides(filtering, window) for window in windows):
                yield filtering


def _slides(filtering: _Filtering, window: Window) -> bool:
    """Whether it moves one element at a time, with positions in the results and taps in the weights alone."""
    position, tap = filtering.position(window), filtering.tap(window)
    is_apart = position not in filtering.weight_labels and tap not in filtering.result_labels
    return is_apart and window.step == window.dilation == 1


def _choices(filtering: _Filtering, may_leak: bool) -> Iterator[_Filtering]:
    """With forms for none, one or two of its windows. The tiles of three would not fit the registers."""

    def forms(window: Window) -> Iterator[_Form]:
        if window.size == 3:
            yield _form(_FOUR_POINTS, window.size)
        if 3 <= window.size <= 5 and may_leak:
            yield _form(_SIX_POINTS, window.size)

    sliding = [window for window in filtering.windows if _slides(filtering, window)]
    for windows in (each for count in (0, 1, 2) for each in combinations(sliding, count)):
        for chosen in product(*map(forms, windows)):
            if math.prod(form.results for form in chosen) <= _MOST_RESULTS:
                yield filtering._replace(forms=dict(zip(windows, chosen, strict=True)))


def _cost(filtering: _Filtering, costs: WinogradCosts, lanes: int) -> float:
    signal, windows, left, other, right, _, _, forms = filtering
    lengths = dict(zip(right + left, (*other.shape, *signal.shape, *(w.size for w in windows)), strict=True))
    lengths |= {filtering.position(window): filtering.length(window) for window in windows}
    lengths |= {filtering.position(window): filtering.tiles(window) for window in forms}
    lengths |= {filtering.tap(window): form.products for window, form in forms.items()}

    def size(labels: Iterable[int]) -> int:
        return math.prod(lengths[label] for label in set(labels))

    # Vectors cannot run along the axes that are cut into tiles.
    taps, cut = [*map(filtering.tap, forms)], [*map(filtering.position, forms), *map(filtering.tap, windows)]
    spare = min((round_up(n, lanes) / n for label, n in lengths.items() if label not in cut), default=lanes)
    if not forms:
        return size(lengths) * spare
    elements = size([*left[: -len(windows)], *taps]) + size([*filtering.result_labels, *taps])
    # A strip is one image if the channels fill vectors, and otherwise a vector of images.
    channels = set(filtering.weight_labels) - set(cut)
    images = set(filtering.result_labels) - channels - set(map(filtering.position, windows))
    strip = elements / size(images) * (lanes if any(lengths[label] % lanes for label in channels) else 1)
    price = costs.cached_element if strip * signal.dtype.itemsize <= costs.cached_bytes else costs.element
    transforms = price * elements + costs.weight * size(filtering.weight_labels)
    return costs.start + (size(lengths) + transforms) * spare


@cache
def _form(magnitudes: tuple[float, ...], taps: int) -> _Form:
    """By Toom and Cook's method. Opposite points share their even and odd parts, which a butterfly joins."""
    points = [0, *(sign * magnitude for magnitude in magnitudes for sign in (1, -1))]
    count = len(points) + 1
    bases = [np.poly([other for other in points if other != point]) for point in points]
    scales = np.array([*map(np.polyval, bases, points), 1])[:, None]
    butterfly = np.eye(count)
    for first in range(1, count - 1, 2):
        butterfly[first : first + 2, first : first + 2] = (1, 1), (1, -1)

    def powers(length: int) -> Array:
        return np.vstack([np.vander(points, length, increasing=True), np.eye(length)[-1]])

    def factors(matrix: Array) -> Factors:
        parts = np.linalg.solve(butterfly, matrix)
        whole = parts.round()
        parts = np.where(np.isclose(parts, whole), whole, parts)  # zeros and ones need no multiplication
        return tuple(tuple(map(tuple, each.tolist())) for each in (parts, butterfly))

    of_signal = np.array([*([0, *basis] for basis in bases), np.poly(points)])[:, ::-1]
    results = count + 1 - taps
    return _Form(results, count, *map(factors, (of_signal, powers(taps) / scales, powers(results))))


def _transposed(factors: Factors) -> Factors:
    return tuple(tuple(zip(*matrix, strict=True)) for matrix in reversed(factors))


def _minimised(graph: Graph, filtering: _Filtering) -> Node:
    """In the contraction, one axis has all the tiles, and one all the products of a tile."""
    _, windows, left, other, right, out, gives_weights, forms = filtering
    positions, taps = [*map(filtering.position, forms)], [*map(filtering.tap, forms)]
    by_tap = dict(zip(taps, forms.values(), strict=True))

    def axes(labels: Shape) -> list[list[int]]:
        """Within an image, each product's matrix lies together, with the channels last."""
        channels = [label for label in labels if label in filtering.weight_labels and label not in taps]
        places = [label for label in labels if label in map(filtering.position, windows)]
        images = [label for label in labels if label not in (*channels, *places, *taps)]
        inner = [label for label in places + channels if label not in positions[1:]]
        return [*([label] for label in images), taps, *(positions if x in positions else [x] for x in inner)]

    def factor(node: Node, labels: Shape, cuts: Iterable[Window], by: Mapping[int, Factors]) -> _Labelled:
        tiles = graph.apply(p.UNFOLD, node, windows=tuple(cuts))
        return _transformed(graph, _Labelled(tiles, (*labels, *taps)), by, axes(labels))

    cuts = [Window(window.axis, form.products, form.results) for window, form in forms.items()]
    of_signal = {tap: form.of_signal for tap, form in by_tap.items()}
    signal, left = factor(_whole_tiles(graph, filtering), left[: -len(windows)], cuts, of_signal)
    if rest := [window for window in windows if window not in forms]:
        moved = tuple(window._replace(axis=left.index(filtering.position(window))) for window in rest)
        signal, left = graph.apply(p.UNFOLD, signal, windows=moved), (*left, *map(filtering.tap, rest))

    of_weights = {tap: form.of_weights for tap, form in by_tap.items()}
    of_results = {tap: form.of_results for tap, form in by_tap.items()}
    if gives_weights:
        cuts = [Window(right.index(filtering.position(w)), f.results, f.results) for w, f in forms.items()]
        lengths = {cut.axis: round_up(other.shape[cut.axis], cut.size) for cut in cuts}
        other, right = factor(_extended(graph, other, lengths), right, cuts, of_results)
    else:
        other, right = _transformed(graph, _Labelled(other, right), of_weights, axes(right))
    labels = tuple(axis[0] for axis in axes(out))
    node = graph.apply(p.CONTRACT, signal, other, left=left, right=right, out=labels)

    lengths = dict(zip(labels, node.shape, strict=True)) | {
        tap: form.products for tap, form in by_tap.items()
    }
    lengths |= {filtering.position(window): filtering.tiles(window) for window in forms}
    labels = tuple(label for axis in axes(out) for label in axis)
    products = _Labelled(graph.reshape(node, tuple(map(lengths.__getitem__, labels))), labels)
    back = {tap: _transposed(each) for tap, each in (of_weights if gives_weights else of_results).items()}
    joined = {position: [position, tap] for position, tap in zip(positions, taps, strict=True)}
    node, _ = _transformed(graph, products, back, [joined.get(label, [label]) for label in out])
    own = () if gives_weights else forms
    return sliced(graph, node, {out.index(filtering.position(w)): range(filtering.length(w)) for w in own})


def _mirrored(graph: Graph, filtering: _Filtering) -> Node | None:
    """Where padding keeps the size, the weights' gradient can slide its windows over the result's gradient.

    The input's gradient does so too. They then share one transform, and none is kept from the forward pass.
    """
    signal, windows, left, gradient, right, out, gives_weights, forms = filtering
    (x, region), *more = parts_of(signal)
    same_size = all(_slides(filtering, w) and x.shape[w.axis] == filtering.length(w) for w in windows)
    sliding = [window.axis for window in windows]
    others = all(x.shape[axis] == length for axis, length in enumerate(signal.shape) if axis not in sliding)
    if more or not (gives_weights and same_size and others) or set(region.steps) != {1}:
        return None
    moved = {window: window._replace(axis=right.index(filtering.position(window))) for window in windows}
    reads, picks = {}, {}
    for old, new in moved.items():
        start, length = region.starts[old.axis], x.shape[old.axis]
        reads[new.axis] = [range(start - old.size + 1, start + length)]
        picks[old.axis] = range(start, start + round_up(length, forms[old].results if old in forms else 1))
    x = sliced(graph, _whole_tiles(graph, filtering), picks)  # where the forward pass has left it
    own, taps = left[: -len(windows)], left[-len(windows) :]
    forms = {moved[window]: form for window, form in forms.items()}
    slid = _Filtering(
        padded(graph, gradient, reads)[0], (*moved.values(),), right + taps, x, own, out, True, forms
    )
    flipped = _minimised(graph, slid)
    return sliced(graph, flipped, {axis: range(flipped.shape[axis])[::-1] for axis in map(out.index, taps)})


def _whole_tiles(graph: Graph, filtering: _Filtering) -> Node:
    lengths = {w.axis: filtering.tiles(w) * form.results + w.size - 1 for w, form in filtering.forms.items()}
    return _extended(graph, filtering.signal, lengths)


def _extended(graph: Graph, node: Node, lengths: Mapping[int, int]) -> Node:
    """With zeros at the ends of those axes."""
    shape = tuple(lengths.get(axis, length) for axis, length in enumerate(node.shape))
    return node if shape == node.shape else placed(graph, parts_of(node), shape)


def _transformed(
    graph: Graph, tiles: _Labelled, factors: Mapping[int, Factors], axes: Sequence[Sequence[int]]
) -> _Labelled:
    """Each of the result's `axes` joins one or more labels, and takes the first."""
    order = [label for axis in axes for label in axis]
    x = permuted(graph, tiles.node, tuple(map(tiles.labels.index, order)))
    lengths = dict(zip(order, x.shape, strict=True)) | {label: len(f[-1]) for label, f in factors.items()}
    along = tuple((order.index(label), each) for label, each in factors.items())
    shape = tuple(math.prod(map(lengths.__getitem__, axis)) for axis in axes)
    return _Labelled(graph.apply(TRANSFORM, x, along=along, shape=shape), tuple(axis[0] for axis in axes))
