"""How good a model is on rows that played no part in making it."""

from dataclasses import dataclass

import numpy as np

from schuss.ir.locks import cached_property
from schuss.ir.primitives import Array
from schuss.tabular.answers import Answers
from schuss.tabular.intervals import Interval, Score, intervals
from schuss.tabular.model import TableModel, encode
from schuss.tabular.splits import HeldOut
from schuss.tabular.table import Table
from schuss.tabular.targets import ClassTarget

_SHUFFLED_ROWS = 2048  # a smaller set is shuffled several times over


@dataclass(frozen=True)
class Assessment:
    model: TableModel
    x: Array  # encoded
    truth: Array  # as in `Answers`
    held_out: HeldOut | None = None  # if the rows are known to be so

    @cached_property
    def predictions(self) -> Array:
        return self.model.predict(self.x)

    @cached_property
    def score(self) -> Score:
        return self.model.target.score(self.predictions, self.truth)

    @cached_property
    def interval(self) -> dict[str, Interval]:
        if self.held_out is None:
            return {}
        target = self.model.target
        rare = int((self.truth == target.rarest).sum()) if isinstance(target, ClassTarget) else 0
        return intervals(
            lambda rows: target.score(self.predictions[rows], self.truth[rows]),
            self.held_out.units,
            lambda metric: len(self.truth) if metric == "accuracy" else rare,
        )

    @property
    def loss(self) -> float:
        return self.score[self.model.target.main_loss]

    @property
    def only_class(self) -> str | None:
        """The class that is predicted for every row, though the rows have others."""
        target, predicted = self.model.target, self.predictions.argmax(axis=1)
        if not isinstance(target, ClassTarget) or np.ptp(predicted) or (self.truth == predicted).all():
            return None
        return str(target.classes[predicted[0]])

    @property
    def baseline(self) -> Score:
        target = self.model.target
        return target.score(np.broadcast_to(target.baseline, self.predictions.shape), self.truth)

    def importances(self) -> dict[str, float]:
        """How much the target's main loss grows when a column is shuffled, the largest first."""
        random, target = np.random.default_rng(0), self.model.target
        rows = np.resize(random.permutation(len(self.x)), len(self.x) * max(1, _SHUFFLED_ROWS // len(self.x)))
        rows = rows[:_SHUFFLED_ROWS]

        def loss(x: Array) -> float:
            return target.score(self.model.predict(x), self.truth[rows])[target.main_loss]

        unshuffled, growth, start = loss(self.x[rows]), {}, 0
        for feature in self.model.features:
            x, inputs = self.x[rows], slice(start, start := start + feature.width)
            x[:, inputs] = random.permutation(x[:, inputs])
            growth[feature.column] = loss(x) - unshuffled
        return dict(sorted(growth.items(), key=lambda item: -item[1]))


def assess(model: TableModel, table: Table, answers: Answers, sets: list[HeldOut]) -> list[Assessment]:
    """The most cautious comes first."""
    found = [
        Assessment(model, encode(model.features, table, [], each.rows), answers.values[each.rows], each)
        for each in sets
    ]
    return sorted(found, key=lambda each: -each.loss)
