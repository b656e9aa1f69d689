"""Training on a sparse matrix, of which only one batch at a time is ever dense."""

from typing import Any

import numpy as np

from schuss import core, nn
from schuss.core import Tensor
from schuss.ir.primitives import Array, DType


class SparseRows(nn.Module):
    """Maps rows of `spans`, each a start and a length in a CSR matrix's entries, to that matrix's rows."""

    def __init__(self, matrix: Any, dtype: DType) -> None:
        super().__init__()
        lengths = np.diff(matrix.indptr)
        self.spans: Array = np.column_stack((matrix.indptr[:-1], lengths)).astype(np.int64)
        # Sizes are powers of two, so that similar matrices share their compiled code.
        self._width, self._longest = matrix.shape[1], _power_of_two(int(lengths.max()))
        room = (0, _power_of_two(len(matrix.data) + self._longest) - len(matrix.data))
        self._columns = core.from_numpy(np.pad(matrix.indices, room))
        self._values = core.from_numpy(np.pad(matrix.data.astype(dtype, copy=False), room))

    def forward(self, spans: Tensor) -> Tensor:
        if spans.dtype.kind == "f":
            raise TypeError("Spans are whole numbers.")  # which tells `fit` not to cast them
        places = core.arange(self._longest)
        entries = spans[:, :1] + places
        values = core.where(places < spans[:, 1:], core.take_rows(self._values, entries), 0)
        rows = core.zeros(spans.shape[0], self._width, dtype=values.dtype)
        return core.scatter_add(rows, 1, core.take_rows(self._columns, entries).long(), values)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
