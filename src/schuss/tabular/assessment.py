"""How good a model is on rows that played no part in making it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular.answers import Answers
from schuss.tabular.model import TableModel
from schuss.tabular.table import TableError, counted
from schuss.train.split import split_rows

_MIN_ROWS = 10
_HELD_OUT, _MOST_HELD_OUT = 0.2, 50_000
_SHUFFLED_ROWS = 2048  # a smaller set is shuffled several times over


def hold_out(answers: Answers, seed: int) -> tuple[Array, Array]:
    """Rows to train on and to score on. Each class is shared out evenly, and is trained on."""
    rows = np.flatnonzero(answers.known)
    if len(rows) < (least := max(_MIN_ROWS, 2 * len(answers.classes or ()))):
        why = ", two for each class" if least > _MIN_ROWS else ""
        raise TableError(
            f"The table has {counted(len(rows), 'row')} with a value for {answers.column!r}. "
            f"Training and scoring need at least {least:,}{why}."
        )
    labels = answers.values[rows] if answers.classes else None
    kept, held = split_rows(len(rows), min(round(_HELD_OUT * len(rows)), _MOST_HELD_OUT), seed, labels)
    return rows[kept], rows[held]


@dataclass(frozen=True)
class Assessment:
    model: TableModel
    x: Array  # encoded
    truth: Array  # as in `Answers`

    @cached_property
    def predictions(self) -> Array:
        return self.model.predict(self.x)

    @property
    def score(self) -> dict[str, float]:
        return self.model.target.score(self.predictions, self.truth)

    @property
    def baseline(self) -> dict[str, float]:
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
