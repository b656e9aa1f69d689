"""Distributions of one number that are a formula of one normal or uniform draw."""

# ruff: noqa: RUF012  # `arg_constraints` is declared a Mapping

import math
from typing import ClassVar

from schuss import core
from schuss.core import Tensor
from schuss.core.base import Operand
from schuss.core.ops.special import ndtr, ndtri
from schuss.distributions import constraints
from schuss.distributions.distribution import Distribution, Shape
from schuss.distributions.samplers import normal, open_uniform

LOG_ROOT_TAU = 0.5 * math.log(math.tau)
EULER = 0.5772156649015329


class LocationScale(Distribution):
    """`loc + scale * z`. A subclass describes the standard variable `z`."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real
    has_rsample = True
    loc: Tensor
    scale: Tensor

    _mean: ClassVar[float] = 0
    _variance: ClassVar[float]
    _entropy: ClassVar[float]

    def __init__(self, loc: Operand, scale: Operand, validate_args: bool | None = None) -> None:
        self._declare(validate_args, loc=loc, scale=scale)

    def _log_density(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def _cdf(self, z: Tensor) -> Tensor:
        raise self._lacks("cdf")

    def _quantile(self, share: Tensor) -> Tensor:
        raise self._lacks("icdf")

    def _draw(self, shape: Shape) -> Tensor:
        return self._quantile(open_uniform(shape, self.loc))

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale * self._mean if self._mean else self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * self._variance

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.loc + self.scale * self._draw(self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_density((self._checked(value) - self.loc) / self.scale) - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return self._cdf((self._checked(value) - self.loc) / self.scale)

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * self._quantile(value)

    def entropy(self) -> Tensor:
        return self.scale.log() + self._entropy


class Normal(LocationScale):
    _variance, _entropy = 1, 0.5 + LOG_ROOT_TAU

    @property
    def stddev(self) -> Tensor:
        return self.scale

    def _log_density(self, z: Tensor) -> Tensor:
        return z.square() * -0.5 - LOG_ROOT_TAU

    def _cdf(self, z: Tensor) -> Tensor:
        return ndtr(z)

    def _quantile(self, share: Tensor) -> Tensor:
        return ndtri(share)

    def _draw(self, shape: Shape) -> Tensor:
        return normal(shape, self.loc.detach())


class Laplace(LocationScale):
    _variance, _entropy = 2, 1 + math.log(2)

    def _log_density(self, z: Tensor) -> Tensor:
        return -z.abs() - math.log(2)

    def _cdf(self, z: Tensor) -> Tensor:
        return 0.5 - 0.5 * z.sign() * (-z.abs()).expm1()

    def _quantile(self, share: Tensor) -> Tensor:
        return core.where(share < 0.5, 1, -1) * (2 * core.minimum(share, 1 - share)).log()


class Cauchy(LocationScale):
    _mean, _variance, _entropy = math.nan, math.inf, math.log(4 * math.pi)

    def _log_density(self, z: Tensor) -> Tensor:
        return -z.square().log1p() - math.log(math.pi)

    def _cdf(self, z: Tensor) -> Tensor:
        return core.atan(z) / math.pi + 0.5

    def _quantile(self, share: Tensor) -> Tensor:
        return (math.pi * (share.double() - 0.5)).tan().to(share.dtype)  # float32's π/2 lies past the pole


class Gumbel(LocationScale):
    _mean, _variance, _entropy = EULER, math.pi**2 / 6, 1 + EULER

    def _log_density(self, z: Tensor) -> Tensor:
        return -z - (-z).exp()

    def _cdf(self, z: Tensor) -> Tensor:
        return (-(-z).exp()).exp()

    def _quantile(self, share: Tensor) -> Tensor:
        return -(-share.log()).log()


class Uniform(Distribution):
    """On `[low, high)`."""

    has_rsample = True
    low: Tensor
    high: Tensor

    def __init__(self, low: Operand, high: Operand, validate_args: bool | None = None) -> None:
        self._declare(validate_args, low=low, high=high)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:  # type: ignore[override]
        return {"low": constraints.real, "high": constraints.greater_than(self.low)}

    @property
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low).square() / 12

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(core.rand_like(self.low.expand(self._extended_shape(sample_shape))))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value)
        return ((value >= self.low) & (value < self.high)).to(self.low.dtype).log() - self.entropy()

    def cdf(self, value: Tensor) -> Tensor:
        return ((self._checked(value) - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.low + value * (self.high - self.low)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()


class Exponential(Distribution):
    arg_constraints = {"rate": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True
    rate: Tensor

    def __init__(self, rate: Operand, validate_args: bool | None = None) -> None:
        self._declare(validate_args, rate=rate)

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    @property
    def mode(self) -> Tensor:
        return core.zeros_like(self.rate)

    @property
    def variance(self) -> Tensor:
        return self.rate**-2

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(open_uniform(self._extended_shape(sample_shape), self.rate))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.rate.log() - self.rate * self._checked(value)

    def cdf(self, value: Tensor) -> Tensor:
        return -(-self.rate * self._checked(value)).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return -(-value).log1p() / self.rate

    def entropy(self) -> Tensor:
        return 1 - self.rate.log()
