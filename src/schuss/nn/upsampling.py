"""Larger images from smaller ones: transposed convolution and interpolation."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.core.jit.warmup import accelerated
from schuss.ir.primitives import Shape
from schuss.ir.sizes import any_symbolic
from schuss.nn import options
from schuss.nn.convolution import Filters, with_bias
from schuss.nn.module import Module
from schuss.nn.options import Sizes
from schuss.nn.pooling import adaptive_average
from schuss.nn.shapes import Widths, pad
from schuss.nn.windows import Sliding, check_layout

Factors = float | Sequence[float]

# Each with the numbers of axes that it can resize.
_BLENDING_MODES = {"linear": (1,), "bilinear": (2,), "bicubic": (2,), "trilinear": (3,)}
_MODES = {**dict.fromkeys(("nearest", "nearest-exact", "area"), (1, 2, 3)), **_BLENDING_MODES}
_SMALL_IMAGE = 128  # the height and width of the result together


def _trims(owner: object, sliding: Sliding, padding: Sizes, output_padding: Sizes) -> Widths:
    """What to add before and after each axis of the full result. Negative widths crop it."""
    cut = options.sizes(owner, "padding", padding, len(sliding.kernel), least=0)
    extra = options.sizes(owner, "output_padding", output_padding, len(cut), least=0)
    fits = all(n < max(gaps) for n, *gaps in zip(extra, sliding.stride, sliding.dilation, strict=True))
    options.require(fits, owner, "output_padding", "less than the stride or the dilation", output_padding)
    return [(-less, more - less) for less, more in zip(cut, extra, strict=True)]


@accelerated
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

    group, places, taps = "g" if groups > 1 else "", "xyz"[:axes], "ijk"[:axes]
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


conv_transpose1d, conv_transpose2d, conv_transpose3d = (
    partial(_convolve_transposed, axes) for axes in (1, 2, 3)
)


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
        padding_mode: str = "zeros",
    ) -> None:
        sliding = Sliding.of(self, self._axes, kernel_size, stride, dilation)
        trims = _trims(self, sliding, padding, output_padding)
        self.padding = tuple(-before for before, _ in trims)
        self.output_padding = tuple(after - before for before, after in trims)
        self.padding_mode = options.choice(self, "padding_mode", padding_mode, ("zeros",))
        super().__init__(in_channels, out_channels, groups, bias, sliding)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size` chooses among the sizes that a strided convolution would bring to that of `input`."""
        extra = self.output_padding if output_size is None else self._padding_for(input, output_size)
        settings = self.stride, self.padding, extra, self.groups, self.dilation
        return _convolve_transposed(self._axes, input, self.weight, self.bias, *settings)

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> Shape:
        axes, sliding = self._axes, Sliding(self.kernel_size, self.stride, self.dilation)
        cut = options.sizes(self, "padding", self.padding, axes, least=0)
        sizes = zip(output_size[-axes:], sliding.extent(input.shape[-axes:]), cut, strict=True)
        extra = tuple(wanted - (full - 2 * less) for wanted, full, less in sizes)
        if not all(0 <= more < step for more, step in zip(extra, self.stride, strict=True)):
            raise ValueError(f"An input of shape {input.shape} cannot give a size of {tuple(output_size)}.")
        return extra


class ConvTranspose1d(_ConvTranspose):
    _axes = 1


class ConvTranspose2d(_ConvTranspose):
    _axes = 2


class ConvTranspose3d(_ConvTranspose):
    _axes = 3


def _check_resizing(
    owner: object, size: Sizes | None, scale_factor: Factors | None, mode: str, align_corners: bool | None
) -> None:
    options.choice(owner, "mode", mode, _MODES)
    has_one = (size is None) != (scale_factor is None)
    options.require(has_one, owner, "size", "given if and only if scale_factor is not", size)
    if mode not in _BLENDING_MODES:
        options.require(align_corners is None, owner, "align_corners", f"None with {mode!r}", align_corners)


def _picked(x: Tensor, axis: int, places: Tensor) -> Tensor:
    rows = core.take_rows(x.movedim(axis, 0), places.clamp(0, x.shape[axis] - 1))
    return rows.movedim(tuple(range(places.ndim)), tuple(range(axis, axis + places.ndim)))


def _weighted(x: Tensor, axis: int, places: Tensor, weights: Tensor) -> Tensor:
    """Each result is a weighted sum of a few elements. `places` and `weights` are `(results, taps)`."""
    weights = weights.to(x.dtype).reshape(*weights.shape, *[1] * (x.ndim - 1 - axis))
    return (_picked(x, axis, places) * weights).sum(axis + 1)


