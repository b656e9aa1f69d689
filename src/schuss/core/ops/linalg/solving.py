"""Factorisations and linear systems. Eagerly they are LAPACK's; traced, a sweep over the columns."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from schuss.core import dtypes
from schuss.core.arithmetic import floating, log, sqrt, where
from schuss.core.creation import arange, eye, tril, triu
from schuss.core.dispatch import cast, clone, common_shape, custom_gradient, insist, promote
from schuss.core.indexing import gather
from schuss.core.loops.scan import scan
from schuss.core.modes import modes
from schuss.core.ops.arranging import diagonal
from schuss.core.ops.routines import eagerly
from schuss.core.shapes import cat, expand, movedim, stack
from schuss.ir.primitives import Array

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = [
    "cholesky_inverse", "cholesky_solve", "det", "inverse", "logdet", "matrix_exp", "matrix_power", "slogdet",
]  # fmt: skip

_SMALL = 16  # columns
_TAYLOR_TERMS, _MOST_HALVINGS = 18, 20


class LinAlgError(RuntimeError):
    """A matrix is singular, or is not positive definite."""


class Factorization(NamedTuple):
    L: Tensor
    info: Tensor


class SignedLogarithm(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def square_matrix(a: Tensor, name: str) -> Tensor:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"`{name}` takes square matrices, but the shape is {a.shape}.")
    return floating(a)


def identity_like(a: Tensor) -> Tensor:
    return eye(a.shape[-1], dtype=a.dtype, device=a.device)


def _require(condition: Tensor, message: str) -> None:
    if modes.trace is not None:
        insist(condition, message)
    elif not condition.all():
        raise LinAlgError(message)


def _or_formula(routine: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy gives up on a whole batch, and does not say where. The formula does."""

    def attempt(*arrays: Array) -> Any:
        try:
            return routine(*arrays)
        except np.linalg.LinAlgError:
            return NotImplemented

    return attempt


def _sweep(step: Callable[[Any, Any], tuple[Any, Any]], state: Any, length: int) -> list[Tensor]:
    """`step(state, j)` gives the next state and some vectors, which become row `j` of as many matrices."""
    return [movedim(rows, 0, -2) for rows in scan(step, state, arange(length))[1]]


# Triangular systems


def _trsm(a: Array, b: Array, upper: bool) -> Any:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if not b.size:
        return NotImplemented
    if a.ndim == 2 < b.ndim:  # one system, with the whole batch as its columns
        columns = np.moveaxis(b, -2, 0)
        return np.moveaxis(_trsm(a, columns.reshape(len(a), -1), upper).reshape(columns.shape), 0, -2)
    if batch and a.shape[-1] <= _SMALL:  # NumPy's general solver has its loop over the batch in C
        return _or_formula(np.linalg.solve)(np.triu(a) if upper else np.tril(a), b)
    from scipy.linalg import get_blas_funcs

    a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    result, trsm = np.empty(b.shape, b.dtype), get_blas_funcs("trsm", (a,))
    for index in np.ndindex(batch):  # transposed, so that BLAS finds them in its own order
        result[index] = trsm(1, a[index].T, b[index].T, side=1, lower=upper).T
    return result


def _substitution_rule(g: Tensor, x: Tensor, a: Tensor, b: Tensor, upper: bool) -> Any:
    pulled = _substituted(a.mT, g, not upper)
    return lambda: (triu if upper else tril)(-pulled @ x.mT), pulled


@custom_gradient(_substitution_rule)
@eagerly(_trsm)
def _substituted(a: Tensor, b: Tensor, upper: bool) -> Tensor:
    if upper:
        return _substituted(a.flip(-2, -1), b.flip(-2), False).flip(-2)

    def step(rest: Tensor, j: Any) -> tuple[Tensor, Any]:
        column = a[..., j]
        row = rest[..., j, :] / column[..., j, None]
        return rest - column.unsqueeze(-1) * row.unsqueeze(-2), (row,)

    b = _spread(b, a)
    return _sweep(step, b, a.shape[-1])[0] if a.shape[-1] else clone(b)


def _spread(x: Tensor, other: Tensor) -> Tensor:
    """The matrices of `x`, broadcast against the batch of `other`."""
    return expand(x, (*common_shape(x.shape[:-2], other.shape[:-2]), *x.shape[-2:]))


