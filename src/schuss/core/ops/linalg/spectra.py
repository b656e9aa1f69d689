"""Orthogonal factorisations, and what follows from them. They are LAPACK's, and do not compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from schuss.core.arithmetic import floating, maximum, where
from schuss.core.autograd import Function
from schuss.core.base import Operand
from schuss.core.creation import tril
from schuss.core.dispatch import as_type, custom_gradient
from schuss.core.modes import modes
from schuss.core.ops.linalg.solving import LinAlgError, identity_like, solve_triangular, square_matrix
from schuss.core.ops.matrices import diag_embed
from schuss.core.ops.routines import beside, values_of
from schuss.core.shapes import cat

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = ["pinverse", "svd"]


class Eigensystem(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class Singular(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class SingularColumns(NamedTuple):
    U: Tensor
    S: Tensor
    V: Tensor


class Triangulated(NamedTuple):
    Q: Tensor
    R: Tensor


class LeastSquares(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


class _Factorization(Function):
    @staticmethod
    def forward(context: Any, a: Tensor, name: str, rule: Callable[..., Tensor], options: Any) -> Any:
        try:
            arrays = modes.quietly(getattr(np.linalg, name), values_of(a, f"`linalg.{name}`"), **options)
        except np.linalg.LinAlgError as error:
            raise LinAlgError(f"`{name}` failed: {error}.") from None
        context.rule, results = rule, tuple(beside(a, array) for array in arrays)
        context.save_for_backward(*results)
        return results

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return context.rule(gradients, context.saved_tensors), None, None, None


def _factored(name: str, a: Tensor, rule: Callable[..., Tensor], **options: Any) -> Sequence[Tensor]:
    """The results of NumPy's function. `rule(gradients, results)` gives the gradient of `a`."""
    if a.ndim < 2:
        raise ValueError(f"`{name}` takes matrices, but the shape is {a.shape}.")
    results: Sequence[Tensor] = _Factorization.apply(floating(a), name, rule, options)
    return results


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """x[i, j] / (values[j] − values[i]), and 0 on the diagonal. Equal values matter only if `x` does."""
    gaps = values.unsqueeze(-2) - values.unsqueeze(-1)
    is_void = (identity_like(x) == 1) | ((gaps == 0) & (x == 0))
    return where(is_void, 0, x / where(is_void, 1, gaps))


def _eigh_rule(gradients: Sequence[Tensor], results: Sequence[Tensor]) -> Tensor:
    (g_values, g_vectors), (values, vectors) = gradients, results
    turn = vectors.mT @ g_vectors
    return vectors @ (_over_gaps((turn - turn.mT) * 0.5, values) + diag_embed(g_values)) @ vectors.mT


def eigh(x: Tensor, UPLO: str = "L") -> Eigensystem:
    """The rising eigenvalues of a symmetric matrix, and its eigenvectors as columns."""
    return Eigensystem(*_factored("eigh", square_matrix(x, "eigh"), _eigh_rule, UPLO=UPLO))


def eigvalsh(x: Tensor, UPLO: str = "L") -> Tensor:
    return eigh(x, UPLO).eigenvalues


def _svd_rule(gradients: Sequence[Tensor], results: Sequence[Tensor]) -> Tensor:
    (g_u, g_s, g_vh), (u, s, vh), rank = gradients, results, results[1].shape[-1]
    g_u, u, g_vh, vh = g_u[..., :rank], u[..., :rank], g_vh[..., :rank, :], vh[..., :rank, :]
    left, right, across, down = u.mT @ g_u, vh @ g_vh.mT, s.unsqueeze(-2), s.unsqueeze(-1)
    inner = _over_gaps((left - left.mT) * across + down * (right - right.mT), s * s) + diag_embed(g_s)
    result = u @ inner @ vh
    if u.shape[-2] > rank:
        result = result + _over(g_u - u @ left, across) @ vh
    if vh.shape[-1] > rank:
        result = result + u @ _over(g_vh - right.mT @ vh, down)
    return result


def _over(x: Tensor, divisor: Tensor) -> Tensor:
    return x / where((divisor == 0) & (x == 0), 1, divisor)


def singular(A: Tensor, full_matrices: bool = True) -> Singular:
    """A = U·diag(S)·Vh, with falling singular values."""
    return Singular(*_factored("svd", A, _svd_rule, full_matrices=full_matrices))


def svd(x: Tensor, some: bool = True) -> SingularColumns:
    """PyTorch's older form of `linalg.svd`, which gives V for Vh."""
    u, s, vh = singular(x, full_matrices=not some)
    return SingularColumns(u, s, vh.mT)


def svdvals(A: Tensor) -> Tensor:
    return singular(A, full_matrices=False).S


