"""Pooling over the last one to three axes of `(N, C, ...)` or `(C, ...)`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from schuss import core
from schuss.core import Tensor
from schuss.core.jit.warmup import accelerated
from schuss.ir.primitives import Shape
from schuss.ir.sizes import any_symbolic
from schuss.nn import options
from schuss.nn.module import Module
from schuss.nn.options import Sizes
from schuss.nn.shapes import Widths, pad_last, positions
from schuss.nn.windows import Sliding, check_layout

OutputSize = int | Sequence[int | None]  # None keeps an axis as it is

_NOWHERE = 2**62  # after every place
_FEW_WINDOWS, _LONG_WINDOW = 8, 8


def _to_first_maximum(g: Tensor, y: Tensor, patches: Tensor, taps: Shape) -> Tensor:
    kernel = [length if axis in taps else 1 for axis, length in enumerate(patches.shape)]
    kept = [1 if axis in taps else length for axis, length in enumerate(patches.shape)]
    order = positions(math.prod(kernel)).reshape(kernel)
    first = core.where(patches == y.reshape(kept), order, math.prod(kernel)).amin(taps, keepdim=True)
    return core.where(order == first, g.reshape(kept), 0)


@core.custom_gradient(_to_first_maximum)
def _largest(patches: Tensor, taps: Shape) -> Tensor:
    return patches.amax(taps)


def _places(x: Tensor, axes: int) -> Tensor:
    """Each element's index among the last axes, flattened."""
    return core.arange(math.prod(x.shape[-axes:])).reshape(x.shape[-axes:]).expand(x.shape)


def _place_of_largest(patches: Tensor, places: Tensor, taps: Shape) -> Tensor:
    is_largest = (patches == patches.amax(taps, keepdim=True)) | patches.isnan()
    return core.where(is_largest, places, _NOWHERE).amin(taps)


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
            owner, axes, kernel_size, kernel_size if stride in (None, (), []) else stride, dilation
        )
        self.padding = options.sizes(owner, "padding", padding, axes, least=0)
        if any(2 * width > size for width, size in zip(self.padding, self.sliding.kernel, strict=True)):
            options.require(
                False, owner, "padding", f"at most half the kernel, {self.sliding.kernel}", padding
            )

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

    def maximum(self, input: Tensor, return_indices: bool) -> Any:
        widths = self._widths(_floats_only(input))
        patches, taps = self._patches(input, widths, -math.inf)
        if not return_indices:
            return _largest(patches, taps)
        places, _ = self._patches(_places(input, self.axes), widths, _NOWHERE)
        return _largest(patches, taps), _place_of_largest(patches, places, taps)

    def average(self, input: Tensor, count_include_pad: bool, divisor: int | None = None) -> Tensor:
        widths = self._widths(input)
        sums = core.sum(*self._patches(_floats_only(input), widths))
        if divisor is not None:
            options.require(divisor != 0, "Average pooling", "divisor_override", "other than 0", divisor)
            return sums * (1 / divisor)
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


