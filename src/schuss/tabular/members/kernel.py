"""A Gaussian process: a linear kernel plus Matérn's 3/2, with a length scale for each input.

It is approximated at random inducing points. They are not rows, since a model's file must hold none.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from schuss.core import Tensor
from schuss.ir.primitives import Array
from schuss.tabular.members.linear import Linear
from schuss.tabular.members.member import Fitted, Sample
from schuss.tabular.members.terms import Scale, Terms

_POINTS, _MOST_ROWS = 256, 6000
_STEPS, _BATCH_ROWS, _RATE = 24, 192, 0.25  # of the ascent of the marginal likelihood
_PRIOR = 1.0  # the precision of each logarithmic length scale about the common one
_LEAST_NOISE = 1e-5


class Kernel(Linear):
    inverse_lengths: Tensor  # of each term
    points: Tensor  # (terms, points), over the lengths
    heights: Tensor  # (points, width)

    def respond(self, entries: Tensor) -> Tensor:
        scaled = entries * self.inverse_lengths
        squares = (
            scaled.square().sum(1, keepdim=True) + self.points.square().sum(0) - 2 * scaled @ self.points
        )
        distances = squares.clamp(min=1e-20).sqrt()
        return super().respond(entries) + ((1 + distances) * (-distances).exp()) @ self.heights


class _Settings(NamedTuple):
    """The kernel's hyperparameters."""

    inverse_lengths: Array
    curved: float  # these three are variances
    straight: float
    noise: float

    @classmethod
    def at(cls, logarithms: Array, sources: Array, spread: float) -> "_Settings":
        """There is one for each input, then one for all the inputs, and one for each variance."""
        common, curved, straight, noise = np.exp(logarithms[-4:])
        lengths = np.exp(logarithms[sources]) * common / np.sqrt(spread)
        return cls(lengths, curved, straight / spread, noise + _LEAST_NOISE)


def gaussian_process(sample: Sample, random: np.random.Generator) -> Fitted:
    """Classes are fitted by least squares too. The last fit takes the mean of the folds' hyperparameters."""
    terms, matrix = Terms.of(sample, Scale.SQUASHED)
    sources, spread = terms.sources.numpy(), matrix.var(axis=0).sum() + 1e-9
    means = sample.means[-1]
    deviation = np.sqrt(np.average(np.square(sample.goals - means).mean(axis=0), weights=sample.shares[-1]))
    goals = ((sample.goals - means) / (deviation or 1)).T
    # Equal rows with equal goals would pass for proof that there is no noise.
    firsts = np.unique(sample.x @ random.normal(size=sample.x.shape[1]), return_index=True)[1]
    found, scores = [], np.empty((len(sample.held_rows), len(means)))
    for fold, shares in enumerate(sample.shares):
        rows = random.permutation(np.flatnonzero(shares))[:_MOST_ROWS]
        if fold < len(sample.shares) - 1:
            own = np.intersect1d(rows, firsts)
            own = own if len(own) > 8 else rows
            found.append(_likeliest(matrix[own], goals[own], sources, spread, sample, random))
        settings = _Settings.at(found[fold] if fold < len(found) else np.mean(found, axis=0), sources, spread)
        points, heights, slopes = _posterior(matrix[rows], goals[rows], shares[rows], settings, random)
        held = matrix[sample.held_rows[sample.held_folds == fold]]
        curves = _matern(held * settings.inverse_lengths, points)[0] @ heights
        scores[sample.held_folds == fold] = curves + held @ slopes
    member = Kernel(
        **terms.arrays,
        slopes=slopes * deviation,
        intercepts=means[:, 0],
        inverse_lengths=settings.inverse_lengths,
        points=points.T,
        heights=heights * deviation,
    )
    return Fitted(member, scores.T * deviation + means)


def _matern(left: Array, right: Array) -> tuple[Array, Array]:
    """With its slope by half the squared distance, negated."""
    distances = left @ right.T
    distances *= -2
    distances += np.square(left).sum(axis=1, keepdims=True)
    distances += np.square(right).sum(axis=1)
    np.sqrt(np.maximum(distances, 0, out=distances), out=distances)
    decays = np.exp(-distances)
    return (1 + distances) * decays, decays


