"""The column to predict: its values, and which task they set."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular.columns import FEW_VALUES, Labels, interpret, key_of, read_labels, read_quantities
from schuss.tabular.spellings import number_readings
from schuss.tabular.table import Column, Kind, TableError
from schuss.tabular.targets import ClassTarget, Target, Task


@dataclass(frozen=True)
class Answers:
    """The target column's values: indices into `classes`, or numbers if there are none."""

    column: str
    values: Array
    known: Array  # a mask of the rows that have one
    classes: list[Any] | None
    reason: str = "as asked"  # for the task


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
    names: dict[int, Any] = {code: labels.spellings[code][0] for code in np.unique(labels.codes[known])}
    _require_variety(column, len(names))
    notes += [f"In column {column.name!r}: {merge}." for merge in labels.merges()]
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,14}", name) for name in names.values()):
        names = {code: int(name) for code, name in names.items()}
    present = sorted(names, key=names.__getitem__)
    values = labels.indices([labels.keys[code] for code in present])
    return Answers(column.name, values, known, [names[code] for code in present], reason)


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
        return _noting_gaps(Answers(column.name, numbers.values(), numbers.understood, None), column, notes)
    names = list(map(str, target.classes))
    stay_apart = len({key_of(name, Kind.CATEGORY) for name in names} - {""}) == len(names)
    kind = Kind.CATEGORY if stay_apart else Kind.CODE
    labels = read_labels(column, kind)
    values, known = labels.indices([key_of(name, kind) for name in names]), ~labels.gaps
    if not np.isnan([number_readings(name) for name in names]).all(axis=1).any():
        known &= ~read_quantities(column, Kind.NUMBER).gaps  # among numbers, `unknown` is no class
    if (unknown := known & (values < 0)).any():
        notes.append(
            f"{column.cite(unknown)}, a class that the model does not know. Such rows count as wrong."
        )
    return _noting_gaps(Answers(column.name, values, known, target.classes), column, notes)
