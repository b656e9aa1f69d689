"""Every distribution's formulas and their gradients against PyTorch's, and compiled against eager."""

import contextlib
import os

import numpy as np
import pytest
import torch

import schuss

COMPILED_EVERY = int(os.environ.get("COMPILED_EVERY", "6"))  # 1 compiles them all

# `x` is real, `a` and `b` are positive, `p` lies between 0 and 1, and `L` is a Cholesky factor.
LINES = [
    *(f"{name}(x, a[0])" for name in ("Normal", "Laplace", "Cauchy", "Gumbel", "LogNormal")),
    *(f"{name}(a, b[0])" for name in ("Gamma", "Beta", "InverseGamma", "Weibull")),
    *(f"{name}(a)" for name in ("Exponential", "Chi2", "Dirichlet", "HalfNormal", "HalfCauchy", "Poisson")),
    *(
        f"{start}{given})"
        for start in ("Bernoulli(", "Geometric(", "Binomial(7, ", "Categorical(", "OneHotCategorical(")
        for given in ("p", "logits=x")
    ),
    "Uniform(-a, b)",
    "StudentT(a * 2, x, b)",
    "NegativeBinomial(a, p)",
    "Multinomial(5, logits=x)",
    "RelaxedBernoulli(b[0, 0] + 1, logits=x)",
    "RelaxedOneHotCategorical(b[0, 0], p)",
    "MultivariateNormal(x, scale_tril=L)",
    "MultivariateNormal(x[0], L @ L.mT)",
    "MultivariateNormal(x[:, None], precision_matrix=(L @ L.mT)[0])",
    "Independent(Normal(x, a), 1)",
    "MixtureSameFamily(Categorical(p), Normal(x, a))",
    "MixtureSameFamily(Categorical(p[:, 0]), Independent(Laplace(x, a), 1))",
    "TransformedDistribution(Normal(x, p), [TanhTransform(cache_size=1), AffineTransform(a[0], -2.0)])",
    "TransformedDistribution(Normal(x[0], p[0]), [AffineTransform(a, b, 1), SigmoidTransform()])",
    "TransformedDistribution(Gamma(a, b), ComposeTransform([PowerTransform(p), SoftplusTransform().inv]))",
    "TransformedDistribution(Normal(x, p), [IndependentTransform(ExpTransform(), 2), "
    "ReshapeTransform((2, 3), (6,))])",
]
MIXED_PAIRS = [
    *((f"{p}(a, a + b)", "Normal(x, p)") for p in ("Beta", "Gamma", "Gumbel", "Laplace", "Uniform")),
    ("Normal(x, a)", "Laplace(b, p)"),
    ("Gamma(a, b)", "Exponential(p)"),
    ("Beta(a, b)", "Uniform(-p, 1 + p)"),
    ("Uniform(p, 1 + p)", "Uniform(-a, 2 + b)"),
    ("Categorical(p * (x > x.amin(1, True)))", "Categorical(a)"),
    ("MultivariateNormal(x, scale_tril=L)", "MultivariateNormal(a[0], (L @ L.mT)[1])"),
]
# Formulas that PyTorch has, and schuss does not.
LACKING = {"Gamma": "cdf", "Chi2": "cdf", "Uniform": "mode", "Weibull": "mode"}


def arrays(seed, dtype=np.float64):
    rng = np.random.default_rng(seed)
    x, a, b, p = rng.normal(size=(2, 3)), *rng.uniform(0.3, 3, (2, 2, 3)), rng.uniform(0.1, 0.9, (2, 3))
    factor = np.tril(rng.uniform(0.3, 1, (2, 3, 3))) + np.eye(3)
    return [each.astype(dtype) for each in (x, a, b, p, factor)]


def built(lib, line, leaves):
    x, a, b, p, factor = leaves
    return eval(line, {**vars(lib.distributions), "x": x, "a": a, "b": b, "p": p, "L": factor.tril()})


def with_gradients(lib, value, leaves):
    if not value.requires_grad or not value.isfinite().all():
        return [value]
    gradients = lib.autograd.grad(value.sin().sum(), leaves, retain_graph=True, allow_unused=True)
    return [value, *(lib.zeros_like(x) if g is None else g for x, g in zip(leaves, gradients, strict=True))]


def agree(ours, theirs, tolerance=1e-7):
    for own, other in zip(ours, theirs, strict=True):
        assert own.shape == other.shape
        np.testing.assert_allclose(own.detach().numpy(), other.detach().numpy(), tolerance, tolerance)


def facts(lib, line, value):
    """All that the library can say of the distribution, by name."""
    leaves = [lib.tensor(each, requires_grad=True) for each in arrays(0)]
    d, value = built(lib, line, leaves), lib.tensor(value)
    wider = d.expand((4, *d.batch_shape))
    questions = {name: lambda name=name: getattr(d, name) for name in ("mean", "variance", "stddev", "mode")}
    questions |= {
        "entropy": d.entropy,
        "support": d.enumerate_support,
        "log_prob": lambda: d.log_prob(value),
        "wider": lambda: wider.log_prob(value[0]) + wider.sample().numel(),
        "cdf": lambda: d.cdf(value).detach(),
        "icdf": lambda: d.icdf(lib.full_like(value, 0.3)),
        "kl": lambda: lib.distributions.kl_divergence(d, built(lib, line, map(lib.tensor, arrays(1)))),
    }
    answers = {}
    for name, ask in questions.items():
        with contextlib.suppress(NotImplementedError):
            answers[name] = with_gradients(lib, ask(), leaves)
    draw = d.sample((5, 1))
    return answers, (d.batch_shape, d.event_shape, d.has_rsample, draw.shape, draw.numpy().dtype)


