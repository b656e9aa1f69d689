"""Linear algebra on matrices, and on batches of them, under the names of `torch.linalg`."""

from typing import TYPE_CHECKING

from schuss import namespaces
from schuss.core import products
from schuss.core.ops import arranging, matrices, spellings
from schuss.core.ops.linalg import norms, solving, spectra
from schuss.core.tensors import Tensor

__getattr__ = namespaces.fallback(__name__)

LinAlgError = solving.LinAlgError
cholesky, cholesky_ex = solving.cholesky, solving.cholesky_ex
solve, solve_triangular, inv = solving.solve, solving.solve_triangular, solving.inverse
det, slogdet = solving.det, solving.slogdet
matrix_exp, matrix_power = solving.matrix_exp, solving.matrix_power
eigh, eigvalsh, svd, svdvals, qr = (
    spectra.eigh,
    spectra.eigvalsh,
    spectra.singular,
    spectra.svdvals,
    spectra.qr,
)
lstsq, pinv, matrix_rank = spectra.lstsq, spectra.pinv, spectra.matrix_rank
norm, vector_norm, matrix_norm = norms.vector_or_matrix_norm, norms.vector_norm, norms.matrix_norm
cond = norms.cond
cross, multi_dot, vecdot, matmul = matrices.cross_along, matrices.multi_dot, matrices.vecdot, products.matmul


def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return arranging.diagonal(A, offset, dim1, dim2)


if not TYPE_CHECKING:
    __all__ = ["LinAlgError", *spellings.publish(globals())]
