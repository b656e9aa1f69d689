"""Concrete, or Gumbel-softmax, distributions: differentiable draws that become discrete as they cool."""

from __future__ import annotations

import math

from schuss import core
from schuss.core import Tensor
from schuss.core.base import Operand
from schuss.distributions import constraints
from schuss.distributions.categorical import Classes
from schuss.distributions.counts import Trials
from schuss.distributions.distribution import Shape
from schuss.distributions.samplers import open_uniform
from schuss.distributions.utils import clamp_probs, probs_to_logits


class RelaxedBernoulli(Trials):
    support = constraints.unit_interval
    has_rsample = True

    def __init__(
        self,
        temperature: Operand,
        probs: Operand | None = None,
        logits: Operand | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.temperature = core.as_tensor(temperature)
        super().__init__(probs, logits, validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = core.logit(open_uniform(self._extended_shape(sample_shape), self.logits))
        return clamp_probs(((self.logits + noise) / self.temperature).sigmoid())

    def log_prob(self, value: Tensor) -> Tensor:
        value = clamp_probs(self._checked(value))
        noise = (probs_to_logits(value, is_binary=True) * self.temperature - self.logits).abs()
        return self.temperature.log() - noise - 2 * (-noise).exp().log1p() - value.log() - (-value).log1p()


class RelaxedOneHotCategorical(Classes):
    support = constraints.simplex
    has_rsample = True

    def __init__(
        self,
        temperature: Operand,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.temperature = core.as_tensor(temperature)
        super().__init__(probs, logits, validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = -(-open_uniform(self._extended_shape(sample_shape), self.logits).log()).log()
        shares = ((self.logits + noise) / self.temperature).softmax(-1)
        return shares.clamp(min=float(core.finfo(shares.dtype).tiny))

    def log_prob(self, value: Tensor) -> Tensor:
        logs, classes = self._checked(value).log(), self._num_events
        scale = math.lgamma(classes) + (classes - 1) * self.temperature.log()
        return ((self.logits - logs * self.temperature).log_softmax(-1) - logs).sum(-1) + scale
