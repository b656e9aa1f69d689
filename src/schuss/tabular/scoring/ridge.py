"""Cross-validated ridge regression on sparse and dense matrices. All folds share each pass over them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self, TypeAlias

import numpy as np
from scipy import sparse

from schuss.ir.primitives import Array

Matrix: TypeAlias = Array | sparse.csr_array

_PENALTIES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1)  # for rows of about unit length
_LEAST_GAIN = 0.001  # in the error out of fold, for which a smaller penalty is tried
_MOST_STEPS, _TOLERANCE = 40, 0.5
_TUNED_ROWS = 20_000


@dataclass(frozen=True)
class Ridge:
    """Coefficients are (columns, folds, goals). A fold's are fitted to the rows of the other folds."""

    blocks: Sequence[Matrix]  # side by side
    weights: Array  # of each row
    folds: Array  # of each row, from 0
    deadline: float  # on `time.monotonic`

    def tuned(self, goals: Array) -> tuple[float, Array]:
        """The best penalty, and its coefficients. Each solution is the start for the next."""
        if len(goals) > 2 * _TUNED_ROWS:
            rows = np.random.default_rng(0).choice(len(goals), _TUNED_ROWS, replace=False)
            penalty, _ = self._on(rows).tuned(goals[rows])
            return penalty, self.solved(goals, penalty)
        trials: list[tuple[float, float, Array]] = []
        for penalty in _PENALTIES:
            coefficients = self.solved(goals, penalty, trials[-1][2] if trials else None)
            misses = np.square(sum(self.out_of_fold(coefficients)) - goals).sum(axis=1)
            trials = [*trials[-1:], (np.average(misses, weights=self.weights), penalty, coefficients)]
            if len(trials) > 1 and trials[1][0] >= trials[0][0] * (1 - _LEAST_GAIN):
                break
        return min(trials)[1:]

    def by_block(self, coefficients: Array) -> list[Array]:
        return np.split(coefficients, list(accumulate(each.shape[1] for each in self.blocks[:-1])))

    def out_of_fold(self, coefficients: Array) -> list[Array]:
        """Each block's part of the predictions."""
        own = np.arange(len(self.folds)), self.folds
        return [each[own] for each in map(_times, self.blocks, self.by_block(coefficients))]

    def solved(self, goals: Array, penalty: float, start: Array | None = None) -> Array:
        """By conjugate gradients on the normal equations."""
        others = np.not_equal.outer(self.folds, np.arange(self.folds.max() + 1))
        shares = (others * self.weights[:, None]).astype(np.float32)[..., None]

        def back(by_row: Array) -> Array:
            return np.concatenate([_times(each.T, by_row) for each in self.blocks])

        def normal(direction: Array) -> Array:
            predictions = sum(map(_times, self.blocks, self.by_block(direction)))
            return np.asarray(back(predictions * shares) + penalty * direction)

        residual = back(goals[:, None] * shares)
        found = np.zeros_like(residual) if start is None else start.copy()
        if start is not None:
            residual -= normal(start)
        direction, size = residual.copy(), _dots(residual, residual)
        for _ in range(_MOST_STEPS):
            curved = normal(direction)
            step = size / _dots(direction, curved)
            found += step * direction
            residual -= step * curved
            size, before = _dots(residual, residual), size
            # The residual over the penalty bounds the error.
            is_close = size.sum() <= (_TOLERANCE * penalty) ** 2 * _dots(found, found).sum()
            if is_close or time.monotonic() > self.deadline:
                break
            direction *= size / before
            direction += residual
        return found

    def _on(self, rows: Array) -> Self:
        blocks = [each[rows] for each in self.blocks]
        return type(self)(blocks, self.weights[rows], self.folds[rows], self.deadline)


def _times(matrix: Matrix, stack: Array) -> Array:
    flat = stack.reshape(len(stack), stack.shape[1] * stack.shape[2])
    return np.asarray(matrix @ flat).reshape(-1, *stack.shape[1:])


def _dots(left: Array, right: Array) -> Array:
    """Above zero, so that a goal with nothing left to fit divides safely."""
    return np.asarray(np.einsum("cfg,cfg->fg", left, right) + np.float32(1e-30))
