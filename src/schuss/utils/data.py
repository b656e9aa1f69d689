"""Data sets and their batches, with PyTorch's names. `fit` is faster on plain arrays."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from schuss import core
from schuss.core import Generator, Tensor
from schuss.ir.primitives import Array
from schuss.nn import options

__all__ = ["DataLoader", "Dataset", "Subset", "TensorDataset", "default_collate", "random_split"]


class Dataset:
    """A subclass defines `__len__` and `__getitem__`. Anything else that has them serves as well."""

    def __class_getitem__(cls, item: object) -> type:
        return cls


class TensorDataset(Dataset):
    """Item `i` is a tuple of row `i` of each tensor or array."""

    def __init__(self, *tensors: Tensor | Array) -> None:
        self.tensors = tuple(map(core.as_tensor, tensors))
        if len(set(lengths := list(map(len, self.tensors)))) != 1:
            raise ValueError(f"TensorDataset takes tensors with one number of rows, not with {lengths}.")

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)


class Subset(Dataset):
    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int | slice | list[int]) -> Any:
        if isinstance(index, slice | list):
            picked = self.indices[index] if isinstance(index, slice) else [self.indices[n] for n in index]
            return self.dataset[list(map(int, picked))]
        return self.dataset[int(self.indices[index])]


def random_split(dataset: Any, lengths: Sequence[float], generator: Generator | None = None) -> list[Subset]:
    """Parts with no item in common. `lengths` are counts of items, or shares that add up to 1."""
    total, are_shares = len(dataset), math.isclose(sum(lengths), 1)
    counts = [math.floor(total * length if are_shares else length) for length in lengths]
    for part in range(total - sum(counts)) if are_shares else ():
        counts[part % len(counts)] += 1
    if sum(counts) != total or min(counts) < 0:
        raise ValueError(f"The lengths {lengths} must add up to the {total} items of the data set, or to 1.")
    order = core.randperm(total, generator=generator).tolist()
    return [Subset(dataset, order[a:b]) for a, b in itertools.pairwise([0, *itertools.accumulate(counts)])]


def default_collate(items: Sequence[Any]) -> Any:
    """Stacks tensors, arrays and numbers. Tuples give a list of such stacks, and mappings a dictionary."""
    first = items[0]
    if isinstance(first, str | bytes):
        return list(items)
    if isinstance(first, Mapping):
        return {key: default_collate([item[key] for item in items]) for key in first}
    if isinstance(first, Sequence):
        return list(map(default_collate, zip(*items, strict=True)))
    if isinstance(first, Tensor | np.ndarray):
        return core.stack(items)
    return core.tensor(np.array(items))


class DataLoader:
    """Each iteration over it is one pass over the data set in batches, which are made in this process."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        generator: Generator | None = None,
    ) -> None:
        self.dataset, self.batch_size = dataset, options.count(self, "batch_size", batch_size)
        self.shuffle, self.drop_last = shuffle, drop_last
        self.collate_fn, self.generator = collate_fn, generator

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        """The order is drawn at once, since another thread may be the one that takes the batches."""
        count, size = len(self.dataset), self.batch_size
        order = core.randperm(count, generator=self.generator).numpy() if self.shuffle else np.arange(count)
        return (self._batch(self.dataset, order[n * size : (n + 1) * size]) for n in range(len(self)))

    def _batch(self, dataset: Any, rows: Array) -> Any:
        """A subclass may change its items, so only the classes themselves are seen through."""
        if type(dataset) is Subset:
            return self._batch(
                dataset.dataset, np.array([int(dataset.indices[row]) for row in rows.tolist()])
            )
        if type(dataset) is TensorDataset and self.collate_fn is None:
            return list(dataset[rows])
        return (self.collate_fn or default_collate)([dataset[row] for row in rows.tolist()])