def _system(a: Tensor, b: Tensor, name: str) -> tuple[Tensor, Tensor]:
    a, b = promote(square_matrix(a, name), b)
    if b.ndim < 2 or b.shape[-2] != a.shape[-1]:
        raise ValueError(f"`{name}` cannot solve matrices of shape {a.shape} for ones of shape {b.shape}.")
    common_shape(a.shape[:-2], b.shape[:-2])
    return a, b


def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """The X with AX = B, or XA = B unless `left`. Only the named triangle of `A` is read."""
    if not left:
        return solve_triangular(A.mT, B.mT, upper=not upper, unitriangular=unitriangular).mT
    a, b = _system(A, B, "solve_triangular")
    return _substituted(where(identity_like(a) == 1, 1, a) if unitriangular else a, b, upper)


# Cholesky


def _potrf(a: Array, checks: bool) -> Any:
    factor = _or_formula(np.linalg.cholesky)(a)
    return factor if factor is NotImplemented or not np.isnan(factor).any() else NotImplemented


def _cholesky_rule(g: Tensor, factor: Tensor, a: Tensor, checks: bool) -> Tensor:
    inner = tril(factor.mT @ g)
    inner = (inner + tril(inner, -1).mT) * 0.5
    return _substituted(factor.mT, _substituted(factor.mT, inner, True).mT, True)


@custom_gradient(_cholesky_rule)
@eagerly(_potrf)
def _cholesky(a: Tensor, checks: bool) -> Tensor:
    """From the lower triangle. The diagonal is NaN from where a matrix turns out not positive definite."""

    def step(rest: Tensor, j: Any) -> tuple[Tensor, Any]:
        column = rest[..., j]
        column = column / sqrt(column[..., j, None])
        return rest - column.unsqueeze(-1) * column.unsqueeze(-2), (column,)

    factor = tril(_sweep(step, a, a.shape[-1])[0].mT) if a.shape[-1] else clone(a)
    if checks:
        _require(diagonal(factor, 0, -2, -1) > 0, "`cholesky` got a matrix that is not positive definite.")
    return factor


def _factor(x: Tensor, upper: bool, checks: bool) -> Tensor:
    a = square_matrix(x, "cholesky")
    return _cholesky(a.mT, checks).mT if upper else _cholesky(a, checks)


def cholesky(x: Tensor, upper: bool = False) -> Tensor:
    """The lower triangular L with LLᵀ = x, or Lᵀ if `upper`."""
    return _factor(x, upper, checks=True)


def cholesky_ex(x: Tensor, *, upper: bool = False, check_errors: bool = False) -> Factorization:
    """`cholesky`, and the order of the first minor that is not positive definite, or else 0."""
    factor = _factor(x, upper, check_errors)
    is_positive = diagonal(factor.detach(), 0, -2, -1) > 0
    return Factorization(factor, cast(where(is_positive.all(-1), 0, is_positive.sum(-1) + 1), dtypes.int32))


