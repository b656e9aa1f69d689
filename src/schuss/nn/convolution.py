"""Convolution: a contraction of the weight with a sliding view of the input."""

from functools import partial

from schuss import core
from schuss.core import Tensor
from schuss.core.jit.warmup import accelerated
from schuss.nn import init, options
from schuss.nn.module import Module, Parameter
from schuss.nn.options import Sizes
from schuss.nn.shapes import PADDING_MODES, Widths
from schuss.nn.windows import Sliding, check_layout


def _widths(owner: object, padding: Sizes | str, sliding: Sliding) -> Widths:
    axes = len(sliding.kernel)
    if not isinstance(padding, str):
        return [(width, width) for width in options.sizes(owner, "padding", padding, axes, least=0)]
    if options.choice(owner, "padding", padding, ("same", "valid")) == "valid":
        return [(0, 0)] * axes
    options.require(max(sliding.stride) == 1, owner, "stride", "1 with padding='same'", sliding.stride)
    return [((span - 1) // 2, span // 2) for span in sliding.span]


@accelerated
def _convolve(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    mode: str = "constant",
) -> Tensor:
    """`(N, C, *size)` with a weight of `(O, C / groups, *kernel)` gives `(N, O, *size')`."""
    owner, channel = f"conv{axes}d", -axes - 1
    check_layout(input, axes)
    if weight.ndim != axes + 2 or len(weight) % options.count(owner, "groups", groups):
        raise ValueError(f"A weight of shape {weight.shape} does not fit {owner} with groups={groups}.")
    if input.shape[channel] != weight.shape[1] * groups:
        raise ValueError(
            f"The input has shape {input.shape}, with {input.shape[channel]} channels, "
            f"but the weight of shape {weight.shape} needs {weight.shape[1] * groups}."
        )
    sliding = Sliding.of(owner, axes, weight.shape[2:], stride, dilation)
    widths = _widths(owner, padding, sliding)
    sliding.check_room(input.shape, widths)

    if not input.is_floating_point():  # before the patches repeat each element
        input = input.to(weight.dtype)
    group, places, taps = "g" if groups > 1 else "", "xyz"[:axes], "ijk"[:axes]
    if group:
        input = input.unflatten(channel, (groups, weight.shape[1]))
        weight = weight.unflatten(0, (groups, len(weight) // groups))
    formula = f"...{group}c{places}{taps},{group}oc{taps}->...{group}o{places}"
    output = core.einsum(formula, sliding.patches(input, widths, mode), weight)
    if group:
        output = output.flatten(channel - 1, channel)
    return with_bias(output, bias, axes)


def with_bias(output: Tensor, bias: Tensor | None, axes: int) -> Tensor:
    return output if bias is None else output + bias.reshape(output.shape[-axes - 1], *[1] * axes)


conv1d, conv2d, conv3d = (partial(_convolve, axes) for axes in (1, 2, 3))


class Filters(Module):
    """What a convolution and a transposed one have in common."""

    _axes: int
    _transposed = False

    def __init__(
        self, in_channels: int, out_channels: int, groups: int, bias: bool, sliding: Sliding
    ) -> None:
        super().__init__()
        self.in_channels = options.count(self, "in_channels", in_channels)
        self.out_channels = options.count(self, "out_channels", out_channels)
        self.groups = options.divisor(self, "groups", groups, in_channels, out_channels)
        self.kernel_size, self.stride, self.dilation = sliding.kernel, sliding.stride, sliding.dilation
        whole, grouped = (in_channels, out_channels) if self._transposed else (out_channels, in_channels)
        self.weight = Parameter(core.zeros(whole, grouped // groups, *self.kernel_size))
        self.bias = Parameter(core.zeros(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.reset_affine(self.weight, self.bias)


class _Conv(Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        sliding = Sliding.of(self, self._axes, kernel_size, stride, dilation)
        widths = _widths(self, padding, sliding)
        self.padding = padding if isinstance(padding, str) else tuple(before for before, _ in widths)
        self.padding_mode = options.choice(self, "padding_mode", padding_mode, ("zeros", *PADDING_MODES))
        super().__init__(in_channels, out_channels, groups, bias, sliding)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Under PyTorch's name, since subclasses that mask or quantise the weight call it."""
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        settings = self.stride, self.padding, self.dilation, self.groups
        return _convolve(self._axes, input, weight, bias, *settings, mode=mode)


class Conv1d(_Conv):
    """From `(N, in_channels, L)` to `(N, out_channels, L')`."""

    _axes = 1


class Conv2d(_Conv):
    """From `(N, in_channels, H, W)` to `(N, out_channels, H', W')`."""

    _axes = 2


class Conv3d(_Conv):
    """From `(N, in_channels, D, H, W)` to `(N, out_channels, D', H', W')`."""

    _axes = 3
