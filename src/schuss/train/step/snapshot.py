"""Copies of tensors, to roll back to."""

from collections.abc import Iterable, Iterator, KeysView, Mapping
from contextlib import contextmanager
from typing import Self

import numpy as np

from schuss.core import Tensor
from schuss.ir.arrays import assign, on_cuda, to_host
from schuss.ir.primitives import Array
from schuss.ir.storage import Storage
from schuss.train.data.examples import surely_finite

Names = Mapping[Storage, str]


class Snapshot:
    """As a context manager, it takes back what the block has done to the state."""

    def __init__(self, state: Iterable[Storage | Tensor]) -> None:
        storages = {each.storage if isinstance(each, Tensor) else each for each in state}
        # In the order that the elements lie in, which makes copying fastest.
        self._copies = {storage: storage.array.copy(order="K") for storage in storages}

    @property
    def storages(self) -> KeysView[Storage]:
        return self._copies.keys()

    def retake(self) -> None:
        for storage, copy in self._copies.items():
            copy[...] = storage.array

    def restore(self) -> None:
        for storage, copy in self._copies.items():
            storage.array[...] = copy

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.restore()

    @contextmanager
    def restored_on_interrupt(self) -> Iterator[None]:
        """For a block that tries out weights which may be far worse than those that it began with."""
        try:
            yield
        except KeyboardInterrupt:
            self.restore()
            raise

    def by_name(self, names: Names) -> dict[str, Array]:
        return {name: self._copies[storage] for storage, name in names.items() if storage in self._copies}

    def holding(self, arrays: Mapping[str, Array], names: Names) -> Self:
        """Take what `by_name` gave in place of the present copies."""
        for storage, copy in self._copies.items():
            if (name := names.get(storage, "")) in arrays:
                assign(copy, arrays[name])
        return self

    def stayed_finite(self) -> bool:
        """Whether the state has gained no NaN or infinity. A mask may have held some all along."""
        doubtful = self._copies
        if on_gpu := [
            each.array for each in doubtful if on_cuda(each.array) and each.array.dtype.kind == "f"
        ]:
            joined = np.concatenate([array.ravel() for array in on_gpu])  # so that the host waits once
            if surely_finite(joined, joined.dtype):
                doubtful = {storage: copy for storage, copy in doubtful.items() if not on_cuda(copy)}
        return all(_no_worse(to_host(storage.array), copy) for storage, copy in doubtful.items())


def _no_worse(array: Array, before: Array) -> bool:
    return bool(np.isfinite(array).all()) or np.array_equal(array, to_host(before), equal_nan=True)
