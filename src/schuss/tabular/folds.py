"""Which rows each fold trains on and validates on, as tables of row numbers with a column for each fold."""

import math
from typing import NamedTuple

import numpy as np

from schuss.ir.primitives import Array

_BATCHES_PER_EPOCH, _LEAST_BATCH, _MOST_BATCH = 40, 32, 256
_LEAST_BATCHES = 4  # in an epoch: a tiny table is gone through several times
_MOST_VALIDATION_ROWS = 5000


class Folds(NamedTuple):
    training: Array  # in random order, and a whole number of batches: a short one would have to be compiled
    validation: Array
    batch_size: int


def deal(values: Array, count: int, most: int, holds_out: bool, random: np.random.Generator) -> Folds:
    """Each class, or each range of `values`, is dealt out evenly. A fold trains on at `most` so many rows."""
    order = random.permutation(len(values))
    order = order[np.argsort(values[order], kind="stable")]
    hands = [random.permutation(order[fold::count]) for fold in range(count)]
    held = min(max(1, len(values) // count), _MOST_VALIDATION_ROWS) if holds_out else 0
    kept = min(len(values) - held, most)
    size = min(max(2 ** round(math.log2(kept / _BATCHES_PER_EPOCH)), _LEAST_BATCH), _MOST_BATCH)
    length = size * max(math.ceil(kept / size), _LEAST_BATCHES)
    training, validation = np.empty((length, count), np.int64), np.empty((held, count), np.int64)
    for fold in range(count):
        circle = np.concatenate(hands[fold:] + hands[:fold])
        validation[:, fold] = circle[:held]
        training[:, fold] = np.resize(random.permutation(circle[held : held + kept]), length)
    return Folds(training, validation, size)
