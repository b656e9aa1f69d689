"""The column to predict: its values, and which task they set."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular import names
from schuss.tabular.columns import (
    FEW_VALUES,
    Labels,
    interpret,
    key_of,
    read_amounts,
    read_labels,
    read_quantities,
)
from schuss.tabular.features import ExposureFeature
from schuss.tabular.spellings import number_readings
from schuss.tabular.table import Column, Kind, Table, TableError
from schuss.tabular.targets import ClassTarget, CountTarget, Target, Task, Weights

_LARGEST_COUNT, _THIN = 100, 0.02  # the share of rows that the largest count may have


@dataclass(frozen=True)
class Answers:
    """The target column's values: indices into `classes`, or numbers if there are none."""

    column: str
    values: Array
    known: Array  # a mask of the rows that have one
    classes: list[Any] | None
    reason: str = "as asked"  # for the task
    weights: Weights = None  # positive where `known`

    def weights_of(self, rows: Array) -> Weights:
        return None if self.weights is None else self.weights[rows]

    def weighted(self, weights: Array) -> Self:
        """With these `weights` as a further factor. A row of weight zero is as good as absent."""
        product = weights if self.weights is None else weights * self.weights
        if not (known := self.known & (product > 0)).any():
            raise TableError(f"Every row with a value for {self.column!r} has a weight or exposure of zero.")
        return replace(self, known=known, weights=product if np.ptp(product[known]) else None)

    def as_rates(self, exposures: Array) -> Self:
        return replace(self, values=self.values / np.where(self.known, exposures, 1)).weighted(exposures)


def read_answers(column: Column, kind: Kind | None, task: Task | None, notes: list[str]) -> Answers:
    """The column's `kind` and the `task` are guessed unless given."""
    return _noting_gaps(_interpreted(column, kind, task, notes), column, notes)


def _noting_gaps(answers: Answers, column: Column, notes: list[str]) -> Answers:
    if not answers.known.any():
        raise TableError(f"The target {column.name!r} is empty.")
    if not answers.known.all():
        notes.append(f"{column.cite(~answers.known)}. Rows without a target are left out.")
    return answers


def _interpreted(column: Column, kind: Kind | None, task: Task | None, notes: list[str]) -> Answers:
    if kind is Kind.IGNORE:
        raise TableError(f"The target {column.name!r} cannot be ignored.")
    if kind is Kind.EXPOSURE:
        raise TableError(f"The target {column.name!r} cannot be the exposure.")
    if kind is Kind.IMAGE:
        raise TableError(f"The target {column.name!r} cannot be pictures: schuss predicts numbers or labels.")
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
    if task is None and few and len(distinct) > 2 and distinct[0] >= 0:
        if is_count(column.name, values[known]):
            reason = "it looks like a count; if these are classes, pass --task classification"
            return Answers(column.name, values, known, None, reason)
        if not names.is_class(column.name):
            reason += "; if these are counts or amounts, pass --task regression"
    if task is Task.CLASSIFICATION or (task is None and few):
        return _classes(column, read_labels(column, Kind.CATEGORY), known, reason, notes)
    _require_variety(column, len(distinct))
    return Answers(column.name, values, known, None, reason)


def is_count(name: str, values: Array) -> bool:
    """A few small whole numbers from 0, by their name or because they thin out as counts of events do."""
    small = values.min() >= 0 and 2 <= values.max() <= _LARGEST_COUNT
    if not small or (values % 1).any() or names.is_class(name):
        return False
    rows = np.bincount(values.astype(np.int64))
    if np.count_nonzero(rows) > FEW_VALUES:
        return False
    tail = rows[rows.argmax() :]
    falls = (np.diff(tail) <= 2 * np.sqrt(tail[:-1] + 1)).all()  # but for chance
    thin = len(tail) > 2 and tail[-1] <= min(tail[0] / 4, max(1, _THIN * len(values)))
    return names.is_count(name) or bool(rows[0] and rows.argmax() <= 2 and falls and thin)


def are_events(totals: Array) -> bool:
    """Small whole numbers, but for the rounding of a rate that was multiplied by its exposure again."""
    return bool(totals.max() <= _LARGEST_COUNT and np.allclose(totals, totals.round(), rtol=0.01, atol=0))


def _classes(column: Column, labels: Labels, known: Array, reason: str, notes: list[str]) -> Answers:
    classes: dict[int, Any] = {code: labels.spellings[code][0] for code in np.unique(labels.codes[known])}
    _require_variety(column, len(classes))
    notes += [f"In column {column.name!r}: {merge}." for merge in labels.merges()]
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", name) for name in classes.values()):
        classes = {code: int(name) for code, name in classes.items()}
    present = sorted(classes, key=classes.__getitem__)
    values = labels.indices([labels.keys[code] for code in present])
    return Answers(column.name, values, known, [classes[code] for code in present], reason)


def _require_variety(column: Column, distinct: int) -> None:
    if distinct < 2:
        state = "has the same value in every row" if distinct else "is empty"
        raise TableError(f"The target {column.name!r} {state}, so there is nothing to learn.")


def answers_for(target: Target, column: Column, notes: list[str]) -> Answers:
    """The column as a trained model would have it. A class that the model does not know gets -1."""
    if not isinstance(target, ClassTarget):
        numbers = read_quantities(column, Kind.NUMBER)
        if numbers.strays.any():
            column.object_to(
                numbers.strays, "but the model predicts numbers", "Correct the cell, or empty it."
            )
        if isinstance(target, CountTarget) and (negative := numbers.values() < 0).any():
            raise TableError(f"{column.cite(negative)}, but the model predicts counts or amounts, from 0.")
        return _noting_gaps(Answers(column.name, numbers.values(), numbers.understood, None), column, notes)
    classes = list(map(str, target.classes))
    stay_apart = len({key_of(name, Kind.CATEGORY) for name in classes} - {""}) == len(classes)
    kind = Kind.CATEGORY if stay_apart else Kind.CODE
    labels = read_labels(column, kind)
    values, known = labels.indices([key_of(name, kind) for name in classes]), ~labels.gaps
    if not np.isnan([number_readings(name) for name in classes]).all(axis=1).any():
        known &= ~read_quantities(column, Kind.NUMBER).gaps  # among numbers, `unknown` is no class
    if (unknown := known & (values < 0)).any():
        notes.append(
            f"{column.cite(unknown)}, a class that the model does not know. Such rows count as wrong."
        )
    return _noting_gaps(Answers(column.name, values, known, target.classes), column, notes)


def with_weights(answers: list[Answers], column: Column | None, notes: list[str]) -> list[Answers]:
    if column is None:
        return answers
    needed = np.any([each.known for each in answers], axis=0)
    weights = read_amounts(column, "a weight", rows=needed)
    if (weightless := needed & (weights == 0)).any():
        notes.append(f"{column.cite(weightless)}. Rows of no weight are left out.")
    return [each.weighted(weights) for each in answers]


def exposed(
    answers: list[Answers], exposure: ExposureFeature | None, table: Table, notes: list[str]
) -> list[Answers]:
    """Without the rows that were not exposed, which say nothing of a rate."""
    if exposure is None:
        return answers
    exposures = exposure.read(column := table[exposure.column], notes)
    for each in answers:
        if each.classes:
            raise TableError(f"An exposure is for counts and amounts, but {each.column!r} holds classes.")
        if (lost := each.known & (exposures == 0) & (each.values != 0)).any():
            notes.append(
                f"{column.cite(lost)}, though {each.column!r} is not 0 there. Such rows are left out."
            )
    return [each.weighted(np.sign(exposures)) for each in answers]
