"""scikit-learn estimators that take a dataframe as it is."""

import math
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from schuss.files import FileFormatError
from schuss.files.atomic import StrPath
from schuss.ir.primitives import Array
from schuss.tabular.answers import Answers, is_count
from schuss.tabular.dependence import Groups
from schuss.tabular.export import export_model
from schuss.tabular.model import TableModel, encode
from schuss.tabular.recipe import Labelled, Recipe, Trained
from schuss.tabular.sources.frames import as_table
from schuss.tabular.spellings import spell
from schuss.tabular.survey import AS_ASKED, Survey, survey
from schuss.tabular.table import Kind, Table, factorize
from schuss.tabular.targets import ClassTarget, CountTarget, MeanTarget, QuantileTarget, Target

_SCORING_TIME = 0.7  # of a time limit; the rest is for the held-out rows


@dataclass(repr=False, eq=False)
class TabularEstimator(BaseEstimator, ABC):  # type: ignore[misc]
    """What the classifier and the regressor share.

    Args:
        kinds: How to read some columns, by name: "number", "date", "category", "code" or "ignore".
        folds: The number of cross-validation folds, each with two networks.
        max_epochs: Training stops earlier once the validation score no longer improves.
        time_limit: Seconds within which `fit` ends, provided that they cover compiling and one epoch.
        verbose: Whether to show progress on standard error.
        device: Where to train: "cpu" or "cuda". The fitted model lives on the CPU, and predicts there.
        precision: The type of the products in training: "float32" or "bfloat16".

    Attributes:
        columns_: How each column was read.
        history_: The `History` of the training.
        model_: The preprocessing and the networks.
    """

    _: KW_ONLY
    kinds: Mapping[str, str] | None = None
    folds: int = 5
    max_epochs: int = 100
    time_limit: float | None = None
    random_state: int | np.random.RandomState | None = None
    verbose: bool = False
    device: str = "cpu"
    precision: str = "float32"

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "kinds": [Mapping, None],
        "folds": [Interval(Integral, 2, None, closed="left")],
        "max_epochs": [Interval(Integral, 1, None, closed="left")],
        "time_limit": [Interval(Real, 0, None, closed="right"), None],
        "random_state": ["random_state"],
        "verbose": ["verbose"],
        "device": [StrOptions({"cpu", "cuda"})],
        "precision": [StrOptions({"bfloat16", "float32"})],
    }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def fit(self, X: Any, y: Any, *, X_val: Any = None, y_val: Any = None, groups: Any = None) -> Self:
        """`X_val` and `y_val` take the place of the folds, for stopping and for calibration.

        `groups` has a label for each row, or names a column of `X`. A fold holds out whole groups. By default
        they are those of an id that recurs.
        """
        began = time.monotonic()
        if (X_val is None) != (y_val is None):
            raise ValueError("A validation set needs both X_val and y_val.")
        # A fit that fails must not leave the old model with the new columns and classes.
        if self.__sklearn_is_fitted__():
            delattr(self, "model_")
        table = as_table(X)
        validate_data(self, X, y, skip_check_array=True)
        answers = self._answers(table, y, None)
        if len(table) < 2:
            raise ValueError("X has 1 sample, and training needs one more to validate on.")
        validation = None
        if X_val is not None:
            other = self._table(X_val, [column.name for column in table.columns])
            validation = Labelled(other, self._answers(other, y_val, answers).values)
        self._validate_params()
        found = survey(table, answers, self.kinds or {}, groups if isinstance(groups, str) else None)
        if groups is not None and not isinstance(groups, str):
            found = _grouped(found, groups, len(table))
        _warn_of_dropped(found)
        rows = np.arange(len(table))
        recipe = self._recipe(found, answers, rows, began)
        trained = recipe.train(Labelled(table, answers.values), rows, validation, self._random())
        self.columns_, self.history_, self.model_ = found.reports, trained.history, _model(found, trained)
        return self

    def fit_without(
        self, held_out: Array, table: Table, answers: Answers, found: Survey
    ) -> tuple[TableModel, Callable[[], None]]:
        """A model to score on the `held_out` rows, and a function that completes `fit` with them."""
        began, data, random = time.monotonic(), Labelled(table, answers.values), self._random()
        self._validate_params()
        rows = np.flatnonzero(answers.known)
        first = np.setdiff1d(rows, held_out, assume_unique=True)
        trained = self._recipe(found, answers, first, began, _SCORING_TIME).train(data, first, None, random)
        self.columns_, self.history_ = found.reports, trained.history

        def complete() -> None:
            recipe = self._recipe(found, answers, rows, began)
            self._adopt(_model(found, recipe.extend(trained, data, held_out, random)))

        return _model(found, trained), complete

    def _recipe(self, found: Survey, answers: Answers, rows: Array, began: float, share: float = 1) -> Recipe:
        """It may take a `share` of the time limit."""
        limits = int(self.folds), self.max_epochs, began + share * (self.time_limit or math.inf)
        settings = bool(self.verbose), self.device, self.precision
        return Recipe(found.features, self._target(answers, rows), *limits, *settings, found.groups)

    def _random(self) -> np.random.Generator:
        return np.random.default_rng(check_random_state(self.random_state).randint(2**31))

    def _answers(self, table: Table, y: Any, like: Answers | None) -> Answers:
        """`like` is the training set's, if this is the validation set."""
        name = getattr(y, "name", None)
        values = column_or_1d(y, warn=True)
        check_consistent_length(range(len(table)), values)
        values, classes = self._values(values, like)
        column = name if isinstance(name, str) and name else "target"
        return Answers(column, values, np.ones(len(values), bool), classes)

    @abstractmethod
    def _values(self, y: Array, like: Answers | None) -> tuple[Array, list[Any] | None]: ...

    @abstractmethod
    def _target(self, answers: Answers, rows: Array) -> Target: ...

    def _adopt(self, model: TableModel) -> None:
        """For a model that scikit-learn's checks of `X` and `y` have not described."""
        self.model_ = model
        self.n_features_in_, self.feature_names_in_ = len(model.columns), np.array([*model.columns], object)

    def _table(self, X: Any, names: Sequence[str]) -> Table:
        table = as_table(X, names)
        validate_data(self, X, reset=False, skip_check_array=True)
        return table

    def _encoded(self, X: Any, notes: list[str]) -> Array:
        check_is_fitted(self)
        return encode(self.model_.features, self._table(X, list(self.model_.columns)), notes)

    def _predictions(self, X: Any) -> Array:
        x = self._encoded(X, [])
        for name in self.model_.mostly_unknown(x):
            problem = "was rare or absent in training, so the predictions cannot use it"
            warnings.warn(f"Most of what column {name!r} holds {problem}. notes(X) shows it.", stacklevel=3)
        return self.model_.predict(x)

    def notes(self, X: Any) -> list[str]:
        """For each column that has some, a count of the rows with gaps or with unknown categories."""
        notes: list[str] = []
        self._encoded(X, notes)
        return notes

    def save(self, path: StrPath) -> None:
        """Write one safetensors file with the preprocessing and the weights: no rows, and no pickle."""
        check_is_fitted(self)
        parameters = {name: _as_json(value) for name, value in self.get_params().items()}
        del parameters["device"]  # it belongs to the machine, not to the model
        self.model_.save(path, {"parameters": parameters, "named": hasattr(self, "feature_names_in_")})

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """The estimator in a file from `save` or from `schuss train`."""
        model, settings = TableModel.load(path)
        kind = TabularClassifier if isinstance(model.target, ClassTarget) else TabularRegressor
        try:
            estimator = kind(**settings.get("parameters", {}))
            estimator._validate_params()
        except TypeError as error:
            raise FileFormatError(f"{path} is damaged: its settings are wrong ({error}).") from None
        if not isinstance(estimator, cls):
            raise TypeError(f"{path} holds a model for {model.target.task}. Use {kind.__name__}.load.")
        estimator._adopt(model)
        if not settings.get("named"):
            del estimator.feature_names_in_
        return estimator

    def export_onnx(self, path: StrPath) -> None:
        """Write the model with its preprocessing, as a graph with an input for each column that it uses."""
        check_is_fitted(self)
        export_model(self.model_, path)


