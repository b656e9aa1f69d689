"""What the networks are trained on: the loss of each target, with a weight for each row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.ir.primitives import Array
from schuss.tabular.answers import Answers
from schuss.tabular.network import TWINS
from schuss.tabular.targets import ClassTarget, Target, Weights, with_places

_MOST_GAIN = 20


class _Part(NamedTuple):
    """The rows that have a value for one target."""

    target: Target
    outputs: Array
    encoded: Array
    weights: Weights


@dataclass(frozen=True)
class Objective:
    """For each row, `y` is (targets, 2): an encoded value and its weight, which is zero for a gap.

    Unless it `is_weighted`, there is one target, and `y` is just its encoded values.
    """

    targets: Sequence[Target]
    is_weighted: bool

    def encode(self, answers: Sequence[Answers], rows: Array) -> Array:
        if not self.is_weighted:
            return self.targets[0].encode(answers[0].values[rows])
        y = np.empty((*rows.shape, len(answers), 2), np.float32)
        for index, (target, each) in enumerate(zip(self.targets, answers, strict=True)):
            weights = each.known * (1 if each.weights is None else each.weights)
            y[..., index, 0] = target.encode(np.where(each.known, each.values, 0)[rows]).reshape(rows.shape)
            y[..., index, 1] = weights[rows] / weights[each.known].mean()
        return y

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each twin answers for itself, so that they stay different."""
        return self.flat_loss(outputs.flatten(0, 2), core.stack([y] * TWINS, dim=2).flatten(0, 2))

    def flat_loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        """For one network's outputs."""
        if not self.is_weighted:
            return self.targets[0].losses(outputs, y).mean()
        terms = []
        for index, (target, place) in enumerate(with_places(self.targets)):
            encoded = y[:, index, 0].long() if isinstance(target, ClassTarget) else y[:, index, :1]
            losses = target.losses(outputs[:, place], encoded).reshape(len(y), -1)
            terms.append(losses.mean(1) * y[:, index, 1])
        return core.stack(terms).mean()

    def ensemble_error(self, outputs: Tensor, y: Tensor) -> float:
        """The error of a large ensemble, from what one twin gains by the other.

        A network soon starts to follow the noise, but the others cancel that, and the ensemble goes on
        improving. The mean of two removes half of such error, so the mean of many removes twice as much.
        """
        total = 0.0
        for target, own, encoded, weights in self._parts(
            outputs.flatten(0, 1).numpy(), y.flatten(0, 1).numpy()
        ):
            if len(own):
                twins = target.guesses(core.from_numpy(own)).numpy()
                alone = np.mean([target.error(twins[:, twin], encoded, weights) for twin in range(TWINS)])
                total += float(2 * target.error(twins.mean(axis=1), encoded, weights) - alone)
        return total / len(self.targets)

    def calibrated(self, outputs: Array, y: Array) -> list[Target]:
        parts = self._parts(outputs, y)
        return [
            target.calibrated(own, encoded, weights) if len(own) else target
            for target, own, encoded, weights in parts
        ]

    def signals(self, y: Array) -> tuple[Array, Weights]:
        """What least squares can aim at in the place of each output, and the rows' weights."""
        if not self.is_weighted:
            return self.targets[0].signals(y), None
        signals = []
        for index, target in enumerate(self.targets):
            own, known = target.signals(_values(target, y[:, index])), y[:, index, 1:] > 0
            signals.append(np.where(known, own, (own * known).sum(axis=0) / max(1, known.sum())))
        return np.concatenate(signals, axis=1, dtype=np.float32), y[:, :, 1].mean(axis=1)

    def gains(self, scores: Array, y: Array) -> Array:
        """For each output, the factor that turns `scores` for the `signals` into the best outputs."""
        gains = [_best_gain(*each) for each in self._parts(scores, y)]
        return np.repeat(gains, [each.outputs for each in self.targets]).astype(np.float32)

    def by_target(self, y: Array) -> Iterator[tuple[Target, slice, Array, Array]]:
        """Each with its place among the outputs, and the encoded values and the weights of all the rows."""
        for index, (target, place) in enumerate(with_places(self.targets)):
            if self.is_weighted:
                yield target, place, _values(target, y[:, index]), y[:, index, 1].astype(np.float64)
            else:
                yield target, place, y, np.ones(len(y))

    def _parts(self, outputs: Array, y: Array) -> Iterator[_Part]:
        if not self.is_weighted:
            yield _Part(self.targets[0], outputs, y, None)
            return
        for index, (target, place) in enumerate(with_places(self.targets)):
            pairs = y[known := y[:, index, 1] > 0, index]
            yield _Part(target, outputs[..., place][known], _values(target, pairs), pairs[:, 1])


def _best_gain(target: Target, scores: Array, encoded: Array, weights: Weights) -> float:
    from scipy.optimize import minimize_scalar

    def loss(gain: float) -> float:
        losses = target.losses(core.from_numpy(scores) * float(gain), core.from_numpy(encoded)).numpy()
        return float(np.average(losses.reshape(len(scores), -1).mean(axis=1), weights=weights))

    return float(minimize_scalar(loss, bounds=(0, _MOST_GAIN), options={"xatol": 0.01}).x)


def _values(target: Target, pairs: Array) -> Array:
    return pairs[:, 0].astype(np.int64) if isinstance(target, ClassTarget) else pairs[:, :1].copy()
