"""Random keys and chains of views against PyTorch: what is read, what is written, and what is shared."""

import numpy as np
import pytest
import torch

import schuss

pytestmark = pytest.mark.filterwarnings("ignore:indexing with dtype", "ignore:Using a non-tuple sequence")

ROUNDS = 60


def random_key(rng, shape):
    """A function from a library to a key. Tensors in it come from `lib.tensor`, so they can be traced."""
    parts, lengths = [], list(shape[: rng.integers(1, len(shape) + 1)])
    while lengths:
        length = lengths.pop(0)
        one, some = int(rng.integers(-length, length)), rng.integers(-length, length, rng.choice([1, 2]))
        mask = rng.random(length) < 0.5
        choices = [one, np.array(one), np.int32(one), slice(None), slice(one, None, 2), some.tolist(), some]
        choices += [mask, mask.tolist(), mask.astype(np.uint8)]
        choices += [("tensor", each) for each in (one, one, one, some, some[:, None], mask.astype(np.uint8))]
        parts.append(choices[rng.integers(len(choices))])
        if rng.random() < 0.2:
            parts.append([None, ..., True][rng.integers(3)])
    kind = list if rng.random() < 0.1 else tuple
    return lambda lib: kind(lib.tensor(part[1]) if type(part) is tuple else part for part in parts)


def read_and_write(lib, x, key):
    x, key = x.clone(), key(lib)
    part = x[key]
    before = part.clone()
    part += 100  # reaches `x` if it is a view
    x *= 2  # and this reaches `part`
    x[key] = -x[key]
    return before, part, x


@pytest.mark.parametrize("seed", range(5))
def test_keys(seed, interpreted):
    rng, compared = np.random.default_rng(seed), 0
    for _ in range(ROUNDS):
        array = rng.normal(size=rng.integers(1, 4, rng.integers(1, 5)))
        key = random_key(rng, array.shape)
        try:
            expected = read_and_write(torch, torch.tensor(array), key)
        except (IndexError, RuntimeError):
            continue
        if sum(part is ... for part in key(torch)) > 1:
            continue
        runs = [read_and_write(schuss, schuss.tensor(array), key)]
        try:
            runs.append(schuss.compile(read_and_write)(schuss, schuss.tensor(array), key))
        except schuss.TraceError as error:
            assert "boolean mask" in str(error)
        for run in runs:
            compared += 1
            for ours, theirs in zip(run, expected, strict=True):
                np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), str(key(torch)), strict=True)
    assert compared > ROUNDS // 2


@pytest.mark.parametrize("wrapper", [lambda f: f, schuss.compile], ids=["eager", "compiled"])
def test_a_loop_over_a_tensor_of_indices_writes_through(wrapper):
    def mark(x):
        for i in schuss.arange(2):
            x[i][0] = 1

    run = wrapper(mark)
    for _ in range(2):
        run(x := schuss.zeros(3, 2))
        assert x.tolist() == [[1, 0], [1, 0], [0, 0]]
    assert getattr(run, "traces", 1) == 1


@pytest.mark.parametrize("seed", range(5))
def test_reshape_shares_where_pytorch_does(seed):
    def chain(lib, seed):
        rng, x = np.random.default_rng(seed), lib.zeros(4, 1, 6, 2)
        y, flags = x, []
        for _ in range(3):
            y = y.permute(rng.permutation(y.ndim).tolist()) if rng.random() < 0.4 else y
            y = y[tuple(slice(rng.choice([None, None, 2]), None, rng.choice([1, 1, 2])) for _ in y.shape[:1])]
            y = y[..., : rng.choice([None, None, 1, 2])]
            flags.append(y.is_contiguous())
            first = rng.choice([n for n in range(1, 9) if y.numel() % n == 0])
            y = y.reshape([(first, -1), (-1, 1, first), (-1,)][rng.integers(3)] if y.numel() else y.shape)
        y += 1
        return flags, x.tolist()

    for each in range(seed * ROUNDS, (seed + 1) * ROUNDS):
        assert chain(schuss, each) == chain(torch, each)
