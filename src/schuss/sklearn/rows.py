"""The data of one call: holding some of it out, and cutting the rest into batches."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.model_selection import train_test_split

from schuss.ir.primitives import Array, DType

_ROW_MULTIPLE = 32  # data sets of one batch share their compiled code if they round up to the same size


class Rows(NamedTuple):
    x: Any  # dense or CSR
    target: Array  # a class number for each row, or a column for each output
    weights: Array

    @property
    def size(self) -> int:
        return len(self.target)

    def split(self, share: float, strata: Array | None, random: np.random.RandomState) -> list["Rows"]:
        """The rows to train on, and the share to validate on."""
        parts = train_test_split(*self, test_size=share, stratify=strata, random_state=random)
        return [Rows(*parts[0::2]), Rows(*parts[1::2])]

    def largest(self) -> float:
        """The greatest magnitude. A sparse matrix's own `max` would sort the user's entries in place."""
        arrays = (self.x.data if sparse.issparse(self.x) else self.x), self.target
        return float(max(max(each.max(initial=0), -each.min(initial=0)) for each in arrays))

    def batched(self, batch_size: int, in_order: bool, dtype: DType) -> tuple["Rows", int]:
        """Dense rows of `dtype` that fill whole batches, and the size of those.

        A short last batch would be compiled on its own, for every number of rows. So rows that weigh nothing
        fill it, and shuffling spreads them over all the batches. Rows that go `in_order` keep a short batch.
        """
        if self.size <= batch_size:
            total = batch_size = _ROW_MULTIPLE * math.ceil(self.size / _ROW_MULTIPLE)
        else:
            total = self.size if in_order else batch_size * math.ceil(self.size / batch_size)
        fillers = np.arange(total - self.size) % self.size

        def filled(array: Array) -> Array:
            room = np.empty((total, *array.shape[1:]), dtype if array.dtype.kind == "f" else array.dtype)
            return np.concatenate((array, array[fillers]), out=room)

        weights = np.concatenate((self.weights, np.zeros(len(fillers))))
        return Rows(filled(self.x), filled(self.target), weights), batch_size