@pytest.mark.parametrize("line", LINES)
def test_a_distribution_agrees_with_pytorchs(line):
    torch.manual_seed(0)
    value = built(torch, line, map(torch.tensor, arrays(0))).sample((4,)).numpy()
    (ours, own_shapes), (theirs, other_shapes) = (facts(lib, line, value) for lib in (schuss, torch))
    assert own_shapes == other_shapes
    for name in theirs.keys() - {name for kind, name in LACKING.items() if kind in line}:
        agree(ours[name], theirs[name])


@pytest.mark.parametrize(("p", "q"), MIXED_PAIRS)
def test_a_divergence_agrees_with_pytorchs(p, q):
    def divergence(lib):
        leaves = [lib.tensor(each, requires_grad=True) for each in arrays(0)]
        value = lib.distributions.kl_divergence(built(lib, p, leaves), built(lib, q, leaves))
        return with_gradients(lib, value, leaves)

    agree(divergence(schuss), divergence(torch))


@pytest.mark.parametrize("line", LINES[::COMPILED_EVERY])
def test_compiled_code_draws_and_scores_as_eager_code_does(line):
    def score(*given):
        leaves = [x.detach().requires_grad_() for x in given]
        d = built(schuss, line, leaves)
        draws = d.rsample((4,)) if d.has_rsample else d.sample((4,))
        logs = d.log_prob(draws)
        return (
            draws,
            logs,
            *(g for g in schuss.autograd.grad(logs.sum(), leaves, allow_unused=True) if g is not None),
        )

    def two_calls(function):
        schuss.manual_seed(0)
        return [x for seed in (0, 1) for x in function(*map(schuss.tensor, arrays(seed, np.float32)))]

    agree(two_calls(schuss.compile(score)), two_calls(score), 2e-3)


@pytest.mark.parametrize(
    "line",
    [
        "Normal(x, -a)",
        "Normal(x * float('nan'), a)",
        "Uniform(a, -a)",
        "Bernoulli()",
        "Bernoulli(a)",
        "Categorical(x)",
        "Categorical(p, x)",
        "Categorical(p).log_prob(a.long()[:, 0] + 3)",
        "Poisson(a).log_prob(b)",
        "Dirichlet(a).log_prob(b)",
        "Dirichlet(a).log_prob(a[:, :2].softmax(1))",
        "MultivariateNormal(x, L)",
        "MultivariateNormal(x, -L @ L.mT)",
        "Independent(Normal(x, a), 3)",
    ],
)
@pytest.mark.parametrize("lib", [schuss, torch])
def test_what_pytorch_refuses_is_refused(lib, line):
    with pytest.raises(ValueError, match=r"\w"):
        built(lib, line, map(lib.tensor, arrays(0)))


def test_compiled_code_checks_parameters_unless_told_not_to():
    entropy = schuss.compile(lambda scale, check: schuss.distributions.Normal(0, scale, check).entropy())
    assert entropy(-schuss.ones(1), False).isnan()
    with pytest.raises(IndexError, match=r"Normal: scale must hold numbers in \(0"):
        entropy(-schuss.ones(1), True)


def test_a_distribution_made_outside_follows_its_parameters_in_compiled_code():
    logits = schuss.zeros(2)
    coin = schuss.distributions.Bernoulli(logits=logits)
    mean = schuss.compile(lambda: coin.probs * 1)
    assert mean().tolist() == [0.5, 0.5]
    logits += np.inf
    assert mean().tolist() == [1, 1] and mean.traces == 1


def test_a_registered_divergence_serves_a_subclass():
    class Point(schuss.distributions.Normal):
        pass

    p, q = Point(0.0, 1.0), schuss.distributions.Cauchy(0.0, 1.0)
    with pytest.raises(NotImplementedError, match="register_kl"):
        schuss.distributions.kl_divergence(p, q)
    schuss.distributions.register_kl(Point, schuss.distributions.Distribution)(
        lambda p, q: -q.log_prob(p.loc)
    )
    assert schuss.distributions.kl_divergence(p, q).item() == pytest.approx(np.log(np.pi))


def test_subclasses_of_the_kinds_that_agents_use_agree_with_pytorchs():
    def results(lib):
        D = lib.distributions

        class Squash(D.Transform):
            domain, codomain, bijective = D.constraints.real, D.constraints.interval(-1, 1), True

            def _call(self, x):
                return x.tanh()

            def log_abs_det_jacobian(self, x, y):
                return -2 * x.cosh().log()

        class Choice(D.OneHotCategorical):
            def scores(self):
                return super().probs + super().logits

        x, squash = lib.tensor([-30.0, 0.5, 30.0]), Squash(cache_size=1)
        policy = D.TransformedDistribution(D.Normal(x, 1), squash)
        return policy.log_prob(squash(x)), Choice(logits=x).scores()

    agree(results(schuss), results(torch), 1e-5)


def test_a_compiled_model_returns_a_distribution():
    D = schuss.distributions

    class Encoder(schuss.nn.Linear):
        def forward(self, x):
            return D.Independent(D.Normal(super().forward(x), 2), 1)

    model = Encoder(3, 2)
    encode = schuss.compile(model)
    for x in schuss.randn(5, 4, 3):
        losses = [f(x).log_prob(x[:, :2]).sum() for f in (encode, model)]
        agree(*([loss, *schuss.autograd.grad(loss, model.weight)] for loss in losses), 1e-5)
    assert encode.traces <= 2
