"""Data sets: items that have numbers, or that come as a stream."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from schuss import core
from schuss.core import Generator, Tensor
from schuss.ir.primitives import Array


class Dataset:
    """A subclass defines `__len__` and `__getitem__`. Anything else that has them serves as well."""

    def __class_getitem__(cls, item: object) -> type:
        return cls

    def __add__(self, other: Any) -> "Dataset":
        return ConcatDataset([self, other])


class IterableDataset(Dataset):
    """A subclass defines `__iter__`."""

    def __iter__(self) -> Iterator[Any]:
        raise NotImplementedError(f"{type(self).__name__} must define `__iter__`.")

    def __add__(self, other: Any) -> Dataset:
        return ChainDataset([self, other])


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


class StackDataset(Dataset):
    """Item `i` is a tuple of item `i` of each data set, or a dictionary if they are given by name."""

    def __init__(self, *datasets: Any, **named: Any) -> None:
        lengths = [len(each) for each in datasets or named.values()]
        if len(set(lengths)) != 1 or (datasets and named):
            raise ValueError(
                f"StackDataset takes data sets of one length, all or none by name: got {lengths}."
            )
        self.datasets, self._length = datasets or named, lengths[0]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        if isinstance(self.datasets, dict):
            return {name: each[index] for name, each in self.datasets.items()}
        return tuple(each[index] for each in self.datasets)


class ConcatDataset(Dataset):
    """The items of one data set after those of another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __len__(self) -> int:
        return self.cumulative_sizes[-1] if self.datasets else 0

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        part = bisect.bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]


class ChainDataset(IterableDataset):
    """One stream after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)

    def __len__(self) -> int:
        return sum(map(len, self.datasets))

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.datasets)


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
