"""Gradient boosting of oblivious trees, in which all nodes of a level ask the same question.

A level's histograms are one matrix product, so NumPy grows the trees of all the fits at once. The axes are
f for fits, q for questions and r for rows.
"""

from typing import NamedTuple

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.ir.primitives import Array
from schuss.nn import functional as F
from schuss.tabular import landmarks
from schuss.tabular.features import GAP
from schuss.tabular.members.families import Derivatives, Gaussian
from schuss.tabular.members.member import Fitted, Member, Sample
from schuss.tabular.members.terms import common_codes
from schuss.tabular.stored import require

_TREES, _DEPTH, _SHRINKAGE, _PENALTY = 600, 6, 0.1, 6.0
_PATIENCE = 30
_CUTS, _MOST_QUESTIONS = 255, 8192  # of a number; of the table
_SURVEYED_ROWS, _LEAST_SPIKE = 8192, 6  # so many of them make a number's value worth a question of its own
_TRIED_QUESTIONS, _TRIED_ROWS = 48, 2048  # for a tree's questions. Its leaves are set from all rows
_SPLIT_PENALTY = 15.0  # in rows
_MEMORY = 0.98  # of which questions have paid
_MOST_RESIDUALS = 3  # more classes than this are mixed down at random
_LARGEST_LOG_STEP = 4.0


class Trees(Member):
    """An entry is the answer to a question: whether an input lies above a low and up to a high."""

    lows: Tensor  # (depth * trees,)
    highs: Tensor
    leaves: Tensor  # (trees, 2 ** depth, width)

    def __init__(self, **arrays: Array) -> None:
        super().__init__(**arrays)
        require(self.leaves.shape[1] == 2 ** (len(self.lows) / len(self.leaves)), "leaves are lost")

    @property
    def width(self) -> int:
        return self.leaves.shape[-1]

    def embed(self, x: Tensor) -> Tensor:
        inputs = x.index_select(1, self.sources)
        return ((inputs > self.lows) & (inputs <= self.highs)).float()

    def forward(self, x: Tensor) -> Tensor:
        trees, size, _ = self.leaves.shape
        answers = self.embed(x).unflatten(1, (-1, trees))
        values = core.tensor([[2.0**level] for level in range(answers.shape[1])])
        places = (answers * values).sum(1).long() + core.arange(trees) * size
        return F.embedding(places, self.leaves.flatten(0, 1)).sum(1).double()

    def respond(self, entries: Tensor) -> Tensor:
        """For answers between no and yes, as if they were chances."""
        first, *others = entries.unflatten(1, (-1, 1, len(self.leaves))).unbind(1)
        reached = core.cat([1 - first, first], 1)
        for answers in others:
            reached = core.cat([reached - (yes := reached * answers), yes], 1)
        return (reached.flatten(1) @ self.leaves.transpose(0, 1).flatten(0, 1)).double()


class _Questions(NamedTuple):
    sources: Array
    lows: Array
    highs: Array


def boosted(sample: Sample, random: np.random.Generator) -> Fitted | None:
    questions = _questions(sample)
    if not len(questions.sources):
        return None
    grower, columns = _Grower(sample, questions, random), np.ascontiguousarray(sample.x.T)
    goals, shares = sample.goals.astype(np.float32), sample.shares[:, None].astype(np.float32)
    starts = sample.family.link(sample.means).astype(np.float32)
    scores = starts.repeat(len(sample.x), axis=2)
    trees: list[tuple[Array, Array]] = []
    least, count, held = np.inf, 0, sample.held(scores)
    while len(trees) < min(_TREES * sample.effort, count * 1.2 + _PATIENCE) and not sample.is_late:
        descent, curvature = sample.family.derivatives(scores, goals)
        slopes = Derivatives(descent * shares, curvature * shares)
        asked = grower.questions_for(*slopes)
        places = np.zeros(sample.shares.shape, np.uint8)
        for level in asked[::-1]:
            places += places + _answers(columns, questions, level)
        leaves = _leaves(sample, places, slopes, scores)
        trees.append((asked[:, -1], leaves[-1].T))
        if (loss := sample.loss(now := sample.held(scores))) < least:
            least, count, held = loss, len(trees), now
    if not count:
        return None
    asked, leaves = (np.stack(each) for each in zip(*trees[:count], strict=True))
    leaves[0] += starts[-1, :, 0]
    own = _Questions(*(each[asked.T.ravel()] for each in questions))
    average = _answers(columns[:, :1024], own, slice(None)).mean(axis=1, dtype=np.float32)
    return Fitted(Trees(**own._asdict(), leaves=leaves, average=average), held)


