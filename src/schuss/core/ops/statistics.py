"""Order statistics, moments, and reductions that pass over NaN."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np
from numpy.typing import DTypeLike

from schuss.core.arithmetic import ceil, floating, floor, isnan, lerp, maximum, round, sqrt, where
from schuss.core.base import Operand
from schuss.core.creation import as_tensor, ones, positions
from schuss.core.dispatch import cast, clone, custom_gradient, insist
from schuss.core.dtypes import int64
from schuss.core.ops.arranging import atleast_2d, diagonal, take_along_dim
from schuss.core.ops.routines import eagerly
from schuss.core.ops.running import running_maximum
from schuss.core.reductions import Selection, amax, amin, mean, root, var
from schuss.core.shapes import Dims, cat, flatten, movedim, view

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = [
    "aminmax", "corrcoef", "count_nonzero", "cov", "kthvalue", "median", "mode", "msort", "nanmean",
    "nanmedian", "nanquantile", "nansum", "quantile", "std_mean", "var_mean",
]  # fmt: skip


class Extremes(NamedTuple):
    min: Tensor
    max: Tensor


def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Extremes:
    return Extremes(amin(x, dim, keepdim), amax(x, dim, keepdim))


def count_nonzero(x: Tensor, dim: Dims | None = None) -> Tensor:
    return (x != 0).sum(dim)


def nansum(
    x: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
) -> Tensor:
    return where(isnan(x), False, x).sum(dim, keepdim, dtype=dtype)


def nanmean(
    x: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DTypeLike | None = None
) -> Tensor:
    return nansum(x, dim, keepdim, dtype=dtype) / (x == x).sum(dim, keepdim)


# Moments


def var_mean(
    x: Tensor,
    dim: Dims | None = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    variance = var(x, dim, unbiased, keepdim, correction=correction)
    return variance, mean(x, None if isinstance(dim, bool) else dim, keepdim)


def std_mean(x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """It takes the arguments of `var`."""
    variance, average = var_mean(x, *args, **kwargs)
    return root(variance, 2), average


def cov(
    x: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """The covariances of the rows. Each column counts `fweights` times, with the weight `aweights`."""
    if x.ndim > 2:
        raise ValueError(f"`cov` takes a vector or a matrix, not shape {x.shape}.")
    rows = floating(atleast_2d(x))
    weights = ones(rows.shape[1], dtype=int64, device=x.device) if fweights is None else fweights
    weights = cast(weights, rows.dtype) if aweights is None else weights * aweights
    total = weights.sum()
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    return ((centred * weights) @ centred.mT / maximum(total - lost, 0)).squeeze()


def corrcoef(x: Tensor) -> Tensor:
    if not (covariance := cov(x)).ndim:
        return covariance / covariance
    deviations = sqrt(diagonal(covariance))
    return (covariance / deviations / deviations.unsqueeze(1)).clamp(-1, 1)


# Order


def msort(x: Tensor) -> Tensor:
    return x.sort(0).values


def _lines(x: Tensor, dim: int, name: str) -> Tensor:
    """`x` with that dimension last."""
    lines = movedim(x, dim, -1) if x.ndim else view(x.squeeze(dim), 1)
    if not lines.shape[-1]:
        raise ValueError(f"There is no {name} of no elements: the shape is {x.shape}.")
    return lines


def _selected(x: Tensor, dim: int, keepdim: bool, index: Tensor) -> Selection:
    """The elements at `index`, which has the shape of `_lines` but for a last length of 1."""
    if not x.ndim:
        return Selection(clone(x), view(index, ()))
    index = movedim(index, -1, dim)
    values = take_along_dim(x, index, dim)
    return Selection(values, index) if keepdim else Selection(values.squeeze(dim), index.squeeze(dim))


def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Selection:
    """The `k`th smallest element, counting from 1."""
    lines = _lines(x, dim, "order statistic")
    if not 1 <= k <= lines.shape[-1]:
        raise IndexError(f"Dimension {dim} of shape {x.shape} has no element number {k}.")
    return _selected(x, dim, keepdim, lines.argsort()[..., k - 1 : k])


def _middle(lines: Tensor, skips_nan: bool) -> Tensor:
    """The rank of the lower median, or of the first NaN where that is the answer."""
    numbers, length = (lines == lines).sum(-1, keepdim=True), lines.shape[-1]
    if skips_nan:
        return (where(numbers == 0, length, numbers) - 1) // 2
    return where(numbers < length, numbers, (numbers - 1) // 2)


def _shared_by_ties(g: Tensor, y: Tensor, x: Tensor, rank: Tensor) -> Tensor:
    found = (x == y) | (isnan(x) & isnan(y))
    return where(found, g / found.sum(), 0)


@custom_gradient(_shared_by_ties)
@eagerly(lambda x, rank: np.partition(x, rank)[rank])
def _ranked(x: Tensor, rank: Tensor) -> Tensor:
    return take_along_dim(x.sort().values, rank, 0)


def _median(x: Tensor, dim: int | None, keepdim: bool, skips_nan: bool) -> Any:
    if dim is None:
        line = flatten(x)
        return view(_ranked(line, _middle(line, skips_nan)), ()) if x.numel() else x.sum() + math.nan
    lines = _lines(x, dim, "median")
    return _selected(x, dim, keepdim, take_along_dim(lines.argsort(), _middle(lines, skips_nan), -1))


@overload
def median(x: Tensor) -> Tensor: ...
@overload
def median(x: Tensor, dim: int, keepdim: bool = False) -> Selection: ...
def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The middle element, or the lower of two. Along `dim`, the values and their indices."""
    return _median(x, dim, keepdim, skips_nan=False)


