"""The classifier: labels in, labels and probabilities out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.utils import compute_class_weight
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target, unique_labels

from schuss.ir.primitives import Array
from schuss.sklearn.base import BaseMLP, takes_steps
from schuss.sklearn.rows import Rows


@dataclass(repr=False, eq=False)
class MLPClassifier(ClassifierMixin, BaseMLP):  # type: ignore[misc]
    """`sklearn.neural_network.MLPClassifier`, trained on compiled code.

    It has the same parameters, methods and fitted attributes, and these besides.

    Args:
        dropout: The share of each hidden layer's units that a training step leaves out.
        class_weight: A weight for each label, or "balanced". It multiplies the sample weights.
        precision: The arithmetic of training: "float32", "float64", or "bfloat16" for the products of a
            float32 model. "auto" is the type of `X`, except that Adam on mini-batches uses float32.
            Attributes and predictions always have the type of `X`.
        device: Where to train: "cpu" or "cuda". The fitted attributes are NumPy arrays, and predicting
            needs no GPU.
    """

    class_weight: Mapping[Any, float] | str | None = field(default=None, kw_only=True)

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **BaseMLP._parameter_constraints,
        "class_weight": [dict, StrOptions({"balanced"}), None],
    }

    @available_if(takes_steps)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch. The first call needs `classes`: every label that any call will bring."""
        with self._all_or_nothing():
            if self.class_weight == "balanced":
                raise ValueError(
                    "partial_fit sees only part of the labels, so it cannot balance them. Give class_weight "
                    "as a dictionary, from sklearn.utils.compute_class_weight."
                )
            x, y = self._checked(X, y)
            if classes is not None:
                self._learn_classes(unique_labels(classes), y.ndim == 2, "partial_fit", "classes")
            elif not hasattr(self, "classes_"):
                raise ValueError("classes must be passed on the first call to partial_fit.")
            self._train(self._rows(x, y, sample_weight), None, incremental=True)
        return self

    def predict(self, X: Any) -> Array:
        """The likeliest label of each row or, with several labels per row, a 0 or 1 for each."""
        chosen = self._chosen(self._logits(X))
        return chosen if self._multilabel else self.classes_[chosen.ravel()]

    def predict_proba(self, X: Any) -> Array:
        """A column for each of `classes_`."""
        logits = self._logits(X)
        if self._exclusive:
            return np.asarray(special.softmax(logits, 1))
        return np.asarray(special.expit(logits if self._multilabel else np.hstack((-logits, logits))))

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def _exclusive(self) -> bool:
        return self.out_activation_ == "softmax"

    @property
    def _multilabel(self) -> bool:
        return self.n_outputs_ > 1 and not self._exclusive

    def _chosen(self, logits: Array) -> Array:
        """In the form of the encoded target. The lone output of a lone class has nothing else to choose."""
        if self._exclusive:
            return np.asarray(logits.argmax(1))
        return np.minimum(logits > 0, len(self.classes_) - 1, dtype=np.int64)

    def _checked(self, X: Any, y: Any, reset: bool = True) -> tuple[Any, Array]:
        x, y = super()._checked(X, y, reset)
        kind = type_of_target(y, input_name="y", raise_unknown=True)
        if kind not in ("binary", "multiclass", "multilabel-indicator"):
            raise ValueError(
                f"Unknown label type: {kind}. y must hold one label per row, or a 0 or 1 for each label. "
                "For numbers, use MLPRegressor."
            )
        return x, y

    def _learn_outputs(self, y: Array) -> None:
        self._learn_classes(unique_labels(y), y.ndim == 2, "warm_start", "y")

    def _learn_classes(self, classes: Array, multilabel: bool, use: str, source: str) -> None:
        if not hasattr(self, "classes_"):
            exclusive = len(classes) > 2 and not multilabel
            self.classes_: Array = classes
            self.n_outputs_ = len(classes) if exclusive or multilabel else 1
            self.out_activation_ = "softmax" if exclusive else "logistic"
        elif not np.array_equal(classes, self.classes_):
            raise ValueError(
                f"{use} can only be used where `{source}` has the same classes as in the previous call to "
                f"fit. Previously got {self.classes_}, `{source}` has {classes}."
            )

    def _rows(self, x: Any, y: Array, sample_weight: Any) -> Rows:
        weights = super()._rows(x, y, sample_weight).weights
        if y.shape[1:] != (wanted := (self.n_outputs_,) if self._multilabel else ()):
            raise ValueError(f"y has shape {y.shape}, but this classifier takes {(len(y), *wanted)}.")
        if self._multilabel:
            if self.class_weight is not None:
                raise ValueError("class_weight needs one label per row. Use sample_weight instead.")
            return Rows(x, (y > 0).astype(x.dtype), weights)
        if len(strangers := np.setdiff1d(y, self.classes_)):
            raise ValueError(f"The labels {strangers} are not among the classes {self.classes_}.")
        numbers = np.searchsorted(self.classes_, y)
        if self.class_weight is not None:
            weights = weights * self._class_weights(y, weights)[numbers]
        return Rows(x, numbers if self._exclusive else numbers[:, None].astype(x.dtype), weights)

    def _class_weights(self, y: Array, weights: Array) -> Array:
        """One for each of `classes_`. "balanced" leaves out a class whose rows all weigh nothing."""
        if self.class_weight != "balanced":
            table = compute_class_weight(self.class_weight, classes=self.classes_, y=y)
            if not (np.isfinite(table) & (table >= 0)).all():
                raise ValueError(f"Class weights must be finite and at least 0, not {self.class_weight}.")
            return np.asarray(table)
        totals = np.bincount(np.searchsorted(self.classes_, y), weights, len(self.classes_))
        return np.asarray(totals[totals > 0].mean() / np.where(totals > 0, totals, np.inf))

    def _strata(self, rows: Rows) -> Array | None:
        """Many classes are stratified only if each can be on both sides."""
        if not self._exclusive:
            return None if self._multilabel else (rows.target.ravel() > 0).astype(str)
        counts, share = np.bincount(rows.target), self.validation_fraction
        fits = counts.min() > 1 and min(share, 1 - share) * rows.size >= len(counts)
        return rows.target if fits else None

    def _merit(self, logits: Array, rows: Rows) -> float:
        right = (self._chosen(logits) == rows.target).reshape(rows.size, -1).all(1)
        return float(np.average(right, weights=rows.weights))
