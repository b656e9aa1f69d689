"""`schuss evaluate`"""

from typing import Annotated

import numpy as np
import typer

from schuss.command import options
from schuss.command.report import render
from schuss.command.scores import rare_class, remarks, score_table
from schuss.command.terminal import say, say_json, say_table
from schuss.files import atomic_write
from schuss.tabular import Conventions, read_table
from schuss.tabular.answers import answers_for
from schuss.tabular.assessment import Assessment
from schuss.tabular.model import TableModel, encode
from schuss.tabular.table import counted


def evaluate(
    model: options.Model,
    data: options.Data,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="The true values. By default, the training target."),
    ] = None,
    report: options.Report = None,
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    sheet: options.Sheet = None,
    no_header: options.NoHeader = False,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Score a model on a table that has the target column."""
    options.check_outputs(model, data, report=report)
    if len(set(target or ())) > 1:
        raise typer.BadParameter("a model has one target.", param_hint="--target")
    trained, _ = TableModel.load(model)
    truth = target[0] if target else trained.target.column
    conventions = Conventions(decimal, dates, labels=trained.labels)
    table = read_table(
        data, [*trained.needs, truth], conventions, sheet, header=not no_header, encoding=encoding
    )
    answers = answers_for(trained.target, table[truth], table.notes)
    rows = np.flatnonzero(answers.known)
    assessment = Assessment(trained, encode(trained.features, table, table.notes, rows), answers.values[rows])
    if report:
        with atomic_write(report) as temporary:
            temporary.write_bytes(render([assessment], data, table.notes))
    if as_json:
        say_json(
            {
                "target": answers.column,
                "task": trained.target.task,
                "notes": table.notes,
                "rows": {"read": len(table), "scored": len(rows)},
                "score": assessment.score,
                "baseline": assessment.baseline,
                **rare_class(trained.target),
                "remarks": remarks(assessment),
            }
        )
        return
    for note in table.notes:
        say(note)
    say(f"Score on {counted(len(rows), 'row')} from {data}:")
    say_table(score_table(assessment))
    for remark in remarks(assessment):
        say(remark)
    say("Rows that the model was trained on flatter it.")
