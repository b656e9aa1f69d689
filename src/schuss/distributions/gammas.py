"""The gamma distribution, and those that are made of its draws."""

# ruff: noqa: RUF012  # `arg_constraints` is declared a Mapping

import math

from schuss import core
from schuss.core import Tensor, digamma, lgamma, xlogy
from schuss.core.base import Operand
from schuss.distributions import constraints
from schuss.distributions.continuous import LocationScale
from schuss.distributions.distribution import Distribution, Shape
from schuss.distributions.samplers import log_gamma
from schuss.distributions.utils import broadcast_all


def _inside(draw: Tensor, like: Tensor, below_one: bool = False) -> Tensor:
    """In the parameters' type, and off the ends of the support, where the density may be infinite."""
    limits = core.finfo(like.dtype)
    return draw.to(like.dtype).clamp(float(limits.tiny), 1 - float(limits.eps) / 2 if below_one else None)


def log_beta(concentration: Tensor) -> Tensor:
    """The logarithm of a Dirichlet density's normaliser."""
    return lgamma(concentration).sum(-1) - lgamma(concentration.sum(-1))


class Gamma(Distribution):
    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True
    concentration: Tensor
    rate: Tensor

    def __init__(self, concentration: Operand, rate: Operand, validate_args: bool | None = None) -> None:
        self._declare(validate_args, concentration=concentration, rate=rate)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return ((self.concentration - 1) / self.rate).clamp(min=0)

    @property
    def variance(self) -> Tensor:
        return self.concentration / self.rate.square()

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        standard = log_gamma(self.concentration, self._extended_shape(sample_shape)).exp()
        return _inside(standard / self.rate, self.rate)

    def log_prob(self, value: Tensor) -> Tensor:
        alpha, value = self.concentration, self._checked(value)
        return alpha * self.rate.log() + xlogy(alpha - 1, value) - self.rate * value - lgamma(alpha)

    def entropy(self) -> Tensor:
        alpha = self.concentration
        return alpha - self.rate.log() + lgamma(alpha) + (1 - alpha) * digamma(alpha)


class Chi2(Gamma):
    def __init__(self, df: Operand, validate_args: bool | None = None) -> None:
        super().__init__(core.mul(df, 0.5), 0.5, validate_args)

    @property
    def df(self) -> Tensor:
        return self.concentration * 2


class Dirichlet(Distribution):
    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex
    has_rsample = True

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        (self.concentration,) = broadcast_all(concentration)
        if not self.concentration.ndim:
            raise ValueError("Dirichlet: concentration must have an axis, with an entry for each component.")
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, keepdim=True)

    @property
    def mode(self) -> Tensor:
        excess = (self.concentration - 1).clamp(min=0)
        total = excess.sum(-1, keepdim=True)
        first = core.arange(excess.shape[-1]) == 0
        return core.where((self.concentration < 1).all(-1, keepdim=True), first, excess / total)

    @property
    def variance(self) -> Tensor:
        total = self.concentration.sum(-1, keepdim=True)
        return self.mean * (total - self.concentration) / (total * (total + 1))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        shares = log_gamma(self.concentration, self._extended_shape(sample_shape)).softmax(-1)
        return _inside(shares, self.concentration, below_one=True)

    def log_prob(self, value: Tensor) -> Tensor:
        return xlogy(self.concentration - 1, self._checked(value)).sum(-1) - log_beta(self.concentration)

    def expected_logs(self) -> Tensor:
        """The mean of each component's logarithm."""
        return digamma(self.concentration) - digamma(self.concentration.sum(-1, keepdim=True))

    def entropy(self) -> Tensor:
        return log_beta(self.concentration) - ((self.concentration - 1) * self.expected_logs()).sum(-1)


class Beta(Distribution):
    """The first component of a Dirichlet distribution that has two."""

    arg_constraints = {"concentration1": constraints.positive, "concentration0": constraints.positive}
    support = constraints.unit_interval
    has_rsample = True
    concentration1: Tensor
    concentration0: Tensor

    def __init__(
        self, concentration1: Operand, concentration0: Operand, validate_args: bool | None = None
    ) -> None:
        self._declare(validate_args, concentration1=concentration1, concentration0=concentration0)

    @property
    def _dirichlet(self) -> Dirichlet:
        return Dirichlet(core.stack([self.concentration1, self.concentration0], -1), validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self._dirichlet.mean[..., 0]

    @property
    def mode(self) -> Tensor:
        return self._dirichlet.mode[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._dirichlet.variance[..., 0]

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._dirichlet.rsample(sample_shape)[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value)
        return self._dirichlet.log_prob(core.stack([value, 1 - value], -1))

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()


class StudentT(LocationScale):
    arg_constraints = {"df": constraints.positive, **LocationScale.arg_constraints}
    df: Tensor

    def __init__(
        self, df: Operand, loc: Operand = 0.0, scale: Operand = 1.0, validate_args: bool | None = None
    ) -> None:
        self._declare(validate_args, df=df, loc=loc, scale=scale)

    @property
    def mean(self) -> Tensor:
        return core.where(self.df > 1, self.loc, math.nan)

    @property
    def variance(self) -> Tensor:
        finite = self.scale.square() * self.df / core.where(self.df > 2, self.df - 2, 1)
        return core.where(self.df > 1, core.where(self.df > 2, finite, math.inf), math.nan)

    def _log_normalizer(self) -> Tensor:
        half = self.df.double() / 2  # the two terms cancel for a large df
        return (0.5 * (math.tau * half).log() + lgamma(half) - lgamma(half + 0.5)).to(self.df.dtype)

    def _log_density(self, z: Tensor) -> Tensor:
        return -0.5 * (self.df + 1) * (z.square() / self.df).log1p() - self._log_normalizer()

    def _draw(self, shape: Shape) -> Tensor:
        half = self.df / 2
        spread = (0.5 * (half.log() - log_gamma(half, shape))).exp()
        return (core.randn_like(spread) * spread).to(half.dtype)

    def entropy(self) -> Tensor:
        half = self.df / 2
        return (
            self.scale.log() + (half + 0.5) * (digamma(half + 0.5) - digamma(half)) + self._log_normalizer()
        )
