"""Quick ways through the four arithmetic operations, for eager floats on the host that record no gradient.

That is all of an optimiser's step and most of a backward pass, and on small tensors the general way costs
several times the arithmetic. The bits are the same.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from schuss.core.base import TensorBase, wrap
from schuss.core.dtypes import float64
from schuss.core.memory.buffers import TensorStorage
from schuss.core.modes import modes
from schuss.ir.primitives import Primitive

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

F = TypeVar("F", bound=Callable[..., "Tensor"])


def _for_numpy(own: TensorStorage, other: Any) -> Any:
    """What NumPy can combine with the array of `own` as the general way would, or None."""
    if modes.grad or modes.trace is not None or own.dtype.kind != "f" or own.device != "cpu" or not own.shape:
        return None
    if type(other) is float:
        return other
    if not isinstance(other, TensorBase) or (storage := other.storage).device != "cpu":
        return None
    if storage.dtype == own.dtype:
        return storage.array
    return storage.array.item() if not storage.shape and storage.dtype == float64 else None


def shortcut(op: Primitive, general: F, in_place: bool = False) -> F:
    """`general`, which applies `op` to a tensor and one more operand."""

    @functools.wraps(general)
    def method(x: Tensor, y: Any, **options: Any) -> Tensor:
        own = x.storage
        if not options and (other := _for_numpy(own, y)) is not None:
            try:
                if not in_place:
                    return wrap(TensorStorage(modes.quietly(op.run, own.array, other)))
                if own.root is None:
                    modes.quietly(op.run, own.array, other, own.array)
                    own.writes += 1
                    return x
            except ValueError:  # the shapes do not fit, or the array is read-only: the general way says so
                pass
        return general(x, y, **options)

    return method  # type: ignore[return-value]
