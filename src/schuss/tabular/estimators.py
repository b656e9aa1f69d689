"""scikit-learn estimators that take a dataframe as it is."""

import math
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from os import PathLike
from typing import Any, ClassVar, Self

import narwhals as nw
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from schuss.files import FileFormatError
from schuss.files.atomic import StrPath
from schuss.ir.primitives import Array
from schuss.tabular import few_rows, reasons
from schuss.tabular.aims import Aims, Loss
from schuss.tabular.answers import Answers
from schuss.tabular.bags.feature import BagFeature
from schuss.tabular.dependence import Groups
from schuss.tabular.export import export_model
from schuss.tabular.features import ColumnReport
from schuss.tabular.fitting import finished, labelled, objective_for
from schuss.tabular.model import TableModel, encode
from schuss.tabular.objective import Objective
from schuss.tabular.pictures.feature import PictureSettings
from schuss.tabular.recipe import Recipe
from schuss.tabular.sources.frames import as_table, few_cells, is_wide, place_of, some_columns, wide_table
from schuss.tabular.spellings import spell
from schuss.tabular.survey import AS_ASKED, Survey, survey
from schuss.tabular.table import Kind, Table, factorize
from schuss.tabular.targets import ClassTarget, MeanTarget, with_places

_SCORING_TIME = 0.7  # of a time limit; the rest is for the held-out rows


