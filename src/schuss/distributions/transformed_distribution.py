"""Functions of a random variable."""

# ruff: noqa: RUF012  # `arg_constraints` is declared a Mapping

import math
from collections.abc import Sequence
from typing import Any

from schuss import core
from schuss.core import Tensor
from schuss.core.base import Operand
from schuss.distributions import constraints
from schuss.distributions.composites import Independent
from schuss.distributions.continuous import EULER, Cauchy, Exponential, LocationScale, Normal
from schuss.distributions.distribution import Distribution, Shape
from schuss.distributions.gammas import Gamma
from schuss.distributions.transforms import (
    AffineTransform,
    ComposeTransform,
    ExpTransform,
    PowerTransform,
    Transform,
)
from schuss.distributions.utils import broadcast_all, sum_last


class TransformedDistribution(Distribution):
    """`y = f(x)` has `log p(y) = log p(x) - log |det df/dx|`. Several transforms apply in turn."""

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self.transforms = [transforms] if isinstance(transforms, Transform) else list(transforms)
        if not all(isinstance(each, Transform) for each in self.transforms):
            raise ValueError(f"transforms must be a Transform or a list of them, not {transforms!r}.")
        whole, base = ComposeTransform(self.transforms), base_distribution
        if (missing := whole.domain.event_dim - len(base.event_shape)) > 0:
            base = Independent(base, missing)
        shape = whole.forward_shape(base._extended_shape())
        batch = shape[
            : len(shape) - len(base.event_shape) - whole.codomain.event_dim + whole.domain.event_dim
        ]
        self.base_dist: Any = base if batch == base.batch_shape else base.expand(batch)
        self.has_rsample = base.has_rsample
        super().__init__(batch, shape[len(batch) :], validate_args)

    @property
    def support(self) -> Any:
        if not self.transforms:
            return self.base_dist.support
        codomain = self.transforms[-1].codomain
        return constraints.independent(codomain, len(self._event_shape) - codomain.event_dim)

    def _forward(self, x: Tensor) -> Tensor:
        for transform in self.transforms:
            x = transform(x)
        return x

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with core.no_grad():
            return self._forward(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._forward(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Any:
        y, axes, stretches = self._checked(value), len(self._event_shape), []
        for transform in reversed(self.transforms):
            x, further = transform.inv(y), axes - transform.codomain.event_dim
            stretches.append(sum_last(transform.log_abs_det_jacobian(x, y), further))
            y, axes = x, further + transform.domain.event_dim
        return self.base_dist.log_prob(y) - sum(stretches)

    def _oriented(self, share: Tensor) -> Tensor:
        """A falling map swaps the two tails."""
        return core.where(core.gt(ComposeTransform(self.transforms).sign, 0), share, 1 - share)

    def cdf(self, value: Tensor) -> Tensor:
        return self._oriented(self.base_dist.cdf(ComposeTransform(self.transforms).inv(value)))

    def icdf(self, value: Tensor) -> Tensor:
        return self._forward(self.base_dist.icdf(self._oriented(value)))


class LogNormal(TransformedDistribution):
    """`loc` and `scale` are those of the logarithm."""

    base_dist: Normal

    def __init__(self, loc: Operand, scale: Operand, validate_args: bool | None = None) -> None:
        super().__init__(Normal(loc, scale, validate_args), ExpTransform(), validate_args)

    @property
    def loc(self) -> Tensor:
        return self.base_dist.loc

    @property
    def scale(self) -> Tensor:
        return self.base_dist.scale

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.base_dist.variance / 2).exp()

    @property
    def mode(self) -> Tensor:
        return (self.loc - self.base_dist.variance).exp()

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance.expm1() * self.mean.square()

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc


class InverseGamma(TransformedDistribution):
    arg_constraints = Gamma.arg_constraints

    def __init__(self, concentration: Operand, rate: Operand, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = broadcast_all(concentration, rate)
        super().__init__(Gamma(self.concentration, self.rate, False), PowerTransform(-1.0), validate_args)

    @property
    def mean(self) -> Tensor:
        return core.where(self.concentration > 1, self.rate / (self.concentration - 1), math.inf)

    @property
    def mode(self) -> Tensor:
        return self.rate / (self.concentration + 1)

    @property
    def variance(self) -> Tensor:
        alpha = self.concentration
        return core.where(alpha > 2, (self.rate / (alpha - 1)).square() / (alpha - 2), math.inf)

    def entropy(self) -> Tensor:
        alpha = self.concentration
        return alpha + self.rate.log() + core.lgamma(alpha) - (1 + alpha) * core.digamma(alpha)


class Weibull(TransformedDistribution):
    arg_constraints = {"scale": constraints.positive, "concentration": constraints.positive}
    support = constraints.positive

    def __init__(self, scale: Operand, concentration: Operand, validate_args: bool | None = None) -> None:
        self.scale, self.concentration = broadcast_all(scale, concentration)
        transforms = PowerTransform(1 / self.concentration), AffineTransform(0, self.scale)
        super().__init__(Exponential(core.ones_like(self.scale), False), transforms, validate_args)

    def _moment(self, order: int) -> Tensor:
        return self.scale**order * core.lgamma(1 + order / self.concentration).exp()

    @property
    def mean(self) -> Tensor:
        return self._moment(1)

    @property
    def variance(self) -> Tensor:
        return self._moment(2) - self.mean.square()

    def entropy(self) -> Tensor:
        return EULER * (1 - 1 / self.concentration) + (self.scale / self.concentration).log() + 1


class _Folded(Distribution):
    """The absolute value of a symmetric variable."""

    support = constraints.nonnegative
    has_rsample = True
    _family: type[LocationScale]
    _mean: float
    _variance: float

    def __init__(self, scale: Operand, validate_args: bool | None = None) -> None:
        self.base_dist = self._family(0, scale, validate_args)
        super().__init__(self.base_dist.batch_shape, (), validate_args)

    @property
    def scale(self) -> Tensor:
        return self.base_dist.scale

    @property
    def mean(self) -> Tensor:
        return self.scale * self._mean

    @property
    def mode(self) -> Tensor:
        return core.zeros_like(self.scale)

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * self._variance

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape).abs()

    def log_prob(self, value: Tensor) -> Tensor:
        return core.where(self._checked(value) >= 0, self.base_dist.log_prob(value) + math.log(2), -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        return 2 * self.base_dist.cdf(self._checked(value)) - 1

    def icdf(self, value: Tensor) -> Tensor:
        return self.base_dist.icdf((value + 1) / 2)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)


class HalfNormal(_Folded):
    _family, _mean, _variance = Normal, math.sqrt(2 / math.pi), 1 - 2 / math.pi


class HalfCauchy(_Folded):
    _family, _mean, _variance = Cauchy, math.inf, math.inf
