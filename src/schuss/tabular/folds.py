"""Which rows each fold trains on and validates on, as tables of row numbers with a column for each fold."""

import math
from typing import NamedTuple

import numpy as np

from schuss.ir.primitives import Array

_BATCHES_PER_EPOCH, _LEAST_BATCH, _MOST_BATCH = 40, 32, 256
_LEAST_BATCHES = 4  # in an epoch: a tiny table is gone through several times
_MOST_VALIDATION_ROWS = 5000


class Folds(NamedTuple):
    training: Array  # in random order
    validation: Array
    batch_size: int

    def joined(self, other: "Folds", random: np.random.Generator) -> "Folds":
        training, validation = map(np.concatenate, zip(self[:2], other[:2], strict=True))
        return Folds(training, random.permutation(validation)[:_MOST_VALIDATION_ROWS], self.batch_size)


def deal(
    values: Array,
    count: int,
    most: int,
    holds_out: bool,
    random: np.random.Generator,
    groups: Array | None = None,
    batch_size: int | None = None,
) -> Folds:
    """Each class, or each range of `values`, is dealt out evenly. A fold trains on at `most` so many rows.

    No fold validates on one of the `groups` that it trains on. A `batch_size` is that of folds which these
    will join.
    """
    hands = _hands(values, count, random) if groups is None else _whole_hands(values, count, random, groups)
    held = min(max(1, len(values) // count), _MOST_VALIDATION_ROWS) if holds_out else 0
    unseen = [held if groups is None else len(hand) for hand in hands]
    kept = max(1, min(len(values) - min(unseen), most))
    size = batch_size or min(max(2 ** round(math.log2(kept / _BATCHES_PER_EPOCH)), _LEAST_BATCH), _MOST_BATCH)
    length = kept if batch_size else max(kept, _LEAST_BATCHES * size)
    training, validation = np.empty((length, count), np.int64), np.empty((held, count), np.int64)
    for fold in range(count):
        first = fold % len(hands)
        own, others = np.split(np.concatenate(hands[first:] + hands[:first]), [unseen[first]])
        validation[:, fold] = np.resize(own, held)
        training[:, fold] = np.resize(random.permutation(others[:kept]), length)
    return Folds(training, validation, size)


def assigned(values: Array, count: int, random: np.random.Generator, groups: Array | None) -> Array:
    """Just the fold of each row."""
    hands = _hands(values, count, random) if groups is None else _whole_hands(values, count, random, groups)
    folds = np.empty(len(values), np.int64)
    for fold, hand in enumerate(hands):
        folds[hand] = fold
    return folds


def _hands(values: Array, count: int, random: np.random.Generator) -> list[Array]:
    order = random.permutation(len(values))
    order = order[np.argsort(values[order], kind="stable")]
    return [random.permutation(order[fold::count]) for fold in range(count)]


def _whole_hands(values: Array, count: int, random: np.random.Generator, groups: Array) -> list[Array]:
    """There are fewer than `count` if the groups are."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    hands = _hands(np.bincount(groups, values) / sizes, min(count, len(sizes)), random)
    return [random.permutation(np.flatnonzero(np.isin(groups, hand))) for hand in hands]
