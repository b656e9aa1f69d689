"""The data of one call, and holding some of it out."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.model_selection import train_test_split

from schuss.ir.primitives import Array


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