def _qr_rule(gradients: Sequence[Tensor], results: Sequence[Tensor]) -> Tensor:
    (g_q, g_r), (q, r) = gradients, results
    if r.shape[-2] > (rank := r.shape[-1]):
        raise NotImplementedError("A complete `qr` of a tall matrix has no gradient. Use `mode='reduced'`.")
    if rank > (rank := r.shape[-2]):  # the further columns are Qᵀ times those of the matrix
        further = g_r[..., rank:]
        square = _qr_rule([g_q + q @ r[..., rank:] @ further.mT, g_r[..., :rank]], [q, r[..., :rank]])
        return cat([square, q @ further], -1)
    lower = tril(r @ g_r.mT - g_q.mT @ q)
    return solve_triangular(r.mT, g_q + q @ (lower + tril(lower, -1).mT), upper=False, left=False)


def qr(A: Tensor, mode: str = "reduced") -> Triangulated:
    """A = QR, for orthonormal columns Q and an upper triangle R. The mode "r" leaves Q empty."""
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"`mode` is 'reduced', 'complete' or 'r', not {mode!r}.")
    q, r = _factored("qr", A, _qr_rule, mode="complete" if mode == "complete" else "reduced")
    return Triangulated(q.new_zeros(0) if mode == "r" else q, r)


def _significant(a: Tensor, values: Tensor, atol: Operand | None, rtol: Operand | None) -> Tensor:
    """Which of the singular values of `a` stand out from its rounding."""
    absolute = as_type(0 if atol is None else atol, values.dtype)
    if rtol is None:
        rtol = where(absolute > 0, 0, as_type(max(a.shape[-2:]) * np.finfo(values.dtype).eps, values.dtype))
    relative = as_type(rtol, values.dtype).unsqueeze(-1) * values[..., :1]
    return values > maximum(absolute.unsqueeze(-1), relative)


def _symmetric(a: Tensor, hermitian: bool) -> Tensor:
    return tril(a) + tril(a, -1).mT if hermitian else a


def matrix_rank(
    A: Tensor,
    tol: Operand | None = None,
    hermitian: bool = False,
    *,
    atol: Operand | None = None,
    rtol: Operand | None = None,
) -> Tensor:
    if tol is not None:
        atol, rtol = tol, 0
    return _significant(A, svdvals(_symmetric(A.detach(), hermitian)), atol, rtol).sum(-1)


def _pseudoinverse_rule(g: Tensor, y: Tensor, a: Tensor, *_: object) -> Tensor:
    """It holds while the rank stays, and does not need the singular values to differ."""
    outside_rows, outside_columns = g.mT - a @ (y @ g.mT), g.mT - g.mT @ y @ a
    return outside_rows @ y @ y.mT + y.mT @ y @ outside_columns - y.mT @ g @ y.mT


@custom_gradient(_pseudoinverse_rule)
def _pseudoinverse(a: Tensor, hermitian: bool, atol: Operand | None, rtol: Operand | None) -> Tensor:
    u, s, vh = singular(_symmetric(a, hermitian), full_matrices=False)
    return vh.mT * where(_significant(a, s, atol, rtol), 1 / s, 0).unsqueeze(-2) @ u.mT


def pinv(
    A: Tensor,
    rcond: Operand | None = None,
    hermitian: bool = False,
    *,
    atol: Operand | None = None,
    rtol: Operand | None = None,
) -> Tensor:
    """The Moore–Penrose pseudoinverse."""
    return _pseudoinverse(floating(A), hermitian, atol, rtol if rcond is None else rcond)


def pinverse(x: Tensor, rcond: float = 1e-15) -> Tensor:
    return pinv(x, rcond)


def lstsq(A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None) -> LeastSquares:
    """The smallest X that minimises ‖AX − B‖. `driver` only says which other results PyTorch leaves empty."""
    if driver not in (None, "gels", "gelsy", "gelsd", "gelss"):
        raise ValueError(f"`driver` is 'gels', 'gelsy', 'gelsd' or 'gelss', not {driver!r}.")
    is_vector = B.ndim == 1 or B.shape == A.shape[:-1]
    b, (rows, columns) = B.unsqueeze(-1) if is_vector else B, A.shape[-2:]
    solution, values = pinv(A, rcond) @ b, svdvals(A.detach())
    rank, nothing = _significant(A, values, None, rcond).sum(-1), values.new_zeros(0)
    has_residuals = driver not in (None, "gelsy") and rows > columns and (rank == columns).all()
    return LeastSquares(
        solution.squeeze(-1) if is_vector else solution,
        (A @ solution - b).square().sum(-2) if has_residuals else nothing,
        nothing.long() if driver == "gels" else rank,
        values if driver in ("gelsd", "gelss") else nothing,
    )
