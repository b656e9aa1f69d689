"""Eager operations and optimiser steps that have become compiled programs, held against NumPy."""

import numpy as np
import pytest

import schuss
from schuss import nn, optim
from schuss.compiler import Program
from schuss.core.jit import warmup
from schuss.nn import functional as F

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def eager_compilation():
    schuss.set_eager_compilation(True)
    schuss.manual_seed(0)
    yield
    schuss.set_eager_compilation(False)


@pytest.fixture
def impatient(monkeypatch):
    """The third call is hot."""
    monkeypatch.setattr(warmup, "_WORTH_COMPILING", 64)
    monkeypatch.setattr(warmup, "_FEWEST_CALLS", 2)


@pytest.fixture
def runs(monkeypatch):
    """The program of each run."""
    programs, kind = [], Program.back_ends["cpu"]()
    run = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda self, *a, **k: programs.append(self) or run(self, *a, **k))
    return programs


def agree(scenario, runs):
    results = []
    for enabled in (False, True):
        schuss.set_eager_compilation(enabled)
        schuss.manual_seed(0)
        results.append([x.detach().clone() for x in scenario()])
        assert bool(runs) == enabled
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=2e-4, atol=2e-5)


def train(model, shape, steps=4, kind=optim.SGD, **options):
    optimizer = kind(model.parameters(), 0.01, **options)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(schuss.randn(shape)), schuss.randint(3, shape[:1])).backward()
        optimizer.step()
    return list(model.state_dict().values())


def convolutional():
    layers = nn.Conv2d(2, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(12, 3))


def test_a_convolutional_network(impatient, runs):
    agree(lambda: train(convolutional(), (5, 2, 4, 4), kind=optim.AdamW), runs)
    assert len(set(runs)) == 2 * 7 + 1 + 2  # six layers and the loss, their gradients, the step, two draws


def test_a_transformer(impatient, runs):
    def model():
        layer = nn.TransformerEncoderLayer(4, 2, 4, activation="gelu", batch_first=True)
        return nn.Sequential(layer, nn.Flatten(), nn.Linear(12, 3))

    agree(lambda: train(model(), (2, 3, 4), momentum=0.9), runs)


def test_higher_derivatives_see_the_same_random_numbers_and_move_no_statistic_twice(impatient, runs):
    def scenario():
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Sigmoid())
        for _ in range(2):
            model(schuss.randn(6, 3, requires_grad=True))
        for _ in range(2):
            x = schuss.randn(6, 3, requires_grad=True)
            (slope,) = schuss.autograd.grad(model(x).square().sum(), x, create_graph=True)
            slope.square().sum().backward()
        return [*model.buffers(), *(weight.grad for weight in model.parameters()), schuss.rand(1)]

    agree(scenario, runs)


def test_only_what_an_eager_gradient_reads_must_stay_unchanged(impatient, runs):
    def scenario():
        weight = schuss.randn(5, 7, requires_grad=True)
        for _ in range(4):
            x = weight * 2
            y = F.layer_norm(x, 7) + x.relu()
            x += y
            (x * weight).sum().backward()
        return [weight.grad]

    agree(scenario, runs)
    x = schuss.randn(5, 7, requires_grad=True) * 2
    (y := x.relu()).add_(1)
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


def test_a_function_that_gives_back_its_argument_still_does(impatient, runs):
    x = schuss.randn(3)
    assert all(F.dropout(x, training=False) is x for _ in range(5))
    assert not runs


def test_an_operation_in_place(impatient, runs):
    def scenario():
        weight = schuss.randn(3, 4, requires_grad=True)
        for step in range(5):
            x = weight * 2
            assert F.leaky_relu(view := x[1:], 0.1, inplace=True) is view
            (slope,) = schuss.autograd.grad(x.square().sum(), weight, create_graph=step == 3)
            (slope * weight).sum().backward()
        return x, weight.grad

    agree(scenario, runs)


def test_a_bad_label_is_still_refused(impatient):
    scores = schuss.randn(2, 5)
    for _ in range(4):
        F.cross_entropy(scores, schuss.tensor([0, 4]))
    with pytest.raises(IndexError, match="5"):
        F.cross_entropy(scores, schuss.tensor([0, 5]))


def test_a_seeded_run_repeats_its_bits_when_the_programs_are_there_already(impatient):
    def run():
        schuss.manual_seed(1)
        return train(convolutional(), (5, 2, 4, 4), kind=optim.AdamW)

    assert all(map(schuss.equal, run(), run()))


def test_a_generator_of_ones_own_and_a_marked_block_stay_on_numpy(impatient, runs):
    for block in schuss.core.random.using(schuss.Generator(1)), warmup.on_numpy():
        with block:
            train(convolutional(), (5, 2, 4, 4))
    assert not runs


def test_a_short_script_compiles_nothing(runs):
    train(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 3)), (32, 16), 100, optim.Adam)
    assert not runs


def test_changing_shapes_stop_compiling(impatient, runs, monkeypatch):
    monkeypatch.setattr(warmup, "_DOUBLING", 2)
    for length in range(1, 30):
        for _ in range(5):
            schuss.zeros(length, 2).sigmoid()
    assert len(set(runs)) == 4  # two after two calls, and two after four


def test_lengths_that_keep_changing_share_a_few_programs(impatient, runs):
    def scenario():
        layer, found = nn.GRU(2, 3), []
        for length in range(17, 32):
            outputs, _ = layer(schuss.randn(length, 2, 2))
            outputs.mean().backward()
            found.append(outputs)
        return found + [weight.grad for weight in layer.parameters()]

    agree(scenario, runs)
    assert len(set(runs)) <= 4


def test_large_operands_are_read_where_they_lie(impatient, runs):
    def scenario():
        x, weight = schuss.randn(70, 140, requires_grad=True), schuss.randn(66, 70, requires_grad=True)
        for _ in range(3):
            for rows in x[:, ::2], x[:, :70].T, x[:, :70].flip(0), x[0, :70].expand(70, 70):
                ((y := rows @ weight.T).T * weight).mean().backward()
        return y, x.grad, weight.grad

    agree(scenario, runs)


def test_a_hot_step_follows_its_rate_and_leaves_the_weights_where_they_are(impatient, runs):
    def scenario():
        weights = [nn.Parameter(schuss.randn(3, 5)) for _ in range(5)]
        optimizer = optim.Adam(weights, 0.1)
        for step in range(8):
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
            for number, weight in enumerate(weights):
                weight.grad = None if (step, number) == (5, 1) else schuss.randn(3, 5)
            optimizer.step()
        assert all(weight.detach().numpy().flags.c_contiguous for weight in weights)
        return weights

    agree(scenario, runs)


def test_a_cast_or_copy_of_a_leaf_serves_every_backward_pass():
    leaf = schuss.ones(3, requires_grad=True)
    weight = leaf.view(3, 1).double().clone()
    for _ in range(3):
        (weight * 2).sum().backward()
    assert leaf.grad.tolist() == [6, 6, 6]


def test_an_lstm_cell_shows_its_whole_gradient(impatient, runs):
    def scenario():
        cell, state, memories = nn.LSTMCell(2, 3), None, []
        for x in schuss.randn(6, 4, 2):
            state = cell(x, state)
            memories.append(state[1])
        return schuss.autograd.grad(state[0].sum(), memories)

    agree(scenario, runs)
