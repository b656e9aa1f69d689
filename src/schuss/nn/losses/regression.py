"""Losses for numbers."""

import math
from collections.abc import Sequence

from schuss import core
from schuss.core import Tensor
from schuss.nn import options
from schuss.nn.losses.base import Loss, floats, loss_function, matched, reduced


def _errors(input: Tensor, target: Tensor) -> Tensor:
    return core.sub(*matched(input, target))


@loss_function
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return reduced(core.square(_errors(input, target)), reduction)


@loss_function
def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    return reduced(core.abs(_errors(input, target)), reduction)


@core.custom_gradient(lambda g, y, error, delta: g * error.clamp(-delta, delta))
def _huber(error: Tensor, delta: float) -> Tensor:
    clipped = error.clamp(-delta, delta)
    return clipped * (error - 0.5 * clipped)


@loss_function
def huber_loss(input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta`, and a straight line beyond."""
    return reduced(_huber(_errors(input, target), options.positive("huber_loss", "delta", delta)), reduction)


@loss_function
def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """Huber's loss divided by `beta`, so that it tends to the absolute error."""
    if options.positive("smooth_l1_loss", "beta", beta, or_zero=True) == 0:
        return l1_loss(input, target, reduction=reduction)
    return huber_loss(input, target, reduction, beta) * (1 / beta)


@loss_function
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Tensor:
    """For counts. `input` is the rate or its logarithm; `full` adds Stirling's estimate of `log(target!)`."""
    input, target = matched(input, target)
    rate, log_rate = (core.exp(input), input) if log_input else (input, core.log(input + eps))
    terms = rate - target * log_rate
    if full:
        count = core.maximum(target, 1)
        stirling = count * core.log(count) - count + 0.5 * core.log(math.tau * count)
        terms = terms + core.where(target > 1, stirling, 0)
    return reduced(terms, reduction)


def _levels(owner: object, quantile: float | Sequence[float]) -> float | tuple[float, ...]:
    if isinstance(quantile, Sequence):
        return tuple(options.share(owner, "quantile", level) for level in quantile)
    return options.share(owner, "quantile", quantile)


@loss_function
def quantile_loss(
    input: Tensor, target: Tensor, quantile: float | Sequence[float] = 0.5, *, reduction: str = "mean"
) -> Tensor:
    """The pinball loss, least where `input` is that quantile of the target.

    With a sequence of quantiles, the last axis of `input` holds one estimate for each.
    """
    input, levels = floats(input), _levels("quantile_loss", quantile)
    if isinstance(levels, tuple):
        if input.shape[-1:] != (len(levels),):
            raise ValueError(f"The output has shape {input.shape}, but must end in {len(levels)} quantiles.")
        target = matched(input[..., :1], target)[1].expand(input.shape)
    errors, level = _errors(input, target), core.tensor(levels, input.dtype)
    return reduced(errors * core.where(errors > 0, 1 - level, -level), reduction)


class MSELoss(Loss):
    function = mse_loss


class L1Loss(Loss):
    function = l1_loss


class HuberLoss(Loss):
    function = huber_loss

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self._keep(delta=options.positive(self, "delta", delta))


class SmoothL1Loss(Loss):
    function = smooth_l1_loss

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self._keep(beta=options.positive(self, "beta", beta, or_zero=True))


class PoissonNLLLoss(Loss):
    function = poisson_nll_loss

    def __init__(
        self, log_input: bool = True, full: bool = False, *, eps: float = 1e-8, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        self._keep(log_input=log_input, full=full, eps=eps)


class QuantileLoss(Loss):
    function = quantile_loss

    def __init__(self, quantile: float | Sequence[float] = 0.5, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self._keep(quantile=_levels(self, quantile))
