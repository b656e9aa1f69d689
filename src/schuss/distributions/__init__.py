"""Probability distributions with PyTorch's names, as tensor code that compiles."""

from typing import TYPE_CHECKING

from schuss import namespaces
from schuss.distributions import constraints, transforms, utils
from schuss.distributions.categorical import (
    Categorical,
    Multinomial,
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
)
from schuss.distributions.composites import Independent, MixtureSameFamily
from schuss.distributions.continuous import Cauchy, Exponential, Gumbel, Laplace, Normal, Uniform
from schuss.distributions.counts import Bernoulli, Binomial, Geometric, NegativeBinomial, Poisson
from schuss.distributions.distribution import Distribution
from schuss.distributions.gammas import Beta, Chi2, Dirichlet, Gamma, StudentT
from schuss.distributions.kl import kl_divergence, register_kl
from schuss.distributions.multivariate_normal import MultivariateNormal
from schuss.distributions.relaxed import RelaxedBernoulli, RelaxedOneHotCategorical
from schuss.distributions.transformed_distribution import (
    HalfCauchy,
    HalfNormal,
    InverseGamma,
    LogNormal,
    TransformedDistribution,
    Weibull,
)
from schuss.distributions.transforms import (
    AbsTransform,
    AffineTransform,
    ComposeTransform,
    ExpTransform,
    IndependentTransform,
    PowerTransform,
    ReshapeTransform,
    SigmoidTransform,
    SoftmaxTransform,
    SoftplusTransform,
    TanhTransform,
    Transform,
    identity_transform,
)

__all__ = [
    "AbsTransform",
    "AffineTransform",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Chi2",
    "ComposeTransform",
    "Dirichlet",
    "Distribution",
    "ExpTransform",
    "Exponential",
    "Gamma",
    "Geometric",
    "Gumbel",
    "HalfCauchy",
    "HalfNormal",
    "Independent",
    "IndependentTransform",
    "InverseGamma",
    "Laplace",
    "LogNormal",
    "MixtureSameFamily",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "OneHotCategorical",
    "OneHotCategoricalStraightThrough",
    "Poisson",
    "PowerTransform",
    "RelaxedBernoulli",
    "RelaxedOneHotCategorical",
    "ReshapeTransform",
    "SigmoidTransform",
    "SoftmaxTransform",
    "SoftplusTransform",
    "StudentT",
    "TanhTransform",
    "Transform",
    "TransformedDistribution",
    "Uniform",
    "Weibull",
    "constraints",
    "identity_transform",
    "kl_divergence",
    "register_kl",
    "transforms",
    "utils",
]

if not TYPE_CHECKING:
    __getattr__ = namespaces.fallback(__name__)