def _model(found: Survey, trained: Trained) -> TableModel:
    kinds = {report.name: report.kind for report in found.reports}
    return TableModel(kinds, found.features, trained.target, trained.ensemble)


def _warn_of_dropped(found: Survey) -> None:
    dropped = [each for each in found.reports if each.kind is Kind.IGNORE and each.details != AS_ASKED]
    if dropped:
        reasons = "; ".join(f"{each.name!r} ({each.details})" for each in dropped[:10])
        more = f", and {len(dropped) - 10:,} more" if len(dropped) > 10 else ""
        warnings.warn(f"The model leaves out {reasons}{more}. kinds= says how to read one.", stacklevel=3)


def _grouped(found: Survey, groups: Any, rows: int) -> Survey:
    """With the user's labels in the place of the groups that were guessed."""
    labels, codes = factorize(map(spell, column_or_1d(groups).tolist()))
    check_consistent_length(range(rows), codes)
    if len(labels) < 2:
        raise ValueError("groups has only one value, so no group can be held out.")
    gaps = np.array([not label for label in labels])[codes]
    given = Groups.of("groups", np.where(gaps, -1, codes), False)
    return found if found.groups and found.groups.is_like(given) else found._replace(groups=given)


def _as_json(parameter: Any) -> Any:
    if isinstance(parameter, Mapping):
        return {str(name): str(kind) for name, kind in parameter.items()}
    return None if isinstance(parameter, np.random.RandomState) else np.asarray(parameter).tolist()


