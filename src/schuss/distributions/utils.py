"""Conversions that distributions share, under PyTorch's names."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from numpy.typing import DTypeLike

from schuss import core
from schuss.core import Tensor
from schuss.core.base import Operand
from schuss.core.dispatch import promote

T = TypeVar("T")


def broadcast_all(*values: Operand) -> list[Tensor]:
    """Numbers and tensors as float tensors of one shape and type."""
    return core.broadcast_tensors(*promote(*values, floating=True))


def _standard_normal(shape: Sequence[int], dtype: DTypeLike, device: str) -> Tensor:
    return core.randn(shape, dtype=dtype, device=device)


def sum_last(x: Tensor, axes: int) -> Tensor:
    return x.sum(tuple(range(-axes, 0))) if axes else x


def clamp_probs(probs: Tensor) -> Tensor:
    eps = float(core.finfo(probs.dtype).eps)
    return probs.clamp(eps, 1 - eps)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    return core.sigmoid(logits) if is_binary else core.softmax(logits, -1)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    inside = clamp_probs(probs)
    return inside.log() - (-inside).log1p() if is_binary else inside.log()


class lazy_property(Generic[T]):
    """An attribute that is computed when first read. Traced code keeps no value, which would outlast it."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        if (value := vars(instance).get(self.compute.__name__)) is not None:  # asked for through `super()`
            return value  # type: ignore[no-any-return]
        with core.enable_grad():
            value = self.compute(instance)
        if not core.tracing.active():
            setattr(instance, self.compute.__name__, value)
        return value
