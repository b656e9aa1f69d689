import collections
import random

import numpy as np
import pytest
import torch

import schuss
from schuss.utils import data

Pair = collections.namedtuple("Pair", "name value")


def plain(batch):
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return type(batch).__name__, list(map(plain, batch))
    return (batch.tolist(), batch.type()) if hasattr(batch, "detach") else batch


def stream(lib, start, stop):
    class Shared(lib.utils.data.IterableDataset):
        step = 1

        def __iter__(self):
            info = lib.utils.data.get_worker_info()
            return iter(range(start + (info.id if info else 0), stop, self.step))

    return Shared()


LOADERS = {
    "sampler": lambda lib, d: d.DataLoader(
        d.TensorDataset(lib.arange(9)), 2, sampler=[4, 4, 0], pin_memory=False
    ),
    "batch sampler": lambda lib, d: d.DataLoader(np.eye(3), batch_sampler=[[2], [0, 1]]),
    "whole batches": lambda lib, d: d.DataLoader(
        d.TensorDataset(lib.arange(9)), None, sampler=d.BatchSampler(d.SequentialSampler(range(9)), 4, True)
    ),
    "single items": lambda lib, d: d.DataLoader([(np.ones(2), 1, {"a": np.int64(2)}, "b")], batch_size=None),
    "named tuples": lambda lib, d: d.DataLoader([Pair(str(k), k / 2) for k in range(3)], 2),
    "joined": lambda lib, d: d.DataLoader(d.Subset(range(9), [8, 1]) + d.ConcatDataset([[5], [], [6, 7]]), 2),
    "stacked": lambda lib, d: d.DataLoader(d.StackDataset(a=range(3), b=d.StackDataset("xyz", [1, 2, 3])), 2),
    "streams": lambda lib, d: d.DataLoader(stream(lib, 0, 3) + stream(lib, 7, 9), 2, drop_last=True),
    "shard": lambda lib, d: d.DataLoader(
        range(7), 2, sampler=d.DistributedSampler(range(7), 3, 2, shuffle=False)
    ),
}


@pytest.mark.parametrize("name", LOADERS)
def test_loaders_agree_with_pytorch(name):
    ours, theirs = (LOADERS[name](lib, lib.utils.data) for lib in (schuss, torch))
    assert plain(list(ours)) == plain(list(theirs)) and ours.batch_size == theirs.batch_size
    assert name == "streams" or len(ours) == len(iter(ours)) == len(theirs)


def test_workers_share_a_stream_in_turn():
    def share(number):
        data.get_worker_info().dataset.step = data.get_worker_info().num_workers

    loader = data.DataLoader(stream(schuss, 0, 9), 2, num_workers=2, worker_init_fn=share)
    assert [batch.tolist() for batch in loader] == [[0, 2], [1, 3], [4, 6], [5, 7], [8]]
    assert data.get_worker_info() is None and loader.dataset.step == 1


def test_seeding_a_worker_does_not_repeat_the_programs_own_draws():
    class Noise:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return random.random(), np.random.rand(), schuss.rand(())

    def seed(number):
        return random.seed(0), np.random.seed(0), schuss.manual_seed(0)

    loader = data.DataLoader(Noise(), num_workers=4, worker_init_fn=seed, persistent_workers=True)
    (first,), (second,) = loader, loader
    assert all(a != b for a, b in zip(first, second, strict=True))


def test_random_samplers_draw_what_they_promise():
    schuss.manual_seed(0)
    longer = list(data.RandomSampler(range(5), num_samples=12))
    assert len(longer) == 12 and sorted(longer[:5]) == sorted(longer[5:10]) == [0, 1, 2, 3, 4]
    assert set(data.RandomSampler(range(5), True, 99)) == {0, 1, 2, 3, 4}
    assert sorted(data.SubsetRandomSampler([9, 3, 7])) == [3, 7, 9]
    counts = np.bincount(list(data.WeightedRandomSampler([1, 0, 3], 10_000)))
    assert counts / 10_000 == pytest.approx([0.25, 0, 0.75], abs=0.015)
    shards = [list(data.DistributedSampler(range(9), 3, rank, seed=1)) for rank in range(3)]
    assert np.sort(shards, None).tolist() == list(range(9)) and shards[0] != [0, 3, 6]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data.DataLoader([1], shuffle=True, sampler=[0]), "one of shuffle"),
        (lambda: data.DataLoader([1], 2, batch_sampler=[[0]]), "without batch_size"),
        (lambda: data.DataLoader(stream(schuss, 0, 1), shuffle=True), "own order"),
        (lambda: list(data.DataLoader([[1], [1, 2]], 2)), "collate_fn"),
        (lambda: setattr(data.DataLoader([1]), "batch_size", 2), "fixed"),
        (lambda: list(data.DataLoader([None])), "NoneType"),
    ],
)
def test_bad_loaders_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
