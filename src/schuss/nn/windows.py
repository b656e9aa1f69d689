"""Sliding windows over the last axes of `(N, C, ...)`, as convolution and pooling share them."""

from dataclasses import dataclass

from schuss import core
from schuss.core import Tensor
from schuss.ir.primitives import Shape, Window
from schuss.nn import options
from schuss.nn.options import Sizes
from schuss.nn.shapes import Widths, pad_last


def check_layout(input: Tensor, axes: int) -> None:
    if input.ndim not in (axes + 1, axes + 2):
        layout = ("C, L", "C, H, W", "C, D, H, W")[axes - 1]
        raise ValueError(f"The input has shape {input.shape}, but must be (N, {layout}) or ({layout}).")


@dataclass(frozen=True)
class Sliding:
    """Each field has one entry for each of the last axes."""

    kernel: Shape
    stride: Shape
    dilation: Shape

    @staticmethod
    def of(owner: object, axes: int, kernel_size: Sizes, stride: Sizes, dilation: Sizes) -> "Sliding":
        return Sliding(
            options.sizes(owner, "kernel_size", kernel_size, axes),
            options.sizes(owner, "stride", stride, axes),
            options.sizes(owner, "dilation", dilation, axes),
        )

    @property
    def span(self) -> Shape:
        return tuple(gap * (taps - 1) + 1 for taps, gap in zip(self.kernel, self.dilation, strict=True))

    def check_room(self, shape: Shape, widths: Widths) -> None:
        padded = tuple(n + sum(pair) for n, pair in zip(shape[-len(widths) :], widths, strict=True))
        if any(length < span for length, span in zip(padded, self.span, strict=True)):
            raise ValueError(
                f"The input has shape {shape}, and its size with padding, {padded}, "
                f"is smaller than the window, {self.span}."
            )

    def patches(self, x: Tensor, widths: Widths, mode: str = "constant", value: float = 0) -> Tensor:
        """A view of `x` padded, with shape `(..., *positions, *kernel)`."""
        return core.unfold(pad_last(x, widths, mode, value), self._windows(x.ndim))

    def overlaid(self, patches: Tensor) -> Tensor:
        """The transpose of `patches`, without padding: where windows overlap, they are added."""
        axes = len(self.kernel)
        return self.folded(patches, self.extent(patches.shape[-2 * axes : -axes]))

    def folded(self, patches: Tensor, lengths: Shape) -> Tensor:
        """`overlaid`, onto axes that may be longer than the windows reach."""
        leading = patches.shape[: -2 * len(lengths)]
        return core.fold(patches, self._windows(len(leading) + len(lengths)), (*leading, *lengths))

    def extent(self, counts: Shape) -> Shape:
        """The lengths that so many windows cover."""
        return tuple(
            (n - 1) * step + span for n, step, span in zip(counts, self.stride, self.span, strict=True)
        )

    def _windows(self, ndim: int) -> list[Window]:
        axes = range(ndim - len(self.kernel), ndim)
        return list(map(Window, axes, self.kernel, self.stride, self.dilation))