def _nearest(x: Tensor, axis: int, count: int, step: float, is_small_image: bool) -> Tensor:
    """Rounds as PyTorch does, whose kernel for small images ignores the factor if it can keep or double."""
    length = x.shape[axis]
    precision = core.float64 if x.dtype == core.float64 and not is_small_image else core.float32
    times = max(count // length, 1)
    if any_symbolic((length, count)):
        is_even = count == times * length and times in (1, 2, 4, 8) and step * times == 1  # nothing rounds
    else:
        places = (np.arange(count, dtype=precision) * precision.type(step)).astype(np.float32)
        is_even = np.array_equal(places.astype(np.int64), np.arange(length).repeat(times))
    if is_even or (is_small_image and count in (length, 2 * length)):
        return x.repeat_interleave(times, axis)
    return _picked(x, axis, (core.arange(count).to(precision) * step).float().long())


def _nearest_centre(x: Tensor, axis: int, count: int, step: float) -> Tensor:
    return _picked(x, axis, ((core.arange(count) + 0.5).double() * float(np.float32(step))).float().long())


def _cubic(distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys's kernel, for distances of at least 0."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return core.where(distance <= 1, near, core.where(distance < 2, far, 0))


def cubic_taps(share: Tensor) -> list[tuple[int, Tensor]]:
    """The four neighbours of a place, as offsets from the one below it, with their weights."""
    return [(-1, _cubic(share + 1)), (0, _cubic(share)), (1, _cubic(1 - share)), (2, _cubic(2 - share))]


def _blended(x: Tensor, axis: int, count: int, step: float, align_corners: bool, cubic: bool) -> Tensor:
    if count == x.shape[axis] and not cubic:
        return x.clone()
    index = core.arange(count).double().unsqueeze(1)
    place = index * step if align_corners else (index + 0.5) * step - 0.5
    place = place if cubic else place.clamp(min=0)
    places = place.floor() + (core.arange(-1, 3) if cubic else core.arange(2))
    distances = (places - place).abs()
    return _weighted(x, axis, places.long(), _cubic(distances) if cubic else 1 - distances)


def _filtered(x: Tensor, axis: int, count: int, step: float, cubic: bool) -> Tensor:
    """Pillow's resizing: the kernel widens by the factor of shrinking, so that every element counts."""
    width, centres = max(step, 1), (core.arange(count).double().unsqueeze(1) + 0.5) * step - 0.5
    reach = math.ceil(width * (1 + cubic))
    places = centres.floor() + core.arange(1 - reach, 1 + reach)
    distances = (places - centres).abs() / width
    weights = _cubic(distances, -0.5) if cubic else core.relu(1 - distances)
    weights = core.where((places >= 0) & (places < x.shape[axis]), weights, 0)
    return _weighted(x, axis, places.long(), weights / weights.sum(1, keepdim=True))


@accelerated
def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`(N, C, ...)` with its last axes brought to `size`, or to their lengths times `scale_factor`."""
    _check_resizing("interpolate", size, scale_factor, mode, align_corners)
    fits = not antialias or mode in ("bilinear", "bicubic")
    options.require(fits, "interpolate", "mode", "'bilinear' or 'bicubic' with antialias", mode)
    lengths = input.shape[2:]
    if len(lengths) not in _MODES[mode] or 0 in lengths:
        wanted = " or ".join(map(str, _MODES[mode]))
        raise ValueError(f"The input has shape {input.shape}, but {mode!r} needs {wanted} axes after (N, C).")
    if not mode.startswith("nearest") and not input.is_floating_point():
        raise TypeError(f"{mode!r} takes floats, not {input.dtype}. Convert the input with .float().")
    if scale_factor is None:
        counts = options.sizes("interpolate", "size", size, len(lengths))
    else:
        given = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(lengths)
        factors = list(map(float, given))
        pairs = zip(lengths, factors, strict=False)
        counts = tuple(n * int(factor) if factor % 1 == 0 else math.floor(n * factor) for n, factor in pairs)
        if len(factors) != len(lengths) or min(counts) < 1:
            raise ValueError(f"A scale_factor of {scale_factor} does not fit a size of {lengths}.")
    if mode == "area":
        return adaptive_average(len(lengths), input, counts)
    if align_corners:
        steps = [
            (length - 1) / (count - 1) if count > 1 else 0
            for count, length in zip(counts, lengths, strict=True)
        ]
    elif scale_factor is None or recompute_scale_factor:
        steps = [length / count for count, length in zip(counts, lengths, strict=True)]
    else:
        steps = [1 / factor for factor in factors]
    is_small_image = len(counts) == 2 and sum(counts) <= _SMALL_IMAGE
    axes = list(enumerate(zip(counts, steps, strict=True), 2))
    # Picking along the last axis is the slowest, so it is done where the array is smallest.
    for axis, (count, step) in axes[::-1] if counts[-1] > lengths[-1] else axes:
        if mode == "nearest":
            input = _nearest(input, axis, count, step, is_small_image)
        elif mode == "nearest-exact":
            input = _nearest_centre(input, axis, count, step)
        elif antialias:
            input = _filtered(input, axis, count, step, mode == "bicubic")
        else:
            input = _blended(input, axis, count, step, bool(align_corners), mode == "bicubic")
    return input


upsample, upsample_nearest = interpolate, partial(interpolate, mode="nearest")
upsample_bilinear = partial(interpolate, mode="bilinear", align_corners=True)


class Upsample(Module):
    recompute_scale_factor: bool | None = None

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        _check_resizing(self, size, scale_factor, mode, align_corners)
        self.size, self.scale_factor, self.mode, self.align_corners = size, scale_factor, mode, align_corners
        self.recompute_scale_factor = recompute_scale_factor

    def forward(self, input: Tensor) -> Tensor:
        settings = self.mode, self.align_corners, self.recompute_scale_factor
        return interpolate(input, self.size, self.scale_factor, *settings)


class UpsamplingNearest2d(Upsample):
    def __init__(self, size: Sizes | None = None, scale_factor: Factors | None = None) -> None:
        super().__init__(size, scale_factor)


class UpsamplingBilinear2d(Upsample):
    def __init__(self, size: Sizes | None = None, scale_factor: Factors | None = None) -> None:
        super().__init__(size, scale_factor, "bilinear", align_corners=True)
