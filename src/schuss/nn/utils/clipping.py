"""Gradient clipping for a training loop of one's own."""

from collections.abc import Iterable

from schuss import core
from schuss.core import Tensor
from schuss.nn import options


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = [parameters] if isinstance(parameters, Tensor) else parameters
    return [gradient for tensor in tensors if (gradient := tensor.grad) is not None]


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale the gradients down until their joint norm is at most `max_norm`. Returns the norm from before."""
    options.positive("clip_grad_norm_", "max_norm", max_norm, or_zero=True)
    order = options.positive("clip_grad_norm_", "norm_type", float(norm_type))
    if not (gradients := _gradients(parameters)):
        return core.tensor(0.0)
    with core.no_grad():
        norm = core.stack([gradient.norm(order) for gradient in gradients]).norm(order)
        factor = core.minimum(max_norm / (norm + 1e-6), 1)
        for gradient in gradients:
            gradient.mul_(factor)
    return norm


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limit each element of the gradients to `[-clip_value, clip_value]`."""
    options.positive("clip_grad_value_", "clip_value", clip_value, or_zero=True)
    with core.no_grad():
        for gradient in _gradients(parameters):
            gradient.copy_(gradient.clamp(-clip_value, clip_value))