def cholesky_solve(x: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """The solution of AX = x, given the Cholesky factor of A."""
    return _solved_by_factor(*_system(input2.mT if upper else input2, x, "cholesky_solve"))


def _factor_solution_rule(g: Tensor, x: Tensor, factor: Tensor, b: Tensor) -> Any:
    """As in PyTorch, the triangle that is not read gets the gradient that it would have in LLᵀ."""
    pulled = _solved_by_factor(factor, g)
    return lambda: -(pulled @ x.mT + x @ pulled.mT) @ factor, pulled


@custom_gradient(_factor_solution_rule)
def _solved_by_factor(factor: Tensor, b: Tensor) -> Tensor:
    return _substituted(factor.mT, _substituted(factor, b, False), True)


def cholesky_inverse(x: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(identity_like(x), x, upper)


# General systems


def _eliminated(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Gaussian elimination with partial pivoting: the pivot rows in order, and where each was."""
    places = arange(rows.shape[-2], device=rows.device)

    def step(state: Any, j: Any) -> tuple[Any, Any]:
        rest, is_unused = state
        column = rest[..., j]
        pivot = where(is_unused, abs(column), -1).argmax(-1, keepdim=True)
        row = gather(rest, -2, expand(pivot.unsqueeze(-1), (*pivot.shape, rest.shape[-1])))
        head = row[..., j]
        rest = rest - (column / where(head == 0, 1, head)).unsqueeze(-1) * row
        return (rest, is_unused & (places != pivot)), (row.squeeze(-2), pivot)

    triangle, pivots = _sweep(step, (rows, expand(places >= 0, rows.shape[:-1])), rows.shape[-2])
    return triangle, pivots


def _solution_rule(g: Tensor, x: Tensor, a: Tensor, b: Tensor) -> Any:
    pulled = _solved(a.mT, g)
    return lambda: -pulled @ x.mT, pulled


@custom_gradient(_solution_rule)
@eagerly(_or_formula(np.linalg.solve))
def _solved(a: Tensor, b: Tensor) -> Tensor:
    if not (order := a.shape[-1]):
        return clone(_spread(b, a))
    rows, _ = _eliminated(cat([_spread(a, b), _spread(b, a)], -1))
    _require(
        diagonal(rows, 0, -2, -1) != 0, "A linear system cannot be solved, since its matrix is singular."
    )
    return _substituted(rows[..., :order], rows[..., order:], True)


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The X with AX = B, or XA = B unless `left`. `B` may be a vector, or one for each matrix."""
    if not left:
        return _solved(*_system(A.mT, B.mT, "solve")).mT
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return _solved(*_system(A, B.unsqueeze(-1), "solve")).squeeze(-1)
    return _solved(*_system(A, B, "solve"))


def inverse(A: Tensor) -> Tensor:
    a = square_matrix(A, "inv")
    return _solved(a, identity_like(a))


def _determinant_factors(a: Tensor) -> Tensor:
    """Numbers whose product is the determinant: the sign of the exchanges of rows, and the pivots."""
    if not a.shape[-1]:
        return a.new_ones(*a.shape[:-2], 1)
    triangle, pivots = _eliminated(a)
    inversions = triu(pivots > pivots.mT).sum((-2, -1))
    return cat([cast(1 - inversions % 2 * 2, a.dtype).unsqueeze(-1), diagonal(triangle, 0, -2, -1)], -1)


def _determinant_rule(g: Tensor, value: Tensor, a: Tensor) -> Tensor:
    """The adjugate. A singular matrix is first moved by a few roundings, which changes that as little."""
    if not a.shape[-1]:
        return a
    scale = abs(a.detach()).amax((-2, -1), keepdim=True)
    nudge = where(scale == 0, 1, scale) * (4 * float(np.finfo(a.dtype).eps)) * identity_like(a)
    a = a + where(_signed_logarithm(a.detach())[..., :1, None] == 0, nudge, 0)
    return (g * _determinant(a))[..., None, None] * inverse(a).mT


@custom_gradient(_determinant_rule)
@eagerly(np.linalg.det)
def _determinant(a: Tensor) -> Tensor:
    return _determinant_factors(a).prod(-1)


def det(A: Tensor) -> Tensor:
    return _determinant(square_matrix(A, "det"))


@custom_gradient(lambda g, y, a: g[..., 1:, None] * inverse(a).mT)
@eagerly(lambda a: np.stack(np.linalg.slogdet(a), -1))
def _signed_logarithm(a: Tensor) -> Tensor:
    factors = _determinant_factors(a)
    return stack([factors.sign().prod(-1), log(abs(factors)).sum(-1)], -1)


def slogdet(A: Tensor) -> SignedLogarithm:
    """The sign of the determinant, and the logarithm of its size."""
    return SignedLogarithm(*_signed_logarithm(square_matrix(A, "slogdet")).unbind(-1))


def logdet(x: Tensor) -> Tensor:
    sign, size = slogdet(x)
    return size + where(sign < 0, math.nan, 0.0)


def matrix_power(x: Tensor, n: int) -> Tensor:
    square_matrix(x, "matrix_power")
    if n < 0:
        return matrix_power(inverse(x), -n)
    if n < 2:
        return clone(x) if n else where(False, x, identity_like(x))
    half = matrix_power(x, n // 2)
    return half @ half @ x if n % 2 else half @ half


def matrix_exp(x: Tensor) -> Tensor:
    """Taylor's series of a matrix that has been halved until it is small, squared as many times."""
    given = square_matrix(x, "matrix_exp")
    a, identity = cast(given, dtypes.float64), identity_like(given)
    size = abs(a.detach()).sum((-2, -1), keepdim=True)
    halvings = where((size > 1) & size.isfinite(), size.log2().ceil(), 0)
    small, result = a / 2**halvings, identity
    for k in range(_TAYLOR_TERMS, 0, -1):
        result = identity + small @ result / k
    turns = int(max(halvings.flatten().tolist(), default=0)) if modes.trace is None else _MOST_HALVINGS
    insist(halvings <= turns, "`matrix_exp` got a matrix that is too large to compile.")
    for turn in range(turns):
        result = result @ where(turn < halvings, result, identity)
    return cast(result, given.dtype)
