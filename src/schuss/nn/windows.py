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
        layout = "C, L" if axes == 1 else "C, H, W"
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
        ndim, axes = patches.ndim - len(self.kernel), len(self.kernel)
        steps = zip(patches.shape[ndim - axes : ndim], self.stride, self.span, strict=True)
        lengths = [(count - 1) * step + span for count, step, span in steps]
        return core.fold(patches, self._windows(ndim), (*patches.shape[: ndim - axes], *lengths))

    def _windows(self, ndim: int) -> list[Window]:
        axes = range(ndim - len(self.kernel), ndim)
        return list(map(Window, axes, self.kernel, self.stride, self.dilation))
