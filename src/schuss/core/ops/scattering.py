"""Writes to whole rows, and scatters that reduce."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from schuss.core import dtypes
from schuss.core.arithmetic import where
from schuss.core.base import Operand
from schuss.core.dispatch import apply, cast, clone, constant, ensure_tensor, insist
from schuss.core.indexing import along, checked, rows, setitem
from schuss.core.memory.buffers import LazyView
from schuss.core.memory.inplace import check_writable, copy_, put_
from schuss.core.memory.places import Places, reached
from schuss.core.modes import modes
from schuss.core.ops.sorting import cumsum
from schuss.core.shapes import expand, view
from schuss.ir import primitives as p
from schuss.ir.primitives import Shape
from schuss.ir.sizes import quoted

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = ["index_add", "index_copy", "index_fill", "index_put", "index_reduce", "scatter", "scatter_reduce"]

_FEW_TERMS = 512
_COMBINE = {"amax": p.MAXIMUM, "amin": p.MINIMUM, "prod": p.MUL}


def _reduced(places: Places, values: Operand, reduce: str, include_self: bool) -> Tensor:
    if reduce not in ("sum", "mean", *_COMBINE):
        raise ValueError(f"`reduce` is 'sum', 'mean', 'amax', 'amin' or 'prod', not {reduce!r}.")
    base, indices, terms = places.source, places.indices, places.aligned(values)
    if not include_self:
        base = where(reached(indices, base.shape), constant(_neutral(reduce, base), base.dtype), base)
    if reduce in _COMBINE:
        options = {"axes": tuple(range(len(indices))), "combine": _COMBINE[reduce]}
        return places.restored(apply(p.SCATTER_ONTO, base, terms, *indices, **options))
    total = base + apply(p.SCATTER, terms, *indices, shape=base.storage.shape, add=True)
    if reduce == "mean":
        counts = (occurrences(indices, base.shape) + int(include_self)).clamp(min=1)
        total = total / counts if total.is_floating_point() else cast(total // counts, total.dtype)
    return places.restored(total)


def occurrences(indices: Sequence[Tensor], shape: Shape) -> Tensor:
    """How often `indices` name each row of an array of `shape`, in a form that broadcasts against it."""
    ones, rank = expand(constant(1, dtypes.int64), indices[0].shape), len(indices)
    counts = apply(p.SCATTER, ones, *indices, shape=tuple(shape[:rank]), add=True)
    return view(counts, counts.shape + (1,) * (len(shape) - rank))


def segment_numbers(starts: Tensor, length: int, name: str) -> Tensor:
    """For each of `length` positions, the last segment that starts at it or before. `name` is for errors."""
    starts = checked(starts, 0, length + 1, f"{name} holds {{}}, but there are {quoted(length)} entries.")
    insist(starts[:1] == 0, f"{name} must begin with 0.")
    insist(starts[:-1] <= starts[1:], f"{name} must not decrease.")
    return (cumsum(occurrences([starts], (length + 1,))[:length], 0) - 1).clamp(min=0)


def _neutral(reduce: str, like: Tensor) -> float:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if like.dtype.kind in "fb":
        least, greatest = (-math.inf, math.inf) if like.is_floating_point() else (0, 1)
    else:
        least, greatest = np.iinfo(like.dtype).min, np.iinfo(like.dtype).max
    return least if reduce == "amax" else greatest


def scatter(x: Tensor, dim: int, index: Tensor, src: Operand, *, reduce: str | None = None) -> Tensor:
    """A copy of `x` in which, for `dim=1`, `result[i, index[i, j]] = src[i, j]`, or `+=` or `*=`."""
    if reduce not in (None, "add", "multiply"):
        raise ValueError(f"`reduce` is 'add' or 'multiply', not {reduce!r}. `scatter_reduce` has more.")
    places = along(x, dim, index)
    return (
        _reduced(places, src, "prod", True) if reduce == "multiply" else places.written(src, reduce == "add")
    )


def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """Like `scatter`, but takes the "sum", "mean", "amax", "amin" or "prod" of all that meet in one place."""
    return _reduced(along(x, dim, index), src, reduce, include_self)


def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """A copy of `x` in which, for `dim=0`, `alpha * source[i]` is added to row `index[i]`."""
    return rows(x, dim, index, source).written(source if alpha == 1 else source * alpha, add=True)


def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """A copy of `x` in which, for `dim=0`, row `index[i]` is `source[i]`."""
    return rows(x, dim, index, source).written(source)


def index_fill(x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    return rows(x, dim, index, value).written(value)


def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter_reduce` by whole rows."""
    return _reduced(rows(x, dim, index, source), source, reduce, include_self)


def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Operand, accumulate: bool = False
) -> Tensor:
    return index_put_(clone(x), indices, values, accumulate)


# In place. Eager code without gradients touches only the rows that it names.


def index_put_(
    x: Tensor, indices: Sequence[Tensor | None], values: Operand, accumulate: bool = False
) -> Tensor:
    """`x[indices] = values`, or with `accumulate` a `+=` in which an index that repeats adds each time."""
    setitem(x, tuple(slice(None) if index is None else index for index in indices), values, accumulate)
    return x


def _write_rows(x: Tensor, dim: int, index: Tensor, source: Operand, add: bool) -> Tensor:
    places = rows(x, dim, index, source)
    if put_(places.source, places.indices, places.aligned(source), add):
        return x
    return copy_(x, places.written(source, add))


def _add_directly(x: Tensor, index: Tensor, source: Tensor) -> bool:
    """For a few terms on the host, where the general way costs thirty times NumPy's."""
    own, others = x.storage, (index.storage, source.storage)
    if modes.trace is not None or (modes.grad and (x.requires_grad or source.requires_grad)):
        return False
    if type(own) is LazyView or any(each.device != "cpu" for each in (own, *others)):
        return False
    target, rows, terms = own.array, index.storage.array, source.storage.array
    fits = target.ndim and terms.shape == rows.shape + target.shape[1:] and rows.ndim == 1
    if not (fits and terms.size <= _FEW_TERMS and terms.dtype == own.dtype and rows.dtype == dtypes.int64):
        return False
    check_writable(own)
    try:
        modes.quietly(np.add.at, target, rows, terms)
    except IndexError:  # before any write, and the general way names the index
        return False
    (own.root or own).writes += 1
    return True


def index_add_(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    source = ensure_tensor(source if alpha == 1 else source * alpha)
    return x if dim == 0 and _add_directly(x, index, source) else _write_rows(x, dim, index, source, add=True)


def index_copy_(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _write_rows(x, dim, index, source, add=False)


def index_fill_(x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    return _write_rows(x, dim, index, value, add=False)
