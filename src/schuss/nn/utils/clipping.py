"""Gradient clipping for a training loop of one's own."""

from collections.abc import Iterable

from schuss import core
from schuss.core import Tensor
from schuss.core.dispatch import insist
from schuss.nn import options


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [gradient for tensor in _listed(parameters) if (gradient := tensor.grad) is not None]


def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all the tensors' elements together. `foreach` is a hint to PyTorch, and unused."""
    order = options.positive("get_total_norm", "norm_type", float(norm_type))
    with core.no_grad():
        norms = [tensor.norm(order) for tensor in _listed(tensors)]
        norm = core.stack(norms).norm(order) if norms else core.tensor(0.0)
    if error_if_nonfinite:
        insist(norm.isfinite(), "The total norm is infinite or NaN, so it cannot be clipped.")
    return norm


def clip_grads_with_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    options.positive("clip_grad_norm_", "max_norm", max_norm, or_zero=True)
    with core.no_grad():
        factor = core.minimum(max_norm / (total_norm + 1e-6), 1)
        for gradient in _gradients(parameters):
            gradient.mul_(factor)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients down until their joint norm is at most `max_norm`. Returns the norm from before."""
    tensors = _listed(parameters)
    norm = get_total_norm(_gradients(tensors), norm_type, error_if_nonfinite)
    clip_grads_with_norm_(tensors, max_norm, norm)
    return norm


clip_grad_norm = clip_grad_norm_  # PyTorch's older spelling


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Limit each element of the gradients to `[-clip_value, clip_value]`."""
    options.positive("clip_grad_value_", "clip_value", clip_value, or_zero=True)
    with core.no_grad():
        for gradient in _gradients(parameters):
            gradient.copy_(gradient.clamp(-clip_value, clip_value))