def _questions(sample: Sample) -> _Questions:
    """Whether a number is above a cut between two of its values, and whether an input has a common value."""
    cuts, x = min(_CUTS, max(4, _MOST_QUESTIONS // max(1, sample.numbers))), sample.x[:_SURVEYED_ROWS]
    flagged, codes = common_codes(sample)
    found = [*zip(flagged, codes - 0.5, codes + 0.5, strict=True)]
    for place in range(sample.numbers):
        values, counts = np.unique(x[:, place], return_counts=True)
        between = (values[:-1] + values[1:]) / 2
        below = np.searchsorted(values, landmarks.knots(x[:, place], cuts))
        found += [(place, cut, GAP) for cut in between[below[below < len(between)]]]
        spikes = np.argsort(-counts[1:-1], kind="stable")[: cuts // 8]
        found += [(place, between[n], between[n + 1]) for n in spikes if counts[n + 1] >= _LEAST_SPIKE]
    sources, lows, highs = np.array(found, np.float32).reshape(-1, 3).T
    return _Questions(sources.astype(np.int64), lows, highs)


def _answers(columns: Array, questions: _Questions, chosen: Array | slice) -> Array:
    """The rows are the last axis."""
    inputs = columns[questions.sources[chosen]]
    return np.asarray((inputs > questions.lows[chosen, None]) & (inputs <= questions.highs[chosen, None]))


class _Grower:
    """Chooses a tree's questions among a few: half at random, and half from those that have paid lately."""

    def __init__(self, sample: Sample, questions: _Questions, random: np.random.Generator) -> None:
        self._sample, self._questions, self._random = sample, questions, random
        self._chances = np.bincount(questions.sources)[questions.sources] ** -0.5
        self._chances /= self._chances.sum()
        self._gains = np.full((len(sample.shares), len(self._chances)), 1e-30)

    def questions_for(self, descent: Array, curvature: Array) -> Array:
        """(depth, fits)"""
        sample, random, fits = self._sample, self._random, np.arange(len(descent))
        rows, weights = _informative_rows(descent[-1], random)
        chances = self._chances + self._gains / self._gains.sum(axis=1, keepdims=True)
        count = min(_TRIED_QUESTIONS, chances.shape[1])
        tried = np.argpartition(random.standard_exponential(chances.shape) / chances, count - 1)[:, :count]
        answers = np.ones((len(fits), count + 1, len(rows)), np.float32)  # the last gives each node's total
        answers[:, :count] = _answers(np.ascontiguousarray(sample.x[rows].T), self._questions, tried)
        residuals = descent.take(rows, axis=2)
        if (width := residuals.shape[1]) > _MOST_RESIDUALS:
            residuals = random.standard_normal((_MOST_RESIDUALS, width), np.float32) @ residuals
        variances = np.square(residuals).mean(axis=(1, 2)) + 1e-20
        curvature = curvature.take(rows, axis=2).mean(axis=1, keepdims=True)
        curvature *= sample.shares[:, rows].sum() / (curvature.sum() + 1e-20)
        # (fits, nodes, residuals and curvature, rows), with zeros for the rows of other nodes
        nodes = np.concatenate([residuals, curvature], axis=1, dtype=np.float32)[:, None] * weights
        sums, asked = _sums(nodes, answers), []
        self._gains *= _MEMORY
        while True:
            gains = _quality(sums) + _quality(sums[..., -1:] - sums)
            gains = gains[:, :-1] - gains[:, -1:]
            best = gains.argmax(axis=1)
            asked.append(tried[fits, best])
            self._gains[fits, asked[-1]] += gains[fits, best].clip(0) / variances
            if len(asked) == _DEPTH:
                return np.array(asked)
            yes = nodes * answers[fits, best][:, None, None]
            own = _sums(yes, answers)
            sums = np.concatenate([sums - own, own], axis=1)
            if len(asked) < _DEPTH - 1:
                nodes = np.concatenate([nodes - yes, yes], axis=1)


def _informative_rows(descent: Array, random: np.random.Generator) -> tuple[Array, Array]:
    """Priority sampling by the size of the gradient, with the weights that keep sums in proportion."""
    squares = np.square(descent).sum(axis=0)
    sizes = np.sqrt(squares + squares.mean() / 10 + 1e-20)
    priorities, count = sizes / (1 - random.random(len(sizes))), min(_TRIED_ROWS, len(sizes) * 4 // 5)
    order = np.argpartition(-priorities, count)
    weights = np.maximum(1, priorities[order[count]] / sizes[order[:count]])
    return order[:count], (weights / weights.mean()).astype(np.float32)


def _sums(nodes: Array, answers: Array) -> Array:
    """Over the rows of each node that answer yes: (fits, nodes, residuals and curvature, questions)."""
    return np.asarray(nodes.reshape(len(nodes), -1, nodes.shape[-1]) @ answers.mT).reshape(
        *nodes.shape[:3], -1
    )


def _quality(sums: Array) -> Array:
    squares, curvatures = np.square(sums[:, :, :-1]).sum(axis=2), abs(sums[:, :, -1])
    return np.asarray((squares / (curvatures + _SPLIT_PENALTY)).sum(axis=1))


def _leaves(sample: Sample, places: Array, slopes: Derivatives, scores: Array) -> Array:
    """Newton's step for each leaf, shrunk: (fits, width, leaves). It is added to the `scores`."""
    fits, width, _ = scores.shape
    slots = (places[:, None] + (np.arange(fits * width).reshape(fits, width, 1) << _DEPTH)).ravel()
    descent, curvature = (np.bincount(slots, each.ravel(), fits * width << _DEPTH) for each in slopes)
    if isinstance(sample.family, Gaussian):
        steps = descent / (curvature + _PENALTY)
    else:
        steps = (descent / (curvature + _PENALTY / 3)).clip(-_LARGEST_LOG_STEP, _LARGEST_LOG_STEP)
    leaves = (_SHRINKAGE * steps).astype(np.float32)
    scores += leaves.take(slots).reshape(scores.shape)
    return leaves.reshape(fits, width, -1)
