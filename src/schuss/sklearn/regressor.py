"""The regressor: numbers or counts out."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_array
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if

from schuss.ir.primitives import Array
from schuss.sklearn.base import BaseMLP, takes_steps
from schuss.sklearn.rows import Rows

_OUT_ACTIVATIONS = {"squared_error": "identity", "poisson": "exp"}


@dataclass(repr=False, eq=False)
class _LossFirst:
    """A dataclass takes its last base's fields first, and scikit-learn's regressor starts with `loss`."""

    loss: str = "squared_error"


@dataclass(repr=False, eq=False)
class MLPRegressor(RegressorMixin, BaseMLP, _LossFirst):  # type: ignore[misc]
    """`sklearn.neural_network.MLPRegressor`, trained on compiled code.

    It has the same parameters, methods and fitted attributes, and `dropout`, `precision` and `device`
    besides, as `MLPClassifier` describes them.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **BaseMLP._parameter_constraints,
        "loss": [StrOptions(set(_OUT_ACTIVATIONS))],
    }

    @available_if(takes_steps)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch."""
        with self._all_or_nothing():
            x, y = self._checked(X, y)
            self._learn_outputs(y)
            self._train(self._rows(x, y, sample_weight), None, incremental=True)
        return self

    def predict(self, X: Any) -> Array:
        """A number for each row, or a row of them if `y` had several columns."""
        values = self._values(self._logits(X))
        return values.ravel() if self.n_outputs_ == 1 else values

    def _values(self, logits: Array) -> Array:
        return np.exp(logits) if self.out_activation_ == "exp" else logits

    def _checked(self, X: Any, y: Any, reset: bool = True) -> tuple[Any, Array]:
        x, y = super()._checked(X, y, reset)
        return x, check_array(y.reshape(len(y), -1), dtype=np.float64, input_name="y")

    def _learn_outputs(self, y: Array) -> None:
        self.n_outputs_, self.out_activation_ = y.shape[1], _OUT_ACTIVATIONS[self.loss]

    def _rows(self, x: Any, y: Array, sample_weight: Any) -> Rows:
        if self.loss == "poisson" and y.min() < 0:
            raise ValueError(f"loss='poisson' is for counts and rates, but y has the value {y.min():g}.")
        return super()._rows(x, y, sample_weight)

    def _merit(self, logits: Array, rows: Rows) -> float:
        values = self._values(logits)
        if not np.isfinite(values).all():
            return np.nan
        return float(r2_score(rows.target, values, sample_weight=rows.weights))
