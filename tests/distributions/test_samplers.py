"""Draws against SciPy's distribution functions, and their gradients against its quantiles."""

import os

import numpy as np
import pytest
from scipy import stats

import schuss
from schuss import distributions as D
from schuss import tensor

DRAWS = int(os.environ.get("DRAWS", "20_000"))
UNLIKELY = 1e-4


@pytest.fixture(autouse=True)
def seeded():
    schuss.manual_seed(0)


CONTINUOUS = [
    (D.Normal(1, 2), stats.norm(1, 2)),
    (D.Uniform(-1, 2), stats.uniform(-1, 3)),
    (D.Laplace(1, 2), stats.laplace(1, 2)),
    (D.Cauchy(1, 2), stats.cauchy(1, 2)),
    (D.Gumbel(1, 2), stats.gumbel_r(1, 2)),
    (D.Exponential(4), stats.expon(0, 0.25)),
    (D.Weibull(2, 3), stats.weibull_min(3, 0, 2)),
    (D.HalfNormal(2), stats.halfnorm(0, 2)),
    (D.InverseGamma(3, 2), stats.invgamma(3, 0, 2)),
    *((D.Gamma(tensor(a, schuss.float64), 2), stats.gamma(a, 0, 0.5)) for a in (0.02, 0.7, 1, 4.5, 1e5)),
    *((D.Beta(a, b), stats.beta(a, b)) for a, b in ((0.2, 0.6), (30, 2))),
    *((D.StudentT(df, 1, 2), stats.t(df, 1, 2)) for df in (0.5, 5)),
]
DISCRETE = [
    *((D.Poisson(rate), stats.poisson(rate)) for rate in (0.1, 9.9, 10, 37.5, 1e6)),
    *(
        (D.Binomial(n, p), stats.binom(n, p))
        for n, p in ((5, 0.3), (20, 0.5), (99, 0.9), (300, 0.2), (10**6, 2e-5))
    ),
    (D.Bernoulli(0.2), stats.bernoulli(0.2)),
    (D.Geometric(0.2), stats.geom(0.2, -1)),
    (D.NegativeBinomial(2.5, 0.8), stats.nbinom(2.5, 0.2)),
    (D.Categorical(tensor([1.0, 0, 2, 5])), stats.rv_discrete(values=([0, 2, 3], [1 / 8, 2 / 8, 5 / 8]))),
]


@pytest.mark.parametrize(("ours", "exact"), CONTINUOUS + DISCRETE, ids=lambda d: type(d).__name__)
def test_draws_have_the_distribution(ours, exact):
    """The distribution function makes them uniform, once a count is spread over its jump."""
    draws = ours.sample((DRAWS,)).double().numpy()
    shares = exact.cdf(draws)
    if ours.support.is_discrete:
        shares -= exact.pmf(draws) * np.random.default_rng(0).random(DRAWS)
    assert stats.kstest(shares, "uniform").pvalue > UNLIKELY
    edges = [0, 0.001, 0.01, *np.linspace(0.05, 0.95, 19), 0.99, 0.999, 1]
    assert (
        stats.chisquare(np.histogram(shares.clip(0, 1), edges)[0], np.diff(edges) * DRAWS).pvalue > UNLIKELY
    )


@pytest.mark.parametrize(
    "d",
    [
        D.Dirichlet(tensor([[0.001, 0.002, 0.003], [1, 5, 2]])),
        D.MultivariateNormal(tensor([[1.0, -1], [0, 3]]), tensor([[2, -0.5], [-0.5, 1]])),
        D.Multinomial(6, tensor([[1.0, 2, 3], [5, 1, 0]])),
        D.OneHotCategorical(tensor([[1.0, 2, 3], [5, 1, 0]])),
        D.MixtureSameFamily(
            D.Categorical(tensor([1.0, 3])), D.Independent(D.Normal(tensor([[0.0, 1], [4, -2]]), 1), 1)
        ),
    ],
    ids=lambda d: type(d).__name__,
)
def test_vectors_have_their_moments(d):
    draws = d.sample((DRAWS,)).double()
    assert ((draws.mean(0) - d.mean).abs() <= 4.5 * d.stddev / DRAWS**0.5).all()
    assert draws.var(0).allclose(d.variance.double(), rtol=0.06)


def test_relaxed_draws_round_to_the_discrete_distribution():
    probs = tensor([0.2, 0.8])
    assert D.RelaxedBernoulli(0.5, probs).sample((DRAWS,)).round().mean(0).allclose(probs, atol=0.015)
    assert D.RelaxedOneHotCategorical(0.5, probs).sample((DRAWS,)).round().mean(0).allclose(probs, atol=0.015)


def test_counts_at_the_ends_of_their_parameters():
    assert D.Poisson(0).sample((3,)).tolist() == [0, 0, 0]
    assert D.Binomial(tensor([0, 50, 50]), tensor([0.5, 0, 1])).sample().tolist() == [0, 0, 50]
    assert D.NegativeBinomial(0, 0.5).sample().item() == D.Geometric(1).sample().item() == 0


def test_a_gamma_draw_moves_with_its_quantile():
    alpha = tensor(np.geomspace(0.05, 1e4, 2000), requires_grad=True)
    draws = D.Gamma(alpha, 1).rsample()
    (slopes,) = schuss.autograd.grad(draws.sum(), alpha)
    alpha = alpha.detach().numpy()
    shares = stats.gamma.cdf(draws.detach().numpy(), alpha)
    ahead, behind = (stats.gamma.ppf(shares, alpha * (1 + step)) for step in (1e-6, -1e-6))
    np.testing.assert_allclose(slopes.numpy(), (ahead - behind) / (2e-6 * alpha), rtol=1e-5)


def test_the_gradient_of_beta_draws_is_that_of_their_mean():
    a, b = tensor(0.5, requires_grad=True), tensor(2.0, requires_grad=True)
    beta = D.Beta(a, b)
    estimate, exact = (schuss.autograd.grad(x, (a, b)) for x in (beta.rsample((DRAWS,)).mean(), beta.mean))
    assert schuss.stack(estimate).allclose(schuss.stack(exact), rtol=0.03)


def test_compiled_rejection_gives_the_eager_draws():
    def draw(mean):
        return D.Poisson(mean).sample(), D.Binomial(100, mean / 50).sample()

    results = []
    for function in (draw, schuss.compile(draw)):
        schuss.manual_seed(1)
        results.append([x.tolist() for x in function(schuss.linspace(0, 50, 500, dtype=schuss.float64))])
    assert results[0] == results[1]
