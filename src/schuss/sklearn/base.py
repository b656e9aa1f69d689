"""What the classifier and the regressor share: the parameters, and the course of a fit."""

import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state, column_or_1d
from sklearn.utils._param_validation import Interval, Options, StrOptions
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from schuss.ir.primitives import Array, DType
from schuss.sklearn.network import ACTIVATIONS, Design, Weights
from schuss.sklearn.rows import Rows
from schuss.sklearn.solvers import Solver
from schuss.sklearn.watcher import Watcher
from schuss.train import DivergenceError

_INPUT = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}
_AUTO_BATCH = 200
_LBFGS_BATCH = 256  # bounds the memory, and leaves the result as it is
_FLOAT32_LIMIT = 1e6  # Adam squares gradients, which grow as the data's square: this keeps them in range
_DIVERGED = (
    "Solver produced non-finite parameter weights. The input data may contain large values and need to be "
    "preprocessed."
)
_LEARNED = (
    *("coefs_", "intercepts_", "classes_", "t_", "_solver", "_no_improvement_count"),
    *("loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_"),
)

_COUNT = Interval(Integral, 1, None, closed="left")
_AT_LEAST_0 = Interval(Real, 0, None, closed="left")
_POSITIVE = Interval(Real, 0, None, closed="neither")
_BELOW_1 = Interval(Real, 0, 1, closed="left")


def takes_steps(mlp: "BaseMLP") -> bool:
    if mlp.solver == "lbfgs":
        raise AttributeError("partial_fit needs solver='adam' or solver='sgd', not 'lbfgs'.")
    return True


