"""A data set's batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from schuss import core
from schuss.core import Generator
from schuss.nn import options
from schuss.utils.data import workers
from schuss.utils.data.collate import default_collate, default_convert
from schuss.utils.data.datasets import IterableDataset, Subset, TensorDataset
from schuss.utils.data.samplers import BatchSampler, RandomSampler, SequentialSampler


class DataLoader:
    """Each iteration over it is one pass over the data set in batches.

    They are made in this process, whatever `num_workers` is. The options that tune workers and pinned memory
    have no effect. Unless it was given a sampler, `shuffle` may be set between passes.
    """

    _fixed: tuple[str, ...] = ()

    def __class_getitem__(cls, item: object) -> type:
        return cls

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: object = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        orders = bool(shuffle) + (sampler is not None) + (batch_sampler is not None)
        if orders > 1 or (batch_sampler is not None and (batch_size != 1 or drop_last)):
            raise ValueError(
                "Give DataLoader one of shuffle, sampler and batch_sampler, "
                "and the last without batch_size or drop_last."
            )
        if orders and isinstance(dataset, IterableDataset):
            raise ValueError("An IterableDataset has its own order, so it takes no shuffle and no sampler.")
        self._chooses_order = sampler is None and batch_sampler is None
        if sampler is None:
            sampler = _sampler(dataset, bool(shuffle), generator)
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(sampler, options.count(self, "batch_size", batch_size), drop_last)
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.sampler, self.batch_sampler, self.generator = sampler, batch_sampler, generator
        self.collate_fn = collate_fn or (default_convert if batch_sampler is None else default_collate)
        self.num_workers = options.count(self, "num_workers", num_workers, least=0)
        self.pin_memory, self.worker_init_fn = pin_memory, worker_init_fn
        self.shuffle = bool(shuffle)
        self._fixed = ("dataset", "batch_size", "drop_last", "sampler", "batch_sampler")

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._fixed:
            raise ValueError(f"A DataLoader's {name} is fixed once it is made. Make another loader.")
        if name == "shuffle" and self._fixed and self._chooses_order:
            vars(self)["sampler"] = sampler = _sampler(self.dataset, bool(value), self.generator)
            if self.batch_sampler is not None:
                self.batch_sampler.sampler = sampler
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "sampler" in state:
            vars(self).update(state)
        else:  # the first release's pickles hold just the arguments
            DataLoader.__init__(self, **state)

    def __len__(self) -> int:
        return len(self.sampler if self.batch_sampler is None else self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        return _Pass(self, self._batches())

    def _batches(self) -> Iterator[Any]:
        if isinstance(self.dataset, IterableDataset):
            if not self.num_workers:
                return self._streamed(self.dataset)
            return workers.in_turn(
                self.dataset, self.num_workers, self._seed(), self.worker_init_fn, self._streamed
            )
        if self.num_workers and self.worker_init_fn is not None:  # it may open the data set's files
            workers.started(workers.WorkerInfo(0, 1, self._seed(), self.dataset), self.worker_init_fn)
        if self.batch_sampler is None:
            return (self.collate_fn(self.dataset[index]) for index in self.sampler)
        return (self._batch(self.dataset, rows) for rows in self.batch_sampler)

    def _seed(self) -> int:
        return int(core.randint(2**62, (), generator=self.generator))

    def _streamed(self, items: Any) -> Iterator[Any]:
        groups = items if self.batch_size is None else BatchSampler(items, self.batch_size, self.drop_last)
        return map(self.collate_fn, groups)

    def _batch(self, dataset: Any, rows: Sequence[Any]) -> Any:
        """A subclass may change its items, so only the classes themselves are seen through."""
        if type(dataset) is Subset:
            return self._batch(dataset.dataset, [int(dataset.indices[row]) for row in rows])
        if type(dataset) is TensorDataset and self.collate_fn is default_collate:
            return list(dataset[np.array(rows)])
        if callable(getattr(dataset, "__getitems__", None)):
            return self.collate_fn(dataset.__getitems__(rows))
        return self.collate_fn([dataset[row] for row in rows])


def _sampler(dataset: Any, shuffle: bool, generator: Generator | None) -> RandomSampler | SequentialSampler:
    return RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)


class _Pass(Iterator[Any]):
    """An iterator that has a length, as PyTorch's does."""

    def __init__(self, loader: DataLoader, batches: Iterator[Any]) -> None:
        self._loader, self._batches = loader, batches

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        return next(self._batches)