@dataclass(repr=False, eq=False)
class TabularEstimator(BaseEstimator, ABC):  # type: ignore[misc]
    """What the classifier and the regressor share.

    Args:
        kinds: How to read some columns, by name: "number", "date", "category", "code", "text", "image"
            or "ignore".
        folds: The number of cross-validation folds, each with two networks.
        max_epochs: Training stops earlier once the validation score no longer improves.
        time_limit: Seconds within which `fit` ends, provided that they cover compiling and one epoch.
        verbose: Whether to show progress on standard error.
        device: Where to train: "cpu" or "cuda". The fitted model lives on the CPU, and predicts there.
        precision: The type of the products in training: "float32" or "bfloat16".
        picture_weights: A folder with the pretrained network for pictures, which is otherwise downloaded.

    Attributes:
        columns_: How each column was read.
        feature_importances_: Each column's share in what moves the predictions.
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
    picture_weights: StrPath | None = None

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "kinds": [Mapping, None],
        "folds": [Interval(Integral, 2, None, closed="left")],
        "max_epochs": [Interval(Integral, 1, None, closed="left")],
        "time_limit": [Interval(Real, 0, None, closed="right"), None],
        "random_state": ["random_state"],
        "verbose": ["verbose"],
        "device": [StrOptions({"cpu", "cuda"})],
        "precision": [StrOptions({"bfloat16", "float32"})],
        "picture_weights": [str, PathLike, None],
    }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        tags.target_tags.multi_output = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        groups: Any = None,
    ) -> Self:
        """`y` has a column for each target, if there are several.

        `X_val` and `y_val` take the place of the folds, for stopping and for calibration.

        `groups` has a label for each row, or names a column of `X`. A fold holds out whole groups. By default
        they are those of an id that recurs.
        """
        began = time.monotonic()
        if (X_val is None) != (y_val is None) or (y_val is None and sample_weight_val is not None):
            raise ValueError("A validation set needs both X_val and y_val.")
        # A fit that fails must not leave the old model with the new columns and classes.
        if self.__sklearn_is_fitted__():
            delattr(self, "model_")
        table = wide_table(X) if (wide := is_wide(X)) else as_table(X)
        if wide and self._kinds():
            raise ValueError(
                "The columns of a wide sparse matrix are all numbers, so it takes no kinds or exposure."
            )
        validate_data(self, X, y, skip_check_array=True)
        answers = self._answers(table, y, sample_weight, None)
        if answers[0].known.sum() < 2:
            raise ValueError("X has 1 sample, and training needs one more to validate on.")
        self._validate_params()
        pictures = PictureSettings(self.picture_weights, self.time_limit, bool(self.verbose))
        found = survey(
            table, answers[0], self._kinds(), groups if isinstance(groups, str) else None, pictures
        )
        if groups is not None and not isinstance(groups, str):
            found = _grouped(found, groups, len(table))
        _warn_of_dropped(found)
        notes = found.notes
        data, validation = labelled(found, table, answers, notes), None
        if X_val is not None:
            other = self._table(X_val, [column.name for column in table.columns], wide)
            validation = labelled(
                found, other, self._answers(other, y_val, sample_weight_val, answers), notes
            )
        for note in notes:
            warnings.warn(note, stacklevel=2)
        recipe = self._recipe(found, objective_for(self._aims(), data, data.rows, validation), began)
        trained = recipe.train(data, data.rows, validation, self._random())
        self.columns_, self.history_ = found.reports, trained.history
        self.model_ = finished(found, trained, data.rows)
        return self

    def fit_without(
        self, held_out: Array, table: Table, answers: list[Answers], found: Survey, aims: Aims
    ) -> tuple[TableModel, Callable[[], None]]:
        """A model to score on the `held_out` rows, and a function that completes `fit` with them."""
        began, data, random = time.monotonic(), labelled(found, table, answers, []), self._random()
        self._validate_params()
        first = np.setdiff1d(data.rows, held_out, assume_unique=True)
        recipe = self._recipe(found, objective_for(aims, data, first), began, _SCORING_TIME)
        trained = recipe.train(data, first, None, random)
        self.columns_, self.history_ = found.reports, trained.history

        def complete() -> None:
            recipe = self._recipe(found, objective_for(aims, data, data.rows), began)
            self._adopt(finished(found, recipe.extend(trained, data, held_out, random), data.rows))

        self._adopt(finished(found, trained, first))
        return self.model_, complete

    def _recipe(self, found: Survey, objective: Objective, began: float, share: float = 1) -> Recipe:
        """It may take a `share` of the time limit."""
        limits = int(self.folds), self.max_epochs, began + share * (self.time_limit or math.inf)
        settings = bool(self.verbose), self.device, self.precision
        return Recipe(found.inputs, objective, *limits, *settings, found.groups)

    def _kinds(self) -> Mapping[str, str]:
        return self.kinds or {}

    def _random(self) -> np.random.Generator:
        return np.random.default_rng(check_random_state(self.random_state).randint(2**31))

    def _answers(self, table: Table, y: Any, weights: Any, like: list[Answers] | None) -> list[Answers]:
        """`like` is the training set's, if this is the validation set."""
        columns = _target_columns(y)
        if like and len(like) != len(columns):
            raise ValueError(f"y has {len(like)} targets, and y_val has {len(columns)}.")
        check_consistent_length(range(len(table)), *columns.values())
        known = np.ones(len(table), bool)
        read = zip(columns, self._values(list(columns.values()), like), strict=True)
        answers = [Answers(name, values, known, classes) for name, (values, classes) in read]
        if weights is None:
            return answers
        weights = _check_sample_weight(weights, known, dtype=np.float64, ensure_non_negative=True)
        return [each.weighted(weights) for each in answers]

    @abstractmethod
    def _values(self, y: list[Array], like: list[Answers] | None) -> list[tuple[Array, list[Any] | None]]: ...

    @abstractmethod
    def _aims(self) -> Aims: ...

    def _adopt(self, model: TableModel) -> None:
        """For a model that scikit-learn's checks of `X` and `y` have not described."""
        self.model_ = model
        self.columns_ = [*model.reports] or [ColumnReport(*each, None, "") for each in model.columns.items()]
        self.n_features_in_, self.feature_names_in_ = len(model.columns), np.array([*model.columns], object)
        if matrix := _matrix_of(model):
            self.n_features_in_ = matrix.size

    def _table(self, X: Any, names: Sequence[str], wide: bool) -> Table:
        if wide:
            validate_data(self, X, reset=False, skip_check_array=True)
            return wide_table(X, names)
        table = as_table(X, names)
        validate_data(self, X, reset=False, skip_check_array=True)
        return table

    def _encoded(self, X: Any, notes: list[str]) -> Array:
        check_is_fitted(self)
        table = self._table(X, list(self.model_.columns), _matrix_of(self.model_) is not None)
        return encode(self.model_.features, table, notes)

    def _quickly_encoded(self, X: Any) -> Array:
        """The same, without notes."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        names = list(self.model_.columns)
        cells = few_cells(X, names if hasattr(self, "feature_names_in_") else None, few_rows.MOST_ROWS)
        if cells is None or not cells.shape[1] == len(names) == self.n_features_in_:
            return self._encoded(X, [])
        x, left = self.model_.few_rows.encode(cells)
        if left:
            own = [each.column for each, _ in left]
            table = some_columns(X, list(map(names.index, own)), own)
            x[:, np.r_[*(inputs for _, inputs in left)]] = encode([each for each, _ in left], table, [])
        return x

    def _predictions(self, X: Any) -> list[Array]:
        """For each target."""
        x = self._quickly_encoded(X)
        for name in self.model_.mostly_unknown(x):
            problem = "was rare or absent in training, so the predictions cannot use it"
            warnings.warn(f"Most of what column {name!r} holds {problem}. notes(X) shows it.", stacklevel=3)
        predictions = self.model_.predict(x)
        return [predictions[:, place] for _, place in with_places(self.model_.targets)]

    @property
    def feature_importances_(self) -> Array:
        check_is_fitted(self)
        if not (shares := self.model_.importance_by_column):
            raise AttributeError("This model was saved without feature_importances_. Train it again.")
        if (matrix := _matrix_of(self.model_)) is None:
            return np.array([shares.get(name, 0.0) for name in self.model_.columns])
        importances = matrix.shares * shares.pop(matrix.column)
        importances[list(map(place_of, shares))] += list(shares.values())
        return importances

    def reasons(self, X: Any, count: int = 3, target: int = 0) -> list[dict[str, float]]:
        """For each row, the `count` columns that move its prediction furthest from an average row's.

        An effect is in the target's unit; for counts and amounts, on their logarithm; and for classes, on
        the log-odds of the predicted one. `target` chooses among several.
        """
        if count < 1:
            raise ValueError(f"count must be at least 1, not {count}.")
        x = self._encoded(X, [])
        columns, effects = reasons.main_reasons(self.model_, x, self.model_.predict(x), target, count)
        return [dict(zip(*row, strict=True)) for row in zip(columns.tolist(), effects.tolist(), strict=True)]

    def notes(self, X: Any) -> list[str]:
        """For each column that has some, a count of the rows with gaps or with unknown categories."""
        notes: list[str] = []
        self._encoded(X, notes)
        return notes

    def save(self, path: StrPath) -> None:
        """Write one safetensors file with the preprocessing and the weights: no rows, and no pickle."""
        check_is_fitted(self)
        parameters = {name: _as_json(value) for name, value in self.get_params().items()}
        del (
            parameters["device"],
            parameters["picture_weights"],
        )  # they are the machine's, not the model's
        self.model_.save(path, {"parameters": parameters, "named": hasattr(self, "feature_names_in_")})

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """The estimator in a file from `save` or from `schuss train`."""
        model, settings = TableModel.load(path)
        if len({each.task for each in model.targets}) > 1:
            raise TypeError(
                f"{path} predicts both classes and numbers, which only `schuss predict` can give."
            )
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


def _matrix_of(model: TableModel) -> BagFeature | None:
    """The wide sparse matrix that it reads."""
    return next(
        (each for each in model.features if isinstance(each, BagFeature) and each.kind is Kind.SPARSE), None
    )


def _target_columns(y: Any) -> dict[str, Array]:
    frame = nw.from_native(y, pass_through=True, eager_only=True)
    if isinstance(frame, nw.DataFrame) and frame.shape[1] > 1:
        return {str(each.name): each.to_numpy() for each in frame.iter_columns()}
    matrix = y.toarray() if sparse.issparse(y) else np.asarray(y)
    if matrix.ndim == 2 and matrix.shape[1] > 1:
        return {f"y{index}": each for index, each in enumerate(matrix.T)}
    name = getattr(y, "name", None)
    return {name if isinstance(name, str) and name else "target": column_or_1d(y, warn=True)}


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
        return {
            spell(name): each if isinstance(each, str) else float(each) for name, each in parameter.items()
        }
    if isinstance(parameter, list | tuple):
        return list(map(_as_json, parameter))
    return None if isinstance(parameter, np.random.RandomState) else np.asarray(parameter).tolist()


@dataclass(repr=False, eq=False, kw_only=True)
class TabularClassifier(ClassifierMixin, TabularEstimator):  # type: ignore[misc]
    """An ensemble of networks with calibrated probabilities. `TabularEstimator` lists the other parameters.

    Args:
        class_weight: How much each class counts, or "balanced". A class that is not listed counts 1.
    """

    class_weight: Mapping[Any, float] | str | None = None

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **TabularEstimator._parameter_constraints,
        "class_weight": [Mapping, StrOptions({"balanced"}), None],
    }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _values(self, y: list[Array], like: list[Answers] | None) -> list[tuple[Array, list[Any] | None]]:
        y = list(map(_as_labels, y))
        if like is None:
            are_flags = len(y) > 1 and all(np.isin(each, (0, 1)).all() for each in y)  # one may be all zeros
            found = [np.array([0, 1], each.dtype) if are_flags else np.unique(each) for each in y]
            self.classes_ = found if len(found) > 1 else found[0]
        for labels, classes in zip(y, self._classes, strict=True):
            if len(classes) < 2:
                raise ValueError("y has only one class, so there is nothing to learn.")
            if len(unknown := np.setdiff1d(labels, classes)):
                raise ValueError(f"y_val has the class {unknown.tolist()[0]!r}, which y lacks.")
        return [
            (np.searchsorted(own, labels), own.tolist()) for labels, own in zip(y, self._classes, strict=True)
        ]

    @property
    def _classes(self) -> list[Array]:
        return self.classes_ if isinstance(self.classes_, list) else [self.classes_]

    def _aims(self) -> Aims:
        return Aims(self.class_weight)

    def _adopt(self, model: TableModel) -> None:
        super()._adopt(model)
        found = [np.array(each.classes) for each in model.targets if isinstance(each, ClassTarget)]
        self.classes_ = found if len(found) > 1 else found[0]

    def predict_proba(self, X: Any) -> Any:
        """With several targets, a list of such matrices."""
        probabilities = self._predictions(X)
        return probabilities if len(probabilities) > 1 else probabilities[0]

    def predict(self, X: Any) -> Array:
        pairs = zip(self._predictions(X), self._classes, strict=True)
        best = [classes[each.argmax(axis=1)] for each, classes in pairs]
        if len({each.dtype.kind for each in best}) > 1:  # numbers must not turn into text
            best = [each.astype(object) for each in best]
        return np.stack(best, axis=1) if len(best) > 1 else np.asarray(best[0])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy. With several targets, a row is right if all of them are."""
        predicted = self.predict(X)
        if predicted.ndim == 1:
            return float(accuracy_score(y, predicted, sample_weight=sample_weight))
        pairs = zip(predicted.T, _target_columns(y).values(), strict=True)
        return float(
            np.average(np.all([ours == truth for ours, truth in pairs], axis=0), weights=sample_weight)
        )


