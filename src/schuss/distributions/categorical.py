"""Choices among the classes along the last axis of `probs` or `logits`, which need not be normalised."""

# ruff: noqa: RUF012  # `arg_constraints` is declared a Mapping

import math

from schuss import core
from schuss.core import Tensor, lgamma
from schuss.core.base import Size
from schuss.core.jit.warmup import accelerated
from schuss.distributions import constraints
from schuss.distributions.counts import Binomial, either
from schuss.distributions.distribution import Distribution, Shape
from schuss.distributions.utils import broadcast_all, lazy_property, logits_to_probs, probs_to_logits
from schuss.nn.functional import one_hot


@accelerated
def _choices(probs: Tensor, sample_shape: Shape) -> Tensor:
    chosen = core.multinomial(probs, math.prod(sample_shape), replacement=True)
    return chosen.movedim(-1, 0).reshape((*sample_shape, *probs.shape[:-1]))


@accelerated
def _of_class(logits: Tensor, classes: Tensor) -> Tensor:
    index, logits = core.broadcast_tensors(classes.long().unsqueeze(-1), logits)
    return logits.gather(-1, index[..., :1]).squeeze(-1)


class Classes(Distribution):
    """Has both `probs` and `logits`, normalised."""

    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    _is_vector = True  # whether a value has an entry for each class

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        ((name, given),) = either(probs, logits).items()
        (weights,) = broadcast_all(given)
        if not weights.ndim:
            raise ValueError(
                f"{type(self).__name__}: {name} must have an axis, with an entry for each class."
            )
        setattr(
            self, name, weights.log_softmax(-1) if probs is None else weights / weights.sum(-1, keepdim=True)
        )
        self._num_events = weights.shape[-1]
        super().__init__(weights.shape[:-1], weights.shape[-1:] if self._is_vector else (), validate_args)

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs)

    @property
    def param_shape(self) -> Shape:
        return Size((*self._batch_shape, self._num_events))

    def _entropy_of_choice(self) -> Tensor:
        logits = self.logits
        return -(logits.clamp(min=float(core.finfo(logits.dtype).min)) * self.probs).sum(-1)


class Categorical(Classes):
    """A value is the index of a class."""

    has_enumerate_support = True
    _is_vector = False

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self._num_events - 1)

    @property
    def mean(self) -> Tensor:
        return self.probs.new_full(self._batch_shape, math.nan)  # classes have no order

    @property
    def variance(self) -> Tensor:
        return self.mean

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return _choices(self.probs.detach(), sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return _of_class(self.logits, self._checked(value))

    def entropy(self) -> Tensor:
        return self._entropy_of_choice()

    def _values(self) -> Tensor:
        return core.arange(self._num_events, device=self.probs.device)


class OneHotCategorical(Classes):
    support = constraints.one_hot
    has_enumerate_support = True

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return one_hot(self.probs.argmax(-1), self._num_events).to(self.probs)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return one_hot(_choices(self.probs.detach(), sample_shape), self._num_events).to(self.probs)

    def log_prob(self, value: Tensor) -> Tensor:
        return _of_class(self.logits, self._checked(value).argmax(-1))

    def entropy(self) -> Tensor:
        return self._entropy_of_choice()

    def _values(self) -> Tensor:
        return core.eye(self._num_events).to(self.probs)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """`rsample` is a one-hot draw with the gradient of `probs`."""

    has_rsample = True

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())


class Multinomial(Classes):
    """How often each class is chosen in `total_count` draws."""

    def __init__(
        self,
        total_count: int = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(total_count, int) or total_count < 0:
            raise ValueError(f"Multinomial: total_count must be one whole number, not {total_count!r}.")
        self.total_count = total_count
        super().__init__(probs, logits, validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.multinomial(self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.probs * self.total_count

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        counts = self.probs.new_zeros(self._extended_shape(sample_shape))
        return counts.scatter_add(
            -1, _choices(self.probs.detach(), (self.total_count, *sample_shape)).movedim(0, -1), 1
        )

    def log_prob(self, value: Tensor) -> Tensor:
        counts = self._checked(value).to(self.logits.dtype)
        logs = core.where((counts == 0) & self.logits.isinf(), 0, self.logits)
        return lgamma(counts.sum(-1) + 1) + (counts * logs - lgamma(counts + 1)).sum(-1)

    def entropy(self) -> Tensor:
        n, marginals = self.total_count, Binomial(self.total_count, self.probs, validate_args=False)
        counts = core.arange(n + 1).to(self.probs).reshape(-1, *[1] * self.probs.ndim)
        log_factorials = (marginals.log_prob(counts).exp() * lgamma(counts + 1)).sum((0, -1))
        return n * self._entropy_of_choice() - math.lgamma(n + 1) + log_factorials
