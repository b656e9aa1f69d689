"""The generator's statistics and its reproducibility."""

import numpy as np
import pytest
import torch
from scipy import stats

import schuss
from schuss.core import random

SIGNIFICANCE = 1e-4


@pytest.fixture(autouse=True)
def seeded():
    with random.using(schuss.Generator(0)):
        yield


@pytest.mark.parametrize("dtype", [schuss.float32, schuss.float64])
@pytest.mark.parametrize(("draw", "law"), [(schuss.rand, "uniform"), (schuss.randn, "norm")])
def test_distributions(draw, law, dtype):
    values = draw(500, 400, dtype=dtype).numpy()
    assert values.dtype == dtype
    assert stats.kstest(values.ravel(), law).pvalue > SIGNIFICANCE


def assert_independent(a, b):
    """In the top and in the bottom four bits."""
    for shift in (0, 28):
        pairs = (a >> shift & 15) * 16 + (b >> shift & 15)
        assert stats.chisquare(np.bincount(pairs, minlength=256)).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("lag", [2**power for power in range(18)])
def test_elements_are_independent(lag):
    words = random.bits(1 << 20).numpy().reshape(-1, 2, lag)
    assert_independent(words[:, 0].ravel(), words[:, 1].ravel())


def test_draws_and_seeds_are_independent():
    assert_independent(random.bits(1 << 18).numpy(), random.bits(1 << 18).numpy())
    assert_independent(*(random.bits(1 << 18, generator=schuss.Generator(seed)).numpy() for seed in (1, 2)))
    assert stats.kstest([schuss.rand(()).item() for _ in range(1000)], "uniform").pvalue > SIGNIFICANCE


def test_discrete_distributions():
    assert stats.chisquare(np.bincount(schuss.randint(-3, 4, (70_000,)).numpy() + 3)).pvalue > SIGNIFICANCE
    assert random.keep_mask(100_000, 0.3).float().mean().item() == pytest.approx(0.3, abs=0.006)
    assert schuss.bernoulli(schuss.tensor([0.0, 1.0]).expand(999, 2)).sum(0).tolist() == [0, 999]
    orders = np.array([schuss.randperm(3).numpy() for _ in range(600)])
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 6 and stats.chisquare(counts).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial(replacement):
    weights = schuss.tensor([1.0, 0.0, 3.0, 0.0]).expand(20_000, 4)
    shares = np.bincount(schuss.multinomial(weights, 1, replacement).numpy()[:, 0], minlength=4) / 20_000
    assert shares[1] == shares[3] == 0
    assert shares[0] == pytest.approx(0.25, abs=0.015)


def test_compiled_draws_are_the_eager_ones():
    def draw():
        return random.bits((3, 30_000)), schuss.rand(5, 7), schuss.randint(10, (9,)), schuss.randperm(6)

    compiled, runs = schuss.compile(draw), []
    for function in (draw, compiled, compiled):
        schuss.manual_seed(7)
        runs.append([[x.tolist() for x in function()] for _ in range(2)])
    assert runs[0] == runs[1] == runs[2]
    assert runs[0][0] != runs[0][1]
    assert compiled.traces == 1


def test_unseeded_generators_differ():
    assert len({schuss.Generator().state.item() for _ in range(5)}) == 5


def test_a_saved_state_repeats_the_draws():
    generator = schuss.Generator(0)
    state, first = generator.get_state(), schuss.rand(4, generator=generator)
    assert first.equal(schuss.rand(4, generator=generator.set_state(state)))


@pytest.mark.parametrize("wrapper", [lambda f: f, schuss.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("draw", "refused"),
    [
        ("lib.multinomial(x, 1)", [np.nan, np.inf, -0.5, 0]),
        ("lib.multinomial(x, 3, True)", [np.nan, np.inf, -0.5, 0]),
        ("lib.bernoulli(x)", [np.nan, -0.5, 1.5]),
        ("x.clone().bernoulli_(x)", [np.nan, -0.5, 1.5]),
        ("lib.normal(0.0, x)", [np.nan, -0.5]),
    ],
)
def test_impossible_distributions_are_refused(draw, refused, wrapper):
    ours = wrapper(lambda x: eval(draw, {"lib": schuss, "x": x}))
    for value in refused:
        rows = [[0.5, 0.5], [value, 0]]
        with pytest.raises(RuntimeError):
            eval(draw, {"lib": torch, "x": torch.tensor(rows)})
        with pytest.raises(IndexError, match=r"NaN|all zero"):
            ours(schuss.tensor(rows))
    assert len(ours(schuss.tensor([[0.5, 0.5], [1, 0]]))) == 2


@pytest.mark.parametrize(
    "draw",
    [
        "lib.normal(lib.zeros(2), -1.0)",
        "lib.zeros(2).normal_(0, -1)",
        "lib.zeros(2).uniform_(1, 0)",
        "lib.randint(300, (2,), dtype=lib.uint8)",
    ],
)
def test_impossible_settings_are_refused(draw):
    for lib, error in ((torch, RuntimeError), (schuss, ValueError)):
        with pytest.raises(error):
            eval(draw, {"lib": lib})


@pytest.mark.parametrize(
    ("fill", "law"),
    [
        (lambda x: x.exponential_(2), stats.expon(scale=0.5)),
        (lambda x: x.log_normal_(0.5, 0.3), stats.lognorm(0.3, scale=np.exp(0.5))),
        (lambda x: x.cauchy_(1, 2), stats.cauchy(1, 2)),
        (lambda x: x.geometric_(0.3), stats.geom(0.3)),
        (lambda x: x.random_(7), stats.randint(0, 7)),
        (lambda x: x.random_(), stats.randint(0, 2**24)),
        (lambda x: schuss.randint_like(x, -3, 4), stats.randint(-3, 4)),
        (
            lambda x: schuss.tensor([schuss.random.current().next_float() for _ in range(len(x))]),
            stats.uniform(),
        ),
    ],
)
def test_the_other_draws_follow_their_laws(fill, law):
    schuss.manual_seed(0)
    values, points = fill(schuss.zeros(10_000)).numpy(), law.ppf(np.linspace(0.02, 0.98, 25))
    np.testing.assert_allclose((values[:, None] <= points).mean(0), law.cdf(points), atol=0.02)


def test_a_generator_knows_its_seed():
    generator = schuss.Generator("cpu")
    seed = generator.seed()
    assert schuss.equal(schuss.rand(3, generator=generator), schuss.rand(3, generator=schuss.Generator(seed)))
    assert generator.manual_seed(5).initial_seed() == 5