def _as_labels(y: Array) -> Array:
    if y.dtype == object:
        if gaps := [row for row, label in enumerate(y) if not isinstance(label, str) and not spell(label)]:
            raise ValueError(f"y has no class in row {gaps[0]}. Drop such rows, or give them a class.")
        y = y if isinstance(y[0], str) else np.array(y.tolist(), np.result_type(*set(map(type, y))))
    check_classification_targets(y)
    return y


@dataclass(repr=False, eq=False, kw_only=True)
class TabularRegressor(RegressorMixin, TabularEstimator):  # type: ignore[misc]
    """An ensemble of networks for a number. `TabularEstimator` lists the other parameters.

    Args:
        quantiles: Predict this quantile and not the mean. A rising list gives a column for each.
        loss: "squared_error", "poisson" for counts, "tweedie" for amounts with many zeros, or "auto".
        tweedie_power: The power of the mean with which an amount's variance grows.
        exposure: The column of `X` to which the target is in proportion, such as the years insured.
    """

    quantiles: float | Sequence[float] | None = None
    loss: str = "auto"
    tweedie_power: float = 1.5
    exposure: str | None = None

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **TabularEstimator._parameter_constraints,
        "quantiles": [Real, "array-like", None],
        "loss": [StrOptions(set(map(str, Loss)))],
        "tweedie_power": [Interval(Real, 1, 2, closed="neither")],
        "exposure": [str, None],
    }

    def _kinds(self) -> Mapping[str, str]:
        return {**super()._kinds(), **({self.exposure: Kind.EXPOSURE} if self.exposure else {})}

    def _values(self, y: list[Array], like: list[Answers] | None) -> list[tuple[Array, list[Any] | None]]:
        return [(check_array(each, dtype=np.float64, ensure_2d=False, input_name="y"), None) for each in y]

    def _aims(self) -> Aims:
        return Aims(None, self.quantiles, Loss(self.loss), float(self.tweedie_power))

    def predict(self, X: Any) -> Array:
        """The axes are the rows, the targets if there are several, and a list of quantiles."""
        each = [own if np.asarray(self.quantiles).ndim else own[:, 0] for own in self._predictions(X)]
        return np.stack(each, axis=1) if len(each) > 1 else each[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², of the quantile nearest the median if there are several."""
        pairs = zip(self._predictions(X), self.model_.targets, strict=True)
        central = [target.central(own) for own, target in pairs if isinstance(target, MeanTarget)]
        return float(r2_score(y, np.stack(central, axis=1), sample_weight=sample_weight))
