"""Kullback–Leibler divergences in closed form, found by the types of the two distributions."""

import math
from collections.abc import Callable
from typing import TypeVar

from schuss import core
from schuss.core import Tensor, digamma, lgamma, xlogy
from schuss.core.dispatch import insist
from schuss.core.ops.special import xlog1py
from schuss.distributions.categorical import Categorical, Classes, OneHotCategorical
from schuss.distributions.composites import Independent
from schuss.distributions.continuous import (
    EULER,
    LOG_ROOT_TAU,
    Cauchy,
    Exponential,
    Gumbel,
    Laplace,
    Normal,
    Uniform,
)
from schuss.distributions.counts import Bernoulli, Binomial, Geometric, Poisson, Trials
from schuss.distributions.distribution import Distribution
from schuss.distributions.gammas import Beta, Dirichlet, Gamma, log_beta
from schuss.distributions.multivariate_normal import MultivariateNormal, mahalanobis
from schuss.distributions.transformed_distribution import HalfCauchy, HalfNormal, TransformedDistribution
from schuss.distributions.utils import sum_last

Formula = TypeVar("Formula", bound=Callable[..., Tensor])

_FORMULAS: dict[tuple[type, type], Callable[..., Tensor]] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Formula], Formula]:
    """A decorator that gives `kl_divergence` its formula for these two types and their subclasses."""

    def register(formula: Formula) -> Formula:
        _FORMULAS[type_p, type_q] = formula
        return formula

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `log p(x) - log q(x)` under `p`, for each pair in the batch."""
    for kinds in ((a, b) for a in type(p).__mro__ for b in type(q).__mro__):
        if kinds in _FORMULAS:
            return _FORMULAS[kinds](p, q)
    raise _unknown(p, q)


def _unknown(p: Distribution, q: Distribution) -> NotImplementedError:
    return NotImplementedError(
        f"There is no formula for the divergence of this {type(p).__name__} and this {type(q).__name__}. Add "
        "one with `register_kl`, or average `p.log_prob(x) - q.log_prob(x)` over draws from `p`."
    )


@register_kl(Normal, Normal)
def _normals(p: Normal, q: Normal) -> Tensor:
    ratio = p.scale / q.scale
    return 0.5 * (ratio.square() + ((p.loc - q.loc) / q.scale).square() - 1) - ratio.log()


@register_kl(Beta, Normal)
@register_kl(Exponential, Normal)
@register_kl(Gamma, Normal)
@register_kl(Gumbel, Normal)
@register_kl(Laplace, Normal)
@register_kl(Uniform, Normal)
def _any_and_normal(p: Distribution, q: Normal) -> Tensor:
    return (
        (p.variance + (p.mean - q.loc).square()) / (2 * q.variance)
        + q.scale.log()
        + LOG_ROOT_TAU
        - p.entropy()
    )


@register_kl(Beta, Exponential)
@register_kl(Exponential, Exponential)
@register_kl(Gamma, Exponential)
def _positive_and_exponential(p: Distribution, q: Exponential) -> Tensor:
    return q.rate * p.mean - q.rate.log() - p.entropy()


@register_kl(Beta, Uniform)
@register_kl(Uniform, Uniform)
def _bounded_and_uniform(p: Distribution, q: Uniform) -> Tensor:
    is_covered = (q.low <= p.support.lower_bound) & (q.high >= p.support.upper_bound)
    return core.where(is_covered, q.entropy() - p.entropy(), math.inf)


@register_kl(Laplace, Laplace)
def _laplaces(p: Laplace, q: Laplace) -> Tensor:
    gap, ratio = (p.loc - q.loc).abs(), p.scale / q.scale
    return gap / q.scale + ratio * (-gap / p.scale).exp() - ratio.log() - 1


@register_kl(Normal, Laplace)
def _normal_and_laplace(p: Normal, q: Laplace) -> Tensor:
    z = (p.loc - q.loc) / p.scale
    distance = p.scale * (math.sqrt(2 / math.pi) * (-0.5 * z * z).exp() + z * (z * math.sqrt(0.5)).erf())
    return distance / q.scale + (2 * q.scale).log() - p.entropy()


@register_kl(Cauchy, Cauchy)
def _cauchys(p: Cauchy, q: Cauchy) -> Tensor:
    return (((p.scale - q.scale).square() + (p.loc - q.loc).square()) / (4 * p.scale * q.scale)).log1p()


@register_kl(Gumbel, Gumbel)
def _gumbels(p: Gumbel, q: Gumbel) -> Tensor:
    gap, ratio = (p.loc - q.loc) / q.scale, p.scale / q.scale
    return gap + EULER * (ratio - 1) + (lgamma(ratio + 1) - gap).expm1() - ratio.log()


@register_kl(Gamma, Gamma)
def _gammas(p: Gamma, q: Gamma) -> Tensor:
    a, b, ratio = p.concentration, q.concentration, q.rate / p.rate
    return (a - b) * digamma(a) + lgamma(b) - lgamma(a) - b * ratio.log() + a * (ratio - 1)


@register_kl(Dirichlet, Dirichlet)
def _dirichlets(p: Dirichlet, q: Dirichlet) -> Tensor:
    a, b = p.concentration, q.concentration
    return log_beta(b) - log_beta(a) + ((a - b) * p.expected_logs()).sum(-1)


@register_kl(Beta, Beta)
def _betas(p: Beta, q: Beta) -> Tensor:
    return _dirichlets(p._dirichlet, q._dirichlet)


@register_kl(MultivariateNormal, MultivariateNormal)
def _multivariate_normals(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    if p.event_shape != q.event_shape:
        raise ValueError(f"The events have shapes {p.event_shape} and {q.event_shape}.")
    factor = q._unbroadcasted_scale_tril
    trace = mahalanobis(factor.unsqueeze(-3), p._unbroadcasted_scale_tril.mT).sum(-1)
    return (
        0.5 * (trace + mahalanobis(factor, p.loc - q.loc) - p.loc.shape[-1])
        + q.half_log_det()
        - p.half_log_det()
    )


def _share(p: Tensor, q: Tensor, log_ratio: Tensor) -> Tensor:
    """`p * log(p / q)`, which is 0 where `p` is, and else infinite where `q` is 0."""
    is_plain = (p > 0) & (q > 0)
    return core.where(
        (p > 0) & (q == 0), math.inf, p * core.where(is_plain | p.isnan() | q.isnan(), log_ratio, 0)
    )


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _choices(p: Classes, q: Classes) -> Tensor:
    return _share(p.probs, q.probs, p.logits - q.logits).sum(-1)


@register_kl(Bernoulli, Bernoulli)
def _trials(p: Trials, q: Trials) -> Tensor:
    success = _share(p.probs, q.probs, p._log_sequence(1, 0) - q._log_sequence(1, 0))
    return success + _share(1 - p.probs, 1 - q.probs, p._log_sequence(0, 1) - q._log_sequence(0, 1))


@register_kl(Binomial, Binomial)
def _binomials(p: Binomial, q: Binomial) -> Tensor:
    insist(
        p.total_count >= q.total_count,
        "There is no formula for the divergence from a Binomial of more trials.",
    )
    return core.where(p.total_count > q.total_count, math.inf, p.total_count * _trials(p, q))


@register_kl(Geometric, Geometric)
def _geometrics(p: Geometric, q: Geometric) -> Tensor:
    return -p.entropy() - q.probs.log() - xlog1py(p.mean, -q.probs)


@register_kl(Poisson, Poisson)
def _poissons(p: Poisson, q: Poisson) -> Tensor:
    return xlogy(p.rate, p.rate) - xlogy(p.rate, q.rate) + q.rate - p.rate


@register_kl(Independent, Independent)
def _products(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise _unknown(p, q)
    return sum_last(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(HalfCauchy, HalfCauchy)
@register_kl(HalfNormal, HalfNormal)
def _halves(p: HalfNormal | HalfCauchy, q: HalfNormal | HalfCauchy) -> Tensor:
    return kl_divergence(p.base_dist, q.base_dist)


@register_kl(TransformedDistribution, TransformedDistribution)
def _under_one_map(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.transforms != q.transforms or p.event_shape != q.event_shape:
        raise _unknown(p, q)
    return kl_divergence(p.base_dist, q.base_dist)
