"""Products with more to them than one contraction, and matrices that are built from vectors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from schuss.core.arithmetic import add, mul, where
from schuss.core.base import Operand, TensorBase
from schuss.core.creation import arange, positions
from schuss.core.dispatch import NUMBERS, as_type, clone, common_shape, promote
from schuss.core.ops.arranging import atleast_2d, diagonal
from schuss.core.products import contract, einsum, matmul, outer
from schuss.core.shapes import (
    axes_of,
    broadcast_tensors,
    cat,
    expand,
    integers,
    movedim,
    pad,
    stack,
    view,
    with_length,
)

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = [
    "addbmm", "addmm", "addmv", "addr", "baddbmm", "block_diag", "cross", "diag", "diag_embed", "diagflat",
    "inner", "kron", "mv", "tensordot", "trace", "vander",
]  # fmt: skip


def mv(x: Tensor, vec: Tensor) -> Tensor:
    return einsum("ij,j->i", x, vec)


def _added(x: Tensor, product: Tensor, beta: Operand, alpha: Operand) -> Tensor:
    """beta·x + alpha·product. With a `beta` of 0, not even a NaN of `x` counts."""
    if product.dtype.kind != "f":
        beta, alpha = (as_type(factor, product.dtype) for factor in (beta, alpha))
    if isinstance(beta, NUMBERS) and beta in (0, 1):
        return add(expand(x if beta else where(False, x, False), product.shape), product, alpha=alpha)
    return add(expand(mul(x, beta), product.shape), product, alpha=alpha)


def addmm(x: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """beta·x + alpha·mat1 @ mat2"""
    return _added(x, matmul(mat1, mat2), beta, alpha)


def addmv(x: Tensor, mat: Tensor, vec: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    return _added(x, mv(mat, vec), beta, alpha)


def addr(x: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    return _added(x, outer(vec1, vec2), beta, alpha)


def baddbmm(x: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    return _added(x, matmul(batch1, batch2), beta, alpha)


def addbmm(x: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    return _added(x, einsum("bij,bjk->ik", batch1, batch2), beta, alpha)


def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    """Sums over the last `dims` axes of `a` and the first of `b`, or over two lists of axes."""
    a, b = promote(a, b)
    dims = dims.tolist() if isinstance(dims, TensorBase.public) else dims
    own, others = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    partners = dict(zip(axes_of(b, others), axes_of(a, own), strict=True))
    for axis, partner in partners.items():
        lengths = common_shape((a.shape[partner],), (b.shape[axis],))
        a = expand(a, with_length(a.shape, partner, *lengths))
        b = expand(b, with_length(b.shape, axis, *lengths))
    left, right = tuple(range(a.ndim)), tuple(partners.get(axis, a.ndim + axis) for axis in range(b.ndim))
    return contract(
        a, left, b, right, tuple(label for label in left + right if label not in partners.values())
    )


def inner(x: Tensor, other: Tensor) -> Tensor:
    return tensordot(x, other, ([-1], [-1])) if x.ndim and other.ndim else x * other


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    return (x * y).sum(dim)


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of the matrices, in the cheapest order. The first and the last may be vectors."""
    first, last = tensors[0], tensors[-1]
    sizes = [first.shape[0] if first.ndim > 1 else 1, *(x.shape[0] for x in tensors[1:])]
    sizes.append(last.shape[-1] if last.ndim > 1 else 1)

    @functools.cache
    def cheapest(start: int, end: int) -> tuple[int, int]:
        """The multiplications that the matrices from `start` to `end` take, and where to cut them."""
        costs = (
            (cheapest(start, cut)[0] + cheapest(cut, end)[0] + sizes[start] * sizes[cut] * sizes[end], cut)
            for cut in range(start + 1, end)
        )
        return min(costs, default=(0, end))

    def product(start: int, end: int) -> Tensor:
        cut = cheapest(start, end)[1]
        return tensors[start] if cut == end else matmul(product(start, cut), product(cut, end))

    return product(0, len(tensors))


def kron(x: Tensor, other: Tensor) -> Tensor:
    ndim = max(x.ndim, other.ndim)
    coarse, fine = ((1,) * (ndim - each.ndim) + each.shape for each in (x, other))
    product = view(x, [n for length in coarse for n in (length, 1)]) * view(
        other, [n for length in fine for n in (1, length)]
    )
    return view(product, [a * b for a, b in zip(coarse, fine, strict=True)])


def cross_along(x: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross products of the vectors along `dim`."""
    if x.shape[dim] != 3 or other.shape[dim] != 3:
        raise ValueError(f"Dimension {dim} of shapes {x.shape} and {other.shape} does not have length 3.")
    a, b = (each.unbind(dim) for each in broadcast_tensors(x, other))
    return stack([a[k - 2] * b[k - 1] - a[k - 1] * b[k - 2] for k in range(3)], dim)


def cross(x: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """By default, along the first dimension of length 3."""
    return cross_along(
        x, other, dim=next((a for a, n in enumerate(x.shape) if n == 3), -1) if dim is None else dim
    )


def trace(x: Tensor) -> Tensor:
    if x.ndim != 2:
        raise ValueError(f"`trace` takes a matrix, not shape {x.shape}.")
    return diagonal(x).sum()


def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices over `dim1` and `dim2`, with the last axis of `x` on a diagonal."""
    if offset:
        x = pad(x, [(0, 0)] * (x.ndim - 1) + [(max(-offset, 0), max(offset, 0))])
    square = (x.shape[-1], x.shape[-1])
    matrices = where(positions(square, 1) - positions(square, 0) == offset, x.unsqueeze(-1), False)
    return movedim(matrices, (-2, -1), integers(dim1, dim2))


def diagflat(x: Tensor, offset: int = 0) -> Tensor:
    return diag_embed(x.flatten(), offset)


def diag(x: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix with a vector on a diagonal, or a diagonal of a matrix."""
    if x.ndim not in (1, 2):
        raise ValueError(f"`diag` takes a vector or a matrix, not shape {x.shape}.")
    return diag_embed(x, diagonal) if x.ndim == 1 else clone(x.diagonal(diagonal))


def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    """The first `N` powers of a vector, as columns. By default the highest comes first."""
    if x.ndim != 1:
        raise ValueError(f"`vander` takes a vector, not shape {x.shape}.")
    powers = x.unsqueeze(1) ** arange(x.shape[0] if N is None else N)
    return powers if increasing else powers.flip(1)


def block_diag(*tensors: Tensor) -> Tensor:
    blocks = [atleast_2d(x) for x in promote(*tensors)]
    rows, before, width = [], 0, sum(block.shape[1] for block in blocks)
    for block in blocks:
        rows.append(pad(block, [(0, 0), (before, width - before - block.shape[1])]))
        before += block.shape[1]
    return cat(rows)
