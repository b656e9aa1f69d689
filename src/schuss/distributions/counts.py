"""Distributions of whole numbers. As in PyTorch, their values are floats."""

# ruff: noqa: RUF012  # `arg_constraints` is declared a Mapping

from __future__ import annotations

from schuss import core
from schuss.core import Tensor, lgamma, xlogy
from schuss.core.base import Operand
from schuss.core.ops.special import xlog1py
from schuss.distributions import constraints, samplers
from schuss.distributions.distribution import Distribution, Shape
from schuss.distributions.utils import lazy_property, logits_to_probs, probs_to_logits
from schuss.nn.functional import logsigmoid


def either(probs: Operand | None, logits: Operand | None) -> dict[str, Operand]:
    """The one that is given, by its name."""
    given = {name: x for name, x in (("probs", probs), ("logits", logits)) if x is not None}
    if len(given) != 1:
        raise ValueError("Pass either `probs` or `logits`, and not both.")
    return given


class Trials(Distribution):
    """Made of trials whose chance of success is given as `probs` or as `logits`."""

    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.real}

    def __init__(
        self, probs: Operand | None = None, logits: Operand | None = None, validate_args: bool | None = None
    ) -> None:
        self._declare(validate_args, **either(probs, logits))

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits, is_binary=True)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs, is_binary=True)

    def _log_sequence(self, successes: Operand, failures: Operand) -> Tensor:
        """The log-probability of so many of each, in one order."""
        logits = self.logits
        return logsigmoid(logits) * successes + logsigmoid(-logits) * failures


class Bernoulli(Trials):
    support = constraints.boolean
    has_enumerate_support = True

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return core.where(self.probs == 0.5, core.nan, (self.probs > 0.5).to(self.probs.dtype))

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return samplers.bernoulli(self._extended_shape(sample_shape), self.probs.detach())

    def log_prob(self, value: Tensor) -> Tensor:
        value = core.mul(self._checked(value), 1.0)  # which may be booleans
        return self._log_sequence(value, 1 - value)

    def entropy(self) -> Tensor:
        return -self._log_sequence(self.probs, 1 - self.probs)

    def _values(self) -> Tensor:
        return core.arange(2).to(self.probs)


class Geometric(Trials):
    """The number of failures before the first success."""

    arg_constraints = {"probs": constraints.interval(0, 1, "(]"), "logits": constraints.real}
    support = constraints.nonnegative_integer

    @property
    def mean(self) -> Tensor:
        return 1 / self.probs - 1

    @property
    def mode(self) -> Tensor:
        return core.zeros_like(self.probs)

    @property
    def variance(self) -> Tensor:
        return self.mean / self.probs

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        probs = self.probs.detach()
        return (
            samplers.open_uniform(self._extended_shape(sample_shape), probs).log() / (-probs).log1p()
        ).floor()

    def log_prob(self, value: Tensor) -> Tensor:
        return xlog1py(self._checked(value), -self.probs) + self.probs.log()

    def entropy(self) -> Tensor:
        return -self._log_sequence(1, self.mean)


class Binomial(Trials):
    arg_constraints = {"total_count": constraints.nonnegative_integer, **Trials.arg_constraints}
    has_enumerate_support = True
    total_count: Tensor

    def __init__(
        self,
        total_count: Operand = 1,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._declare(validate_args, total_count=total_count, **either(probs, logits))

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def mode(self) -> Tensor:
        return ((self.total_count + 1) * self.probs).floor().minimum(self.total_count)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        return samplers.binomial(self.total_count.expand(shape), self.probs.expand(shape))

    def log_prob(self, value: Tensor) -> Tensor:
        n, k = self.total_count, self._checked(value).to(self.total_count.dtype)
        return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1) + self._log_sequence(k, n - k)

    def entropy(self) -> Tensor:
        logs = self.log_prob(self.enumerate_support(expand=False))
        return -(logs.exp() * logs).sum(0)

    def _values(self) -> Tensor:
        if (most := int(self.total_count.max())) != self.total_count.min():
            raise self._lacks("one support, since its total counts differ")
        return core.arange(most + 1).to(self.total_count)


class NegativeBinomial(Trials):
    """The number of successes before `total_count` failures, which need not be a whole number."""

    arg_constraints = {
        "total_count": constraints.nonnegative,
        "probs": constraints.half_open_interval(0, 1),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer
    total_count: Tensor

    def __init__(
        self,
        total_count: Operand,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._declare(validate_args, total_count=total_count, **either(probs, logits))

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return ((self.total_count - 1) * self.logits.exp()).floor().clamp(min=0)

    @property
    def variance(self) -> Tensor:
        return self.mean / (-self.logits).sigmoid()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with core.no_grad():
            log_rate = samplers.log_gamma(self.total_count, self._extended_shape(sample_shape)) + self.logits
            return samplers.poisson(log_rate.exp()).to(self.total_count.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        r, k = self.total_count, self._checked(value).to(self.total_count.dtype)
        orders = core.where(r + k == 0, 0, lgamma(r + k) - lgamma(k + 1) - lgamma(r))
        return orders + self._log_sequence(k, r)


class Poisson(Distribution):
    arg_constraints = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer
    rate: Tensor

    def __init__(self, rate: Operand, validate_args: bool | None = None) -> None:
        self._declare(validate_args, rate=rate)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    @property
    def variance(self) -> Tensor:
        return self.rate

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return samplers.poisson(self.rate.expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        k = self._checked(value).to(self.rate.dtype)
        return xlogy(k, self.rate) - self.rate - lgamma(k + 1)
