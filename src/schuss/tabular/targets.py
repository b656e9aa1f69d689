"""What a network's outputs stand for: how they are trained, calibrated, decoded and scored.

`weights` has a positive number for each row, or is None where all rows count alike.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.core.jit.warmup import on_numpy
from schuss.ir.primitives import Array
from schuss.nn import functional as F
from schuss.tabular.ranking import Ranking

ERROR = "error"  # the name of a target's `error` among a history's metrics
_LEAST_PROBABILITY = 1e-15  # keeps the log loss finite
_RARE = 0.4  # of an even share: a fifth of the rows, if there are two classes
_MOST_LOG_RATE = 12.0

Weights = Array | None


def _mean(values: Array, weights: Weights) -> float:
    """Of all entries, each with the weight of its row."""
    if weights is None:
        return float(values.mean())
    return float(np.average(values.reshape(len(values), -1).mean(axis=1), weights=weights))


def _quantiles(values: Array, levels: float | list[float], weights: Weights) -> Any:
    method: Any = "linear" if weights is None else "inverted_cdf"  # the only one that takes weights
    return np.quantile(values, levels, method=method, weights=weights).tolist()


class Task(StrEnum):
    CLASSIFICATION = auto()
    REGRESSION = auto()


@dataclass(frozen=True)
class ClassTarget:
    """The networks give a logit for each class, and a prediction is a row of probabilities."""

    column: str
    classes: list[Any]
    frequencies: list[float]
    temperature: float = 1.0
    threshold: float | None = None  # on the rare class's probability, where it has the best F1 score
    class_weights: list[float] | None = None  # multiply the odds, which is where a weighted loss is least

    task: ClassVar = Task.CLASSIFICATION
    baseline_name: ClassVar = "commonest class"
    main_loss: ClassVar = "log_loss"
    error_name: ClassVar = "Brier score"

    @classmethod
    def fit(cls, column: str, classes: list[Any], values: Array, weights: Weights = None) -> Self:
        totals = np.bincount(values, weights, minlength=len(classes))
        return cls(column, classes, (totals / totals.sum()).tolist())

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @property
    def is_sound(self) -> bool:
        weights = self.class_weights or self.frequencies
        counts = {len(set(self.classes)), len(self.frequencies), len(weights)}
        return counts == {self.outputs} and self.outputs > 1 and min(weights) >= 0 and self.temperature > 0

    @property
    def baseline(self) -> list[float]:
        """The best prediction for a model that cannot see its inputs."""
        return self.frequencies

    @property
    def rarest(self) -> int:
        return int(np.argmin([each or np.inf for each in self.frequencies]))

    @property
    def has_rare_class(self) -> bool:
        return self.frequencies[self.rarest] * self.outputs < _RARE

    def encode(self, values: Array) -> Array:
        return values

    def signals(self, encoded: Array) -> Array:
        """What least squares can aim at in the place of each output."""
        return np.equal.outer(encoded, range(self.outputs)).astype(np.float32)

    @on_numpy()
    def losses(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        return F.cross_entropy(outputs, encoded, reduction="none")

    @on_numpy()
    def guesses(self, outputs: Tensor) -> Tensor:
        return F.softmax(outputs, dim=-1)

    def error(self, guesses: Array, encoded: Array, weights: Weights = None) -> float:
        """The log loss would end training at the first confident mistakes, which calibration mends."""
        misses = guesses.copy()
        misses[np.arange(len(encoded)), encoded] -= 1
        return _mean(np.square(misses).sum(axis=1), weights)

    @on_numpy()
    def calibrated(self, outputs: Array, encoded: Array, weights: Weights = None) -> Self:
        """One imagined row of no class keeps the temperature above zero where no real row is mistaken."""
        from scipy.optimize import minimize_scalar

        logits, doubt = core.from_numpy(outputs).double(), 1 / (len(encoded) + 1)

        def log_loss(log_temperature: float) -> float:
            scaled = logits / float(np.exp(log_temperature))
            losses = F.cross_entropy(
                scaled, core.from_numpy(encoded), label_smoothing=doubt, reduction="none"
            )
            return _mean(losses.numpy(), weights)

        tempered = replace(self, temperature=float(np.exp(minimize_scalar(log_loss, bounds=(-2, 3)).x)))
        if not self.has_rare_class or not (rare := encoded == self.rarest).any():
            return tempered
        chances = tempered.decode(logits).numpy()[:, self.rarest]
        return replace(tempered, threshold=Ranking.of(chances, rare, weights).best_cut)

    @on_numpy()
    def decode(self, outputs: Tensor) -> Tensor:
        logits = outputs / self.temperature
        if self.class_weights:
            logits = logits + core.from_numpy(np.log(np.maximum(self.class_weights, 1e-300)))
        return F.softmax(logits, dim=1)

    def direction(self, predictions: Array) -> Array:
        """The mix of outputs that reasons explain: the log-odds of the predicted class against the others."""
        chosen = self.signals(predictions.argmax(axis=1))
        return np.asarray((chosen - (1 - chosen) / (self.outputs - 1)) / self.temperature)

    def named(self, predictions: Array) -> dict[str, Array]:
        names, shown = np.array(list(map(str, self.classes)), object), predictions.astype(np.float32).T
        by_class = {f"probability_{name}": each for name, each in zip(names, shown, strict=True)}
        return {"prediction": names[predictions.argmax(axis=1)], **by_class}

    def score(self, predictions: Array, values: Array, weights: Weights = None) -> dict[str, float]:
        """A value of -1 is a class that the model does not know."""
        given = np.where(values < 0, 0, predictions[np.arange(len(values)), values])
        score = {
            "accuracy": _mean(predictions.argmax(axis=1) == values, weights),
            "log_loss": _mean(-np.log(given.clip(_LEAST_PROBABILITY)), weights),
        }
        rare, chances = values == self.rarest, predictions[:, self.rarest]
        if (self.outputs == 2 or self.has_rare_class) and 0 < rare.sum() < len(rare):
            score["auc"] = Ranking.of(chances, rare, weights).auc
            if self.threshold is not None:
                flagged = chances >= self.threshold
                counted = np.ones(len(rare)) if weights is None else weights
                found = float(counted[flagged & rare].sum())
                score |= {
                    "precision": found and found / float(counted[flagged].sum()),
                    "recall": found / float(counted[rare].sum()),
                }
        return score


@dataclass(frozen=True)
class MeanTarget:
    """The networks give the standardised value, and a prediction is a row of one number."""

    column: str
    mean: float
    deviation: float
    shift: float = field(default=0.0, kw_only=True)  # of the predictions, in the target's unit

    task: ClassVar = Task.REGRESSION
    baseline_name: ClassVar[str] = "mean"
    main_loss: ClassVar[str] = "rmse"
    error_name: ClassVar[str] = "squared error"

    @classmethod
    def fit(cls, column: str, values: Array, weights: Weights = None) -> Self:
        mean = _mean(values, weights)
        return cls(column, mean, float(np.sqrt(_mean(np.square(values - mean), weights))) or 1.0)

    @property
    def outputs(self) -> int:
        return 1

    @property
    def is_sound(self) -> bool:
        return self.deviation > 0

    @property
    def baseline(self) -> list[float]:
        return [self.mean]

    def encode(self, values: Array) -> Array:
        return ((values[..., None] - self.mean) / self.deviation).astype(np.float32)

    def signals(self, encoded: Array) -> Array:
        return encoded.repeat(self.outputs, axis=1)

    @on_numpy()
    def losses(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        return F.mse_loss(outputs, encoded, reduction="none")

    def guesses(self, outputs: Tensor) -> Tensor:
        return outputs

    def error(self, guesses: Array, encoded: Array, weights: Weights = None) -> float:
        return _mean(self.losses(core.from_numpy(guesses), core.from_numpy(encoded)).numpy(), weights)

    def calibrated(self, outputs: Array, encoded: Array, weights: Weights = None) -> Self:
        return self

    def balanced(self, predictions: Array, values: Array, weights: Weights) -> Self:
        """So that these predictions would add up to the total of the values."""
        return replace(self, shift=self.shift + _mean(values, weights) - _mean(predictions, weights))

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs * self.deviation + (self.mean + self.shift)

    def direction(self, predictions: Array) -> Array:
        """Reasons explain the central prediction, in the target's unit."""
        return np.tile(self.central(np.eye(self.outputs)) * self.deviation, (len(predictions), 1))

    def central(self, predictions: Array) -> Array:
        """One number for each row."""
        return predictions[:, 0]

    def named(self, predictions: Array) -> dict[str, Array]:
        return {"prediction": self._rounded(self.central(predictions))}

    def _rounded(self, values: Array) -> Array:
        return values.round(7 - int(np.log10(self.deviation)))  # as exact as the networks are

    def score(self, predictions: Array, values: Array, weights: Weights = None) -> dict[str, float]:
        errors = self.central(predictions) - values
        squared = _mean(errors**2, weights)
        score = {"rmse": float(np.sqrt(squared)), "mae": _mean(np.abs(errors), weights)}
        variance = _mean(np.square(values - _mean(values, weights)), weights)
        return score | ({"r2": 1 - squared / variance} if np.ptp(values) else {})


