"""What a network's outputs stand for: how they are trained, calibrated, decoded and scored."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto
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

    task: ClassVar = Task.CLASSIFICATION
    baseline_name: ClassVar = "commonest class"
    main_loss: ClassVar = "log_loss"
    error_name: ClassVar = "Brier score"

    @classmethod
    def fit(cls, column: str, classes: list[Any], values: Array) -> Self:
        return cls(column, classes, (np.bincount(values, minlength=len(classes)) / len(values)).tolist())

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @property
    def is_sound(self) -> bool:
        return len(set(self.classes)) == len(self.frequencies) == self.outputs > 1 and self.temperature > 0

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

    @on_numpy()
    def loss(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        return F.cross_entropy(outputs, encoded)

    @on_numpy()
    def guesses(self, outputs: Tensor) -> Tensor:
        return F.softmax(outputs, dim=-1)

    def error(self, guesses: Array, encoded: Array) -> float:
        """The log loss would end training at the first confident mistakes, which calibration mends."""
        misses = guesses.copy()
        misses[np.arange(len(encoded)), encoded] -= 1
        return float(np.square(misses).sum(axis=1).mean())

    @on_numpy()
    def calibrated(self, outputs: Array, encoded: Array) -> Self:
        """One imagined row of no class keeps the temperature above zero where no real row is mistaken."""
        from scipy.optimize import minimize_scalar

        logits, doubt = core.from_numpy(outputs).double(), 1 / (len(encoded) + 1)

        def log_loss(log_temperature: float) -> float:
            scaled = logits / float(np.exp(log_temperature))
            return float(F.cross_entropy(scaled, core.from_numpy(encoded), label_smoothing=doubt))

        tempered = replace(self, temperature=float(np.exp(minimize_scalar(log_loss, bounds=(-2, 3)).x)))
        if not self.has_rare_class or not (rare := encoded == self.rarest).any():
            return tempered
        chances = tempered.decode(logits).numpy()[:, self.rarest]
        return replace(tempered, threshold=Ranking.of(chances, rare).best_cut)

    @on_numpy()
    def decode(self, outputs: Tensor) -> Tensor:
        return F.softmax(outputs / self.temperature, dim=1)

    def named(self, predictions: Array) -> dict[str, Array]:
        names, shown = np.array(list(map(str, self.classes)), object), predictions.astype(np.float32).T
        by_class = {f"probability_{name}": each for name, each in zip(names, shown, strict=True)}
        return {"prediction": names[predictions.argmax(axis=1)], **by_class}

    def score(self, predictions: Array, values: Array) -> dict[str, float]:
        """A value of -1 is a class that the model does not know."""
        given = np.where(values < 0, 0, predictions[np.arange(len(values)), values])
        score = {
            "accuracy": float(np.mean(predictions.argmax(axis=1) == values)),
            "log_loss": float(-np.log(given.clip(_LEAST_PROBABILITY)).mean()),
        }
        rare, chances = values == self.rarest, predictions[:, self.rarest]
        if (self.outputs == 2 or self.has_rare_class) and 0 < rare.sum() < len(rare):
            score["auc"] = Ranking.of(chances, rare).auc
            if self.threshold is not None:
                flagged = chances >= self.threshold
                found = (flagged & rare).sum()
                score |= {
                    "precision": float(found / max(1, flagged.sum())),
                    "recall": float(found / rare.sum()),
                }
        return score


@dataclass(frozen=True)
class MeanTarget:
    """The networks give the standardised value, and a prediction is a row of one number."""

    column: str
    mean: float
    deviation: float

    task: ClassVar = Task.REGRESSION
    baseline_name: ClassVar[str] = "mean"
    main_loss: ClassVar[str] = "rmse"
    error_name: ClassVar[str] = "squared error"

    @classmethod
    def fit(cls, column: str, values: Array) -> Self:
        return cls(column, float(values.mean()), float(values.std()) or 1.0)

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

    @on_numpy()
    def loss(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        return F.mse_loss(outputs, encoded)

    def guesses(self, outputs: Tensor) -> Tensor:
        return outputs

    def error(self, guesses: Array, encoded: Array) -> float:
        return float(self.loss(core.from_numpy(guesses), core.from_numpy(encoded)))

    def calibrated(self, outputs: Array, encoded: Array) -> Self:
        return self

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs * self.deviation + self.mean

    def central(self, predictions: Array) -> Array:
        """One number for each row."""
        return predictions[:, 0]

    def named(self, predictions: Array) -> dict[str, Array]:
        return {"prediction": self._rounded(self.central(predictions))}

    def _rounded(self, values: Array) -> Array:
        return values.round(7 - int(np.log10(self.deviation)))  # as exact as the networks are

    def score(self, predictions: Array, values: Array) -> dict[str, float]:
        errors = self.central(predictions) - values
        score = {"rmse": float(np.sqrt(np.mean(errors**2))), "mae": float(np.abs(errors).mean())}
        return score | ({"r2": float(1 - np.mean(errors**2) / values.var())} if np.ptp(values) else {})


@dataclass(frozen=True)
class CountTarget(MeanTarget):
    """The networks give the logarithm of the expected count over the mean, as in Poisson regression."""

    error_name: ClassVar = "Poisson loss"

    def encode(self, values: Array) -> Array:
        return (values[..., None] / self.mean).astype(np.float32)

    @on_numpy()
    def loss(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        rates = self.guesses(outputs)  # past the bound, the loss goes on as its tangent
        return (rates * (1 + F.relu(outputs - _MOST_LOG_RATE)) - encoded * outputs).mean()

    def guesses(self, outputs: Tensor) -> Tensor:
        return outputs.clamp(max=_MOST_LOG_RATE).exp()

    def error(self, guesses: Array, encoded: Array) -> float:
        return float(np.mean(guesses - encoded * np.log(guesses.clip(_LEAST_PROBABILITY))))

    def decode(self, outputs: Tensor) -> Tensor:
        return self.guesses(outputs) * self.mean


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
    def at_levels(cls, column: str, values: Array, levels: list[float]) -> Self:
        plain, overall = MeanTarget.fit(column, values), np.quantile(values, levels).tolist()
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

    def loss(self, outputs: Tensor, encoded: Tensor) -> Tensor:
        misses, levels = encoded - outputs, core.tensor(self.levels)
        return core.maximum(misses * levels, misses * (levels - 1)).mean()

    def calibrated(self, outputs: Array, encoded: Array) -> Self:
        """Each output moves until its share of the unseen rows lies below it."""
        misses = zip((encoded - outputs).T, self.levels, strict=True)
        return replace(self, shifts=[float(np.quantile(each, level)) for each, level in misses])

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

    def score(self, predictions: Array, values: Array) -> dict[str, float]:
        return super().score(predictions, values) | {"pinball": self.error(predictions, values[:, None])}


Target = ClassTarget | MeanTarget | QuantileTarget
