"""What makes networks answer soundly for groups and ids that they have never seen.

Encoded inputs are (rows, folds, inputs) here, and `ids` are places among the inputs.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.ir.primitives import Array
from schuss.tabular.dependence import Groups
from schuss.tabular.features import BOUND
from schuss.tabular.network import Ensemble

_ID_DROPOUT = 0.2
_BLUR = 0.25  # in interquartile ranges
_MOST_PAIRS = 5000


def kept_whole(groups: Groups | None, rows: Array, random: np.random.Generator) -> Array | None:
    """A code for each row, which the folds do not split up.

    Networks that tell groups apart must stop in time for known ones too, so half of those are split.
    """
    if groups is None or not np.ptp(codes := groups.codes[rows]):
        return None
    if not groups.is_input:
        return codes
    whole = random.random(codes.max() + 1) < 0.5
    return np.where(whole[codes], codes, codes.max() + 1 + np.arange(len(rows)))


def attributes(x: Array, rows: Array, groups: Groups | None) -> list[int]:
    """The numbers that are fixed for each group, as a patient's height is. They are as good as an id.

    `x` holds one fold's numbers for the table's `rows`.
    """
    if groups is None:
        return []
    rows, places = np.unique(rows, return_index=True)
    order = np.argsort(groups.codes[rows], kind="stable")
    siblings = np.flatnonzero(np.diff(groups.codes[rows[order]]) == 0)
    if len(siblings) < len(rows) / 3:
        return []
    siblings = siblings[:: len(siblings) // _MOST_PAIRS + 1]
    first, second = x[places[order[siblings]]], x[places[order[siblings + 1]]]
    fixed = np.flatnonzero((first == second).all(axis=0))
    return [int(place) for place in fixed if len(np.unique(first[:, place])) > 2]


def disguise(inputs: int, ids: list[int], attributes: list[int]) -> Callable[[Tensor], Tensor] | None:
    """A transform for training that now and then makes an id unknown, and blurs the attributes."""
    dropout = [_ID_DROPOUT * (place in ids) for place in range(inputs)]
    blur = [_BLUR * (place in attributes) for place in range(inputs)]
    return partial(_disguised, dropout, blur) if ids or attributes else None


def _disguised(dropout: list[float], blur: list[float], x: Tensor) -> Tensor:
    if any(blur):
        deviations = core.tensor(blur)
        blurred = (x + core.randn_like(x) * deviations).clamp(-BOUND, BOUND)
        x = core.where((deviations > 0) & (x <= BOUND), blurred, x)  # a gap stays one
    return core.where(core.rand_like(x) < core.tensor(dropout), 0.0, x) if any(dropout) else x


def hide_unseen(x: Array, training: Array, ids: list[int]) -> None:
    """Gives the code for unknown values to each id that its fold is not trained on."""
    for place in ids:
        for fold in range(x.shape[1]):
            x[:, fold, place] *= np.isin(x[:, fold, place], training[:, fold, place])


def forget_unseen(ensemble: Ensemble, training: Array, ids: list[int]) -> None:
    """The same for good, in the embeddings."""
    design = ensemble.design
    for place in ids:
        codes = np.arange(design.categories[column := place - design.numbers])
        for fold in range(design.folds):
            ensemble.categories.forget(fold, column, codes[~np.isin(codes, training[:, fold, place])])
