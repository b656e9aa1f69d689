"""The boilerplate in `torch.autograd`."""

from contextlib import nullcontext
from typing import TypeVar

from schuss.core import Tensor

__all__ = ["Variable", "detect_anomaly", "once_differentiable", "set_detect_anomaly"]

T = TypeVar("T")


class _EveryTensor(type):
    def __call__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Tensor:
        return data.detach().requires_grad_(requires_grad)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor)


class Variable(metaclass=_EveryTensor):
    """`Variable(x)` is a leaf that shares the memory of `x`."""


def set_detect_anomaly(mode: bool = True, check_nan: bool = True) -> nullcontext[None]:
    """Checks nothing."""
    return nullcontext()


detect_anomaly = set_detect_anomaly


def once_differentiable(backward: T) -> T:
    return backward