@dataclass(repr=False, eq=False)
class TabularClassifier(ClassifierMixin, TabularEstimator):  # type: ignore[misc]
    """An ensemble of networks with calibrated probabilities. `TabularEstimator` lists the parameters."""

    def _values(self, y: Array, like: Answers | None) -> tuple[Array, list[Any]]:
        if y.dtype == object:
            if gaps := [row for row, label in enumerate(y) if _is_gap(label)]:
                raise ValueError(f"y has no class in row {gaps[0]}. Drop such rows, or give them a class.")
            y = y if isinstance(y[0], str) else np.array(y.tolist(), np.result_type(*set(map(type, y))))
        check_classification_targets(y)
        if like is None:
            self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class, so there is nothing to learn.")
        if len(unknown := np.setdiff1d(y, self.classes_)):
            raise ValueError(f"y_val has the class {unknown.tolist()[0]!r}, which y lacks.")
        return np.searchsorted(self.classes_, y), self.classes_.tolist()

    def _target(self, answers: Answers, rows: Array) -> Target:
        assert answers.classes is not None
        return ClassTarget.fit(answers.column, answers.classes, answers.values[rows])

    def _adopt(self, model: TableModel) -> None:
        super()._adopt(model)
        assert isinstance(model.target, ClassTarget)
        self.classes_ = np.array(model.target.classes)

    def predict_proba(self, X: Any) -> Array:
        return self._predictions(X)

    def predict(self, X: Any) -> Array:
        best = self._predictions(X).argmax(axis=1)
        return np.asarray(self.classes_[best])


def _is_gap(label: object) -> bool:
    return not isinstance(label, str) and not spell(label)


@dataclass(repr=False, eq=False, kw_only=True)
class TabularRegressor(RegressorMixin, TabularEstimator):  # type: ignore[misc]
    """An ensemble of networks for a number. `TabularEstimator` lists the other parameters.

    Args:
        quantiles: Predict this quantile and not the mean. A rising list gives a column for each.
    """

    quantiles: float | Sequence[float] | None = None

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **TabularEstimator._parameter_constraints,
        "quantiles": [Real, "array-like", None],
    }

    def _values(self, y: Array, like: Answers | None) -> tuple[Array, None]:
        return check_array(y, dtype=np.float64, ensure_2d=False, input_name="y"), None

    def _target(self, answers: Answers, rows: Array) -> Target:
        if self.quantiles is None:
            values = answers.values[rows]
            counts = is_count(answers.column, answers.values[answers.known]) and values.any()
            return (CountTarget if counts else MeanTarget).fit(answers.column, values)
        levels = np.ravel(self.quantiles).astype(np.float64)
        if not len(levels) or not (np.diff([0, *levels, 1]) > 0).all():
            raise ValueError(f"quantiles must rise, and lie between 0 and 1, but are {self.quantiles!r}.")
        return QuantileTarget.at_levels(answers.column, answers.values[rows], levels.tolist())

    def predict(self, X: Any) -> Array:
        predictions = self._predictions(X)
        return predictions if np.asarray(self.quantiles).ndim else predictions[:, 0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², of the quantile nearest the median if there are several."""
        predictions, target = self._predictions(X), self.model_.target
        assert isinstance(target, MeanTarget)
        return float(r2_score(y, target.central(predictions), sample_weight=sample_weight))
