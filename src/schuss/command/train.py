"""`schuss train`"""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from schuss.command import options
from schuss.command.terminal import say, say_table
from schuss.tabular import Conventions, Kind, Report, Task, read_table, train_model
from schuss.tabular.table import counted, listed

_METRICS = {"accuracy": "accuracy", "log_loss": "log loss", "rmse": "RMSE", "mae": "MAE"}


def train(
    data: options.Data,
    target: Annotated[str, typer.Option(metavar="COLUMN", help="The column to predict.")],
    out: Annotated[
        Path | None, typer.Option(metavar="MODEL", dir_okay=False, help="The safetensors file to save to.")
    ] = None,
    task: Annotated[Task | None, typer.Option(help="By default, guessed from the target's values.")] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=KIND", help=f"How to read a column: {', '.join(Kind)}. May be repeated."),
    ] = None,
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    sheet: options.Sheet = None,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, max=2**32 - 1, help="Decides the split and the training.")
    ] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Train a model on a table, and score it on held-out rows."""
    kinds = dict(map(_parse_kind, column or []))
    options.check_output(out, data)
    table = read_table(data, [target], Conventions(decimal, dates), sheet)
    progress = sys.stderr.isatty()
    model, report = train_model(table, target, task=task, kinds=kinds, seed=seed, progress=progress)
    if out:
        model.save(out)
    if as_json:
        print(json.dumps(asdict(report) | {"seed": seed, "model": out and str(out)}, indent=2))
        return
    _say_reading(data, report)
    _say_result(report, model.target.baseline_name)
    say(f"Saved the model to {out}." if out else "The model was not saved: --out MODEL does that.")


def _parse_kind(text: str) -> tuple[str, Kind]:
    name, _, kind = text.rpartition("=")
    if not name or kind not in list(Kind):
        problem = f"{text!r} is not NAME=KIND, where KIND is one of {', '.join(Kind)}."
        raise typer.BadParameter(problem, param_hint="--column")
    return name, Kind(kind)


def _say_reading(data: Path, report: Report) -> None:
    say(f"Read {counted(report.rows['read'], 'row')} from {data}.")
    for note in report.notes:
        say(note)
    say()
    rows = [(column.name, column.kind, f"{column.gaps:,}", column.details) for column in report.columns]
    say_table([("column", "read as", "gaps", "values"), *rows])
    say()
    say(f"Task: {report.task} of {report.target!r} ({report.task_reason}).")
    if report.classes:
        say(f"Classes: {listed(report.classes, 10)}.")
    say("--column NAME=KIND and --task override these choices.")
    say()


def _say_result(report: Report, baseline_name: str) -> None:
    rows = report.rows
    say(
        f"Trained on {counted(rows['training'], 'row')} for {report.epochs} epochs, and kept epoch "
        f"{report.best_epoch}, the best on {counted(rows['validation'], 'validation row')}."
    )
    say(f"Score on {counted(rows['held_out'], 'held-out row')}:")
    say()
    scores = {"model": report.score, f"baseline ({baseline_name})": report.baseline}
    lines = [(name, *map(_figure, score.values())) for name, score in scores.items()]
    say_table([("", *(_METRICS[metric] for metric in report.score)), *lines])
    say()


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
