"""Norms of vectors and matrices, and distances."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from schuss.core import reductions
from schuss.core.arithmetic import clamp, floating, sign, square, where
from schuss.core.creation import as_tensor
from schuss.core.dispatch import common_shape, custom_gradient, promote
from schuss.core.modes import modes
from schuss.core.ops.linalg.solving import inverse
from schuss.core.ops.linalg.spectra import svdvals
from schuss.core.shapes import Dims, axes_of, axis_of, cat, integers, movedim

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = ["cdist", "dist", "norm", "renorm"]

_BLOCK = 1 << 18  # the number of differences that `cdist` holds at once, eagerly
_FEW_ROWS = 25  # up to which `cdist` takes differences rather than products, as PyTorch's does


def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    return reductions.norm(as_tensor(x, dtype), ord, dim, keepdim)


def matrix_norm(
    A: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """`ord` is "fro", "nuc", ±1, ±2 or ±inf."""
    a = floating(as_tensor(A, dtype))
    if len(axes := axes_of(a, dim)) != 2:
        raise ValueError(f"A matrix norm takes two dimensions of shape {a.shape}, not {dim}.")
    matrices = movedim(a, axes, (-2, -1))
    if ord == "fro":
        result = reductions.norm(matrices, 2, (-2, -1))
    elif ord == "nuc":
        result = svdvals(matrices).sum(-1)
    elif isinstance(ord, str) or abs(ord) not in (1, 2, math.inf):
        raise ValueError(f"The order of a matrix norm is 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}.")
    else:
        sizes = svdvals(matrices) if abs(ord) == 2 else abs(matrices).sum(-2 if abs(ord) == 1 else -1)
        result = sizes.amax(-1) if ord > 0 else sizes.amin(-1)
    return reductions.kept(result, a.shape, axes) if keepdim else result


def vector_or_matrix_norm(
    A: Tensor,
    ord: float | str | None = None,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """A vector norm over one dimension and a matrix norm over two. By default, the 2-norm of all elements."""
    if ord is None:
        return vector_norm(A, 2, dim, keepdim, dtype=dtype)
    dims = tuple(range(A.ndim)) if dim is None else integers(dim)
    if isinstance(ord, str) or len(dims) > 1:
        return matrix_norm(A, ord, dims, keepdim, dtype=dtype)
    return vector_norm(A, ord, dims, keepdim, dtype=dtype)


def norm(
    x: Tensor,
    p: float | str | None = "fro",
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The vector p-norm over `dim`, however many those are. "nuc" is the sum of the singular values."""
    if p == "nuc":
        return vector_or_matrix_norm(x, p, dim, keepdim, dtype=dtype)
    return reductions.norm(x if dtype is None else as_tensor(x, dtype), 2 if p is None else p, dim, keepdim)


def cond(A: Tensor, p: float | str | None = None) -> Tensor:
    """The condition number, in the matrix norm of order `p`."""
    if p not in (None, 2, -2):
        return matrix_norm(A, p) * matrix_norm(inverse(A), p)
    values = svdvals(A)
    return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]


def dist(x: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return reductions.norm(x - other, p)


def renorm(x: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Each slice along `dim`, scaled down if its p-norm is over `maxnorm`."""
    if x.ndim < 2:
        raise ValueError(f"`renorm` takes at least two dimensions, but the shape is {x.shape}.")
    sizes = reductions.norm(x, p, [axis for axis in range(x.ndim) if axis != axis_of(x, dim)], keepdim=True)
    return x * where(sizes > maxnorm, maxnorm / (sizes + 1e-7), 1)


def cdist(
    x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary"
) -> Tensor:
    """The p-norm distance from each row of `x1` to each row of `x2`."""
    a, b = promote(x1, x2, floating=True)
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1] or p < 0:
        raise ValueError(
            f"`cdist` has no {p}-norm distances between the rows of shapes {a.shape} and {b.shape}."
        )
    by_products = {
        "use_mm_for_euclid_dist_if_necessary": a.shape[-2] > _FEW_ROWS or b.shape[-2] > _FEW_ROWS,
        "use_mm_for_euclid_dist": True,
        "donot_use_mm_for_euclid_dist": False,
    }
    if compute_mode not in by_products:
        raise ValueError(f"`compute_mode` is one of {', '.join(by_products)}, not {compute_mode!r}.")
    if p != 2 or not by_products[compute_mode]:
        return _distances(a, b, p)
    ones_a, ones_b = (x.new_ones(*x.shape[:-1], 1) for x in (a, b))
    left = cat([-2 * a, square(a).sum(-1, keepdim=True), ones_a], -1)
    right = cat([b, ones_b, square(b).sum(-1, keepdim=True)], -1)
    return reductions.root(clamp(left @ right.mT, min=0), 2)


def _blocks(a: Tensor, b: Tensor) -> list[slice]:
    """Runs of the rows of `a`, whose differences from `b` stay in the cache. Compiled, none is stored."""
    if modes.trace is not None:
        return [slice(None)]
    rows = max(_BLOCK // max(math.prod(common_shape(a.shape[:-2], b.shape[:-2]) + b.shape[-2:]), 1), 1)
    return [slice(start, start + rows) for start in range(0, max(a.shape[-2], 1), rows)]


def _distances_rule(g: Tensor, y: Tensor, a: Tensor, b: Tensor, p: float) -> Any:
    for_a, for_b = [], b.new_zeros(())
    for rows in _blocks(a, b):
        gaps, length = a[..., rows, None, :] - b.unsqueeze(-3), y[..., rows, :, None]
        shares = where(gaps == 0, 1, abs(gaps)) / where(length == 0, 1, length)
        slopes = (shares == 1) if p == math.inf else shares ** (p - 1) if p else 0
        pulls = g[..., rows, :, None] * sign(gaps) * slopes
        for_a.append(pulls.sum(-2))
        for_b = for_b - pulls.sum(-3)
    return cat(for_a, -2), for_b


@custom_gradient(_distances_rule)
def _distances(a: Tensor, b: Tensor, p: float) -> Tensor:
    return cat(
        [reductions.norm(a[..., rows, None, :] - b.unsqueeze(-3), p, -1) for rows in _blocks(a, b)], -2
    )
