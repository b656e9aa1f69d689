"""How well probabilities rank one class above the rest, at every threshold."""

from typing import NamedTuple, Self

import numpy as np

from schuss.ir.primitives import Array


class Ranking(NamedTuple):
    """For each different probability, from the highest down, the rows that reach it."""

    cuts: Array
    hits: Array  # of the class
    false_alarms: Array

    @classmethod
    def of(cls, probabilities: Array, positive: Array, weights: Array | None = None) -> Self:
        cuts, codes = np.unique(-probabilities, return_inverse=True)
        counted = 1 if weights is None else weights
        return cls(-cuts, *(np.cumsum(np.bincount(codes, each * counted)) for each in (positive, ~positive)))

    @property
    def recall(self) -> Array:
        return np.asarray(self.hits / self.hits[-1])

    @property
    def precision(self) -> Array:
        return np.asarray(self.hits / (self.hits + self.false_alarms))

    @property
    def roc(self) -> tuple[Array, Array]:
        """The rates of false and of true positives, from the origin."""
        return np.append(0, self.false_alarms / self.false_alarms[-1]), np.append(0, self.recall)

    @property
    def auc(self) -> float:
        return float(np.trapezoid(*self.roc[::-1]))

    @property
    def best_cut(self) -> float:
        """The threshold with the best F1 score, halfway to the next probability below."""
        best = int(np.argmax(self.hits / (self.hits + self.false_alarms + self.hits[-1])))
        return float(self.cuts[best : best + 2].mean())
