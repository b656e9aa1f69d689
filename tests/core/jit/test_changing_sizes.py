"""How often a function that meets many sizes is traced and compiled, and what its Python code sees."""

import math

import numpy as np
import pytest

import schuss
from schuss import nn
from schuss.compiler.cpu.runtime import loader
from schuss.core.jit import families
from schuss.nn import functional as F


@pytest.fixture
def programs(monkeypatch):
    loaded, load = set(), loader.load
    monkeypatch.setattr(loader, "load", lambda unit, *rest: loaded.add(unit.structure) or load(unit, *rest))
    return loaded


def assert_agrees(function, calls):
    compiled = schuss.compile(function)
    for arguments in calls:
        np.testing.assert_allclose(compiled(*arguments).numpy(), function(*arguments).numpy(), 1e-4, 1e-5)
    return compiled


def rows(lengths):
    return [(schuss.randn(n, 3),) for n in lengths]


@pytest.mark.parametrize(
    "layer",
    [
        nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True),
        nn.LSTM(8, 4, batch_first=True, bidirectional=True),
        nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(8)),
    ],
    ids=["attention", "lstm", "batch norm"],
)
def test_a_layers_gradient_at_many_lengths_takes_two_traces(layer, programs):
    def gradient(x):
        output = layer(x)
        loss = (output[0] if isinstance(output, tuple) else output).sin().mean()
        return schuss.autograd.grad(loss, next(layer.parameters()))[0]

    assert assert_agrees(gradient, [(schuss.randn(3, n, 8),) for n in range(17, 32)]).traces == 2
    assert len(programs) == 2


def test_a_cache_and_a_position_that_grow_in_step_share_a_symbol(programs):
    table = schuss.randn(64, 4)

    def step(cache, position):
        cache = schuss.cat([cache, table[position][None]])
        return F.scaled_dot_product_attention(cache[-1:], cache, cache)

    assert assert_agrees(step, [(table[:n].clone(), n) for n in range(5, 30)]).traces == 2
    assert len(programs) == 2


def test_a_length_that_is_pinned_is_traced_again_but_not_compiled_again(programs):
    compiled = assert_agrees(lambda x: x.view(len(x), -1).sum(0) / math.sqrt(len(x)), rows(range(20, 30)))
    assert (compiled.traces, len(programs)) == (10, 2)


@pytest.mark.parametrize(
    "function", [lambda x, n: x.select(n % 5, 1), lambda x, n: x[0, 0, 0, 0, 0].expand(n, n, n, n)]
)
def test_a_bucket_of_views_stays_small(function, programs):
    assert_agrees(function, [(schuss.randn(3, 3, 3, 3, 3), n) for n in (2, 3, 9)])
    nodes = [node for _, _, _, nodes, *_ in programs for node in nodes]
    shapes = [part[1] for node in nodes for part in node[1:] if "shape" in str(part)]
    assert max(map(math.prod, shapes)) <= 32**4


def test_a_size_that_stays_earns_an_exact_program():
    compiled = assert_agrees(lambda x: x.mean(), rows([5, 6]) + rows([7]) * 100)
    assert compiled.traces == 3


def test_a_python_loop_over_lengths_stops_compiling(programs, monkeypatch):
    monkeypatch.setattr(families, "_MOST_OWN_PROGRAMS", 2)
    with pytest.warns(schuss.SlowCompileWarning, match="scan"):
        assert_agrees(lambda x: sum(x[t] * t for t in range(x.shape[0])), rows(range(2, 12)))
    assert len(programs) == 3


def test_a_cache_that_grows_in_an_attribute_stops_compiling(programs):
    holder = nn.Module()
    holder.cache = schuss.zeros(1)

    @schuss.compile
    def step(x):
        holder.cache = schuss.cat([holder.cache, x])
        return holder.cache.sum()

    with pytest.warns(schuss.SlowCompileWarning, match="as an argument"):
        assert [step(schuss.ones(1)).item() for _ in range(20)] == list(range(1, 21))
    assert len(programs) <= 6


def test_a_cache_of_fixed_size_is_written_at_a_position_that_moves(programs):
    cache, x = schuss.zeros(2, 32), schuss.randn(32, 2)

    @schuss.compile
    def step(row, position):
        cache[:, position] = row
        return cache[:, : position + 1].mean(1)

    means = schuss.stack([step(x[n], n) for n in range(2, 30)])
    np.testing.assert_allclose(means, x[2:30].cumsum(0) / schuss.arange(3, 31)[:, None], atol=1e-6)
    assert (step.traces, len(programs)) == (2, 2)


@pytest.mark.parametrize(
    "number",
    [
        lambda n: 1 if type(n) is int else 2,
        lambda n: 1 if isinstance(n, int) else 2,
        lambda n: {6: 2}.get(n, 1),
        lambda n: len(f"{n * 20}"),
        lambda n: float(np.array([n, 2]).prod()),
        lambda n: n.bit_length() + (n & 1) + (1 << n) + round(n / 4) + divmod(20, n)[1],
    ],
)
def test_python_cannot_tell_a_symbolic_size_from_an_integer(number):
    assert_agrees(lambda x: x.sum() * (number(x.shape[0]) * 1.5), rows(range(3, 8)))


def test_sizes_that_are_stored_are_plain_integers(programs):
    seen = []

    @schuss.compile
    def noting(x):
        seen.append({"shape": x.shape})
        return x.sum()

    for (x,) in rows(range(3, 8)):
        noting(x)
    assert [(type(n), n) for n, _ in (each["shape"] for each in seen)] == [(int, n) for n in range(3, 8)]
    assert len(programs) == 2


def test_an_index_is_checked_against_the_true_length():
    take = schuss.compile(lambda x, index: x[index])
    for (x,) in rows([3, 4, 5]):
        assert take(x, schuss.tensor([-1])).tolist() == x[-1:].tolist()
    with pytest.raises(IndexError, match="Index 5 is out of range for a dimension of length 5"):
        take(x, schuss.tensor([5]))


def test_the_backstop_finds_a_symbolic_trace_unchanged(monkeypatch):
    monkeypatch.setattr("schuss.core.jit.guards.backstop.Backstop.is_due", lambda _: True)
    assert assert_agrees(lambda x: x.flip(0) / x.shape[0], rows(range(3, 9))).traces == 2


def test_lengths_that_change_in_step_share_a_symbol():
    pattern = families.Pattern.of((4, 10, 10, 11, 7, 1), [(4, 9, 9, 10, 3, 0)])
    assert pattern.numbers((21, 5)) == (4, 20, 20, 21, 5, 1)
