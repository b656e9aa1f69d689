"""Groups of primitives for which ONNX has one operator. Each function gives None if it does not apply."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from schuss.files.onnx.draft import Draft
from schuss.files.onnx.formulas import with_nans_of
from schuss.ir import primitives as p
from schuss.ir.graph import Node
from schuss.ir.primitives import Shape, Window


def margins(node: Node) -> list[tuple[int, int]] | None:
    """The zeros before and after each axis, if `node` only pads its operand."""
    if node.op is not p.PLACE or len(node.args) != 1 or set(node.attrs["regions"][0].steps) != {1}:
        return None
    layout = zip(node.attrs["regions"][0].starts, node.args[0].shape, node.shape, strict=True)
    return [(start, whole - start - part) for start, part, whole in layout]


def _spatial(x: Node, windows: Sequence[Window], leading: int) -> bool:
    """Whether the windows cover all but the first axes, in float32: runtimes have no other kernels."""
    return x.dtype == np.float32 and [window.axis for window in windows] == list(range(leading, len(x.shape)))


def _geometry(windows: Sequence[Window]) -> dict[str, Any]:
    _, sizes, steps, dilations = zip(*windows, strict=True)
    return {"kernel_shape": sizes, "strides": steps} | (
        {"dilations": dilations} if max(dilations) > 1 else {}
    )


def _convolution_labels(grouped: bool, axes: int) -> dict[str, Shape]:
    """The labels of a convolution's contraction, numbered by first appearance."""
    row, *group, channel = range(2 + grouped)
    places = range(channel + 1, channel + 1 + axes)
    *taps, feature = range(places.stop, places.stop + axes + 1)
    return {
        "left": (row, *group, channel, *places, *taps),
        "right": (*group, feature, channel, *taps),
        "out": (row, *group, feature, *places),
    }


def convolution(draft: Draft, node: Node) -> str | None:
    patches, weight = node.args
    if patches.op is not p.UNFOLD:
        return None
    (x,), windows = patches.args, patches.attrs["windows"]
    leading = len(x.shape) - len(windows)
    grouped = leading == 3
    if not _spatial(x, windows, leading) or node.attrs != _convolution_labels(grouped, len(windows)):
        return None
    attrs = _geometry(windows)
    if (widths := margins(x)) and not any(map(any, widths[:leading])):
        before, after = zip(*widths[leading:], strict=True)
        x, attrs["pads"] = x.args[0], before + after
    if not grouped:
        return draft.add("Conv", draft[x], draft[weight], **attrs)
    rows, groups, channels, *size = x.shape
    image = draft.reshape(draft[x], (rows, groups * channels, *size))
    filters = draft.reshape(draft[weight], (groups * weight.shape[1], *weight.shape[2:]))
    return draft.reshape(draft.add("Conv", image, filters, group=groups, **attrs), node.shape)


def _pooled(node: Node) -> tuple[Node, Sequence[Window]] | None:
    """The operand and the windows, if `node` reduces the taps of sliding windows or of tiles."""
    (patches,), axes = node.args, node.attrs["axes"]
    if patches.op not in (p.UNFOLD, p.RESHAPE):
        return None
    x, rank = patches.args[0], len(patches.shape)
    if patches.op is p.UNFOLD:
        return (x, patches.attrs["windows"]) if axes == tuple(range(len(x.shape), rank)) else None
    counts, sizes = patches.shape[2::2], patches.shape[3::2]
    tiled = axes == tuple(range(3, rank, 2)) and x.shape == (
        *patches.shape[:2],
        *map(int.__mul__, counts, sizes),
    )
    return (x, [Window(axis, size, size) for axis, size in enumerate(sizes, 2)]) if tiled else None


def pooling(draft: Draft, node: Node) -> str | None:
    if (found := _pooled(node)) is None or not _spatial(*found, leading=2) or len(found[1]) > 3:
        return None
    x, attrs = found[0], _geometry(found[1])
    if node.op not in (p.SUM, p.MAX) or "dilations" in attrs:
        return None

    def times(values: str, factor: float) -> str:
        return draft.add("Mul", values, draft.constant(factor, node.dtype))

    if node.op is p.SUM:
        return times(draft.add("AveragePool", draft[x], **attrs), math.prod(attrs["kernel_shape"]))
    if _is_rectified(x):
        sizes, largest = draft[x], draft.add("MaxPool", draft[x], **attrs)
    else:  # MaxPool gives the lowest finite number for −∞, and doubling that brings it back
        sizes = draft.add("Abs", draft[x])
        largest = times(draft.add("MaxPool", times(draft[x], 0.5), **attrs), 2)
    return with_nans_of(draft, draft.add("AveragePool", sizes, **attrs), largest)


def matrix_product(draft: Draft, node: Node) -> str | None:
    left, right, out = node.attrs["left"], node.attrs["right"], node.attrs["out"]
    batch = [label for label in out if label in left and label in right]
    rows = [label for label in out if label not in right]
    columns = [label for label in out if label not in left]
    summed = [label for label in left if label not in out]
    if len(summed) != 1 or len(columns) != 1 or (batch and len(rows) != 1):
        return None
    a = draft.transpose(draft[node.args[0]], map(left.index, batch + rows + summed))
    b = draft.transpose(draft[node.args[1]], map(right.index, batch + summed + columns))
    return draft.transpose(draft.add("MatMul", a, b), map((batch + rows + columns).index, out))


def concatenation(draft: Draft, node: Node) -> str | None:
    for axis, length in enumerate(node.shape):
        start = 0
        for part, region in zip(node.args, node.attrs["regions"], strict=True):
            others_whole = (*part.shape[:axis], length, *part.shape[axis + 1 :]) == node.shape
            if not others_whole or region.starts[axis] != start or set(region.steps) != {1}:
                break
            start += part.shape[axis]
        else:
            if start == length:
                return draft.add("Concat", *map(draft.__getitem__, node.args), axis=axis)
    return None


def _is_rectified(node: Node) -> bool:
    if node.op is not p.MAXIMUM or node.dtype.kind != "f":
        return False
    bound = node.args[1]
    while bound.op is p.BROADCAST:
        bound = bound.args[0]
    return bound.op is p.CONSTANT and bound.attrs["value"] == 0


def rectifier(draft: Draft, node: Node) -> str | None:
    return draft.add("Relu", draft[node.args[0]]) if _is_rectified(node) else None
