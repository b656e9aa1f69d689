"""Functions whose gradient is cheaper or steadier than that of their formula."""

from __future__ import annotations

from typing import TYPE_CHECKING

from numpy.typing import DTypeLike

from schuss.core.arithmetic import exp, floating, isinf, log, maximum, reciprocal, where
from schuss.core.dispatch import custom_gradient, detach
from schuss.core.jit.warmup import accelerated
from schuss.core.shapes import Dims

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor


@accelerated
@custom_gradient(lambda g, y, x: where(y > 0, g, 0))
def relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


@accelerated
@custom_gradient(lambda g, y, x: g * (y * (1 - y)))
def sigmoid(x: Tensor) -> Tensor:
    return reciprocal(1 + exp(-floating(x)))


def _below_maximum(x: Tensor, dim: int) -> Tensor:
    x = floating(x)
    return x - x.amax(dim, keepdim=True) if x.numel() else x


@accelerated
@custom_gradient(lambda g, y, x, dim: y * (g - (g * y).sum(dim, keepdim=True)))
def _softmax(x: Tensor, dim: int) -> Tensor:
    weights = exp(_below_maximum(x, dim))
    return weights * reciprocal(weights.sum(dim, keepdim=True))


@accelerated
@custom_gradient(lambda g, y, x, dim: g - exp(y) * g.sum(dim, keepdim=True))
def _log_softmax(x: Tensor, dim: int) -> Tensor:
    shifted = _below_maximum(x, dim)
    return shifted - log(exp(shifted).sum(dim, keepdim=True))


def softmax(x: Tensor, dim: int, dtype: DTypeLike | None = None) -> Tensor:
    return _softmax(x if dtype is None else x.to(dtype), dim)


def log_softmax(x: Tensor, dim: int, dtype: DTypeLike | None = None) -> Tensor:
    return _log_softmax(x if dtype is None else x.to(dtype), dim)


def logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    x = floating(x)
    if not x.numel():
        return log(x.sum(dim, keepdim))
    top = detach(x).amax(dim, keepdim=True)  # any shift gives the same value, so it has no gradient
    top = where(isinf(top), 0, top)
    result = log(exp(x - top).sum(dim, keepdim=True)) + top
    return result if keepdim else result.squeeze(dim)
