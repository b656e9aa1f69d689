"""Larger images from smaller ones: transposed convolution and interpolation."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.nn import options
from schuss.nn.convolution import Filters, with_bias
from schuss.nn.module import Module
from schuss.nn.options import Sizes
from schuss.nn.shapes import Widths, pad
from schuss.nn.windows import Sliding, check_layout

Factors = float | Sequence[float]

# Each with the numbers of axes that it can resize.
_MODES = {"nearest": (1, 2, 3), "linear": (1,), "bilinear": (2,), "trilinear": (3,)}
_SMALL_IMAGE = 128  # the height and width of the result together


def _trims(owner: object, sliding: Sliding, padding: Sizes, output_padding: Sizes) -> Widths:
    """What to add before and after each axis of the full result. Negative widths crop it."""
    cut = options.sizes(owner, "padding", padding, len(sliding.kernel), least=0)
    extra = options.sizes(owner, "output_padding", output_padding, len(cut), least=0)
    fits = all(n < max(gaps) for n, *gaps in zip(extra, sliding.stride, sliding.dilation, strict=True))
    options.require(fits, owner, "output_padding", "less than the stride or the dilation", output_padding)
    return [(-less, more - less) for less, more in zip(cut, extra, strict=True)]


def _convolve_transposed(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`(N, C, *size)` with a weight of `(C, O / groups, *kernel)` gives `(N, O, *size')`."""
    owner, channel = f"conv_transpose{axes}d", -axes - 1
    check_layout(input, axes)
    channels, groups = input.shape[channel], options.count(owner, "groups", groups)
    if weight.ndim != axes + 2 or len(weight) != channels or channels % groups:
        raise ValueError(
            f"The input has shape {input.shape}, with {channels} channels, "
            f"which a weight of shape {weight.shape} does not fit with groups={groups}."
        )
    sliding = Sliding.of(owner, axes, weight.shape[2:], stride, dilation)
    trims = _trims(owner, sliding, padding, output_padding)

    group, places, taps = "g" if groups > 1 else "", "xy"[:axes], "ij"[:axes]
    if group:
        input, weight = input.unflatten(channel, (groups, -1)), weight.unflatten(0, (groups, -1))
    formula = f"...{group}c{places},{group}co{taps}->...{group}o{places}{taps}"
    full = sliding.overlaid(core.einsum(formula, input, weight))
    size = full.shape[-axes:]
    if any(length + sum(pair) < 1 for length, pair in zip(size, trims, strict=True)):
        raise ValueError(f"A padding of {padding} leaves nothing of a result of size {size}.")
    if group:
        full = full.flatten(channel - 1, channel)
    output = pad(full, [width for pair in reversed(trims) for width in pair])
    return with_bias(output, bias, axes)


conv_transpose1d, conv_transpose2d = partial(_convolve_transposed, 1), partial(_convolve_transposed, 2)


class _ConvTranspose(Filters):
    """Computes what a convolution with the same options gives as the gradient of its input."""

    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
    ) -> None:
        sliding = Sliding.of(self, self._axes, kernel_size, stride, dilation)
        _trims(self, sliding, padding, output_padding)
        self.padding, self.output_padding = padding, output_padding
        super().__init__(in_channels, out_channels, groups, bias, sliding)

    def forward(self, input: Tensor) -> Tensor:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return _convolve_transposed(self._axes, input, self.weight, self.bias, *settings)


class ConvTranspose1d(_ConvTranspose):
    _axes = 1


class ConvTranspose2d(_ConvTranspose):
    _axes = 2


def _check_resizing(
    owner: object, size: Sizes | None, scale_factor: Factors | None, mode: str, align_corners: bool | None
) -> None:
    options.choice(owner, "mode", mode, _MODES)
    has_one = (size is None) != (scale_factor is None)
    options.require(has_one, owner, "size", "given if and only if scale_factor is not", size)
    if mode == "nearest":
        options.require(align_corners is None, owner, "align_corners", "None with 'nearest'", align_corners)


def _picked(x: Tensor, axis: int, places: Tensor) -> Tensor:
    return core.take_rows(x.movedim(axis, 0), places.clamp(max=x.shape[axis] - 1)).movedim(0, axis)


def _nearest(x: Tensor, axis: int, count: int, step: float, is_small_image: bool) -> Tensor:
    """Rounds as PyTorch does, whose kernel for small images ignores the factor if it can keep or double."""
    length = x.shape[axis]
    precision = core.float64 if x.dtype == core.float64 and not is_small_image else core.float32
    places = (np.arange(count, dtype=precision) * precision.type(step)).astype(np.float32).astype(np.int64)
    times = max(count // length, 1)
    is_even = np.array_equal(places, np.arange(length).repeat(times))
    if is_even or (is_small_image and count in (length, 2 * length)):
        return x.repeat_interleave(times, axis)
    return _picked(x, axis, (core.arange(count).to(precision) * step).float().long())


def _blended(x: Tensor, axis: int, count: int, step: float, align_corners: bool) -> Tensor:
    if count == x.shape[axis]:
        return x.clone()
    index = core.arange(count).double()
    if align_corners:
        place = index * ((x.shape[axis] - 1) / max(count - 1, 1))
    else:
        place = ((index + 0.5) * step - 0.5).clamp(min=0)
    below = place.long()
    share = (place - below).to(x.dtype).reshape(count, *[1] * (x.ndim - 1 - axis))
    return _picked(x, axis, below).lerp(_picked(x, axis, below + 1), share)


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """`(N, C, ...)` with its last axes brought to `size`, or to their lengths times `scale_factor`."""
    _check_resizing("interpolate", size, scale_factor, mode, align_corners)
    lengths = input.shape[2:]
    if len(lengths) not in _MODES[mode] or 0 in lengths:
        wanted = " or ".join(map(str, _MODES[mode]))
        raise ValueError(f"The input has shape {input.shape}, but {mode!r} needs {wanted} axes after (N, C).")
    if mode != "nearest" and not input.is_floating_point():
        raise TypeError(f"{mode!r} takes floats, not {input.dtype}. Convert the input with .float().")
    if scale_factor is None:
        counts = options.sizes("interpolate", "size", size, len(lengths))
        steps = [length / count for count, length in zip(counts, lengths, strict=True)]
    else:
        given = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(lengths)
        factors = list(map(float, given))
        counts = tuple(math.floor(length * factor) for length, factor in zip(lengths, factors, strict=False))
        if len(factors) != len(lengths) or min(counts) < 1:
            raise ValueError(f"A scale_factor of {scale_factor} does not fit a size of {lengths}.")
        steps = [1 / factor for factor in factors]
    is_small_image = len(counts) == 2 and sum(counts) <= _SMALL_IMAGE
    for axis, (count, step) in enumerate(zip(counts, steps, strict=True), 2):
        if mode == "nearest":
            input = _nearest(input, axis, count, step, is_small_image)
        else:
            input = _blended(input, axis, count, step, bool(align_corners))
    return input


class Upsample(Module):
    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        super().__init__()
        _check_resizing(self, size, scale_factor, mode, align_corners)
        self.size, self.scale_factor, self.mode, self.align_corners = size, scale_factor, mode, align_corners

    def forward(self, input: Tensor) -> Tensor:
        return interpolate(input, self.size, self.scale_factor, self.mode, self.align_corners)
