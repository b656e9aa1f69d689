"""Linear models with a ridge penalty, which the folds choose."""

import numpy as np
from scipy.optimize import minimize

from schuss.core import Tensor
from schuss.ir.primitives import Array
from schuss.tabular.members.member import Fitted, Sample
from schuss.tabular.members.terms import Scale, Terms

_RIDGE_PENALTIES = 10 ** np.arange(4, -7, -0.5)
_GLM_PENALTIES = (300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01)
_STEPS = 12  # of L-BFGS, for each penalty


class Linear(Terms):
    slopes: Tensor  # (terms, width)
    intercepts: Tensor

    @property
    def width(self) -> int:
        return len(self.intercepts)

    def respond(self, entries: Tensor) -> Tensor:
        return entries @ self.slopes + self.intercepts


def ridge(sample: Sample) -> Fitted:
    """Least squares on the numbers as they are, for totals and other effects that hold far into the tails."""
    terms, matrix = Terms.of(sample, Scale.LINEAR)
    axes = _principal_axes(matrix)
    matrix = matrix @ axes
    scores = np.empty((len(_RIDGE_PENALTIES), len(sample.goals), len(sample.held_rows)))
    for fold, (shares, means) in enumerate(zip(sample.shares, sample.means, strict=True)):
        centres = shares @ matrix / shares.sum()
        scaled = (matrix - centres) * np.sqrt(shares)[:, None]
        variances, rotation = np.linalg.eigh(scaled.T @ scaled)
        pulls = (sample.goals - means) * np.sqrt(shares) @ scaled @ rotation
        slopes = pulls / (variances.clip(0) + _RIDGE_PENALTIES[:, None, None]) @ rotation.T
        own = sample.held_folds == fold
        scores[..., own] = slopes @ (matrix[sample.held_rows[own]] - centres).T + means
    best = np.argmin([sample.loss(each) for each in scores])
    intercepts = means[:, 0] - slopes[best] @ centres
    return Fitted(Linear(**terms.arrays, slopes=axes @ slopes[best].T, intercepts=intercepts), scores[best])


def generalised(sample: Sample) -> Fitted:
    """Logistic regression, or Poisson's or Tweedie's. All fits share each pass over the rows."""
    terms, matrix = Terms.of(sample, Scale.LOGARITHMIC)
    axes = _principal_axes(matrix)
    matrix = np.vstack([(matrix @ axes).T, np.ones(len(matrix))])
    shares, starts = sample.shares[:, None], sample.family.link(sample.means)
    curvatures = sample.family.derivatives(starts, sample.means).curvature * np.square(matrix).sum(axis=1)

    def scored(slopes: Array) -> Array:
        return np.asarray((slopes.reshape(-1, len(matrix)) @ matrix).reshape(*starts.shape[:2], -1) + starts)

    def solved(penalty: float, start: Array) -> Array:
        penalties = np.append(np.full(len(matrix) - 1, penalty), 0.01)
        units = 1 / np.sqrt(curvatures + penalties)  # in which the loss is nearly round

        def loss(point: Array) -> tuple[float, Array]:
            slopes = point.reshape(start.shape) * units
            scores = scored(slopes)
            total = (sample.family.losses(scores, sample.goals) * shares).sum()
            descent = sample.family.derivatives(scores, sample.goals).descent * shares
            gradient = penalties * slopes - (descent.reshape(-1, matrix.shape[1]) @ matrix.T).reshape(
                start.shape
            )
            return total + (penalties * slopes**2).sum() / 2, (gradient * units).ravel()

        options = {"maxiter": _STEPS, "ftol": 1e-4}
        found = minimize(loss, (start / units).ravel(), jac=True, method="L-BFGS-B", options=options)
        return np.asarray(found.x.reshape(start.shape) * units)

    least, slopes = np.inf, np.zeros(curvatures.shape)
    for penalty in _GLM_PENALTIES:
        trial = solved(penalty, slopes)
        if (loss := sample.loss(sample.held(scored(trial)))) >= least:
            break
        least, slopes = loss, trial
        if sample.is_late:
            break
    last = slopes[-1].T
    member = Linear(**terms.arrays, slopes=axes @ last[:-1], intercepts=last[-1] + starts[-1, :, 0])
    return Fitted(member, sample.held(scored(slopes)))


def _principal_axes(matrix: Array) -> Array:
    """(terms, rank). The penalty is the same along them, and a wide table has no more of them than rows."""
    is_wide = matrix.shape[1] > len(matrix)
    variances, vectors = np.linalg.eigh(matrix @ matrix.T if is_wide else matrix.T @ matrix)
    kept = variances > 1e-12 * variances[-1]
    return np.asarray(matrix.T @ vectors[:, kept] / np.sqrt(variances[kept]) if is_wide else vectors[:, kept])