@dataclass(frozen=True)
class CountTarget(MeanTarget):
    """The networks give the logarithm of the expected count or amount over the mean.

    The loss is Tweedie's, for a variance that grows as the mean to a `power`. At 1 that is Poisson's.
    """

    power: float = 1.0
    balance: float = 1.0  # the factor with which the predictions for the training rows add up to their total

    main_loss: ClassVar = "deviance"
    error_name: ClassVar = "deviance"

    @property
    def is_sound(self) -> bool:
        return super().is_sound and min(self.mean, self.balance) > 0 and 1 <= self.power < 2

    def encode(self, values: Array) -> Array:
        return (values[..., None] / self.mean).astype(np.float32)

    def signals(self, encoded: Array) -> Array:
        return encoded - 1

    @on_numpy()
    def losses(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        if self.power > 1:
            rise, fall = 2 - self.power, self.power - 1
            return _bounded_exp(outputs * rise) / rise + encoded * _bounded_exp(outputs * -fall) / fall
        return _bounded_exp(outputs) - encoded * outputs

    def guesses(self, outputs: Tensor) -> Tensor:
        return outputs.clamp(max=_MOST_LOG_RATE).exp()

    def error(self, guesses: Array, encoded: Array, weights: Weights = None) -> float:
        """The mean deviance."""
        means, truth = guesses.clip(_LEAST_PROBABILITY).astype(np.float64), encoded.astype(np.float64)
        if self.power > 1:
            rise, fall = 2 - self.power, self.power - 1
            halves = means**rise / rise + truth * means**-fall / fall - truth**rise / (rise * fall)
        else:
            halves = truth * np.log(np.where(truth > 0, truth / means, 1)) - truth + means
        return 2 * _mean(halves, weights)

    def balanced(self, predictions: Array, values: Array, weights: Weights) -> Self:
        """A mean of logarithms loses some of the total, and so does stopping early."""
        return replace(self, balance=self.balance * _mean(values, weights) / _mean(predictions, weights))

    def decode(self, outputs: Tensor) -> Tensor:
        return self.guesses(outputs) * (self.mean * self.balance)

    def direction(self, predictions: Array) -> Array:
        """Reasons explain the logarithm."""
        return np.ones_like(predictions)

    def _rounded(self, values: Array) -> Array:
        return values.astype(np.float32)  # a small rate keeps its digits

    def score(self, predictions: Array, values: Array, weights: Weights = None) -> dict[str, float]:
        deviance = self.error(self.central(predictions), values, weights)
        return super().score(predictions, values, weights) | {"deviance": deviance}


def _bounded_exp(exponents: Tensor) -> Tensor:
    """Past the bound, it goes on as its tangent."""
    return exponents.clamp(max=_MOST_LOG_RATE).exp() * (1 + F.relu(exponents - _MOST_LOG_RATE))


@dataclass(frozen=True)
class QuantileTarget(MeanTarget):
    """A prediction is a row with a number for each level. They never cross."""

    levels: list[float]  # rising
    overall: list[float]  # the quantiles of the training rows
    shifts: list[float]  # of the outputs

    baseline_name: ClassVar = "quantiles"
    main_loss: ClassVar = "pinball"
    error_name: ClassVar = "pinball loss"

    @classmethod
    def at_levels(cls, column: str, values: Array, levels: list[float], weights: Weights = None) -> Self:
        plain, overall = MeanTarget.fit(column, values, weights), _quantiles(values, levels, weights)
        return cls(column, plain.mean, plain.deviation, levels, overall, [0.0] * len(levels))

    @property
    def outputs(self) -> int:
        return len(self.levels)

    @property
    def is_sound(self) -> bool:
        return super().is_sound and len(self.overall) == len(self.shifts) == self.outputs

    @property
    def baseline(self) -> list[float]:
        return self.overall

    def losses(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        misses, levels = encoded - outputs, core.tensor(self.levels)
        return core.maximum(misses * levels, misses * (levels - 1))

    def calibrated(self, outputs: Array, encoded: Array, weights: Weights = None) -> Self:
        """Each output moves until its share of the unseen rows lies below it."""
        misses = zip((encoded - outputs).T, self.levels, strict=True)
        return replace(self, shifts=[_quantiles(each, level, weights) for each, level in misses])

    def decode(self, outputs: Tensor) -> Tensor:
        rising: list[Tensor] = []
        for index, shift in enumerate(self.shifts):  # an insertion sort, which ONNX can follow
            value = outputs[:, index] + shift
            for place, other in enumerate(rising):
                rising[place], value = core.minimum(other, value), core.maximum(other, value)
            rising.append(value)
        return super().decode(core.stack(rising, dim=1))

    def central(self, predictions: Array) -> Array:
        return predictions[:, np.abs(np.array(self.levels) - 0.5).argmin()]

    def named(self, predictions: Array) -> dict[str, Array]:
        by_level = zip(self.levels, self._rounded(predictions).T, strict=True)
        return super().named(predictions) | {f"quantile_{level}": each for level, each in by_level}

    def score(self, predictions: Array, values: Array, weights: Weights = None) -> dict[str, float]:
        pinball = self.error(predictions, values[:, None], weights)
        return super().score(predictions, values, weights) | {"pinball": pinball}


Target = ClassTarget | MeanTarget | QuantileTarget


def with_places(targets: Sequence[Target]) -> Iterator[tuple[Target, slice]]:
    """Each with its part of the networks' outputs, and so of a row of predictions."""
    ends = pairwise(accumulate((each.outputs for each in targets), initial=0))
    return zip(targets, (slice(*each) for each in ends), strict=True)


def named_for(target: Target, output: str, targets: Sequence[Target]) -> str:
    """Among several targets, `probability_red` is `probability_colour_red`."""
    first, *rest = output.split("_", 1)
    return "_".join([first, target.column, *rest]) if len(targets) > 1 else output
