"""Orders in which to visit a data set.

Each draws its order at once, since another thread may be the one that takes the batches.
"""

import itertools
import math
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np

from schuss import core
from schuss.core import Generator, Tensor
from schuss.ir.primitives import Array
from schuss.nn import options


def _each(indices: Tensor | Array) -> Iterator[int]:
    numbers: list[int] = indices.tolist()
    return iter(numbers)


class Sampler:
    """A subclass defines `__iter__`, which gives indices, and usually `__len__`."""

    def __init__(self, data_source: Sized | None = None) -> None:
        """Keeps nothing, as in PyTorch."""

    def __class_getitem__(cls, item: object) -> type:
        return cls


class SequentialSampler(Sampler):
    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return len(self.data_source)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))


class RandomSampler(Sampler):
    """Without `replacement`, no index comes again before all have come."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = None if num_samples is None else options.count(self, "num_samples", num_samples)

    @property
    def num_samples(self) -> int:
        return self._num_samples or len(self.data_source)

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        count, wanted = len(self.data_source), self.num_samples
        if self.replacement:
            return _each(core.randint(count, (wanted,), generator=self.generator))
        passes = [core.randperm(count, generator=self.generator) for _ in range(0, wanted, count or 1)]
        return itertools.islice(itertools.chain.from_iterable(map(_each, passes)), wanted)


class SubsetRandomSampler(Sampler):
    """The given indices, in a new order each time."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        return map(self.indices.__getitem__, _each(core.randperm(len(self), generator=self.generator)))


class WeightedRandomSampler(Sampler):
    """`num_samples` indices, drawn in proportion to `weights`."""

    def __init__(
        self, weights: Any, num_samples: int, replacement: bool = True, generator: Generator | None = None
    ) -> None:
        self.weights = core.as_tensor(weights, core.float64)
        self.num_samples = options.count(self, "num_samples", num_samples)
        options.require(self.weights.ndim == 1, self, "the shape of weights", "(items,)", self.weights.shape)
        self.replacement, self.generator = replacement, generator

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        drawn = core.multinomial(self.weights, self.num_samples, self.replacement, generator=self.generator)
        return _each(drawn)


class DistributedSampler(Sampler):
    """One rank's share of an order that all ranks agree on. Call `set_epoch` for a new one."""

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if num_replicas is None or rank is None or not 0 <= rank < num_replicas:
            raise ValueError(
                "DistributedSampler needs num_replicas and a rank below it, such as comm.size and comm.rank."
            )
        self.dataset, self.num_replicas, self.rank = dataset, num_replicas, rank
        self.shuffle, self.seed, self.epoch = shuffle, seed, 0
        self.num_samples = (math.floor if drop_last else math.ceil)(len(dataset) / num_replicas)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        count, generator = len(self.dataset), Generator(self.seed + self.epoch)
        order = core.randperm(count, generator=generator).numpy() if self.shuffle else np.arange(count)
        return _each(np.resize(order, (self.num_samples, self.num_replicas))[:, self.rank])


class BatchSampler(Sampler):
    """Another sampler's indices, in lists."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        self.sampler, self.drop_last = sampler, drop_last
        self.batch_size = options.count(self, "batch_size", batch_size)

    def __len__(self) -> int:
        whole, rest = divmod(len(self.sampler), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[list[Any]]:
        items, size = iter(self.sampler), self.batch_size
        least = size if self.drop_last else 1
        batches = iter(lambda: list(itertools.islice(items, size)), [])
        return (batch for batch in batches if len(batch) >= least)
