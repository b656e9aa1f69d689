"""`schuss evaluate`"""

from typing import Annotated

import numpy as np
import typer

from schuss.command import options, pictures
from schuss.command.report import render
from schuss.command.scores import rare_class, remarks, score_table, scored_rows
from schuss.command.terminal import by_target, say, say_json, say_table
from schuss.files import atomic_write
from schuss.ir.primitives import Array
from schuss.tabular import Conventions, read_table
from schuss.tabular.answers import answers_for, exposed, with_weights
from schuss.tabular.assessment import Assessment
from schuss.tabular.model import TableModel, encode
from schuss.tabular.sources import folders
from schuss.tabular.table import Table, listed


def evaluate(
    model: options.Model,
    data: options.Data,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="The true values. By default, the training targets."),
    ] = None,
    weight: options.Weight = None,
    report: options.Report = None,
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    sheet: options.Sheet = None,
    no_header: options.NoHeader = False,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Score a model on a table that has the target column, or on pictures in their classes' folders."""
    options.check_outputs(model, data, report=report)
    trained, _ = TableModel.load(model)
    truths = list(dict.fromkeys(target)) if target else [each.column for each in trained.targets]
    if len(truths) != len(trained.targets):
        own = listed([each.column for each in trained.targets])
        raise typer.BadParameter(f"give one for each of the model's, which are {own}.", param_hint="--target")
    if folders.holds_pictures(data):
        name = pictures.only_input(trained, data).column
        table = folders.read_classes(data, name, truths[0], least=1).table
        table, x = pictures.readable(trained, table)
    else:
        conventions = Conventions(decimal, dates, labels=trained.labels)
        table = read_table(
            data, [*trained.needs, *truths], conventions, sheet, header=not no_header, encoding=encoding
        )
        x = encode(trained.features, table, table.notes)
    assessments = _assess(trained, table, x, truths, weight)
    if report:
        with atomic_write(report) as temporary:
            temporary.write_bytes(render([[each] for each in assessments], data, table))
    if as_json:
        results = [
            {
                "target": table[name].name,
                "task": each.target.task,
                "rows": {"read": len(table), "scored": len(each.truth)},
                "score": each.score,
                "baseline": each.baseline,
                **rare_class(each.target),
                "remarks": remarks(each),
            }
            for name, each in zip(truths, assessments, strict=True)
        ]
        say_json(by_target(results) | {"notes": table.notes})
        return
    for note in table.notes:
        say(note)
    for each in assessments:
        subject = f" for {each.target.column!r}" * (len(assessments) > 1)
        say(f"Score{subject} on {scored_rows(each)} from {data}:")
        say_table(score_table(each))
        for remark in remarks(each):
            say(remark)
    say("Rows that the model was trained on flatter it.")


def _assess(
    model: TableModel, table: Table, x: Array, truths: list[str], weight: str | None
) -> list[Assessment]:
    notes = table.notes
    answers = [
        answers_for(each, table[name], notes) for each, name in zip(model.targets, truths, strict=True)
    ]
    answers = with_weights(answers, table[weight] if weight else None, notes)
    answers = exposed(answers, model.exposure, table, notes)
    return [
        Assessment.of(
            model, index, x if each.known.all() else x[each.known], each, np.flatnonzero(each.known)
        )
        for index, each in enumerate(answers)
    ]
