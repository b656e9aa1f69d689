"""Where a score would lie on as many new rows again, 19 times in 20."""

import math
from collections.abc import Callable

import numpy as np

from schuss.ir.primitives import Array

LEVEL = 0.95
_MOST_BLOCKS, _LEAST_TRIALS = 40, 10
_SHARES = "accuracy", "auc", "precision", "recall"  # the others are losses, or R²
_WIDEST = math.log(1000)

Score = dict[str, float]
Interval = tuple[float, float]


def intervals(
    score_on: Callable[[Array], Score], units: Array, trials: Callable[[str], int]
) -> dict[str, Interval]:
    """From a jackknife that leaves out whole units. A metric that some omission leaves undefined gets none.

    Args:
        score_on: The score on the rows that a mask selects.
        units: Each row's. Rows of different units are independent.
        trials: For the name of a share, how many rows it rests on.
    """
    from scipy.special import stdtrit

    distinct, codes = np.unique(units, return_inverse=True)
    if (count := min(len(distinct), _MOST_BLOCKS)) < 2:
        return {}
    blocks = (np.random.default_rng(0).permutation(len(distinct)) % count)[codes]
    partial_scores = [score_on(blocks != block) for block in range(count)]
    reach, found = float(stdtrit(count - 1, (1 + LEVEL) / 2)), {}
    for name, value in score_on(blocks >= 0).items():
        if not all(name in each for each in partial_scores):
            continue
        # Twice the jackknife's variance, because the new rows are a sample too.
        variance = 2 * (count - 1) * float(np.var([each[name] for each in partial_scores]))
        if name in _SHARES:
            independent = min(trials(name), max(len(distinct), _LEAST_TRIALS))  # if no omission changes it
            size = value * (1 - value) / variance if variance > 1e-20 else independent / 2
            found[name] = _wilson(value, max(size, 0.5), reach)
        elif name == "r2":
            low, high = _by_ratio(1 - value, variance, reach)
            found[name] = 1 - high, 1 - low
        else:
            found[name] = _by_ratio(value, variance, reach)
    return found


def _wilson(share: float, size: float, reach: float) -> Interval:
    """It stays between 0 and 1, and has a width even where no trial failed."""
    pull = reach**2 / size
    centre, half = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = (centre - half) / (1 + pull), (centre + half) / (1 + pull)
    return min(max(low, 0.0), share), max(min(high, 1.0), share)  # despite rounding


def _by_ratio(loss: float, variance: float, reach: float) -> Interval:
    """Even on a logarithmic scale, since a few large errors make most of a loss."""
    factor = math.exp(min(reach * math.sqrt(variance) / loss, _WIDEST)) if loss > 0 else 1
    return loss / factor, loss * factor
