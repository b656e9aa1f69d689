"""Copies of state, to go back to."""

from collections.abc import Iterable

import numpy as np

from schuss.core import Tensor
from schuss.ir.storage import Storage
from schuss.train.data import first_not_finite


class Snapshot:
    def __init__(self, state: Iterable[Storage | Tensor]) -> None:
        storages = {each.storage if isinstance(each, Tensor) else each for each in state}
        # In the order that the elements lie in, which makes copying fastest.
        self._copies = {storage: storage.array.copy(order="K") for storage in storages}

    def retake(self) -> None:
        for storage, copy in self._copies.items():
            np.copyto(copy, storage.array)

    def restore(self) -> None:
        for storage, copy in self._copies.items():
            np.copyto(storage.array, copy)

    def stayed_finite(self) -> bool:
        """Whether the state has gained no NaN or infinity. A mask may have held some all along."""
        return all(
            first_not_finite(np.atleast_1d(storage.array), copy.dtype) is None
            or np.array_equal(storage.array, copy, equal_nan=True)
            for storage, copy in self._copies.items()
        )
