import numpy as np
import pytest
import torch

import schuss
from schuss import nn
from schuss.core.jit import pytree
from schuss.utils import data

X, Y = np.arange(30, dtype=np.float32).reshape(10, 3), np.arange(10)


def datasets(lib):
    class Doubled(lib.utils.data.TensorDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)[0]

    pairs = lib.utils.data.TensorDataset(lib.tensor(X), lib.tensor(Y))
    records = [{"x": x, "rest": (int(y), y / 2, np.float32(y), bool(y))} for x, y in zip(X, Y, strict=True)]
    return [pairs, lib.utils.data.Subset(pairs, [7, -1, 2, 2, 0]), Doubled(lib.tensor(X)), records]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("which", range(4))
def test_batches_agree_with_pytorch(which, drop_last):
    ours, theirs = (
        lib.utils.data.DataLoader(datasets(lib)[which], 4, drop_last=drop_last) for lib in (schuss, torch)
    )
    (got, structure), (expected, their_structure) = pytree.flatten(list(ours)), pytree.flatten(list(theirs))
    assert len(ours) == len(theirs) and structure == their_structure
    for own, other in zip(got, expected, strict=True):
        np.testing.assert_array_equal(own.numpy(), other.numpy(), strict=True)


def test_each_pass_has_a_new_order_that_a_seed_repeats():
    def passes():
        loader = data.DataLoader(Y.tolist(), 3, shuffle=True, collate_fn=list, generator=schuss.Generator(0))
        return [[item for batch in loader for item in batch] for _ in range(2)]

    first, second = passes()
    assert sorted(first) == sorted(second) == Y.tolist() and first != second and passes() == [first, second]


def test_shuffling_can_be_switched_between_passes():
    loader = data.DataLoader(Y.tolist(), len(Y), shuffle=True, collate_fn=list, generator=schuss.Generator(0))
    for shuffle in False, True:
        assert loader.shuffle != shuffle
        loader.shuffle = shuffle
        assert (next(iter(loader)) != Y.tolist()) == shuffle


@pytest.mark.parametrize(("lengths", "counts"), [([7, 3], [7, 3]), ([0.25, 0.25, 0.5], [3, 2, 5])])
def test_a_split_uses_every_item_once(lengths, counts):
    parts = data.random_split(Y.tolist(), lengths)
    assert list(map(len, parts)) == counts and sorted(item for part in parts for item in part) == Y.tolist()


def test_lengths_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="10 items"):
        data.random_split(Y, [7, 2])
    with pytest.raises(ValueError, match=r"\[10, 9\]"):
        data.TensorDataset(X, Y[1:])


def test_a_loader_feeds_fit_and_predict():
    def trained(*examples, **options):
        schuss.manual_seed(0)
        model = nn.Linear(3, 10)
        schuss.fit(model, *examples, loss=nn.CrossEntropyLoss(), epochs=2, progress=False, **options)
        return model

    loader = data.DataLoader(data.TensorDataset(X, Y), 5)
    expected = schuss.predict(trained(X, Y, batch_size=5, shuffle=False), X)
    np.testing.assert_allclose(schuss.predict(trained(loader), loader), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("index", [slice(None), slice(1, 3), [3, 0]])
def test_a_subset_gives_several_rows_as_pytorchs_does(index):
    ours, theirs = (datasets(lib)[1][index] for lib in (schuss, torch))
    assert [each.tolist() for each in ours] == [each.tolist() for each in theirs]
