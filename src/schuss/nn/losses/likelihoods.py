"""Losses for outputs that describe a distribution."""

import math

from schuss import core
from schuss.core import Tensor
from schuss.core.dispatch import insist
from schuss.nn.losses import classification
from schuss.nn.losses.base import GeneralLoss, matched, reduced, takes_legacy_reduction

kl_div = takes_legacy_reduction(classification.kl_div)


@core.custom_gradient(lambda g, y, variance, eps: g)
def _floored(variance: Tensor, eps: float) -> Tensor:
    return variance.clamp(min=eps)


def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """For a mean and a variance, which may be one for each row. `full` adds the constant `log(2π) / 2`."""
    input, target = matched(input, target)
    variance = core.as_tensor(var, input.dtype)
    if variance.shape == input.shape[:-1]:
        variance = variance.unsqueeze(-1)
    if variance.ndim and (variance.ndim != input.ndim or (variance * input).shape != input.shape):
        raise ValueError(
            f"The mean has shape {input.shape}, which a variance of {variance.shape} does not fit."
        )
    insist(~(variance < 0), "gaussian_nll_loss got a negative variance.")
    variance = _floored(variance, eps)
    terms = 0.5 * (core.log(variance) + core.square(input - target) / variance)
    return reduced(terms + 0.5 * math.log(math.tau) if full else terms, reduction)


class KLDivLoss(GeneralLoss):
    function = kl_div
    _reductions = (*GeneralLoss._reductions, "batchmean")

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction)
        self._keep(log_target=log_target)


class GaussianNLLLoss(GeneralLoss):
    function = gaussian_nll_loss

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self._keep(full=full, eps=eps)
