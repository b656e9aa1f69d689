"""Normalisation: `(x - mean) / sqrt(variance + eps) * weight + bias`, over one set of axes or another."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.core.distributed import batch_shard
from schuss.core.jit.warmup import accelerated
from schuss.ir.primitives import Shape
from schuss.nn import init, options
from schuss.nn.module import Module, Parameter
from schuss.nn.options import Sizes
from schuss.nn.windows import Sliding

T = TypeVar("T")


@dataclass(frozen=True)
class Estimate:
    """Batch norm's statistics as a plain mean over batches, whatever its momentum."""

    batches: Tensor  # that are in the mean so far
    statistics: set[Tensor] = field(default_factory=set)  # that batch norms have put to it


_holds_frozen = ContextVar("holds_frozen", default=False)
_estimate: ContextVar[Estimate | None] = ContextVar("estimate", default=None)


@contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def holding_frozen() -> AbstractContextManager[None]:
    """Within the block, a frozen batch norm acts as in evaluation mode. That is how `fit` runs a model."""
    return _setting(_holds_frozen, True)


def holds_frozen() -> bool:
    return _holds_frozen.get()


def estimating(estimate: Estimate) -> AbstractContextManager[None]:
    return _setting(_estimate, estimate)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _floats(input: Tensor, *others: Tensor | None) -> Tensor:
    """Integers take the type of the weights, which may be finer than float32."""
    dtype = next((each.dtype for each in others if each is not None), core.float32)
    return input if input.is_floating_point() else input.to(dtype)


