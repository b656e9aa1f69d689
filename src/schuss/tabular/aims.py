"""What a user asks to have predicted, and the target that suits this and a column's values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular.answers import Answers, are_events, is_count
from schuss.tabular.spellings import spell
from schuss.tabular.table import TableError, listed
from schuss.tabular.targets import ClassTarget, CountTarget, MeanTarget, QuantileTarget, Target


class Loss(StrEnum):
    AUTO = auto()
    SQUARED_ERROR = auto()
    POISSON = auto()
    TWEEDIE = auto()


@dataclass(frozen=True)
class Aims:
    """As the estimators' parameters of these names."""

    class_weight: Mapping[Any, float] | str | None = None
    quantiles: float | Sequence[float] | None = None
    loss: Loss = Loss.AUTO
    tweedie_power: float = 1.5

    def targets(self, answers: Sequence[Answers], rows: Array, exposures: Array | None) -> list[Target]:
        """For training on these `rows`. With `exposures`, the `answers` are rates."""
        classes = [label for each in answers for label in each.classes or ()]
        for label in self.class_weight if isinstance(self.class_weight, Mapping) else ():
            if not any(_names(label, each) for each in classes):
                known = listed(list(map(str, classes)), 10)
                raise TableError(f"There is a weight for the class {label!r}, but the classes are {known}.")
        return [self._target(each, rows[each.known[rows]], exposures) for each in answers]

    def _target(self, answers: Answers, rows: Array, exposures: Array | None) -> Target:
        if answers.classes:
            return _classes(answers, rows, self.class_weight)
        if self.quantiles is None:
            return _means(answers, rows, self.loss, self.tweedie_power, exposures)
        if exposures is not None or self.loss is not Loss.AUTO:
            raise ValueError("quantiles have a loss of their own, and take no exposure.")
        return _quantiles(answers, rows, self.quantiles)


def _names(label: Any, own: Any) -> bool:
    """A command and a model file have only the spelling of a class."""
    return bool(label == own) or spell(label) == spell(own)


def _classes(answers: Answers, rows: Array, class_weight: Mapping[Any, float] | str | None) -> ClassTarget:
    assert answers.classes is not None
    target = ClassTarget.fit(answers.column, answers.classes, answers.values[rows], answers.weights_of(rows))
    if class_weight is None:
        return target
    if isinstance(class_weight, str):
        return replace(target, class_weights=[each and 1 / each for each in target.frequencies])
    weights = [
        next((float(weight) for label, weight in class_weight.items() if _names(label, own)), 1.0)
        for own in answers.classes
    ]
    if not all(0 <= each < np.inf for each in weights) or not any(weights):
        raise TableError("A class's weight is a number from 0, and some class needs more.")
    return replace(target, class_weights=weights)


def _means(answers: Answers, rows: Array, loss: Loss, power: float, exposures: Array | None) -> MeanTarget:
    values, weights = answers.values[rows], answers.weights_of(rows)
    if loss is Loss.AUTO:
        loss = (
            _guessed_loss(answers, exposures) if exposures is not None or values.any() else Loss.SQUARED_ERROR
        )
    if loss is Loss.SQUARED_ERROR:
        return MeanTarget.fit(answers.column, values, weights)
    if answers.values[answers.known].min() < 0 or not values.any():
        raise TableError(
            f"The loss {str(loss)!r} is for values from 0, of which some are above it, unlike those of "
            f"{answers.column!r}. The loss 'squared_error' takes any."
        )
    return replace(
        CountTarget.fit(answers.column, values, weights), power=power if loss is Loss.TWEEDIE else 1.0
    )


def _guessed_loss(answers: Answers, exposures: Array | None) -> Loss:
    """A target that is mostly zeros and has weights is a rate, in the way that scikit-learn takes one."""
    values, weights = answers.values[answers.known], answers.weights_of(answers.known)
    if exposures is None and is_count(answers.column, values):
        return Loss.POISSON
    mostly_zeros = values.min() == 0 and np.median(values) == 0
    if exposures is not None:
        return (
            Loss.TWEEDIE
            if mostly_zeros and not are_events(values * exposures[answers.known])
            else Loss.POISSON
        )
    if weights is None or not mostly_zeros or len(np.unique(values)) <= 2:
        return Loss.SQUARED_ERROR
    return Loss.POISSON if are_events(values * weights) else Loss.TWEEDIE


def _quantiles(answers: Answers, rows: Array, wanted: float | Sequence[float]) -> QuantileTarget:
    levels = np.ravel(wanted).astype(np.float64)
    if not len(levels) or not (np.diff([0, *levels, 1]) > 0).all():
        raise ValueError(f"quantiles must rise, and lie between 0 and 1, but are {wanted!r}.")
    return QuantileTarget.at_levels(
        answers.column, answers.values[rows], levels.tolist(), answers.weights_of(rows)
    )
