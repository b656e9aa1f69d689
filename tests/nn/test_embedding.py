"""Embeddings, and the optimisers that train them row by row, against PyTorch."""

import pickle

import numpy as np
import pytest
import torch

import schuss
from schuss import nn, optim

RNG = np.random.default_rng(0)
ROWS, WIDTH = 3000, 6
TABLE = RNG.standard_normal((ROWS, WIDTH))
BATCHES = RNG.choice([0, 1, 2, 5, 77, 1500, ROWS - 1], (4, 3, 4))
OFFSETS = np.array([0, 2, 2, 9])

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


def trained(lib, layer, make, call, compiled=False):
    optimizer = make(lib.optim, layer.parameters())

    def step(batch):
        optimizer.zero_grad()
        output = call(layer, batch)
        output.sin().sum().backward()
        optimizer.step()
        return output

    step = schuss.compile(step) if compiled else step
    return [step(lib.tensor(batch)).detach().numpy() for batch in BATCHES] + [layer.weight.detach().numpy()]


def check(kind, options, make, call, compiled, theirs={}):  # noqa: B006
    ours = getattr(nn, kind).from_pretrained(schuss.tensor(TABLE), False, **options)
    peer = getattr(torch.nn, kind).from_pretrained(torch.tensor(TABLE), False, **options | theirs)
    pairs = zip(trained(schuss, ours, make, call, compiled), trained(torch, peer, make, call), strict=True)
    for a, b in pairs:
        np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-9)


def sgd(optim, weights):
    return optim.SGD(weights, 0.1)


def twice(layer, batch):
    """The second look-up gives some of its rows a gradient of exactly zero."""
    return layer(batch) * layer(batch.flip(0) % 9) * (batch > 1)[..., None]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"padding_idx": 5},
        {"max_norm": 2.0},
        {"max_norm": 4.0, "norm_type": 1.0},
        {"scale_grad_by_freq": True},
    ],
)
def test_the_options_of_embedding(options, compiled):
    check("Embedding", options, sgd, lambda layer, batch: layer(batch), compiled)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda optim, weights: optim.SGD(weights, 0.1, maximize=True),
        lambda optim, weights: optim.SGD(weights, 0.1, momentum=0.9),
        lambda optim, weights: optim.Adagrad(weights, 0.1, lr_decay=0.1, initial_accumulator_value=0.2),
        lambda optim, weights: optim.Adam(weights, 0.1),
    ],
)
def test_a_sparse_gradient_changes_no_optimisers_meaning(make, sparse, compiled):
    check("Embedding", {"sparse": sparse, "padding_idx": 2}, make, twice, compiled, {"sparse": False})


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("padding_idx", [None, 2])
def test_sparse_adam_moves_the_rows_that_were_looked_up(padding_idx, compiled):
    options = {"sparse": True, "padding_idx": padding_idx}
    check("Embedding", options, lambda optim, weights: optim.SparseAdam(list(weights), 0.1), twice, compiled)


@pytest.mark.parametrize("compiled", [False, True])
def test_sparse_adam_takes_a_dense_gradients_rows_that_are_not_zero(compiled):
    def make(optim, weights):
        return optim.SparseAdam(list(weights), 0.1)

    check("Embedding", {}, make, lambda layer, batch: layer(batch), compiled, {"sparse": True})


def flat(layer, batch):
    return layer(batch.flatten(), batch.new_tensor(OFFSETS))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("options", "call"),
    [
        *(({"mode": mode, "padding_idx": 1}, flat) for mode in ("sum", "mean", "max")),
        *(({"mode": mode, "padding_idx": 1}, lambda layer, batch: layer(batch)) for mode in ("mean", "max")),
        ({"include_last_offset": True}, lambda layer, x: layer(x.flatten(), x.new_tensor([0, 5, 12]))),
        ({"mode": "sum", "sparse": True}, lambda layer, x: layer(x, per_sample_weights=x.double().cos())),
    ],
)
def test_embedding_bag(options, call, compiled):
    check("EmbeddingBag", options, sgd, call, compiled)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 5]])
def test_bad_offsets_are_refused(offsets):
    with pytest.raises(IndexError, match="offsets"):
        nn.EmbeddingBag(4, 2)(schuss.arange(4), schuss.tensor(offsets))


@pytest.mark.parametrize("make", [optim.SGD, optim.Adagrad, optim.SparseAdam])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_eager_step_never_makes_the_dense_gradient(make, set_to_none):
    layer = nn.Embedding(ROWS, WIDTH, sparse=True)
    optimizer = make(layer.parameters(), 0.1)
    for batch in map(schuss.tensor, BATCHES):
        optimizer.zero_grad(set_to_none)
        for _ in range(2):
            twice(layer, batch).sum().backward()
        optimizer.step()
        assert layer.weight.grad._nnz() == 4 * batch.numel()
        assert "array" not in vars(layer.weight.grad.storage)


def test_a_pickle_from_before_the_options_still_works():
    layer = nn.Embedding(4, 2)
    for name in ("max_norm", "norm_type", "scale_grad_by_freq", "sparse"):
        delattr(layer, name)
    old = pickle.dumps(layer, 0).replace(b"schuss.nn.embedding", b"schuss.nn.linear")
    assert pickle.loads(old)(schuss.tensor([3])).equal(layer.weight[3:])


@pytest.mark.parametrize("mode", ["mean", "max"])
def test_bags_of_changing_lengths_share_a_few_programs(mode):
    def train(wrap):
        layer = nn.EmbeddingBag.from_pretrained(schuss.tensor(TABLE), False, mode=mode, sparse=True)
        optimizer = optim.SparseAdam(layer.parameters(), 0.1)

        @wrap
        def step(words):
            optimizer.zero_grad()
            layer(words, schuss.tensor(OFFSETS)).sin().sum().backward()
            optimizer.step()

        for length in range(33, 48):
            step(schuss.arange(length) * length % 97 + 1)
        return layer.weight.numpy(), getattr(step, "traces", 0)

    (ours, traces), (eager, _) = train(schuss.compile), train(lambda step: step)
    np.testing.assert_allclose(ours, eager, atol=1e-9)
    assert traces < 6


def test_sparse_gradients_map_over_a_batch():
    def gradients(sparse):
        gradient = schuss.grad(
            lambda table, ids: nn.functional.embedding(ids, table, sparse=sparse).sin().sum()
        )
        return schuss.vmap(gradient, (None, 0))(schuss.tensor(TABLE), schuss.tensor(BATCHES)).numpy()

    np.testing.assert_allclose(gradients(True), gradients(False), strict=True)
