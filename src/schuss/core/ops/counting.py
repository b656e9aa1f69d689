"""Distinct values, and how often they occur."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from schuss.core import dtypes
from schuss.core.arithmetic import floating, where
from schuss.core.base import Operand, TensorBase
from schuss.core.creation import zeros
from schuss.core.dispatch import apply, as_type, cast, insist, promote
from schuss.core.indexing import checked, take_rows
from schuss.core.modes import modes
from schuss.core.ops.routines import beside, eagerly, values_of
from schuss.core.ops.sorting import searchsorted
from schuss.core.shapes import axis_of, expand, flatten
from schuss.ir import primitives as p

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = ["bincount", "histc", "histogram", "isin", "unique", "unique_consecutive"]

_SHAPE = "which makes a shape depend on values,"
_FEW_OTHERS = 128  # with which `isin` compares each element, rather than search among them


class Histogram(NamedTuple):
    hist: Tensor
    bin_edges: Tensor


def _wanted(x: Tensor, *arrays: Any) -> Any:
    results = tuple(beside(x, array) for array in arrays)
    return results if len(results) > 1 else results[0]


def unique(
    x: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, in order. Then, if asked for, where each one of `x` is
    among them, and how many there are of each."""
    values, axis = values_of(x, f"`unique`, {_SHAPE}"), None if dim is None else axis_of(x, dim)
    options: Any = {"return_inverse": return_inverse, "return_counts": return_counts, "equal_nan": False}
    found = np.unique(values, axis=axis if x.ndim > 1 else None, **options)
    return _wanted(x, *found) if return_inverse or return_counts else beside(x, found)


def unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """`unique`, of which each run of equal neighbours is one value."""
    values, axis = values_of(x, f"`unique_consecutive`, {_SHAPE}"), 0 if dim is None else axis_of(x, dim)
    items = values.ravel() if dim is None else np.moveaxis(np.atleast_1d(values), axis, 0)
    is_first = np.ones(len(items), bool)
    is_first[1:] = (items[1:] != items[:-1]).any(tuple(range(1, items.ndim)))
    inverse = (is_first.cumsum() - 1).reshape(values.shape if dim is None else len(items))
    counts = np.diff(np.flatnonzero(is_first), append=len(items))
    return _wanted(
        x, np.moveaxis(items[is_first], 0, axis), *[inverse] * return_inverse, *[counts] * return_counts
    )


@eagerly(lambda weights, bins, length: np.bincount(bins, weights, length).astype(weights.dtype))
def _tally(weights: Tensor, bins: Tensor, length: int) -> Tensor:
    return apply(p.SCATTER, weights, bins, shape=(length,), add=True)


def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each whole number occurs. To compile, it needs a `minlength` that is above them all."""
    if x.ndim != 1 or (weights is not None and weights.shape != x.shape):
        raise ValueError(f"`bincount` takes a vector, and a weight for each element. The shape is {x.shape}.")
    if modes.trace is None or not minlength:
        values = values_of(x, f"`bincount`, {_SHAPE}", "Pass a `minlength` that is above every element.")
        minlength = max(minlength, int(values.max()) + 1 if values.size else 0)
    bins = checked(x, 0, minlength, f"`bincount` has {minlength} bins, and none for {{}}.")
    if weights is None:
        return _tally(expand(as_type(1, dtypes.int64), x.shape), bins, minlength)
    dtype = weights.dtype if weights.dtype.kind == "f" else dtypes.float64
    return zeros(minlength, dtype=dtype, device=x.device).scatter_add(0, bins, weights)


def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The counts in equal bins from `min` to `max`, or over the range of `x` if those are equal."""
    if bins < 1 or min > max:
        raise ValueError(f"There are no {bins} bins from {min} to {max}.")
    values = floating(flatten(x.detach()))
    low, high = as_type(min, values.dtype), as_type(max, values.dtype)
    if min == max and x.numel():
        low, high = values.amin(), values.amax()
    insist(low.isfinite() & high.isfinite(), "`histc` needs a finite range.")
    low, high = where(low == high, low - 1, low), where(low == high, high + 1, high)
    places = ((values - low) * bins / (high - low)).clamp(max=bins - 1)
    places = where((values >= low) & (values <= high), places, bins).long()
    return cast(bincount(places, minlength=bins + 1)[:bins], x.dtype)


def histogram(
    x: Tensor,
    bins: Tensor | int = 100,
    *,
    range: tuple[float, float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """The counts or the density in a number of equal bins, or between given edges; and the edges."""
    x = floating(x)
    arrays: list[Any] = [
        values_of(each, "`histogram`", "Use `histc`.") if isinstance(each, TensorBase.public) else each
        for each in (x, bins, weight)
    ]
    values, edges, weights = arrays
    found = modes.quietly(np.histogram, values, edges, range, density, weights)
    return Histogram(*(beside(x, array.astype(x.dtype)) for array in found))


@eagerly(np.isin)
def _among(x: Tensor, others: Tensor) -> Tensor:
    if others.shape[0] <= _FEW_OTHERS:
        return (x.unsqueeze(-1) == others).any(-1)
    ordered = others.sort().values
    edges = where(ordered.isnan(), np.inf, ordered) if ordered.is_floating_point() else ordered
    return take_rows(ordered, searchsorted(edges[:-1], x)) == x


def isin(
    elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    x, others = promote(elements, test_elements)
    found = _among(x, flatten(others))
    return ~found if invert else found
