"""How good a model is on rows that played no part in making it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from schuss.ir.locks import cached_property
from schuss.ir.primitives import Array
from schuss.tabular.answers import Answers
from schuss.tabular.features import with_inputs
from schuss.tabular.intervals import Interval, Score, intervals
from schuss.tabular.model import TableModel, encode
from schuss.tabular.splits import HeldOut
from schuss.tabular.table import Table
from schuss.tabular.targets import ClassTarget, MeanTarget, Target, Weights, with_places

_SHUFFLED_ROWS = 2048  # a smaller set is shuffled several times over


@dataclass(frozen=True)
class Assessment:
    model: TableModel
    index: int  # of the target
    x: Array  # encoded
    truth: Array  # as in `Answers`
    weights: Weights
    rows: Array  # of the table
    held_out: HeldOut | None = None  # if the rows are known to be so

    @classmethod
    def of(
        cls,
        model: TableModel,
        index: int,
        x: Array,
        answers: Answers,
        rows: Array,
        held_out: HeldOut | None = None,
    ) -> Self:
        """`x` holds just the `rows`."""
        return cls(model, index, x, answers.values[rows], answers.weights_of(rows), rows, held_out)

    @property
    def target(self) -> Target:
        return self.model.targets[self.index]

    @cached_property
    def predictions(self) -> Array:
        return self._predict(self.x)

    def _predict(self, x: Array) -> Array:
        return self.model.predict(x)[:, list(with_places(self.model.targets))[self.index][1]]

    def _score(self, predictions: Array, rows: Array | slice = slice(None)) -> Score:
        return self.target.score(
            predictions, self.truth[rows], None if self.weights is None else self.weights[rows]
        )

    @cached_property
    def score(self) -> Score:
        return self._score(self.predictions)

    @cached_property
    def interval(self) -> dict[str, Interval]:
        if self.held_out is None:
            return {}
        target = self.target
        rare = int((self.truth == target.rarest).sum()) if isinstance(target, ClassTarget) else 0
        return intervals(
            lambda rows: self._score(self.predictions[rows], rows),
            self.held_out.units,
            lambda metric: len(self.truth) if metric == "accuracy" else rare,
        )

    @property
    def loss(self) -> float:
        return self.score[self.target.main_loss]

    @property
    def totals(self) -> list[float]:
        """Of the true numbers and of the predicted ones."""
        weights = 1 if self.weights is None else self.weights
        return [float((each * weights).sum()) for each in (self.truth, self.predictions[:, 0])]

    @property
    def only_class(self) -> str | None:
        """The class that is predicted for every row, though the rows have others."""
        target, predicted = self.target, self.predictions.argmax(axis=1)
        if not isinstance(target, ClassTarget) or np.ptp(predicted) or (self.truth == predicted).all():
            return None
        return str(target.classes[predicted[0]])

    @property
    def baseline(self) -> Score:
        constant = np.broadcast_to(self.target.baseline, self.predictions.shape)
        return self._score(constant * self.x[:, -1:] if self.model.exposure else constant)

    def worst_mistakes(self, most: int) -> Array:
        """Places among the rows: those with the least probability of the truth, or the furthest from it."""
        if isinstance(self.target, ClassTarget):
            wrong = np.flatnonzero(self.predictions.argmax(axis=1) != self.truth)
            chances = np.where(self.truth[wrong] < 0, 0, self.predictions[wrong, self.truth[wrong]])
            return wrong[np.argsort(chances, kind="stable")[:most]]
        assert isinstance(self.target, MeanTarget)
        return np.argsort(-abs(self.target.central(self.predictions) - self.truth), kind="stable")[:most]

    def importances(self) -> dict[str, float]:
        """How much the target's main loss grows when a column is shuffled, the largest first."""
        random, target = np.random.default_rng(0), self.target
        rows = np.resize(random.permutation(len(self.x)), len(self.x) * max(1, _SHUFFLED_ROWS // len(self.x)))
        rows = rows[:_SHUFFLED_ROWS]

        def loss(x: Array) -> float:
            return self._score(self._predict(x), rows)[target.main_loss]

        unshuffled, growth = loss(self.x[rows]), {}
        for feature, inputs in with_inputs(self.model.inputs):
            x = self.x[rows]
            x[:, inputs] = random.permutation(x[:, inputs])
            growth[feature.column] = loss(x) - unshuffled
        return dict(sorted(growth.items(), key=lambda item: -item[1]))


def assess(
    model: TableModel, table: Table, answers: list[Answers], sets: list[HeldOut]
) -> list[list[Assessment]]:
    """A list for each target, in which the most cautious comes first."""
    encoded = [(encode(model.features, table, [], each.rows), each) for each in sets]
    found = (
        [Assessment.of(model, index, x, own, each.rows, each) for x, each in encoded]
        for index, own in enumerate(answers)
    )
    return [sorted(own, key=lambda each: -each.loss) for own in found]