@dataclass(repr=False, eq=False)
class BaseMLP(BaseEstimator):  # type: ignore[misc]
    """`coefs_` and `intercepts_` are the model: each call starts from them, so they may be set by hand."""

    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"
    _: KW_ONLY
    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: int | np.random.RandomState | None = None
    tol: float = 1e-4
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    dropout: float = 0.0
    precision: str = "auto"
    device: str = "cpu"

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "hidden_layer_sizes": ["array-like", _COUNT],
        "activation": [StrOptions(set(ACTIVATIONS))],
        "solver": [StrOptions({"adam", "sgd", "lbfgs"})],
        "batch_size": [StrOptions({"auto"}), _COUNT],
        "learning_rate": [StrOptions({"constant", "invscaling", "adaptive"})],
        "precision": [StrOptions({"auto", "bfloat16", "float32", "float64"})],
        "device": [StrOptions({"cpu", "cuda"})],
        "momentum": [Interval(Real, 0, 1, closed="both")],
        "n_iter_no_change": [_COUNT, Options(Real, {math.inf})],
        "random_state": ["random_state"],
        "verbose": ["verbose"],
        **{name: [_COUNT] for name in ("max_iter", "max_fun")},
        **{name: [_AT_LEAST_0] for name in ("alpha", "power_t", "tol")},
        **{name: [_POSITIVE] for name in ("learning_rate_init", "epsilon")},
        **{name: [_BELOW_1] for name in ("validation_fraction", "beta_1", "beta_2", "dropout")},
        **{name: ["boolean"] for name in ("shuffle", "warm_start", "nesterovs_momentum", "early_stopping")},
    }

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Train on `X` and `y`. With `early_stopping`, `X_val` and `y_val` replace the random split."""
        with self._all_or_nothing():
            if not self.warm_start:
                self._forget()
            x, y = self._checked(X, y)
            self._learn_outputs(y)
            rows, held_out = self._rows(x, y, sample_weight), None
            if any(part is not None for part in (X_val, y_val, sample_weight_val)):
                if X_val is None or y_val is None or not self.early_stopping or self.solver == "lbfgs":
                    raise ValueError(
                        "A validation set needs both X_val and y_val, early_stopping=True, and solver='adam' "
                        "or 'sgd'."
                    )
                held_out = self._rows(*self._checked(X_val, y_val, reset=False), sample_weight_val)
            self._train(rows, held_out, incremental=False)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    # For the subclasses to fill in

    def _learn_outputs(self, y: Array) -> None:
        """Set `n_outputs_` and `out_activation_`, or hold `y` against those of an earlier call."""
        raise NotImplementedError

    def _rows(self, x: Any, y: Array, sample_weight: Any) -> Rows:
        """Here the target stays as it is. A subclass encodes it for the loss."""
        weights = _check_sample_weight(sample_weight, x, dtype=np.float64, ensure_non_negative=True)
        return Rows(x, y, weights)

    def _strata(self, rows: Rows) -> Array | None:
        return None

    def _merit(self, logits: Array, rows: Rows) -> float:
        """What `score` would give."""
        raise NotImplementedError

    # Input and output

    def _checked(self, X: Any, y: Any, reset: bool = True) -> tuple[Any, Array]:
        reset = reset and not self.__sklearn_is_fitted__()
        x, y = validate_data(self, X, y, reset=reset, multi_output=True, **_INPUT)
        y = y.toarray() if hasattr(y, "toarray") else y
        return x, column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y

    def _logits(self, X: Any) -> Array:
        check_is_fitted(self)
        x = validate_data(self, X, reset=False, **_INPUT)
        return Weights(self.coefs_, self.intercepts_).logits(x, self.activation)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """After a call that fails, the next goes as if that one had never been made."""
        self._validate_params()
        before, curve, random = vars(self).copy(), getattr(self, "loss_curve_", []), self.random_state
        with ExitStack() as undo:
            undo.callback(setattr, self, "__dict__", before)
            undo.callback(curve.__delitem__, slice(len(curve), None))
            if "_solver" in before:
                undo.callback(self._solver.rewinding())
            if isinstance(random, np.random.RandomState):
                undo.callback(random.set_state, random.get_state(legacy=False))
            yield
            undo.pop_all()

    def _forget(self) -> None:
        for name in _LEARNED:
            self.__dict__.pop(name, None)

    # Training

    def _train(self, rows: Rows, held_out: Rows | None, incremental: bool) -> None:
        if incremental and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True: score between the calls.")
        if self.solver == "lbfgs" and self.dropout:
            raise ValueError("solver='lbfgs' needs a loss without noise, so dropout needs 'adam' or 'sgd'.")
        random = check_random_state(self.random_state)
        self._start_weights(rows.x, random)
        if self.solver == "lbfgs":
            converged = self._search(rows)
        else:
            if self.early_stopping and held_out is None:
                rows, held_out = rows.split(self.validation_fraction, self._strata(rows), random)
            # An integer `random_state` gives each call the same draw, and each needs its own masks and order.
            seed = int(random.randint(2**31)) + self.t_
            converged = self._descend(rows, held_out, incremental, seed)
        if not converged:
            limit = "max_iter or max_fun" if self.solver == "lbfgs" else "max_iter"
            self._warn(
                f"The solver reached {limit} after {self.n_iter_} iterations, and has not converged. "
                "Allow more, or scale the data."
            )

    def _start_weights(self, x: Any, random: np.random.RandomState) -> None:
        hidden = np.ravel(self.hidden_layer_sizes).tolist()
        if not all(isinstance(width, int) and width > 0 for width in hidden):
            raise ValueError(f"hidden_layer_sizes must be > 0 and whole, got {self.hidden_layer_sizes!r}.")
        widths = [x.shape[1], *hidden, self.n_outputs_]
        if not self.__sklearn_is_fitted__():
            self.coefs_, self.intercepts_ = Weights.drawn(widths, self.activation, random).copied(x.dtype)
        elif (known := [len(self.coefs_[0]), *map(len, self.intercepts_)]) != widths:
            raise ValueError(
                f"The fitted layers have widths {known}, but X, hidden_layer_sizes and y call for {widths}. "
                "To start afresh, call fit with warm_start=False."
            )
        elif self.early_stopping:
            # Spend the same random numbers, or a warm start would validate on rows that it has trained on.
            Weights.drawn(widths, self.activation, random)
        self.n_layers_, self.t_ = len(widths), getattr(self, "t_", 0)

    def _prepared_solver(self, dtype: DType, carry_on: bool) -> Solver:
        weights = Weights(self.coefs_, self.intercepts_)
        reports_mean = self.out_activation_ == "identity" and self.solver != "lbfgs"
        design = Design(self.activation, self.out_activation_, float(self.dropout), reports_mean)
        solver: Solver | None = getattr(self, "_solver", None)
        if solver is None or not solver.serves(self, weights, design):
            solver = Solver(self, weights.copied(dtype), design)
        solver.prepare(self, weights, dtype, carry_on)
        return solver

    def _float_type(self, rows: Rows, batch_size: int) -> DType:
        """float32's rounding is far below both the size of Adam's steps and the noise of mini-batches."""
        if self.precision != "auto":
            return np.dtype(np.float64 if self.precision == "float64" else np.float32)
        noisy = self.solver == "adam" and rows.size > batch_size
        return np.dtype(np.float32 if noisy and rows.largest() <= _FLOAT32_LIMIT else rows.x.dtype)

    def _search(self, rows: Rows) -> bool:
        solver = self._prepared_solver(self._float_type(rows, rows.size), carry_on=False)
        try:
            solver.run(rows, self.alpha, _LBFGS_BATCH, shuffle=False, epochs=1)
        except DivergenceError as error:
            raise ValueError(_DIVERGED) from error
        self._keep(solver.network.weights())
        outcome = solver.optimizer.outcome
        self.n_iter_, self.loss_ = outcome.iterations, outcome.loss
        if self.out_activation_ == "identity":  # the sum over outputs is minimised, and the mean reported
            penalty = (
                0.5 * self.alpha * sum(np.square(coef).sum() for coef in self.coefs_) / rows.weights.sum()
            )
            self.loss_ = float(penalty + (self.loss_ - penalty) / self.n_outputs_)
        return bool(outcome.converged)

    def _descend(self, rows: Rows, held_out: Rows | None, incremental: bool, seed: int) -> bool:
        if held_out is not None and held_out.size < 2:
            raise ValueError("The validation set is too small: early stopping needs at least 2 rows in it.")
        size = _AUTO_BATCH if self.batch_size == "auto" else int(self.batch_size)
        self._solver = solver = self._prepared_solver(self._float_type(rows, size), carry_on=incremental)
        watcher = Watcher(self, solver, rows.size, held_out and partial(self._validate, held_out))
        epochs, ended_early = 1 if incremental else self.max_iter, True
        try:
            solver.run(rows, self.alpha, size, self.shuffle, epochs=epochs, seed=seed, callbacks=watcher)
            ended_early = watcher.converged
        except KeyboardInterrupt:
            if incremental:
                raise  # or the caller's loop could not be stopped
            self._warn("Training interrupted by user.", UserWarning)
        except DivergenceError as error:
            rate = error.suggested_lr
            advice = "" if rate is None else f" learning_rate_init={rate:g} was stable in a trial run."
            if watcher.best_weights is None:
                raise ValueError(_DIVERGED + advice) from None
            watcher.diverged()
            self._warn(f"Training diverged, and ends with the weights that validated best.{advice}")
        watcher.publish()
        self._keep(watcher.best_weights or solver.network.weights())
        return incremental or ended_early

    def _validate(self, rows: Rows, weights: Weights) -> float:
        with np.errstate(all="ignore"):
            return self._merit(weights.logits(rows.x, self.activation), rows)

    def _keep(self, weights: Weights) -> None:
        self.coefs_, self.intercepts_ = weights.copied(self.coefs_[0].dtype)

    def _warn(self, message: str, category: type[Warning] = ConvergenceWarning) -> None:
        warnings.warn(message, category, stacklevel=2)