@accelerated
def _max_pool(
    axes: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    pool = _Pool(f"max_pool{axes}d", axes, kernel_size, stride, padding, dilation, ceil_mode)
    return pool.maximum(input, return_indices)


@accelerated
def _avg_pool(
    axes: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    pool = _Pool(f"avg_pool{axes}d", axes, kernel_size, stride, padding, 1, ceil_mode)
    return pool.average(input, count_include_pad, divisor_override)


@accelerated
def _lp_pool(
    axes: int,
    input: Tensor,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    """The `norm_type`-th root of each window's sum of powers."""
    pool = _Pool(f"lp_pool{axes}d", axes, kernel_size, stride, 0, 1, ceil_mode)
    if norm_type == math.inf:
        return pool.maximum(input.abs(), return_indices=False)  # type: ignore[no-any-return]
    sums = pool.average(input**norm_type, count_include_pad=True) * math.prod(pool.sliding.kernel)
    return core.where(sums == 0, 0, core.where(sums == 0, 1, sums) ** (1 / norm_type))


@core.custom_gradient(lambda g, y, x, places, total: g.gather(-1, places))
def _unpooled(x: Tensor, places: Tensor, total: int) -> Tensor:
    """As in PyTorch, an element that several windows chose gives each of them its whole gradient."""
    return x.new_zeros(*x.shape[:-1], total).scatter(-1, places, x)


@accelerated
def _max_unpool(
    axes: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with each element of `input` back at the place that max pooling took it from."""
    check_layout(input, axes)
    if indices.shape != input.shape:
        raise ValueError(f"The input has shape {input.shape}, and the indices {indices.shape}.")
    pool = _Pool(f"max_unpool{axes}d", axes, kernel_size, stride, padding, 1, ceil_mode=False)
    covered = zip(pool.sliding.extent(input.shape[-axes:]), pool.padding, strict=True)
    size = [length - 2 * width for length, width in covered] if output_size is None else output_size[-axes:]
    total = math.prod(size)
    places = core.checked(indices, 0, total, f"Index {{}} lies outside a result of size {tuple(size)}.")
    return _unpooled(input.flatten(-axes), places.flatten(-axes), total).unflatten(-1, size)


max_pool1d, max_pool2d, max_pool3d = (partial(_max_pool, axes) for axes in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (partial(_avg_pool, axes) for axes in (1, 2, 3))
lp_pool1d, lp_pool2d, lp_pool3d = (partial(_lp_pool, axes) for axes in (1, 2, 3))
max_unpool1d, max_unpool2d, max_unpool3d = (partial(_max_unpool, axes) for axes in (1, 2, 3))


def _output_size(owner: object, output_size: OutputSize, lengths: Shape) -> Shape:
    if isinstance(output_size, Sequence) and len(output_size) == len(lengths):
        output_size = [old if new is None else new for new, old in zip(output_size, lengths, strict=True)]
    return options.sizes(owner, "output_size", output_size, len(lengths))


def _uneven_windows(x: Tensor, axis: int, count: int) -> tuple[Tensor, Tensor]:
    """Window `i` runs from `floor(i * length / count)` up to `ceil((i + 1) * length / count)`.

    Gives `(..., count, taps)`, in which a short window repeats its last element, and which taps are its own.
    """
    length = x.shape[axis]
    index = core.arange(count).unsqueeze(1)
    starts, ends = index * length // count, ((index + 1) * length + count - 1) // count
    taps = starts + core.arange(math.ceil(length / count) + 1)
    patches = core.take_rows(x.movedim(axis, 0), core.minimum(taps, ends - 1)).movedim((0, 1), (-2, -1))
    return patches, taps < ends


def _are_few(x: Tensor, axis: int, count: int) -> bool:
    """Whether the windows are few and long enough for each to be a slice of its own."""
    return count <= _FEW_WINDOWS and not any_symbolic(x.shape) and x.shape[axis] >= _LONG_WINDOW * count


def _by_slices(reduce: Callable[[Tensor, int], Tensor], x: Tensor, axis: int, count: int) -> Tensor:
    """Every other window comes first: those do not overlap, so their gradients are laid side by side."""
    axis, length, results = axis % x.ndim, x.shape[axis], {}
    for i in (*range(0, count, 2), *range(1, count, 2)):
        start, end = i * length // count, math.ceil((i + 1) * length / count)
        results[i] = reduce(x.narrow(axis, start, end - start), axis)
    return core.stack([results[i] for i in range(count)], axis)


def _adapted(axes: int, input: Tensor, output_size: OutputSize) -> tuple[Shape, Shape | None]:
    """The number of windows along each axis, and their size if it is the same for all."""
    check_layout(_floats_only(input), axes)
    lengths = input.shape[-axes:]
    counts = _output_size("adaptive pooling", output_size, lengths)
    kernel, leftovers = zip(*map(divmod, lengths, counts), strict=True)
    return counts, None if any(leftovers) else kernel


@accelerated
def adaptive_average(axes: int, input: Tensor, output_size: OutputSize) -> Tensor:
    counts, kernel = _adapted(axes, input, output_size)
    if kernel is not None:
        return core.mean(*_tiles(input, kernel))
    for axis in range(-axes, 0):
        if _are_few(input, axis, counts[axis]):
            input = _by_slices(core.mean, input, axis, counts[axis])
        else:
            patches, own = _uneven_windows(input, axis, counts[axis])
            sums = core.where(own, patches, 0).sum(-1)
            input = (sums * (1 / own.sum(-1).to(input.dtype))).movedim(-1, axis)
    return input


@accelerated
def _adaptive_maximum(axes: int, input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    counts, kernel = _adapted(axes, input, output_size)
    if kernel is not None:
        return _max_pool(axes, input, kernel, return_indices=return_indices)
    places, taps = _places(input, axes) if return_indices else None, (input.ndim,)
    for axis in range(-1, -axes - 1, -1):  # the last first, so that ties go to the first in reading order
        if places is None and _are_few(input, axis, counts[axis]):
            input = _by_slices(lambda window, tap: _largest(window, (tap,)), input, axis, counts[axis])
            continue
        patches, _ = _uneven_windows(input, axis, counts[axis])
        input = _largest(patches, taps).movedim(-1, axis)
        if places is not None:
            places = _place_of_largest(patches, _uneven_windows(places, axis, counts[axis])[0], taps)
            places = places.movedim(-1, axis)
    return input if places is None else (input, places)


adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = (
    partial(adaptive_average, axes) for axes in (1, 2, 3)
)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = (
    partial(_adaptive_maximum, axes) for axes in (1, 2, 3)
)


class _FixedPool(Module):
    _axes: int

    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode
        _Pool(self, self._axes, kernel_size, stride, padding, dilation, ceil_mode)  # which checks them


class _MaxPool(_FixedPool):
    """The gradient goes to the first of a window's largest elements."""

    return_indices = False

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)
        self.return_indices = return_indices

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return _max_pool(self._axes, input, *window, self.return_indices)


class _AvgPool(_FixedPool):
    divisor_override: int | None = None

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, 1, ceil_mode)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return _avg_pool(self._axes, input, *window, self.count_include_pad, self.divisor_override)


class _LPPool(_FixedPool):
    def __init__(
        self, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
    ) -> None:
        super().__init__(kernel_size, stride, 0, 1, ceil_mode)
        self.norm_type = norm_type

    def forward(self, input: Tensor) -> Tensor:
        return _lp_pool(self._axes, input, self.norm_type, self.kernel_size, self.stride, self.ceil_mode)


class _MaxUnpool(_FixedPool):
    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        super().__init__(kernel_size, stride, padding, 1, ceil_mode=False)

    def forward(self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        return _max_unpool(
            self._axes, input, indices, self.kernel_size, self.stride, self.padding, output_size
        )


class _AdaptivePool(Module):
    """Chooses its windows so as to give `output_size`, whatever the size of the input."""

    _axes: int

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        _output_size(self, output_size, (1,) * self._axes)
        self.output_size = output_size


class _AdaptiveAvgPool(_AdaptivePool):
    def forward(self, input: Tensor) -> Tensor:
        return adaptive_average(self._axes, input, self.output_size)


class _AdaptiveMaxPool(_AdaptivePool):
    return_indices = False

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(output_size)
        self.return_indices = return_indices

    def forward(self, input: Tensor) -> Any:
        return _adaptive_maximum(self._axes, input, self.output_size, self.return_indices)


class MaxPool1d(_MaxPool):
    _axes = 1


class MaxPool2d(_MaxPool):
    _axes = 2


class MaxPool3d(_MaxPool):
    _axes = 3


class AvgPool1d(_AvgPool):
    _axes = 1


class AvgPool2d(_AvgPool):
    _axes = 2


class AvgPool3d(_AvgPool):
    _axes = 3


class LPPool1d(_LPPool):
    _axes = 1


class LPPool2d(_LPPool):
    _axes = 2


class LPPool3d(_LPPool):
    _axes = 3


class MaxUnpool1d(_MaxUnpool):
    _axes = 1


class MaxUnpool2d(_MaxUnpool):
    _axes = 2


class MaxUnpool3d(_MaxUnpool):
    _axes = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    _axes = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    _axes = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    _axes = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    _axes = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    _axes = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    _axes = 3