def _likeliest(
    matrix: Array, goals: Array, sources: Array, spread: float, sample: Sample, random: np.random.Generator
) -> Array:
    """The logarithms of the settings, by Adam on the exact marginal likelihood of small batches."""
    inputs, steps = sample.x.shape[1], max(2, round(_STEPS * min(1, sample.effort)))
    logarithms = np.append(np.zeros(inputs), [0.2, -0.5, -1.5, -1.5])
    rates = _RATE * np.append(np.ones(inputs + 1), [2, 2, 2])
    momentum = squares = np.zeros_like(logarithms)
    for step in range(1, steps + 1):
        rows = random.permutation(len(matrix))[:_BATCH_ROWS]
        by_term, by_variance = _ascent(matrix[rows], goals[rows], _Settings.at(logarithms, sources, spread))
        prior = _PRIOR * logarithms[:inputs] * len(rows) / len(matrix)
        gradient = np.r_[np.bincount(sources, by_term, inputs) - prior, by_term.sum(), by_variance]
        momentum, squares = 0.7 * momentum + 0.3 * gradient, 0.9 * squares + 0.1 * gradient**2
        sizes = squares / (1 - 0.9**step)
        sizes[:inputs] = (sizes[:inputs] + sizes[:inputs].mean()) / 2  # weak evidence moves a length less
        fade = min(1, 2 * (1 - (step - 1) / steps))
        logarithms += rates * fade * momentum / (1 - 0.7**step) / (np.sqrt(sizes) + 1e-9)
        if sample.is_late:
            break
    return logarithms


def _ascent(matrix: Array, goals: Array, settings: _Settings) -> tuple[Array, Array]:
    """The log likelihood's gradient by the logarithms of the inverse lengths, and of the variances."""
    scaled, products = matrix * settings.inverse_lengths, matrix @ matrix.T
    kernel, decays = _matern(scaled, scaled)
    covariance = settings.curved * kernel + settings.straight * products + settings.noise * np.eye(len(goals))
    whitener = _whitener(covariance)
    precision = whitener @ whitener.T
    pulls = precision @ goals
    by_entry = (pulls @ pulls.T / goals.shape[1] - precision) / 2
    by_pair = by_entry * decays * settings.curved
    by_term = 2 * ((scaled * (by_pair @ scaled)).sum(axis=0) - by_pair.sum(axis=1) @ np.square(scaled))
    by_variance = np.vdot(by_entry, kernel), np.vdot(by_entry, products), np.trace(by_entry)
    return by_term, np.multiply(by_variance, settings[1:])


def _posterior(
    matrix: Array, goals: Array, weights: Array, settings: _Settings, random: np.random.Generator
) -> tuple[Array, Array, Array]:
    """The inducing points, their heights, and the terms' slopes."""
    scaled = matrix * settings.inverse_lengths
    some = scaled[: 4 * _POINTS]
    points = random.normal(size=(_POINTS, len(some))) @ some / np.sqrt(len(some))  # with the rows' covariance
    whitener = _whitener(_matern(points, points)[0] + 1e-8 * np.eye(_POINTS))
    curves = _matern(scaled, points)[0] @ whitener
    # What the points cannot express of a row counts as noise.
    noises = settings.noise / weights + settings.curved * (1 - np.square(curves).sum(axis=1)).clip(0)
    roots = np.sqrt([settings.curved, settings.straight])
    features = np.hstack([curves * roots[0], matrix * roots[1]]) / np.sqrt(noises)[:, None]
    heights, slopes = np.split(_unit_ridge(features, goals / np.sqrt(noises)[:, None]), [_POINTS])
    return points, whitener @ heights * roots[0], slopes * roots[1]


def _unit_ridge(features: Array, goals: Array) -> Array:
    if features.shape[1] > len(features):
        return np.asarray(features.T @ np.linalg.solve(features @ features.T + np.eye(len(features)), goals))
    return np.asarray(np.linalg.solve(features.T @ features + np.eye(features.shape[1]), features.T @ goals))


def _whitener(covariance: Array) -> Array:
    """Its product with its transpose is the inverse."""
    return np.asarray(linalg.lapack.dtrtri(linalg.cholesky(covariance, check_finite=False))[0])
