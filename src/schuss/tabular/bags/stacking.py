"""Fits the bags' scorers. The networks train on scores out of fold, as good as those of new rows will be."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from scipy import sparse

from schuss.ir.primitives import Array
from schuss.tabular.bags.feature import BagFeature, Scorer
from schuss.tabular.bags.ridge import Ridge
from schuss.tabular.features import Feature, LabelFeature, with_inputs
from schuss.tabular.model import encode
from schuss.tabular.network import SCORE_UNIT
from schuss.tabular.objective import Objective
from schuss.tabular.table import Column, Kind, Table

FOLDS = 5
_MOST_WEIGHTS = 1 << 22  # of a column's scorer
_GOALS_AT_ONCE = 8
_STRIP_ROWS = 4096


def stacked(
    features: Sequence[Feature],
    table: Table,
    rows: Array,
    folds: Array,
    y: Array,
    objective: Objective,
    deadline: float,
) -> tuple[list[Feature], dict[str, Array]]:
    """The features with their scorers, and each bag's scores for the table, of which only the `rows` are set.

    `folds` and `y` are for those rows.
    """
    bags = [each for each in features if isinstance(each, BagFeature)]
    signals, weights = objective.signals(y)
    weights = np.ones(len(rows)) if weights is None else weights / weights.mean()
    means, outputs = np.average(signals, 0, weights).astype(np.float32), signals.shape[1]
    vocabularies, matrices = zip(
        *(_read(each, table[each.column], rows, outputs) for each in bags), strict=True
    )
    ends = list(pairwise(accumulate((each.shape[1] for each in matrices), initial=0)))
    parts = [*matrices, *_covariates(features, table, rows)]
    del matrices
    ridge = Ridge(_side_by_side(parts), weights, folds, deadline)
    coefficients, scores = _fitted(ridge, signals - means, ends)

    offsets = [means / len(bags) - np.average(each, 0, weights).astype(np.float32) for each in scores]
    gains = objective.gains(np.sum(scores, axis=0) + np.sum(offsets, axis=0), y) / SCORE_UNIT
    fitted, by_column = {}, {}
    for bag, (entries, scales), own, offset, end in zip(
        bags, vocabularies, scores, offsets, ends, strict=True
    ):
        scorer = Scorer(entries, scales, coefficients[slice(*end)] * gains, offset * gains)
        fitted[bag.column] = replace(bag, width=outputs, scorer=scorer)
        by_column[bag.column] = np.zeros((len(table), outputs), np.float32)
        by_column[bag.column][rows] = (own + offset) * gains
    return [fitted.get(each.column, each) for each in features], by_column


def _read(
    bag: BagFeature, column: Column, rows: Array, outputs: int
) -> tuple[tuple[Array, Array], sparse.csr_array]:
    """The commonest entries with their scales, and the rows' bags in those terms."""
    blocks, spread, peaks = list(bag.blocks(column, rows)), np.zeros(bag.size, np.int64), np.ones(bag.size)
    for each in blocks:
        np.add.at(spread, each.indices, 1)
    recurring = np.flatnonzero(spread > 1)  # nothing of a single row is kept
    entries = np.sort(recurring[np.argsort(-spread[recurring], kind="stable")[: _MOST_WEIGHTS // outputs]])
    if bag.kind is Kind.TEXT:
        scales = 1 + np.log((1 + len(rows)) / (1 + spread[entries]))  # the inverse document frequency
    else:  # no column may drown the others, and the mean row has length 1
        for each in blocks:
            np.maximum.at(peaks, each.indices, abs(each.data))
        squares = sum(np.square(each.data / peaks[each.indices]).sum() for each in blocks)
        scales = 1 / peaks[entries] / (np.sqrt(squares / len(rows)) or 1)
    vocabulary = entries.astype(np.int32), scales.astype(np.float32)
    for index, each in enumerate(blocks):  # in place, which frees the counts as it goes
        blocks[index] = bag.scaled(each, *vocabulary)
    return vocabulary, sparse.vstack(blocks, "csr")


def _covariates(features: Sequence[Feature], table: Table, rows: Array) -> list[sparse.csr_array]:
    """A constant and the other columns. They take their part of the target, which is noise to the bags."""
    others = [each for each in features if not isinstance(each, BagFeature)]
    found = [sparse.csr_array(ones := np.ones((len(rows), 1), np.float32))]
    if not others or any(each.kind is Kind.SPARSE for each in features):  # a matrix holds the others too
        return found
    x = encode(others, table, [], rows)
    for feature, inputs in with_inputs(others):
        if isinstance(feature, LabelFeature):
            places = np.arange(len(rows), dtype=np.int32), x[:, inputs.start].astype(np.int32)
            found.append(sparse.csr_array((ones[:, 0], places)))
        else:
            found.append(sparse.csr_array(x[:, inputs]))
    return found


def _side_by_side(parts: list[sparse.csr_array]) -> sparse.csr_array:
    """It empties the list. Given whole matrices, `hstack` would hold three copies of them at once."""
    starts = range(0, parts[0].shape[0], _STRIP_ROWS)
    strips = [sparse.hstack([each[start : start + _STRIP_ROWS] for each in parts], "csr") for start in starts]
    parts.clear()
    return sparse.vstack(strips, "csr")


def _fitted(ridge: Ridge, goals: Array, ends: list[tuple[int, int]]) -> tuple[Array, list[Array]]:
    """The folds' mean coefficients, and the scores out of fold from each range of the matrix's columns."""
    if goals.shape[1] == 2 and np.allclose(
        goals[:, 0], -goals[:, 1], atol=1e-5
    ):  # two classes mirror each other
        half, halves = _fitted(ridge, goals[:, :1], ends)
        return np.hstack([half, -half]), [np.hstack([each, -each]) for each in halves]
    coefficients = np.empty((ridge.matrix.shape[1], goals.shape[1]), np.float32)
    scores = [np.empty_like(goals) for _ in ends]
    order = np.argsort(-goals.var(axis=0), kind="stable")  # the commonest classes choose the penalty
    penalty, first = ridge.tuned(goals[:, order[:_GOALS_AT_ONCE]])
    for index, some in enumerate(np.split(order, range(_GOALS_AT_ONCE, len(order), _GOALS_AT_ONCE))):
        by_fold = ridge.solved(goals[:, some], penalty) if index else first
        coefficients[:, some] = by_fold.mean(axis=1)
        for own, (start, stop) in zip(scores, ends, strict=True):
            part = np.zeros_like(by_fold)
            part[start:stop] = by_fold[start:stop]
            own[:, some] = ridge.out_of_fold(part)
    return coefficients, scores
