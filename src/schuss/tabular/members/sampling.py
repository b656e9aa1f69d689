"""The rows that the members are fitted to: those of the networks' folds, but each only once."""

from typing import NamedTuple

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular.members.terms import MOST_FLAGS
from schuss.tabular.network import Design

_MOST_CELLS, _FEWEST_ROWS, _MOST_ROWS = 1 << 22, 2000, 30_000


class Dealt(NamedTuple):
    """Rows as the networks get them: each array starts with (rows, folds)."""

    ids: Array  # equal for the same row, wherever it stands
    x: Array
    y: Array


class Rows(NamedTuple):
    x: Array
    y: Array
    trains: Array  # (folds + 1, rows): whether that fit trains on the row. The last takes those of any fold
    held_places: Array  # among the held rows of all folds, flattened. The other two have an entry for each
    held_folds: Array
    held_rows: Array


def sampled(design: Design, training: Dealt, held: Dealt, random: np.random.Generator) -> Rows:
    """In random order. Of a large table only some, half of which a fold holds out."""
    width = design.numbers + min(MOST_FLAGS, sum(design.categories)) + 8 * design.outputs
    most = int(np.clip(_MOST_CELLS // width, _FEWEST_ROWS, _MOST_ROWS))
    ids, firsts = np.unique(np.append(training.ids, held.ids), return_index=True)
    turns = random.random(len(ids))
    turns[random.permutation(np.flatnonzero(np.isin(ids, held.ids)))[: most // 2]] = -1
    chosen = np.sort(firsts[np.argsort(turns, kind="stable")[:most]])
    trained, others = np.split(chosen, [np.searchsorted(chosen, training.ids.size)])
    shuffle = random.permutation(len(chosen))
    ids, x, y = (
        np.concatenate([flat(own)[trained], flat(other)[others - training.ids.size]])[shuffle]
        for own, other in zip(training, held, strict=True)
    )
    trains = np.array([np.isin(ids, each) for each in training.ids.T])
    places, by_id = np.flatnonzero(np.isin(held.ids, ids)), np.argsort(ids)
    rows = by_id[np.searchsorted(ids, flat(held.ids)[places], sorter=by_id)]
    return Rows(x, y, np.vstack([trains, trains.any(axis=0)]), places, places % len(trains), rows)


def flat(by_fold: Array) -> Array:
    return by_fold.reshape(-1, *by_fold.shape[2:])
