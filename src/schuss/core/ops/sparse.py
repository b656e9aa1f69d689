"""Tensors that are given by their entries: sparse matrices, and gradients that touch few rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from schuss.core import dtypes
from schuss.core.arithmetic import add, div, mul
from schuss.core.base import Operand, TapeNode, grad_edge, wrap
from schuss.core.creation import as_tensor, shape_of
from schuss.core.dispatch import apply, clone, detach, ensure_tensor, insist, move
from schuss.core.indexing import checked, take_rows
from schuss.core.jit.versioned import clock
from schuss.core.jit.warmup import accelerated
from schuss.core.memory.buffers import TensorStorage
from schuss.core.modes import modes
from schuss.core.ops.scattering import occurrences, segment_numbers
from schuss.core.products import matmul
from schuss.core.shapes import Dims, axes_of, axis_of, cat, movedim, pad, stack, view
from schuss.core.tensors import Tensor
from schuss.core.tracing import is_traced, refusal
from schuss.ir import primitives as p
from schuss.ir.arrays import beside
from schuss.ir.host_memory import require_memory
from schuss.ir.primitives import Array, Shape

__all__ = ["sparse_coo_tensor", "sparse_csr_tensor", "spmm"]

spmm = matmul


class _Deferred(TensorStorage):
    """The dense form of a sparse tensor, which is made only if something reads it."""

    def __init__(self, entries: Sequence[TensorStorage], shape: Shape) -> None:
        self._entries, self.shape, self._writes = entries, shape, 0
        self.dtype, self.device = entries[0].dtype, entries[0].device

    @property
    def writes(self) -> int:
        return self._writes

    @writes.setter
    def writes(self, count: int) -> None:
        """The first makes its tensor dense, which a program that reads the entries must notice."""
        clock.ticks += not self._writes
        self._writes = count

    @functools.cached_property
    def array(self) -> Array:  # type: ignore[override]
        size = math.prod(self.shape) * self.dtype.itemsize * (self.device == "cpu")
        require_memory(size, "The dense form of a sparse tensor", "Use it in products and sums only.")
        arrays = [beside(entry.array, self._entries[0].array) for entry in self._entries]
        dense: Array = modes.quietly(p.SCATTER.run, *arrays, shape=self.shape, add=True)
        return dense


class SparseTensor(Tensor):
    """Zeros, to which `values[k]` is added at the `k`th of the `coordinates` along the leading axes.

    Products, sums of two and multiples work on the entries. To any other operation it is its dense form, and
    it is no longer sparse once that has been written to.
    """

    def __init__(self, coordinates: Sequence[Tensor], values: Tensor, shape: Shape, coalesced: bool = False):
        """The operands are valid, and nothing will write to them."""
        self._coordinates, self._entries, self._coalesced = tuple(coordinates), values, coalesced
        operands, attrs = (values, *coordinates), {"shape": tuple(shape), "add": True}
        if modes.trace is not None:  # the compiler drops it unless it is read
            dense = apply(p.SCATTER, *operands, **attrs)
            self.storage, self._grad_fn = dense.storage, dense._grad_fn
        else:
            storages, parents = [x.storage for x in operands], list(map(grad_edge, operands))
            self.storage, self._grad_fn = _Deferred(storages, tuple(shape)), None
            if modes.grad and values.requires_grad:
                self._grad_fn = TapeNode(p.SCATTER, attrs, storages, parents, self.storage)
        self._dense = self.storage

    @classmethod
    def _from_parts(cls, *parts: Any) -> SparseTensor:
        """So that compiled functions take and return it as its entries."""
        return cls(*parts)

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        return self.storage is self._dense and not (self.storage.writes or self._trainable)

    def _with(self, values: Tensor) -> SparseTensor:
        return SparseTensor(self._coordinates, values, self.shape, self._coalesced)

    def _become(self, other: Tensor) -> Tensor:
        vars(self).update(vars(other))
        clock.ticks += 1
        return self

    @property
    def _is_replaceable(self) -> bool:
        """A program cannot repeat giving new entries to a tensor that outlasts it."""
        return self.is_sparse and is_traced(self.storage) == (modes.trace is not None)

    # Its parts

    def entries(self) -> tuple[tuple[Tensor, ...], Tensor]:
        """The coordinates and the values, not to be written to."""
        if not self.is_sparse:
            raise RuntimeError("This tensor became dense when it was written to. Call `to_sparse()`.")
        return self._coordinates, self._entries

    def indices(self) -> Tensor:
        return _read_only(stack(self.entries()[0]))

    def values(self) -> Tensor:
        return _read_only(self.entries()[1])

    _indices = indices

    def _values(self, *reason: str) -> Any:
        """PyTorch's other name for `values`. With a reason, it is `Tensor`'s own way to its elements."""
        return super()._values(*reason) if reason else self.values()

    def _nnz(self) -> int:
        return len(self.entries()[1])

    def crow_indices(self) -> Tensor:
        rows = self.entries()[0][0]
        insist(
            rows[:-1] <= rows[1:], "The entries are not in the order of rows. Call `to_sparse_csr()` first."
        )
        return pad(occurrences([rows], self.shape[:1]).cumsum(0), [(1, 0)])

    def col_indices(self) -> Tensor:
        return _read_only(self.entries()[0][1])

    def is_coalesced(self) -> bool:
        return self._coalesced

    def coalesce(self) -> SparseTensor:
        """With its entries in order, and those in one place added up."""
        coordinates, values = self.entries()
        if self._coalesced:
            return self
        if any(is_traced(x.storage) for x in coordinates):
            raise refusal("`coalesce()`, whose result's shape depends on the indices,", "Call it beforehand.")
        distinct, numbers = p.distinct([x.storage.array for x in coordinates], self.shape)
        slots, *places = (wrap(TensorStorage(array)) for array in (numbers, *distinct))
        totals = apply(p.SCATTER, values, slots, shape=(len(places[0]), *values.shape[1:]), add=True)
        return SparseTensor(places, totals, self.shape, coalesced=True)

    def to_dense(self) -> Tensor:
        return clone(self)

    def __repr__(self) -> str:
        if not self.is_sparse:
            return super().__repr__()
        return f"tensor(indices={self.indices()}, values={self._entries}, size={tuple(self.shape)})"

    def __reduce__(self) -> Any:
        if not self.is_sparse:
            return Tensor, (detach(self),)
        return SparseTensor, (self._coordinates, self._entries, tuple(self.shape), self._coalesced)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.detach().clone()

    # What keeps it sparse

    def clone(self) -> Tensor:
        return self._with(clone(self._entries)) if self.is_sparse else clone(self)

    def detach(self) -> Tensor:
        if not self.is_sparse:
            return detach(self)
        twin = self._with(detach(self._entries))
        twin.storage = twin._dense = detach(self).storage  # so that a write to one reaches the other
        return twin

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        if not self.is_sparse:
            return super().to(*args, **kwargs)
        if (values := self._entries.to(*args, **kwargs)) is self._entries:
            return self
        return SparseTensor(
            [move(x, values.device) for x in self._coordinates], values, self.shape, self._coalesced
        )

    def convert_(self, *args: Any, **kwargs: Any) -> Any:
        return self._become(self.to(*args, **kwargs)) if self.is_sparse else super().convert_(*args, **kwargs)

    def t(self) -> Tensor:
        if not _is_matrix(self):
            return super().t()
        return SparseTensor(self._coordinates[::-1], self._entries, self.shape[::-1])

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        swaps = _is_matrix(self) and axis_of(self, dim0) != axis_of(self, dim1)
        return self.t() if swaps else super().transpose(dim0, dim1)

    def sum(self, dim: Dims | None = None, keepdim: bool = False, **options: Any) -> Tensor:
        if not self.is_sparse or self.ndim != len(self._coordinates) or keepdim or options:
            return super().sum(dim, keepdim, **options)
        kept = [] if dim is None else [axis for axis in range(self.ndim) if axis not in axes_of(self, dim)]
        coordinates, shape = [self._coordinates[axis] for axis in kept], [self.shape[axis] for axis in kept]
        return SparseTensor(coordinates, self._entries, tuple(shape)) if kept else self._entries.sum()

    def __neg__(self) -> Tensor:
        return self * -1

    def __mul__(self, other: Operand) -> Tensor:
        is_scalar = self.is_sparse and not np.shape(other)
        return self._with(self._entries * other) if is_scalar else mul(self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Tensor:  # type: ignore[override]
        is_scalar = self.is_sparse and not np.shape(other)
        return self._with(self._entries / other) if is_scalar else div(self, other)

    def __add__(self, other: Operand) -> Tensor:  # type: ignore[override]
        if not (isinstance(other, SparseTensor) and self._is_like(other)):
            return add(self, other)
        coordinates = [cat(pair) for pair in zip(self._coordinates, other._coordinates, strict=True)]
        return SparseTensor(coordinates, cat([self._entries, other._entries]), self.shape)

    def _is_like(self, other: SparseTensor) -> bool:
        same_axes = self.shape == other.shape and len(self._coordinates) == len(other._coordinates)
        return self.is_sparse and other.is_sparse and same_axes and self.dtype == other.dtype

    def add_(self, other: Operand, **options: Any) -> Tensor:  # type: ignore[override]
        if isinstance(other, SparseTensor) and self._is_like(other) and self._is_replaceable and not options:
            return self._become(self + other)
        return super().add_(other, **options)

    def zero_(self) -> Tensor:
        if not self._is_replaceable:
            return super().zero_()
        return self._become(SparseTensor([x[:0] for x in self._coordinates], self._entries[:0], self.shape))

    def _product(self, left: Operand, right: Operand) -> Tensor | None:
        """`a @ b`, where one of them is this tensor, if that can be had from its entries."""
        a, b = ensure_tensor(left), ensure_tensor(right)
        if not _is_matrix(self) or not a.ndim or not b.ndim:
            return None
        (rows, columns), shape = self._coordinates, self.shape
        if a is self:
            dense, axis = b, max(b.ndim - 2, 0)
        else:
            dense, axis, rows, columns, shape = a, a.ndim - 1, columns, rows, shape[::-1]
        if dense.shape[axis] != shape[1]:
            raise ValueError(f"Shapes {a.shape} and {b.shape} cannot be multiplied as matrices.")
        return movedim(_multiplied(rows, columns, self._entries, movedim(dense, axis, 0), shape[0]), 0, axis)

    def double(self) -> Tensor:
        return self.to(dtypes.float64)

    def float(self) -> Tensor:
        return self.to(dtypes.float32)


@accelerated
def _multiplied(rows: Tensor, columns: Tensor, values: Tensor, dense: Tensor, length: int) -> Tensor:
    terms = take_rows(dense, columns) * view(values, values.numel(), *[1] * (dense.ndim - 1))
    return apply(p.SCATTER, terms, rows, shape=(length, *dense.shape[1:]), add=True)


def _read_only(part: Tensor) -> Tensor:
    """In PyTorch a write to it would change the sparse tensor. Here it is refused, and not lost."""
    return apply(p.BROADCAST, part, shape=part.storage.shape)


def _is_matrix(x: SparseTensor) -> bool:
    return x.is_sparse and x.ndim == len(x._coordinates) == 2


def sparse_coo_tensor(
    indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> SparseTensor:
    """`values[k]` stands at `indices[:, k]`. Values in one place are added. Indices are always checked."""
    values = as_tensor(values, dtype, device)
    indices = as_tensor(indices, device=values.device)
    if indices.ndim != 2 or not len(indices) or indices.shape[1:] != values.shape[:1]:
        raise ValueError(
            f"The indices have shape {indices.shape} and the values {values.shape}, "
            "but there must be a row of indices for each sparse axis, and a column for each value."
        )
    indices = indices.long() if not len(values) else indices
    if size is None:
        size = [*(int(row.max()) + 1 if len(row) else 0 for row in indices), *values.shape[1:]]
    if len(shape := shape_of(size)) < len(indices) or shape[len(indices) :] != values.shape[1:]:
        raise ValueError(f"Indices of shape {indices.shape} and values of {values.shape} do not fit {shape}.")
    coordinates = [
        checked(row, 0, length, f"Index {{}} is outside a sparse tensor of shape {shape}.")
        for row, length in zip(indices, shape, strict=False)
    ]
    return SparseTensor(coordinates, clone(values), shape, bool(is_coalesced))


def sparse_csr_tensor(
    crow_indices: Any, col_indices: Any, values: Any, size: Sequence[int] | None = None, **options: Any
) -> SparseTensor:
    """Row `i` holds the columns and values from `crow_indices[i]` up to `crow_indices[i + 1]`."""
    starts, columns = as_tensor(crow_indices), as_tensor(col_indices)
    if starts.ndim != 1 or columns.ndim != 1 or not len(starts) or (size and size[0] != len(starts) - 1):
        raise ValueError(
            f"crow_indices has shape {starts.shape}, but needs one entry more than there are rows."
        )
    insist(starts[-1] == len(columns), f"crow_indices must end with the number of values, {len(columns)}.")
    rows = segment_numbers(starts, len(columns), "crow_indices")
    size = size or (len(starts) - 1, int(columns.max()) + 1 if len(columns) else 0)
    return sparse_coo_tensor(stack([rows, columns if len(columns) else rows]), values, size, **options)


def to_sparse(x: Tensor) -> SparseTensor:
    """The elements that are not zero, as a sparse tensor."""
    if isinstance(x, SparseTensor) and x.is_sparse:
        return x.coalesce()
    coordinates = x.nonzero(as_tuple=True)
    return SparseTensor(coordinates, x[coordinates], x.shape, coalesced=True)


# `Tensor` is defined before its subclass can be.
Tensor.to_sparse = Tensor.to_sparse_coo = Tensor.to_sparse_csr = to_sparse  # type: ignore[attr-defined]
