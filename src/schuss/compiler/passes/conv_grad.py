"""Rewrites a convolution's input gradient as a convolution, of the padded gradient with flipped weights.

    for i, k<3: dx[i+k] += g[i] * w[k]    becomes    for i reduce k<3: dx[i] = sum(pad(g, 2)[i+k] * w[2-k])

That writes each element once, where col2im adds to it once for every tap. With a stride, there is one such
convolution for each remainder of the position (a polyphase decomposition), and their results interleave.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from schuss.compiler.cost_model import SHARED_COSTS
from schuss.compiler.passes.builders import padded, placed, region_of, sliced
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import Window


class _Polyphase(NamedTuple):
    """Along one axis, the results at `positions` come from these `taps` sliding over this `signal`."""

    positions: range
    taps: range
    signal: range  # it may reach past either end


def cropped_col2im_to_conv(graph: Graph, node: Node) -> Node | None:
    """Ahead of the plain rule, so that the part which the forward pass had padded is never computed."""
    return col2im_to_conv(graph, node) if node.op is p.SLICE else None


def col2im_to_conv(graph: Graph, node: Node) -> Node | None:
    cropped = node.op is p.SLICE and set(node.attrs["region"].steps) == {1}
    col2im = node.args[0] if cropped else node
    if col2im.op is not p.COL2IM or col2im.args[0].op is not p.CONTRACT:
        return None
    product, windows = col2im.args[0], col2im.attrs["windows"]
    out, taps = product.attrs["out"][: -len(windows)], product.attrs["out"][-len(windows) :]
    operands = zip(product.args, (product.attrs["left"], product.attrs["right"]), strict=True)
    (signal, left), (weights, right) = sorted(operands, key=lambda operand: taps[0] in operand[1])
    sliding = [window.axis for window in windows]
    if any(node.shape[axis] != col2im.shape[axis] for axis in range(len(out)) if axis not in sliding):
        return None
    if any(tap in left for tap in taps) or any(out[axis] in right for axis in sliding):
        return None
    crop = node.attrs["region"].starts if cropped else (0,) * len(out)
    phases = [_phases(window, crop[window.axis], node.shape[window.axis]) for window in windows]
    if not _worthwhile(windows, phases, product):
        return None

    signal_axes, tap_axes = [left.index(out[axis]) for axis in sliding], [right.index(tap) for tap in taps]
    reads = {axis: [phase.signal for phase in own] for axis, own in zip(signal_axes, phases, strict=True)}
    whole, origin = padded(graph, signal, reads)
    parts = []
    for chosen in itertools.product(*phases):
        spans, picks, places, moved = {}, {}, {}, []
        for phase, window, axis, tap_axis in zip(chosen, windows, signal_axes, tap_axes, strict=True):
            spans[axis] = range(origin[axis] + phase.signal.start, origin[axis] + phase.signal.stop)
            picks[tap_axis], places[window.axis] = phase.taps, phase.positions
            moved.append(Window(axis, len(phase.taps), dilation=window.dilation))
        patches = graph.apply(p.UNFOLD, sliced(graph, whole, spans), windows=tuple(moved))
        flipped = sliced(graph, weights, picks)
        part = graph.apply(p.CONTRACT, patches, flipped, left=left + taps, right=right, out=out)
        parts.append((part, region_of(node.shape, places)))
    return part if part.shape == node.shape else placed(graph, parts, node.shape)


def _phases(window: Window, crop: int, length: int) -> list[_Polyphase]:
    """The phases of col2im's `length` results from `crop` on. Those that no tap reaches stay zero."""
    if window.step > 1 and window.dilation > 1:
        return []
    phases = []
    for first in range(min(window.step, length)):
        nearest, remainder = divmod(crop + first, window.step)
        positions, taps = range(first, length, window.step), range(remainder, window.size, window.step)[::-1]
        if taps:
            signal = range(nearest - window.dilation * (len(taps) - 1), nearest + len(positions))
            phases.append(_Polyphase(positions, taps, signal))
    return phases


def _worthwhile(windows: Sequence[Window], phases: list[list[_Polyphase]], product: Node) -> bool:
    terms = math.prod(sum(len(phase.positions) * len(phase.taps) for phase in own) for own in phases)
    original = math.prod(product.shape[window.axis] * window.size for window in windows)
    few = math.prod(map(len, phases)) <= SHARED_COSTS.max_convolutions
    return few and 0 < terms <= SHARED_COSTS.max_padding_waste * original
