"""The losses of generalised linear models, with their derivatives.

Scores and goals are (..., width, rows). Two classes have a width of one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from schuss.ir.primitives import Array

_MOST_LOG_RATE = 12.0
_LEAST_SHARE = 1e-4


class Derivatives(NamedTuple):
    descent: Array  # the gradient, negated
    curvature: Array


class Gaussian:
    def link(self, means: Array) -> Array:
        return means

    def losses(self, scores: Array, goals: Array) -> Array:
        return np.asarray(np.square(goals - scores) / 2)

    def derivatives(self, scores: Array, goals: Array) -> Derivatives:
        return Derivatives(goals - scores, np.ones_like(scores))


class Bernoulli:
    def link(self, means: Array) -> Array:
        return np.asarray(special.logit(means.clip(_LEAST_SHARE, 1 - _LEAST_SHARE)))

    def losses(self, scores: Array, goals: Array) -> Array:
        return np.asarray(np.maximum(scores, 0) + np.log1p(np.exp(-abs(scores))) - goals * scores)

    def derivatives(self, scores: Array, goals: Array) -> Derivatives:
        chances = (1 + np.tanh(scores / 2)) / 2
        return Derivatives(goals - chances, chances * (1 - chances))


class Multinomial:
    def link(self, means: Array) -> Array:
        return np.asarray(np.log(means.clip(_LEAST_SHARE)))

    def losses(self, scores: Array, goals: Array) -> Array:
        return np.asarray(-goals * special.log_softmax(scores, axis=-2))

    def derivatives(self, scores: Array, goals: Array) -> Derivatives:
        chances = special.softmax(scores, axis=-2)
        return Derivatives(goals - chances, chances * (1 - chances))


@dataclass(frozen=True)
class Tweedie:
    power: float  # 1 is Poisson's

    def link(self, means: Array) -> Array:
        return np.asarray(np.log(means.clip(_LEAST_SHARE)))

    def losses(self, scores: Array, goals: Array) -> Array:
        scores, rise, fall = scores.clip(-_MOST_LOG_RATE, _MOST_LOG_RATE), 2 - self.power, self.power - 1
        pull = np.exp(-fall * scores) / fall if fall else -scores
        return np.asarray(np.exp(rise * scores) / rise + goals * pull)

    def derivatives(self, scores: Array, goals: Array) -> Derivatives:
        means = np.exp(scores.clip(-_MOST_LOG_RATE, _MOST_LOG_RATE))
        slopes = means ** (1 - self.power)
        return Derivatives((goals - means) * slopes, means * slopes)


Family = Gaussian | Bernoulli | Multinomial | Tweedie
