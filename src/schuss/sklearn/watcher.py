"""What scikit-learn does between epochs: score, lower the rate, and decide when to stop."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from schuss.sklearn.network import Weights
from schuss.sklearn.solvers import Solver
from schuss.train import History

if TYPE_CHECKING:
    from schuss.sklearn.base import BaseMLP

_ADAPTIVE_DIVISOR, _LEAST_ADAPTIVE_RATE = 5, 1e-6


class Watcher:
    """A callback for `fit`. It takes over the estimator's record, which `publish` brings up to date."""

    def __init__(
        self, mlp: "BaseMLP", solver: Solver, rows: int, validate: Callable[[Weights], float] | None
    ) -> None:
        self._mlp, self._solver, self._rows, self._validate = mlp, solver, rows, validate
        self._schedule = mlp.learning_rate if mlp.solver == "sgd" else "constant"
        self._stalled: int = getattr(mlp, "_no_improvement_count", 0)
        # Higher is better: the validation score, or the loss negated.
        self._sign = 1 if validate else -1
        best = getattr(mlp, "best_validation_score_" if validate else "best_loss_", None)
        self._best = -math.inf if best is None else self._sign * best
        self.best_weights = Weights(mlp.coefs_, mlp.intercepts_) if validate and best is not None else None
        self.losses: list[float] = []
        self.scores: list[float] = []
        self.converged = False

    def __call__(self, history: History) -> bool:
        mlp = self._mlp
        self.losses.append(history.loss[-1])
        self._say(f"Iteration {len(self.losses)}, loss = {self.losses[-1]:.8f}")
        merit = -self.losses[-1]
        if self._validate:
            weights = self._solver.network.weights()
            self.scores.append(merit := self._validate(weights))
            self._say(f"Validation score: {merit:f}")
            if merit > self._best:
                self.best_weights = weights.copied(mlp.coefs_[0].dtype)
        self._stalled = 0 if merit >= self._best + mlp.tol else self._stalled + 1
        self._best = max(self._best, merit)
        if self._schedule == "invscaling":
            self._solver.set_rate(mlp.learning_rate_init / (self._seen + 1) ** mlp.power_t)
        if self._stalled > mlp.n_iter_no_change:
            self._give_up_or_slow_down()
        return self.converged

    def diverged(self) -> None:
        self.losses.append(math.nan)
        self.scores.append(math.nan)

    def publish(self) -> None:
        mlp, validates = self._mlp, self._validate is not None
        mlp.n_iter_, mlp.t_, mlp._no_improvement_count = len(self.losses), self._seen, self._stalled
        mlp.loss_curve_ = getattr(mlp, "loss_curve_", [])
        mlp.loss_curve_.extend(self.losses)  # in place, since a stream of calls makes it long
        mlp.loss_ = mlp.loss_curve_[-1] if mlp.loss_curve_ else math.nan
        mlp.best_loss_ = None if validates else -self._best
        mlp.best_validation_score_ = self._best if validates else None
        earlier = getattr(mlp, "validation_scores_", None) or []
        mlp.validation_scores_ = [*earlier, *self.scores] if validates else None

    @property
    def _seen(self) -> int:
        return self._mlp.t_ + self._rows * len(self.losses)

    def _give_up_or_slow_down(self) -> None:
        mlp, solver = self._mlp, self._solver
        if self._schedule == "adaptive" and solver.rate > _LEAST_ADAPTIVE_RATE:
            solver.set_rate(solver.rate / _ADAPTIVE_DIVISOR)
            self._stalled, outcome = 0, f"The rate is now {solver.rate:g}."
        else:
            self.converged, outcome = True, "Stopping."
        watched = "validation score" if self._validate else "training loss"
        self._say(
            f"The {watched} has not improved by tol={mlp.tol:g} in {mlp.n_iter_no_change} epochs. {outcome}"
        )

    def _say(self, line: str) -> None:
        if self._mlp.verbose:
            print(line)
