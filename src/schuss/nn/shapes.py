"""Layers and functions that only rearrange or extend their input."""

from collections.abc import Sequence
from typing import Any

from schuss import core
from schuss.core import Tensor
from schuss.ir.sizes import quoted
from schuss.nn import options
from schuss.nn.module import Module

Widths = Sequence[tuple[int, int]]  # (before, after) for each of the last axes

PADDING_MODES = ("reflect", "replicate", "circular")


def positions(length: int) -> Tensor:
    """`arange` in int32, whose comparisons fill a vector as float32's do."""
    return core.arange(length, dtype=core.int32)


def checked_labels(labels: Tensor, classes: int) -> Tensor:
    count, last = quoted(classes), quoted(classes - 1)
    message = f"Label {{}} is out of range: with {count} classes, labels run from 0 to {last}."
    return core.checked(labels, 0, classes, message)


def class_mask(labels: Tensor, classes: int) -> Tensor:
    """Booleans with a new last axis, true at each label."""
    return checked_labels(labels, classes).int().unsqueeze(-1) == positions(classes)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A compiled function must give `num_classes`, since the result's shape cannot depend on values."""
    if tensor.dtype.kind not in "iu":
        raise TypeError(f"one_hot takes integers, not {tensor.dtype}. Convert them with .long().")
    classes = int(tensor.amax()) + 1 if num_classes == -1 else num_classes
    return class_mask(tensor.to(core.int64), options.count("one_hot", "num_classes", classes)).to(core.int64)


def pad_last(x: Tensor, widths: Widths, mode: str = "constant", value: float = 0) -> Tensor:
    if not any(map(any, widths)):
        return x
    first = x.ndim - len(widths)
    if mode != "constant":
        for axis, (before, after) in enumerate(widths, first):
            x = _extend(x, axis, before, after, mode)
        return x
    padded = core.pad(x, [(0, 0)] * first + list(widths))
    if value == 0:
        return padded
    inside = core.pad(core.ones(x.shape[first:], dtype=core.bool), widths)
    return core.where(inside, padded, core.tensor(value, x.dtype))


def _extend(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    length = x.shape[axis]
    if mode != "replicate" and max(before, after) > length - (mode == "reflect"):
        raise ValueError(f"Axis {axis} of {x.shape} is too short for {mode} padding of {(before, after)}.")

    def margin(width: int, at_end: bool) -> Tensor:
        if mode == "reflect":
            return x.narrow(axis, length - 1 - width if at_end else 1, width).flip(axis)
        if mode == "circular":
            return x.narrow(axis, 0 if at_end else length - width, width)
        edge = x.narrow(axis, length - 1 if at_end else 0, 1)
        return edge.expand(*x.shape[:axis], width, *x.shape[axis + 1 :])

    return core.cat([margin(before, at_end=False), x, margin(after, at_end=True)], axis)


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` holds the widths before and after the last axis, then the one before it. Negative widths crop."""
    options.choice("pad", "mode", mode, ("constant", *PADDING_MODES))
    options.require(not value or mode == "constant", "pad", "value", f"None with {mode} padding", value)
    fits = len(pad) % 2 == 0 and len(pad) <= 2 * input.ndim
    options.require(fits, "pad", "pad", f"at most one pair for each of {input.ndim} axes", pad)
    widths = list(zip(pad[-2::-2], pad[::-2], strict=True))
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    if mode == "circular":  # PyTorch wraps round what is left, but mirrors and repeats what was there
        output = pad_last(cropped(input, widths), added, mode)
    else:
        output = cropped(pad_last(input, added, mode, value or 0), widths)
    return output if max(pad, default=0) > 0 else output.clone()


def cropped(x: Tensor, widths: Widths) -> Tensor:
    for axis, (before, after) in enumerate(widths, x.ndim - len(widths)):
        if cut := max(-before, 0) + max(-after, 0):
            x = x.narrow(axis, max(-before, 0), x.shape[axis] - cut)
    return x


class Identity(Module):
    """Returns its input. It ignores its arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        return input


class Flatten(Module):
    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


class Unflatten(Module):
    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)
