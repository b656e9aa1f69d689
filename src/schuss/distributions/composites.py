"""Products and mixtures of the distributions in a batch."""

from schuss import core
from schuss.core import Tensor
from schuss.core.dispatch import common_shape
from schuss.distributions import constraints
from schuss.distributions.categorical import Categorical
from schuss.distributions.distribution import Distribution, Shape
from schuss.distributions.utils import sum_last


class Independent(Distribution):
    """Takes the last batch axes as part of the event, so that `log_prob` sums over them."""

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, reinterpreted_batch_ndims
        batch = base_distribution.batch_shape
        if not 0 <= reinterpreted_batch_ndims <= len(batch):
            raise ValueError(
                f"A batch of shape {batch} has no {reinterpreted_batch_ndims} axes to reinterpret."
            )
        self.has_rsample, kept = base_distribution.has_rsample, len(batch) - reinterpreted_batch_ndims
        super().__init__(batch[:kept], batch[kept:] + base_distribution.event_shape, validate_args)

    @property
    def support(self) -> constraints.Constraint | None:
        parts = self.base_dist.support
        return parts and constraints.independent(parts, self.reinterpreted_batch_ndims)

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return sum_last(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return sum_last(self.base_dist.entropy(), self.reinterpreted_batch_ndims)


class MixtureSameFamily(Distribution):
    """A draw from the component, along the last batch axis, that `mixture_distribution` chooses."""

    def __init__(
        self,
        mixture_distribution: Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(mixture_distribution, Categorical):
            raise ValueError(f"A mixture's weights are a Categorical, not {mixture_distribution!r}.")
        weights, components = mixture_distribution.param_shape, component_distribution.batch_shape
        if components[-1:] != weights[-1:]:
            raise ValueError(
                f"Weights of shape {weights} do not fit components in a batch of shape {components}."
            )
        shape = common_shape(tuple(weights), components)
        self.mixture_distribution = mixture_distribution.expand(shape[:-1])
        self.component_distribution = (
            component_distribution if shape == components else component_distribution.expand(shape)
        )
        self._axis = -1 - len(component_distribution.event_shape)  # of the components, in their draws
        super().__init__(shape[:-1], component_distribution.event_shape, validate_args)

    def _averaged(self, values: Tensor) -> Tensor:
        probs = self.mixture_distribution.probs
        return (values * probs.reshape(*probs.shape, *[1] * len(self._event_shape))).sum(self._axis)

    @property
    def mean(self) -> Tensor:
        return self._averaged(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        offsets = self.component_distribution.mean - self.mean.unsqueeze(self._axis)
        return self._averaged(self.component_distribution.variance + offsets.square())

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        chosen = self.mixture_distribution.sample(sample_shape)
        index = chosen.reshape(*chosen.shape, *[1] * -self._axis).expand(
            (*chosen.shape, 1, *self._event_shape)
        )
        return self.component_distribution.sample(sample_shape).gather(self._axis, index).squeeze(self._axis)

    def log_prob(self, value: Tensor) -> Tensor:
        logs = self.component_distribution.log_prob(core.as_tensor(value).unsqueeze(self._axis))
        return (logs + self.mixture_distribution.logits).logsumexp(-1)

    def cdf(self, value: Tensor) -> Tensor:
        return self._averaged(self.component_distribution.cdf(value.unsqueeze(self._axis)))
