"""Fits the scorers. The networks train on scores out of fold, as good as those of new rows will be."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from schuss.ir.primitives import Array
from schuss.tabular.features import Feature, LabelFeature, with_inputs
from schuss.tabular.model import encode
from schuss.tabular.network import SCORE_UNIT
from schuss.tabular.objective import Objective
from schuss.tabular.scoring.feature import ScoredFeature
from schuss.tabular.scoring.ridge import Ridge
from schuss.tabular.table import Kind, Table

FOLDS = 5
_GOALS_AT_ONCE = 12


def stacked(
    features: Sequence[Feature],
    table: Table,
    rows: Array,
    folds: Array,
    y: Array,
    objective: Objective,
    deadline: float,
) -> tuple[list[Feature], dict[str, Array]]:
    """The features with their scorers, and each one's scores for the table, of which only the `rows` are set.

    `folds` and `y` are for those rows.
    """
    signals, weights = objective.signals(y)
    weights = np.ones(len(rows)) if weights is None else weights / weights.mean()
    means, outputs = np.average(signals, 0, weights).astype(np.float32), signals.shape[1]
    scored, blocks = zip(
        *(
            each.as_matrix(table[each.column], rows, outputs)
            for each in features
            if isinstance(each, ScoredFeature)
        ),
        strict=True,
    )
    if not any(map(sparse.issparse, blocks)):  # it takes far less time than finding the features did
        deadline = math.inf
    ridge = Ridge([*blocks, _covariates(features, table, rows)], weights, folds, deadline)
    coefficients, scores = (each[:-1] for each in _fitted(ridge, signals - means))

    offsets = [means / len(scored) - np.average(each, 0, weights).astype(np.float32) for each in scores]
    gains = objective.gains(np.sum(scores, axis=0) + np.sum(offsets, axis=0), y) / SCORE_UNIT
    fitted, by_column = {}, {}
    for feature, slopes, own, offset in zip(scored, coefficients, scores, offsets, strict=True):
        fitted[feature.column] = feature.weighing(slopes * gains, offset * gains)
        by_column[feature.column] = np.zeros((len(table), outputs), np.float32)
        by_column[feature.column][rows] = (own + offset) * gains
    return [fitted.get(each.column, each) for each in features], by_column


def _covariates(features: Sequence[Feature], table: Table, rows: Array) -> sparse.csr_array:
    """A constant and the other columns. They take their part of the target, which is noise to the scorers."""
    others = [each for each in features if not isinstance(each, ScoredFeature)]
    found = [sparse.csr_array(ones := np.ones((len(rows), 1), np.float32))]
    if not others or any(each.kind is Kind.SPARSE for each in features):  # a matrix holds the others too
        return found[0]
    x = encode(others, table, [], rows)
    for feature, inputs in with_inputs(others):
        if isinstance(feature, LabelFeature):
            places = np.arange(len(rows), dtype=np.int32), x[:, inputs.start].astype(np.int32)
            found.append(sparse.csr_array((ones[:, 0], places)))
        else:
            found.append(sparse.csr_array(x[:, inputs]))
    return sparse.hstack(found, "csr")


def _fitted(ridge: Ridge, goals: Array) -> tuple[list[Array], list[Array]]:
    """For each block, the folds' mean coefficients, and its scores out of fold."""
    if goals.shape[1] == 2 and np.allclose(goals[:, 0], -goals[:, 1], atol=1e-5):  # two classes mirror
        slopes, scores = (
            [np.hstack([each, -each]) for each in part] for part in _fitted(ridge, goals[:, :1])
        )
        return slopes, scores
    coefficients = np.empty((sum(each.shape[1] for each in ridge.blocks), goals.shape[1]), np.float32)
    scores = [np.empty_like(goals) for _ in ridge.blocks]
    order = np.argsort(-goals.var(axis=0), kind="stable")  # the commonest classes choose the penalty
    penalty, first = ridge.tuned(goals[:, order[:_GOALS_AT_ONCE]])
    for index, some in enumerate(np.split(order, range(_GOALS_AT_ONCE, len(order), _GOALS_AT_ONCE))):
        by_fold = ridge.solved(goals[:, some], penalty) if index else first
        coefficients[:, some] = by_fold.mean(axis=1)
        for own, part in zip(scores, ridge.out_of_fold(by_fold), strict=True):
            own[:, some] = part
    return ridge.by_block(coefficients), scores
