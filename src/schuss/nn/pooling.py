"""Pooling over the last one or two axes of `(N, C, ...)` or `(C, ...)`."""

import math
from collections.abc import Sequence
from functools import partial

from schuss import core
from schuss.core import Tensor
from schuss.ir.primitives import Shape
from schuss.nn import options
from schuss.nn.module import Module
from schuss.nn.options import Sizes
from schuss.nn.shapes import Widths, pad_last, positions
from schuss.nn.windows import Sliding, check_layout

OutputSize = int | Sequence[int | None]  # None keeps an axis as it is


def _to_first_maximum(g: Tensor, y: Tensor, patches: Tensor, taps: Shape) -> Tensor:
    kernel = [length if axis in taps else 1 for axis, length in enumerate(patches.shape)]
    kept = [1 if axis in taps else length for axis, length in enumerate(patches.shape)]
    order = positions(math.prod(kernel)).reshape(kernel)
    first = core.where(patches == y.reshape(kept), order, math.prod(kernel)).amin(taps, keepdim=True)
    return core.where(order == first, g.reshape(kept), 0)


@core.custom_gradient(_to_first_maximum)
def _largest(patches: Tensor, taps: Shape) -> Tensor:
    return patches.amax(taps)


def _tiles(x: Tensor, kernel: Shape) -> tuple[Tensor, Shape]:
    """Windows that touch without overlapping are a plain reshape. Also gives the axes of their taps."""
    first = x.ndim - len(kernel)
    counts = [length // size for length, size in zip(x.shape[first:], kernel, strict=True)]
    x = x[..., *(slice(count * size) for count, size in zip(counts, kernel, strict=True))]
    tiles = x.reshape(*x.shape[:first], *(n for pair in zip(counts, kernel, strict=True) for n in pair))
    return tiles, tuple(range(first + 1, tiles.ndim, 2))


class _Pool:
    """Checked options, and the windows that they describe."""

    def __init__(
        self,
        owner: object,
        axes: int,
        kernel_size: Sizes,
        stride: Sizes | None,
        padding: Sizes,
        dilation: Sizes,
        ceil_mode: bool,
    ) -> None:
        self.axes, self.ceil_mode = axes, ceil_mode
        self.sliding = Sliding.of(
            owner, axes, kernel_size, kernel_size if stride is None else stride, dilation
        )
        self.padding = options.sizes(owner, "padding", padding, axes, least=0)
        fits = all(2 * width <= size for width, size in zip(self.padding, self.sliding.kernel, strict=True))
        options.require(fits, owner, "padding", f"at most half the kernel, {self.sliding.kernel}", padding)

    def _widths(self, input: Tensor) -> Widths:
        """Under `ceil_mode` a last window may hang over the end, unless it would start in the padding."""
        check_layout(input, self.axes)
        widths = []
        lengths = input.shape[-self.axes :]
        for length, width, span, step in zip(
            lengths, self.padding, self.sliding.span, self.sliding.stride, strict=True
        ):
            room = length + 2 * width - span
            overhang = -room % step
            hangs = self.ceil_mode and 0 <= room + overhang < length + width
            widths.append((width, width + overhang * hangs))
        self.sliding.check_room(input.shape, widths)
        return widths

    def _patches(self, x: Tensor, widths: Widths, value: float = 0) -> tuple[Tensor, Shape]:
        if self.sliding.kernel == self.sliding.stride == self.sliding.span:
            return _tiles(pad_last(x, widths, value=value), self.sliding.kernel)
        return self.sliding.patches(x, widths, value=value), tuple(range(x.ndim, x.ndim + self.axes))

    def maximum(self, input: Tensor) -> Tensor:
        return _largest(*self._patches(_floats_only(input), self._widths(input), -math.inf))

    def average(self, input: Tensor, count_include_pad: bool) -> Tensor:
        widths = self._widths(input)
        sums = core.sum(*self._patches(_floats_only(input), widths))
        counted = self.padding if count_include_pad else (0,) * self.axes
        uncounted = [(before - n, after - n) for (before, after), n in zip(widths, counted, strict=True)]
        if not any(map(any, uncounted)):
            return sums * (1 / math.prod(self.sliding.kernel))
        extent = [length + 2 * n for length, n in zip(input.shape[-self.axes :], counted, strict=True)]
        return sums * (1 / core.sum(*self._patches(core.ones(extent, dtype=input.dtype), uncounted)))


def _floats_only(input: Tensor) -> Tensor:
    if input.dtype.kind != "f":
        raise TypeError(f"Pooling takes floats, not {input.dtype}. Convert the input with .float().")
    return input


def _max_pool(
    axes: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    return _Pool(f"max_pool{axes}d", axes, kernel_size, stride, padding, dilation, ceil_mode).maximum(input)


def _avg_pool(
    axes: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    pool = _Pool(f"avg_pool{axes}d", axes, kernel_size, stride, padding, 1, ceil_mode)
    return pool.average(input, count_include_pad)


max_pool1d, max_pool2d = partial(_max_pool, 1), partial(_max_pool, 2)
avg_pool1d, avg_pool2d = partial(_avg_pool, 1), partial(_avg_pool, 2)


def _output_size(owner: object, output_size: OutputSize, lengths: Shape) -> Shape:
    if isinstance(output_size, Sequence) and len(output_size) == len(lengths):
        output_size = [old if new is None else new for new, old in zip(output_size, lengths, strict=True)]
    return options.sizes(owner, "output_size", output_size, len(lengths))


def _pool_unevenly(x: Tensor, axis: int, count: int, largest: bool) -> Tensor:
    """Window `i` runs from `floor(i * length / count)` up to `ceil((i + 1) * length / count)`."""
    length = x.shape[axis]
    index = core.arange(count).unsqueeze(1)
    starts, ends = index * length // count, ((index + 1) * length + count - 1) // count
    taps = starts + core.arange(math.ceil(length / count) + 1)
    patches = core.take_rows(x.movedim(axis, 0), core.minimum(taps, ends - 1)).movedim((0, 1), (-2, -1))
    if largest:
        return _largest(patches, (x.ndim,)).movedim(-1, axis)
    sums = core.where(taps < ends, patches, 0).sum(-1)
    return (sums * (1 / (ends - starts).flatten().to(x.dtype))).movedim(-1, axis)


def _adapt(axes: int, input: Tensor, output_size: OutputSize, largest: bool) -> Tensor:
    check_layout(_floats_only(input), axes)
    lengths = input.shape[-axes:]
    counts = _output_size("adaptive pooling", output_size, lengths)
    kernel, leftovers = zip(*map(divmod, lengths, counts), strict=True)
    if not any(leftovers):
        return (_largest if largest else core.mean)(*_tiles(input, kernel))
    for axis in range(-1, -axes - 1, -1):  # the last first, so that ties go to the first in reading order
        input = _pool_unevenly(input, axis, counts[axis], largest)
    return input


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    return _adapt(1, input, output_size, largest=False)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    return _adapt(2, input, output_size, largest=False)


def adaptive_max_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    return _adapt(1, input, output_size, largest=True)


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    return _adapt(2, input, output_size, largest=True)


class _FixedPool(Module):
    _axes: int

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode
        self._pool()

    def _pool(self) -> _Pool:
        return _Pool(
            self, self._axes, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )


class _MaxPool(_FixedPool):
    """The gradient goes to the first of a window's largest elements."""

    def forward(self, input: Tensor) -> Tensor:
        return self._pool().maximum(input)


class _AvgPool(_FixedPool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode=ceil_mode)
        self.count_include_pad = count_include_pad

    def forward(self, input: Tensor) -> Tensor:
        return self._pool().average(input, self.count_include_pad)


class _AdaptivePool(Module):
    """Chooses its windows so as to give `output_size`, whatever the size of the input."""

    _axes: int
    _largest: bool

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        _output_size(self, output_size, (1,) * self._axes)
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        return _adapt(self._axes, input, self.output_size, self._largest)


class MaxPool1d(_MaxPool):
    _axes = 1


class MaxPool2d(_MaxPool):
    _axes = 2


class AvgPool1d(_AvgPool):
    _axes = 1


class AvgPool2d(_AvgPool):
    _axes = 2


class AdaptiveAvgPool1d(_AdaptivePool):
    _axes, _largest = 1, False


class AdaptiveAvgPool2d(_AdaptivePool):
    _axes, _largest = 2, False


class AdaptiveMaxPool1d(_AdaptivePool):
    _axes, _largest = 1, True


class AdaptiveMaxPool2d(_AdaptivePool):
    _axes, _largest = 2, True
