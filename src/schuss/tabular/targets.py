"""The column to predict: which task it sets, and how a network's outputs answer it."""

from dataclasses import dataclass
from enum import StrEnum, auto
from typing import ClassVar

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular.columns import FEW_VALUES, Kind, Labels, interpret, read_labels, read_quantities
from schuss.tabular.table import Column, TableError


class Task(StrEnum):
    CLASSIFICATION = auto()
    REGRESSION = auto()


@dataclass(frozen=True)
class ClassTarget:
    """The network gives a logit for each class."""

    column: str
    classes: list[str]

    task: ClassVar = Task.CLASSIFICATION
    baseline_name: ClassVar = "commonest class"

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def encode(self, values: Array) -> Array:
        return values

    def decode(self, outputs: Array) -> dict[str, Array]:
        probabilities = np.exp(_log_softmax(outputs)).astype(np.float32).T
        named = {f"probability_{name}": p for name, p in zip(self.classes, probabilities, strict=True)}
        return {"prediction": np.array(self.classes, object)[outputs.argmax(axis=1)], **named}

    def baseline(self, values: Array) -> Array:
        """The best outputs for a model that cannot see its inputs."""
        return np.log(np.bincount(values, minlength=self.outputs))

    def score(self, outputs: Array, values: Array) -> dict[str, float]:
        return {
            "accuracy": float(np.mean(outputs.argmax(axis=1) == values)),
            "log_loss": float(-_log_softmax(outputs)[np.arange(len(values)), values].mean()),
        }


def _log_softmax(logits: Array) -> Array:
    shifted: Array = logits - np.logaddexp.reduce(logits, axis=1, dtype=np.float64, keepdims=True)
    return shifted


@dataclass(frozen=True)
class NumberTarget:
    """The network gives the standardised value."""

    column: str
    mean: float
    deviation: float

    task: ClassVar = Task.REGRESSION
    baseline_name: ClassVar = "mean"
    outputs: ClassVar = 1

    def encode(self, values: Array) -> Array:
        return ((values[:, None] - self.mean) / self.deviation).astype(np.float32)

    def decode(self, outputs: Array) -> dict[str, Array]:
        values = outputs[:, 0].astype(np.float64) * self.deviation + self.mean
        return {"prediction": values.round(7 - int(np.log10(self.deviation)))}  # as exact as the network is

    def baseline(self, values: Array) -> Array:
        return self.encode(values.mean(keepdims=True))[0, ...]

    def score(self, outputs: Array, values: Array) -> dict[str, float]:
        errors = self.decode(outputs)["prediction"] - values
        return {"rmse": float(np.sqrt(np.mean(errors**2))), "mae": float(np.abs(errors).mean())}


Target = ClassTarget | NumberTarget


@dataclass(frozen=True)
class Answers:
    """The target column's values: indices into `classes`, or numbers if there are none."""

    column: str
    values: Array
    known: Array  # a mask of the rows that have one
    classes: list[str] | None
    reason: str  # for the task

    def fit(self, rows: Array) -> Target:
        if self.classes is not None:
            return ClassTarget(self.column, self.classes)
        return NumberTarget(
            self.column, float(self.values[rows].mean()), float(self.values[rows].std()) or 1.0
        )


def read_answers(column: Column, kind: Kind | None, task: Task | None, notes: list[str]) -> Answers:
    if kind is Kind.IGNORE:
        raise TableError(f"The target {column.name!r} cannot be ignored.")
    kind, read = interpret(column, kind)
    if isinstance(read, Labels):
        if task is Task.REGRESSION:
            strays = ~read.gaps & np.isnan(read_quantities(column, Kind.NUMBER).values("point"))
            cause = column.cite(strays) if strays.any() else f"Column {column.name!r} is read as labels"
            raise TableError(f"{cause}, but regression needs numbers.")
        if read.mostly_unique and task is None:
            raise TableError(
                f"The target {column.name!r} has {len(read.names):,} different labels in {len(read.codes):,} "
                "rows, as free text or an id has. Pass --task classification if they are classes."
            )
        return _classes(column, read, ~read.gaps, "as asked" if task else "it holds labels", notes)
    if kind is Kind.DATE:
        raise TableError(f"The target {column.name!r} holds dates, and schuss predicts numbers or labels.")
    values, known = read.values(), read.understood
    distinct = np.unique(values[known])
    few = len(distinct) <= 2 or (
        len(distinct) <= min(FEW_VALUES, known.sum() / 2) and not (distinct % 1).any()
    )
    reason = "as asked" if task else f"it holds {'only ' if few else ''}{len(distinct):,} different numbers"
    if task is Task.CLASSIFICATION or (task is None and few):
        return _classes(column, read_labels(column, Kind.CATEGORY), known, reason, notes)
    _require_variety(column, len(distinct))
    return Answers(column.name, values, known, None, reason)


def _classes(column: Column, labels: Labels, known: Array, reason: str, notes: list[str]) -> Answers:
    present = sorted(np.unique(labels.codes[known]), key=lambda code: labels.keys[code])
    _require_variety(column, len(present))
    notes += [f"In column {column.name!r}: {merge}." for merge in labels.merges()]
    values = labels.indices([labels.keys[code] for code in present])
    return Answers(column.name, values, known, [labels.spellings[code][0] for code in present], reason)


def _require_variety(column: Column, distinct: int) -> None:
    if distinct < 2:
        state = "has the same value in every row" if distinct else "is empty"
        raise TableError(f"The target {column.name!r} {state}, so there is nothing to learn.")
