"""Moving pixels between the axes of an image and its channels."""

import math

from schuss.core import Tensor
from schuss.core.jit.warmup import accelerated
from schuss.nn import options
from schuss.nn.module import Module
from schuss.nn.options import Sizes
from schuss.nn.shapes import Widths, cropped
from schuss.nn.windows import Sliding, check_layout


def _margins(owner: str, padding: Sizes) -> Widths:
    return [(width, width) for width in options.sizes(owner, "padding", padding, 2, least=0)]


@accelerated
def unfold(
    input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """im2col: `(N, C, H, W)` gives `(N, C * taps, windows)`."""
    check_layout(input, 2)
    sliding, widths = Sliding.of("unfold", 2, kernel_size, stride, dilation), _margins("unfold", padding)
    sliding.check_room(input.shape, widths)
    return sliding.patches(input, widths).movedim((-2, -1), (-4, -3)).clone().flatten(-5, -3).flatten(-2)


@accelerated
def fold(
    input: Tensor,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    """col2im, the transpose of `unfold`: where windows overlap, they are added."""
    sliding, widths = Sliding.of("fold", 2, kernel_size, stride, dilation), _margins("fold", padding)
    size = options.sizes("fold", "output_size", output_size, 2)
    sliding.check_room(size, widths)
    padded = tuple(length + sum(pair) for length, pair in zip(size, widths, strict=True))
    counts = [
        (n - span) // step + 1 for n, span, step in zip(padded, sliding.span, sliding.stride, strict=True)
    ]
    taps, windows = math.prod(sliding.kernel), math.prod(counts)
    if input.ndim not in (2, 3) or input.shape[-2] % taps or input.shape[-1] != windows:
        raise ValueError(f"The input has shape {input.shape}, but must be (N, C * {taps}, {windows}).")
    patches = input.reshape(*input.shape[:-2], input.shape[-2] // taps, *sliding.kernel, *counts)
    full = sliding.folded(patches.movedim((-4, -3), (-2, -1)), padded)
    return cropped(full, [(-before, -after) for before, after in widths]).contiguous()


@accelerated
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """`(..., C * r * r, H, W)` gives `(..., C, H * r, W * r)`."""
    r = options.count("pixel_shuffle", "upscale_factor", upscale_factor)
    if input.ndim < 3 or input.shape[-3] % (r * r):
        raise ValueError(f"The input has shape {input.shape}, but must be (..., C * {r * r}, H, W).")
    *batch, channels, height, width = input.shape
    blocks = input.reshape(*batch, channels // (r * r), r, r, height, width).movedim((-4, -3), (-3, -1))
    return blocks.clone().reshape(*batch, channels // (r * r), height * r, width * r)


@accelerated
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    r = options.count("pixel_unshuffle", "downscale_factor", downscale_factor)
    if input.ndim < 3 or input.shape[-2] % r or input.shape[-1] % r:
        raise ValueError(f"The input has shape {input.shape}, but must be (..., C, H * {r}, W * {r}).")
    *batch, channels, height, width = input.shape
    blocks = input.reshape(*batch, channels, height // r, r, width // r, r).movedim((-3, -1), (-4, -3))
    return blocks.clone().reshape(*batch, channels * r * r, height // r, width // r)


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Deals the channels of `(N, C, ...)` out, one from each group in turn."""
    if input.ndim < 2 or input.shape[1] % options.count("channel_shuffle", "groups", groups):
        raise ValueError(f"The input has shape {input.shape}, whose axis 1 is not {groups} equal groups.")
    return input.unflatten(1, (groups, input.shape[1] // groups)).transpose(1, 2).clone().flatten(1, 2)


class Unfold(Module):
    def __init__(
        self, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
    ) -> None:
        super().__init__()
        self.kernel_size, self.dilation, self.padding, self.stride = kernel_size, dilation, padding, stride

    def forward(self, input: Tensor) -> Tensor:
        return unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Module):
    def __init__(
        self,
        output_size: Sizes,
        kernel_size: Sizes,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        stride: Sizes = 1,
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.kernel_size, self.dilation, self.padding, self.stride = kernel_size, dilation, padding, stride

    def forward(self, input: Tensor) -> Tensor:
        return fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)


class PixelShuffle(Module):
    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = options.count(self, "upscale_factor", upscale_factor)

    def forward(self, input: Tensor) -> Tensor:
        return pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Module):
    def __init__(self, downscale_factor: int) -> None:
        super().__init__()
        self.downscale_factor = options.count(self, "downscale_factor", downscale_factor)

    def forward(self, input: Tensor) -> Tensor:
        return pixel_unshuffle(input, self.downscale_factor)


class ChannelShuffle(Module):
    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = options.count(self, "groups", groups)

    def forward(self, input: Tensor) -> Tensor:
        return channel_shuffle(input, self.groups)
