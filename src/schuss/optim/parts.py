"""What the optimisers are made of."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple, TypedDict

import numpy as np

from schuss import core
from schuss.core import Tensor, tracing
from schuss.core.dispatch import apply
from schuss.core.memory.inplace import put_
from schuss.core.memory.places import reached
from schuss.core.ops.sparse import SparseTensor
from schuss.ir import primitives as p
from schuss.ir.primitives import Array


class Slope(NamedTuple):
    """A parameter that takes part in this step."""

    position: int  # in its group
    weight: Tensor
    gradient: Tensor


class Hints(TypedDict, total=False):
    """PyTorch's choices among its implementations, which change no result."""

    foreach: bool | None
    capturable: bool
    differentiable: bool


def check_hints(owner: object, hints: Hints) -> None:
    if unknown := hints.keys() - Hints.__optional_keys__:
        raise TypeError(f"{type(owner).__name__} has no option {min(unknown)!r}.")
    if hints.get("differentiable"):
        raise ValueError("A step has no gradient. To differentiate one, write it out with `autograd.grad`.")


@contextmanager
def touched_rows(gradient: Tensor, *tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Gives `gradient` and `tensors` for the block to update, and keeps that in the gradient's rows only.

    Those of a dense gradient are the rows that are not all zero.
    """
    sparse = gradient if isinstance(gradient, SparseTensor) and gradient.is_sparse else None
    if sparse is not None and not tracing.active():
        rows, values = sparse.coalesce().entries()
        parts = [apply(p.GATHER, x, *rows) for x in tensors]
        yield values, *parts
        for x, part in zip(tensors, parts, strict=True):
            if not put_(x, rows, part):
                x[rows] = part
        return
    if sparse is not None:
        touched = reached(sparse.entries()[0], gradient.shape)
    else:
        touched = (
            (gradient != 0).any(range(1, gradient.ndim), keepdim=True) if gradient.ndim > 1 else gradient != 0
        )
    copies = [x.clone() for x in tensors]  # the compiler works out the touched rows only
    yield gradient, *copies
    for x, copy in zip(tensors, copies, strict=True):
        x.copy_(core.where(touched, copy, x))


def moved_rows(gradient: Tensor, *tensors: Tensor) -> AbstractContextManager[Sequence[Tensor]]:
    """`touched_rows`, for an update that leaves a row alone where the gradient is zero."""
    if type(gradient) is Tensor or tracing.active():
        return nullcontext((gradient, *tensors))
    return touched_rows(gradient, *tensors)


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
