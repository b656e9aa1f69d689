"""How much say each member gets, from its outputs for rows that it did not train on.

Outputs are (rows, outputs) for one target, and `weights` has a number for each row.
"""

import numpy as np
from scipy import optimize, special

from schuss.ir.primitives import Array

_PULL = 60.0  # towards equal weights, in units of the best member's mean squared miss
_LEAST_WEIGHT = 0.03
_TIGHT = 1e4


def calibration(logits: Array, truth: Array, weights: Array) -> tuple[float, Array]:
    """The gain and the offsets with the least log loss. `truth` is one-hot."""
    doubt, unit = 1 / (len(truth) + 1), logits.std(axis=1).mean() + 1e-9
    truth, logits = truth * (1 - doubt) + doubt / truth.shape[1], logits / unit

    def loss(point: Array) -> tuple[float, Array]:
        gain, offsets = point[0], point[1:]
        logarithms = special.log_softmax(logits * gain + offsets, axis=1)
        misses = (np.exp(logarithms) - truth) * weights[:, None]
        total = offsets @ offsets / 2 - weights @ (truth * logarithms).sum(axis=1)
        return total, np.append(np.vdot(misses, logits), misses.sum(axis=0) + offsets)

    start = np.append(1, np.zeros(truth.shape[1]))
    found = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-5}).x
    return max(0, found[0]) / unit, found[1:]


def shares_of(misses: Array) -> Array:
    """The weights that add up to 1 with the least squared miss. `misses` has a column for each member."""
    count, unit = misses.shape[1], np.sqrt(np.square(misses).mean(axis=0).min()) + 1e-9
    equations = np.vstack([misses / unit, np.sqrt(_PULL) * np.eye(count), np.full(count, _TIGHT)])
    sides = np.r_[np.zeros(len(misses)), np.full(count, np.sqrt(_PULL) / count), _TIGHT]
    shares = optimize.nnls(equations, sides)[0]
    shares[shares < _LEAST_WEIGHT * shares.sum()] = 0
    return np.asarray(shares / shares.sum())