def nanmedian(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return _median(x, dim, keepdim, skips_nan=True)


def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Selection:
    """The smallest of the most frequent values, and the last place that has it."""
    values, order = _lines(x.detach(), dim, "mode").sort()
    places = positions(values.shape, -1)
    is_first = values != cat([values[..., :1], values[..., :-1]], -1)
    run_lengths = places - running_maximum(where(is_first, places, 0), -1)
    return _selected(x, dim, keepdim, take_along_dim(order, run_lengths.argmax(-1, keepdim=True), -1))


def _quantile(x: Tensor, q: Operand, dim: int | None, keepdim: bool, method: str, skips_nan: bool) -> Tensor:
    rounding = {
        "linear": floor,
        "midpoint": floor,
        "lower": floor,
        "higher": ceil,
        "nearest": round,
    }
    if method not in rounding:
        raise ValueError(f"`interpolation` is one of {', '.join(rounding)}, not {method!r}.")
    x = floating(x)
    shares = as_tensor(q, x.dtype)
    insist((shares >= 0) & (shares <= 1), "A quantile lies between 0 and 1.")
    values = _lines(flatten(x) if dim is None else x, dim or 0, "quantile").sort().values
    numbers, last = (values == values).sum(-1, keepdim=True), values.shape[-1] - 1
    ranks = flatten(shares) * maximum(numbers - 1, 0)
    ranks = ranks if skips_nan else where(numbers <= last, last, ranks)

    def at(whole: Tensor) -> Tensor:
        return take_along_dim(values, whole.long().clamp(max=last), -1)

    result = at(below := rounding[method](ranks.detach()))
    if method in ("linear", "midpoint"):
        result = lerp(result, at(ceil(ranks)), ranks - below if method == "linear" else 0.5)
    result = movedim(result, -1, 0)
    if keepdim and x.ndim:
        result = view(result, -1, *(1,) * x.ndim) if dim is None else result.unsqueeze(dim % x.ndim + 1)
    return result if shares.ndim else result.squeeze(0)


def quantile(
    x: Tensor, q: Operand, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """For a vector `q`, the quantiles lie along a new first axis."""
    return _quantile(x, q, dim, keepdim, interpolation, skips_nan=False)


def nanquantile(
    x: Tensor, q: Operand, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    return _quantile(x, q, dim, keepdim, interpolation, skips_nan=True)
