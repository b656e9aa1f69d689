"""From a table to a model, with a score on rows that played no part in making it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from schuss import core
from schuss.ir.primitives import Array
from schuss.tabular import recipe
from schuss.tabular.columns import Kind
from schuss.tabular.features import ColumnReport, Feature, fit_feature
from schuss.tabular.model import TableModel
from schuss.tabular.spellings import folded
from schuss.tabular.table import Table, TableError, counted
from schuss.tabular.targets import Answers, Task, read_answers
from schuss.train import predict
from schuss.train.split import split_rows

MIN_ROWS = 10
_HELD_OUT = 0.2
_VALIDATION = 0.15  # of the rest


@dataclass(frozen=True)
class Report:
    target: str
    task: Task
    task_reason: str
    classes: list[str] | None
    columns: list[ColumnReport]
    notes: list[str]
    rows: dict[str, int]
    epochs: int
    best_epoch: int  # counted from 1
    score: dict[str, float]
    baseline: dict[str, float]


def train_model(
    table: Table,
    target: str,
    *,
    task: Task | None = None,
    kinds: Mapping[str, Kind] | None = None,
    seed: int = 0,
    progress: bool = False,
) -> tuple[TableModel, Report]:
    """`task` and the columns' `kinds` are guessed unless given."""
    asked = {table[name].name: kind for name, kind in (kinds or {}).items()}
    column, notes = table[target], list(table.notes)
    answers = read_answers(column, asked.get(column.name), task, notes)
    if not answers.known.all():
        notes.append(f"{column.cite(~answers.known)}. Rows without a target are left out.")
    training, validation, held_out = _split(answers, seed)
    columns, features, x = _fit_features(table, column.name, asked, training)
    fitted = answers.fit(training)
    y = fitted.encode(answers.values)
    with core.random.using(core.random.Generator(seed)):
        model = TableModel.untrained(features, fitted, list(recipe.HIDDEN))
        history = recipe.train_network(
            model.network, fitted.task, x[training], y[training], (x[validation], y[validation]), progress
        )
    truth, blind = answers.values[held_out], fitted.baseline(answers.values[training])
    return model, Report(
        target=column.name,
        task=fitted.task,
        task_reason=answers.reason,
        classes=answers.classes,
        columns=columns,
        notes=notes,
        rows={
            "read": len(table),
            "training": len(training),
            "validation": len(validation),
            "held_out": len(held_out),
        },
        epochs=len(history.loss),
        best_epoch=(history.best_epoch or 0) + 1,
        score=fitted.score(predict(model.network, x[held_out]), truth),
        baseline=fitted.score(np.tile(blind, (len(truth), 1)), truth),
    )


def _split(answers: Answers, seed: int) -> tuple[Array, Array, Array]:
    """Rows for training, validation and the score. Each class is shared out evenly, and is trained on."""

    def hold_out(rows: Array, share: float) -> tuple[Array, Array]:
        labels = answers.values[rows] if answers.classes else None
        kept, held = split_rows(len(rows), round(share * len(rows)), seed, labels)
        return rows[kept], rows[held]

    rows = np.flatnonzero(answers.known)
    if len(rows) < (least := max(MIN_ROWS, 2 * len(answers.classes or ()))):
        why = ", two for each class" if least > MIN_ROWS else ""
        raise TableError(
            f"The table has {counted(len(rows), 'row')} with a value for {answers.column!r}. "
            f"Training and scoring need at least {least:,}{why}."
        )
    rest, held_out = hold_out(rows, _HELD_OUT)
    return *hold_out(rest, _VALIDATION), held_out


def _fit_features(
    table: Table, target: str, asked: Mapping[str, Kind], rows: Array
) -> tuple[list[ColumnReport], list[Feature], Array]:
    columns = [table[column.name] for column in table.columns if column.name != target]  # refuses twins
    results = [fit_feature(column, asked.get(column.name), rows, len(columns) == 1) for column in columns]
    reports = [report for report, _ in results]
    # Sorted, so that the order of the file's columns does not change the model.
    used = sorted((fitted for _, fitted in results if fitted), key=lambda fitted: folded(fitted[0].column))
    if not used:
        reasons = "".join(f" {report.name!r} is left out: {report.details}." for report in reports[:5])
        raise TableError(f"There is no column to predict {target!r} from.{reasons}")
    return reports, [feature for feature, _ in used], np.hstack([inputs for _, inputs in used])
