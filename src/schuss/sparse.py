"""Sparse matrices, under PyTorch's names."""

from typing import Any

from schuss import core
from schuss.core import Tensor
from schuss.core.ops.sparse import SparseTensor, sparse_coo_tensor

__all__ = ["FloatTensor", "Tensor", "addmm", "from_scipy", "mm", "sum"]

mm = core.matmul


def addmm(mat: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * mat + alpha * mat1 @ mat2`."""
    return mat * beta + mat1 @ mat2 * alpha


def sum(input: Tensor, dim: int | tuple[int, ...] | None = None) -> Tensor:
    return input.sum(dim)


def from_scipy(matrix: Any, dtype: Any = core.float32, device: str | None = None) -> SparseTensor:
    """A copy of any of SciPy's sparse arrays and matrices."""
    entries = matrix.tocoo()
    indices = core.stack([core.as_tensor(entries.row), core.as_tensor(entries.col)])
    return sparse_coo_tensor(indices, entries.data, entries.shape, dtype=dtype, device=device)


def FloatTensor(indices: Tensor, values: Tensor, size: tuple[int, ...] | None = None) -> SparseTensor:
    return sparse_coo_tensor(indices, values, size, dtype=core.float32)
