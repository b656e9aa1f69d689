"""What the optimisers are made of."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from schuss import core
from schuss.core import Tensor, tracing
from schuss.ir.primitives import Array


class Slope(NamedTuple):
    """A parameter that takes part in this step."""

    position: int  # in its group
    weight: Tensor
    gradient: Tensor


class MovingAverage:
    """`average ← β average + (1 − β) value`."""

    def __init__(self, beta: Tensor) -> None:
        self._beta, self._rest = beta, 1 - beta

    def add(self, average: Tensor, value: Tensor) -> Tensor:
        return average.mul_(self._beta).add_(value * self._rest)

    def filled(self, steps: Tensor) -> Tensor:
        """The share of an average that no longer comes from its start at zero."""
        return 1 - self._beta**steps


def by_position(vector: Tensor) -> Tensor | list[float]:
    """To index with slopes' positions. Eagerly, a view of one element costs more than a small update."""
    return vector if tracing.active() else vector.tolist()


def square_norm(tensors: Iterable[Tensor]) -> Tensor:
    """`Σ‖t‖²`, added up in float64, where the squares of float32's largest and smallest numbers fit."""
    total = core.zeros((), dtype=core.float64)
    for tensor in tensors:
        total = total + tensor.double().square().sum()
    return total


def flattened(tensors: Sequence[Tensor]) -> Array:
    """All their elements as one float64 vector."""
    return np.concatenate([tensor.numpy(force=True).ravel() for tensor in tensors], dtype=np.float64)


def unflatten_into(tensors: Sequence[Tensor], vector: Array) -> None:
    parts = np.split(vector, np.cumsum([tensor.numel() for tensor in tensors[:-1]], dtype=int))
    with core.no_grad():
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.reshape(tensor.shape))
