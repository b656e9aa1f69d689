"""The primitives that run along a whole last axis. The compiler writes them out in simpler ones."""

from typing import Any

import numpy as np

from schuss.ir.arrays import on_cuda
from schuss.ir.primitives import INT64, Array, DType, OpKind, Primitive, Shaped, Spec


def sorts_last(dtype: DType, descending: bool) -> Any:
    """A value that no other comes after."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if descending else np.iinfo(dtype).max
    return not descending if dtype.kind == "b" else -np.inf if descending else np.nan


def _keys(x: Array) -> Array:
    """Signed integers in the same order. The two zeros are equal, and so are all NaNs."""
    if x.dtype == np.uint64:
        return x.astype(INT64) ^ np.iinfo(INT64).min
    if x.dtype.kind != "f":
        return x.astype(np.promote_types(x.dtype, np.int32))
    bits = x.view(f"i{x.itemsize}")
    largest = np.iinfo(bits.dtype).max
    sign = bits >> (8 * x.itemsize - 1)
    keys: Array = ((bits & largest) ^ sign) - sign
    keys[np.isnan(x)] = largest
    return keys


def _argsort(x: Array, *, descending: bool, count: int | None) -> Array:
    keys, length = ~_keys(x) if descending else _keys(x), x.shape[-1]
    if keys.dtype == INT64 or length > 1 << 32 or on_cuda(x):
        return np.argsort(keys, -1, kind="stable")[..., :count].copy()
    # With its position in the low half, each key is unique, so NumPy's far quicker unstable sorts will do.
    unique = keys.astype(INT64) << 32 | np.arange(length, dtype=INT64)
    if count is not None and count < length // 2:
        unique = np.partition(unique, count, -1)[..., :count]
    return np.sort(unique, -1)[..., :count] & 0xFFFFFFFF


def _order(x: Shaped, *, descending: bool, count: int | None) -> Spec:
    return x.shape if count is None else (*x.shape[:-1], count), INT64


def _cumsum(x: Array) -> Array:
    return x.cumsum(-1, np.float64 if x.dtype.kind == "f" else x.dtype).astype(x.dtype, copy=False)


# The positions of the first `count` elements in sorted order, or of all. It is stable, and NaN is largest.
ARGSORT = Primitive("argsort", OpKind.MOVEMENT, _argsort, _order)
CUMSUM = Primitive("cumsum", OpKind.MOVEMENT, _cumsum, lambda x: (x.shape, x.dtype))
