"""Where a network should look closely: knots for its curves, and thresholds for its steps."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from schuss.ir.primitives import Array
from schuss.tabular.features import GAP

_TREES, _LEAVES, _SHRINKAGE = 12, 8, 0.5
_CELLS_PER_TREE = 40_000  # trees are slow beside the network, so each sees a sample
_MOST_RESIDUALS = 3  # more classes than this are mixed down at random, anew for each tree
_SHORTEST_PIECE = 1e-5


class Threshold(NamedTuple):
    column: int
    value: float


def knots(values: Array, pieces: int) -> Array:
    """Quantiles, but a value that fills many rows takes no more than one piece."""
    distinct, counts = np.unique(values[values != GAP], return_counts=True)
    if not len(distinct):
        return np.zeros(1)
    for _ in range(3):
        counts = np.minimum(counts, max(1, counts.sum() // pieces))
    found = np.quantile(np.repeat(distinct, counts), np.linspace(0, 1, pieces + 1), method="nearest")
    return np.asarray(found[np.diff(found, prepend=-np.inf) > _SHORTEST_PIECE])


def thresholds(
    x: Array, y: Array, random: np.random.Generator, weights: Array | None = None
) -> dict[Threshold, float]:
    """The splits of a few small boosted trees with the squared error that each removes, the best first.

    `y` holds columns of numbers, or the index of each row's class.
    """
    residuals = (
        y.astype(np.float64) if y.ndim == 2 else np.equal.outer(y, np.unique(y)[1:]).astype(np.float64)
    )
    gains: dict[Threshold, float] = defaultdict(float)
    size = min(max(500, _CELLS_PER_TREE // x.shape[1]), len(x) - len(x) // 5)
    for _ in range(_TREES if residuals.size else 0):
        rows = random.choice(len(x), size, replace=False)
        goals = residuals[rows]
        if (width := goals.shape[1]) > _MOST_RESIDUALS:
            goals = goals @ random.normal(size=(width, _MOST_RESIDUALS))
        grower = DecisionTreeRegressor(max_leaf_nodes=_LEAVES, min_samples_leaf=5, random_state=0)
        tree = grower.fit(x[rows], goals, None if weights is None else weights[rows]).tree_
        errors = tree.impurity * tree.weighted_n_node_samples
        removed = errors - errors[tree.children_left] - errors[tree.children_right]
        for node in np.flatnonzero((tree.feature >= 0) & (removed > 0)):
            split = Threshold(int(tree.feature[node]), float(tree.threshold[node]))
            gains[split] += float(removed[node])
        leaves = tree.apply(x)
        for leaf in np.unique(leaves):
            own = leaves == leaf
            residuals[own] -= _SHRINKAGE * np.average(
                residuals[own], 0, None if weights is None else weights[own]
            )
    return dict(sorted(gains.items(), key=lambda item: -item[1]))