def _count(x: Tensor, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _standardized_gradient(
    g: Tensor,
    y: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    centered: Tensor,
    scale: Tensor,
    axes: Shape,
    shard: batch_shard.BatchShard | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Two sums, arithmetic on those small results, and one elementwise pass."""
    total = g.sum(axes, keepdim=True)
    along = (g * centered).sum(axes, keepdim=True) * scale
    factor = _affine(scale, weight, None)
    share = factor / _count(x, axes)
    all_along, all_total = along, total
    if shard is not None:
        all_along, all_total = shard.ranks.sum([along, total])
        share = share * shard.fraction.to(share.dtype)
    return g * factor - (centered * (all_along * scale * share) + all_total * share), along, total


@core.custom_gradient(_standardized_gradient)
def _standardized(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    centered: Tensor,
    scale: Tensor,
    axes: Shape,
    shard: batch_shard.BatchShard | None,
) -> Tensor:
    """`centered` and `scale` are functions of `x`, passed in so that the gradient can use them again."""
    return _affine(centered, _affine(scale, weight, None), bias)


def _standardize(
    x: Tensor,
    axes: Shape,
    eps: float,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    shard: batch_shard.BatchShard | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and the variance. `weight` and `bias` are constant along `axes`."""
    mean = x.mean(axes, keepdim=True)
    centered = x - mean
    variance = (centered * centered).mean(axes, keepdim=True)
    if shard is not None:
        mean, variance = shard.moments(mean, variance)
        centered = x - mean
    return _standardized(x, weight, bias, centered, core.rsqrt(variance + eps), axes, shard), mean, variance


def _per_channel(input: Tensor, *vectors: Tensor | None) -> list[Tensor | None]:
    """Each vector shaped to broadcast along axis 1 of `input`."""
    if input.ndim < 2:
        raise ValueError(f"The input has shape {input.shape}, but must be (N, C, ...).")
    for vector in vectors:
        if vector is not None and vector.shape != input.shape[1:2]:
            raise ValueError(
                f"The input has shape {input.shape}, with {input.shape[1]} channels along axis 1, "
                f"but the weights and statistics have shape {vector.shape}."
            )
    shape = (1, input.shape[1], *[1] * (input.ndim - 2))
    return [None if vector is None else vector.reshape(shape) for vector in vectors]


@accelerated
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Per channel. In training it uses the batch's statistics, and moves the running ones towards them."""
    input = _floats(input, weight, running_mean)
    weight, bias, mean, variance = _per_channel(input, weight, bias, running_mean, running_var)
    if not training:
        if mean is None or variance is None:
            raise ValueError("Outside training, batch_norm needs running_mean and running_var.")
        return _affine(input - mean, _affine(core.rsqrt(variance + eps), weight, None), bias)
    axes = (0, *range(2, input.ndim))
    count, shard = _count(input, axes), batch_shard.current()
    if count < 2 and shard is None:
        raise ValueError(
            f"The input has shape {input.shape}, and training needs at least two values for each channel. "
            "Use a larger batch, or call .eval() to use the running statistics."
        )
    output, mean, variance = _standardize(input, axes, eps, weight, bias, shard)
    values = count if shard is None else shard.total.to(variance.dtype) * (count / shard.rows)
    if (estimate := _estimate.get()) is not None:
        momentum = (1 / (estimate.batches + 1)).to(variance.dtype)
        estimate.statistics.update(each for each in (running_mean, running_var) if each is not None)
    for running, new in ((running_mean, mean), (running_var, variance.detach() * (values / (values - 1)))):
        if running is not None:
            _move_towards(running, new, momentum)
    return output


def _move_towards(running: Tensor, new: Tensor, momentum: float | Tensor) -> None:
    with core.no_grad():
        running.copy_(running * (1 - momentum) + new.flatten() * momentum)


def _last_axes(input: Tensor, normalized_shape: Sizes, *weights: Tensor | None) -> Shape:
    wanted = _shape("normalization", normalized_shape)
    for shape in (wanted, *(weight.shape for weight in weights if weight is not None)):
        if input.shape[-len(wanted) :] != shape:
            raise ValueError(f"The input has shape {input.shape}, but must end in {shape}.")
    return tuple(range(input.ndim - len(wanted), input.ndim))


def _shape(owner: object, normalized_shape: Sizes) -> Shape:
    axes = max(len(normalized_shape), 1) if isinstance(normalized_shape, Sequence) else 1
    return options.sizes(owner, "normalized_shape", normalized_shape, axes)


@accelerated
def layer_norm(
    input: Tensor,
    normalized_shape: Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Over the last axes, which have `normalized_shape`."""
    axes = _last_axes(input, normalized_shape, weight, bias)
    return _affine(_standardize(_floats(input, weight), axes, eps)[0], weight, bias)


@accelerated
def rms_norm(
    input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divides by the root mean square of the last axes, without centring."""
    input = _floats(input, weight)
    square = (input * input).mean(_last_axes(input, normalized_shape, weight), keepdim=True)
    eps = float(np.finfo(square.dtype).eps) if eps is None else eps
    return _affine(input * core.rsqrt(square + eps), weight, None)


@accelerated
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Over each row's groups of channels."""
    weight, bias = _per_channel(input, weight, bias)
    if input.shape[1] % options.count("group_norm", "num_groups", num_groups):
        raise ValueError(f"The input has shape {input.shape}, whose axis 1 is not {num_groups} equal groups.")
    grouped = _floats(input, weight).unflatten(1, (num_groups, input.shape[1] // num_groups))
    return _affine(_standardize(grouped, tuple(range(2, grouped.ndim)), eps)[0].flatten(1, 2), weight, bias)


@accelerated
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Over each channel of each row. The running statistics move towards the mean of the rows'."""
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    input = _floats(input, weight, running_mean)
    weight, bias, *_ = _per_channel(input, weight, bias, running_mean, running_var)
    axes = tuple(range(2, input.ndim))
    if (count := _count(input, axes)) < 2:
        raise ValueError(f"The input has shape {input.shape}, but each channel needs at least two values.")
    output, mean, variance = _standardize(input, axes, eps, weight, bias)
    for running, new in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
        if running is not None:
            _move_towards(running, _over_batch(new.detach()), momentum)
    return output


def _over_batch(rows: Tensor) -> Tensor:
    shard = batch_shard.current()
    return rows.mean(0) if shard is None else shard.mean(rows.mean(0))[0]


@accelerated
def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Divides by `(k + alpha * mean of the squares of size neighbouring channels) ** beta`."""
    if input.ndim < 3:
        raise ValueError(
            f"The input has shape {input.shape}, but must be (N, C, ...) with three axes or more."
        )
    sliding = Sliding.of("local_response_norm", 1, size, 1, 1)
    squares = sliding.patches((input * input).movedim(1, -1), [(size // 2, (size - 1) // 2)])
    return input / (k + alpha * squares.mean(-1).movedim(-1, 1)) ** beta


class _Norm(Module):
    def __init__(self, shape: Sizes, weight: bool, bias: bool) -> None:
        super().__init__()
        self.weight = Parameter(core.ones(shape)) if weight else None
        self.bias = Parameter(core.zeros(shape)) if weight and bias else None

    def reset_parameters(self) -> None:
        for tensor, value in ((self.weight, 1), (self.bias, 0)):
            if tensor is not None:
                init.constant_(tensor, value)

    def extra_repr(self) -> str:
        """`affine=False` says that there is no bias."""
        text = super().extra_repr()
        return text if getattr(self, "affine", True) else text.removesuffix(", bias=False")


class _ChannelNorm(_Norm):
    """A normalisation that can keep running statistics of each channel, for evaluation."""

    _layouts: tuple[str, ...]
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(options.count(self, "num_features", num_features), affine, bias)
        self.num_features, self.affine, self.track_running_stats = num_features, affine, track_running_stats
        self.eps = options.positive(self, "eps", eps, or_zero=True)
        self.momentum = None if momentum is None else options.share(self, "momentum", momentum)
        for name, start in self._first_statistics().items():
            self.register_buffer(name, start if track_running_stats else None)

    def _first_statistics(self) -> dict[str, Tensor]:
        return {
            "running_mean": core.zeros(self.num_features),
            "running_var": core.ones(self.num_features),
            "num_batches_tracked": core.tensor(0),
        }

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            for name, start in self._first_statistics().items():
                getattr(self, name).copy_(start)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.reset_running_stats()

    def _check_layout(self, input: Tensor) -> None:
        channel = {len(layout): layout.index("C") for layout in self._layouts}.get(input.ndim)
        if channel is None or (input.shape[channel] != self.num_features and self._needs_its_channels):
            layouts = " or ".join(f"({', '.join(layout)})" for layout in self._layouts)
            layouts = layouts.replace("C", str(self.num_features))
            raise ValueError(f"The input has shape {input.shape}, but must be {layouts}.")

    @property
    def _needs_its_channels(self) -> bool:
        return self.affine or self.track_running_stats


class _BatchNorm(_ChannelNorm):
    @property
    def _uses_batch(self) -> bool:
        return self.running_mean is None or (self.training and not (holds_frozen() and self._is_frozen))

    @property
    def _is_frozen(self) -> bool:
        learning = [parameter.requires_grad for parameter in self._members(Parameter).values()]
        return not any(learning) if learning else self._frozen

    @property
    def min_batch(self) -> int:
        return 2 if self._uses_batch else 1

    def forward(self, input: Tensor) -> Tensor:
        self._check_layout(input)
        training = self._uses_batch
        tracking = training and self.track_running_stats
        mean, variance = (self.running_mean, self.running_var) if tracking or not training else (None, None)
        momentum: float | Tensor = self.momentum or 0.0
        if tracking and self.momentum is None:  # the plain average of all batches so far
            momentum = 1 / (self.num_batches_tracked + 1).to(self.running_mean.dtype)
        output = batch_norm(input, mean, variance, self.weight, self.bias, training, momentum, self.eps)
        if tracking:
            self.num_batches_tracked.add_(1)
        return output


class BatchNorm1d(_BatchNorm):
    _layouts = ("NC", "NCL")


class BatchNorm2d(_BatchNorm):
    _layouts = ("NCHW",)


class BatchNorm3d(_BatchNorm):
    _layouts = ("NCDHW",)


class SyncBatchNorm(_BatchNorm):
    """Batch norm over any number of axes. In `fit`, every batch norm takes its statistics over all ranks."""

    _layouts = ("NC", "NCL", "NCHW", "NCDHW")

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: None = None) -> Module:
        return module


class _InstanceNorm(_ChannelNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check_layout(input)
        is_batch = input.ndim == len(self._layouts[0])
        tensors = self.running_mean, self.running_var, self.weight, self.bias
        use_input = self.training or not self.track_running_stats
        output = instance_norm(
            input if is_batch else input[None], *tensors, use_input, self.momentum or 0.0, self.eps
        )
        return output if is_batch else output[0]


class InstanceNorm1d(_InstanceNorm):
    _layouts = ("NCL", "CL")


class InstanceNorm2d(_InstanceNorm):
    _layouts = ("NCHW", "CHW")


class InstanceNorm3d(_InstanceNorm):
    _layouts = ("NCDHW", "CDHW")


class LocalResponseNorm(Module):
    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size, self.alpha, self.beta, self.k = options.count(self, "size", size), alpha, beta, k

    def forward(self, input: Tensor) -> Tensor:
        return local_response_norm(input, self.size, self.alpha, self.beta, self.k)


class LayerNorm(_Norm):
    def __init__(
        self, normalized_shape: Sizes, eps: float = 1e-5, elementwise_affine: bool = True, bias: bool = True
    ) -> None:
        self.normalized_shape = _shape(self, normalized_shape)
        super().__init__(self.normalized_shape, elementwise_affine, bias)
        self.eps = options.positive(self, "eps", eps, or_zero=True)
        self.elementwise_affine = elementwise_affine

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    def __init__(
        self, normalized_shape: Sizes, eps: float | None = None, elementwise_affine: bool = True
    ) -> None:
        self.normalized_shape = _shape(self, normalized_shape)
        super().__init__(self.normalized_shape, elementwise_affine, bias=False)
        self.eps = None if eps is None else options.positive(self, "eps", eps, or_zero=True)
        self.elementwise_affine = elementwise_affine

    def forward(self, input: Tensor) -> Tensor:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Norm):
    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, *, bias: bool = True
    ) -> None:
        super().__init__(options.count(self, "num_channels", num_channels), affine, bias)
        self.num_groups = options.divisor(self, "num_groups", num_groups, num_channels)
        self.num_channels, self.affine = num_channels, affine
        self.eps = options.positive(self, "eps", eps, or_zero=True)

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
