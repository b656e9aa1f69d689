"""Quick ways through the commonest calls of eager code, for tensors on the host.

Arithmetic is all of an optimiser's step and most of a backward pass, and indexing and stacking are all of a
data set. On small tensors the general way costs several times the work itself. The bits are the same.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from schuss.core.base import TensorBase, grad_edge, wrap
from schuss.core.dispatch import apply
from schuss.core.dtypes import float64, int64
from schuss.core.memory.buffers import LazyView, TensorStorage, View
from schuss.core.modes import modes
from schuss.ir import primitives as p
from schuss.ir.primitives import Primitive, Region

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

F = TypeVar("F", bound=Callable[..., "Tensor"])


def _records(x: Any) -> bool:
    return isinstance(x, TensorBase.public) and grad_edge(x) is not None


def _for_numpy(own: TensorStorage, other: Any) -> Any:
    """What NumPy can combine with the array of `own` as the general way would, or None."""
    if modes.trace is not None or own.dtype.kind != "f" or own.device != "cpu" or not own.shape:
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
        if options:
            return general(x, y, **options)
        if modes.grad and (grad_edge(x) is not None or _records(y)):
            if not in_place and type(y) is TensorBase.public and y.storage.dtype is own.dtype:
                return apply(op, x, y)
        elif (other := _for_numpy(own, y)) is not None:
            try:
                if not in_place:
                    return wrap(TensorStorage(modes.quietly(op.run, own.array, other)))
                if own.root is None:
                    modes.quietly(op.run, own.array, other, own.array)
                    own.writes += 1
                    return x
            except ValueError:  # the shapes do not fit, or the array is read-only: the general way says so
                pass
        return general(x, y)

    return method  # type: ignore[return-value]


def _is_plain(x: Tensor) -> bool:
    """Whether it is an array on the host, without a history."""
    return type(x) is TensorBase.public and x.storage.device == "cpu" and grad_edge(x) is None


def _viewing(x: Tensor, op: Primitive, attrs: dict[str, Any], array: Any) -> Tensor:
    result = wrap(view := View(x.storage, op, attrs, array))
    if modes.grad and view.dtype.kind == "f":  # a later write may give it a history
        result._viewed, result._viewed_version = x, view.root.writes
    return result


def _rows(x: Tensor, start: int, stop: int) -> Tensor:
    storage = x.storage
    (storage.root or storage).shared, array = True, storage.array[start:stop]
    region = Region((start,) + (0,) * (array.ndim - 1), (1,) * array.ndim)
    return _viewing(x, p.SLICE, {"region": region, "shape": array.shape}, array)


def indexing_rows(general: F) -> F:
    """`general`, which indexes a tensor: here along its first axis, by an integer, a slice or integers."""

    @functools.wraps(general)
    def method(x: Tensor, key: Any) -> Tensor:
        kind, storage = type(key), x.storage
        if kind is tuple or modes.trace is not None or type(storage) is LazyView or not _is_plain(x):
            return general(x, key)
        length = storage.shape[0] if storage.shape else 0
        if kind is int and 0 <= key < length:
            row, array = _rows(x, key, key + 1), storage.array[key, ...]
            return _viewing(row, p.RESHAPE, {"shape": array.shape}, array)
        if kind is slice and key.step is None and type(key.start) is type(key.stop) is int:
            start, stop, _ = key.indices(length)
            if 0 < stop - start < length:
                return _rows(x, start, stop)
        elif (
            kind is TensorBase.public
            and length
            and key.storage.dtype == int64
            and _is_plain(key)
            and key.ndim
        ):
            try:
                return wrap(TensorStorage(storage.array[key.storage.array]))
            except IndexError:  # which the general way words better
                pass
        return general(x, key)

    return method  # type: ignore[return-value]


def writing_rows(general: Callable[..., None]) -> Callable[..., None]:
    """`general`, which writes to a tensor: here to one row, from a tensor like it."""

    @functools.wraps(general)
    def method(x: Tensor, key: Any, value: Any) -> None:
        own = x.storage
        if type(key) is int and modes.trace is None and type(own) is TensorStorage and _is_plain(value):
            fits = own.shape and 0 <= key < own.shape[0] and value.storage.shape == own.shape[1:]
            if fits and value.storage.dtype == own.dtype and not own.borrowed and _is_plain(x):
                own.array[key] = value.storage.array
                own.writes += 1
                return
        general(x, key, value)

    return method


def stacking_rows(general: F) -> F:
    """`general`, which stacks tensors."""

    @functools.wraps(general)
    def stack(tensors: Any, dim: int = 0) -> Tensor:
        if (
            dim == 0
            and modes.trace is None
            and type(tensors) in (list, tuple)
            and all(map(_is_plain, tensors))
        ):
            storages = [x.storage for x in tensors]
            if len({(storage.shape, storage.dtype) for storage in storages}) == 1:
                return wrap(TensorStorage(np.array([storage.array for storage in storages])))
        return general(tensors, dim)

    return stack  # type: ignore[return-value]
