"""`schuss train`"""

import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from schuss import core, tabular
from schuss.command import options
from schuss.command.report import render
from schuss.command.scores import score_table
from schuss.command.terminal import say, say_json, say_table
from schuss.files import atomic_write
from schuss.tabular import Conventions, Kind, read_table
from schuss.tabular.answers import Answers, read_answers
from schuss.tabular.assessment import Assessment, hold_out
from schuss.tabular.model import encode
from schuss.tabular.table import LABEL_KINDS, Table, counted, listed
from schuss.tabular.targets import Task

if TYPE_CHECKING:
    from schuss.tabular import TabularEstimator


def train(
    data: options.Data,
    target: Annotated[str, typer.Option(metavar="COLUMN", help="The column to predict.")],
    out: Annotated[
        Path | None, typer.Option(metavar="MODEL", dir_okay=False, help="The safetensors file to save to.")
    ] = None,
    report: options.Report = None,
    task: Annotated[Task | None, typer.Option(help="By default, guessed from the target's values.")] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=KIND", help=f"How to read a column: {', '.join(Kind)}. May be repeated."),
    ] = None,
    quantile: Annotated[
        list[float] | None,
        typer.Option(metavar="Q", help="Predict this quantile and not the mean. May be repeated."),
    ] = None,
    time_limit: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="End the training after about this long.")
    ] = None,
    decimal: options.Decimal = None,
    dates: options.Dates = None,
    sheet: options.Sheet = None,
    no_header: options.NoHeader = False,
    encoding: options.Encoding = None,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, max=2**32 - 1, help="Decides the split and the training.")
    ] = 0,
    device: Annotated[
        Literal["cpu", "cuda"], typer.Option(help="Where to train. The model then runs on any machine.")
    ] = "cpu",
    precision: Annotated[
        Literal["float32", "bfloat16"], typer.Option(help="The type of the products in training.")
    ] = "float32",
    progress: Annotated[
        bool | None, typer.Option(help="Report on standard error. By default, if that is a terminal.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Train a model on a table, and score it on held-out rows."""
    asked = dict(map(_parse_kind, column or []))
    _check_settings(task, quantile, time_limit)
    options.check_outputs(data, out=out, report=report)
    core.device(device)  # a missing GPU is reported before a large table is read
    labels = [name for name, kind in asked.items() if kind in LABEL_KINDS]
    conventions = Conventions(decimal, dates, labels=labels)
    table = read_table(data, [target], conventions, sheet, header=not no_header, encoding=encoding)
    kinds = {table[name].name: kind for name, kind in asked.items()}
    goal, notes = table[target], table.notes
    answers = read_answers(goal, kinds.pop(goal.name, None), Task.REGRESSION if quantile else task, notes)
    training, held_out = hold_out(answers, seed)

    verbose = sys.stderr.isatty() if progress is None else progress
    settings = {"kinds": kinds, "time_limit": time_limit, "random_state": seed, "verbose": verbose}
    estimator = _estimator(answers, quantile, **settings, device=device, precision=precision)
    estimator.fit_rows(Table([each for each in table.columns if each is not goal]), answers, training)
    model, history = estimator.model_, estimator.history_
    assessment = Assessment(model, encode(model.features, table, [], held_out), answers.values[held_out])
    result = {
        "target": goal.name,
        "task": model.target.task,
        "task_reason": answers.reason,
        "classes": answers.classes and list(map(str, answers.classes)),
        "columns": list(map(asdict, estimator.columns_)),
        "notes": notes,
        "rows": {"read": len(table), "training": len(training), "held_out": len(held_out)},
        "epochs": len(history.loss),
        "best_epoch": (history.best_epoch or 0) + 1,
        "score": assessment.score,
        "baseline": assessment.baseline,
        "seed": seed,
        "model": out and str(out),
    }

    with ExitStack() as stack:  # the page replaces the old one only once the model has
        if report:
            page = render(assessment, data, notes, estimator.columns_, history)
            stack.enter_context(atomic_write(report)).write_bytes(page)
        if out:
            estimator.save(out)
    if as_json:
        say_json(result)
        return
    _say_result(data, result, assessment)
    say(f"Saved the model to {out}." if out else "The model was not saved: --out MODEL does that.")
    if report:
        say(f"Wrote the report to {report}.")


def _parse_kind(text: str) -> tuple[str, Kind]:
    name, _, kind = text.rpartition("=")
    if not name or kind not in list(Kind):
        problem = f"{text!r} is not NAME=KIND, where KIND is one of {', '.join(Kind)}."
        raise typer.BadParameter(problem, param_hint="--column")
    return name, Kind(kind)


def _check_settings(task: Task | None, quantiles: list[float] | None, time_limit: float | None) -> None:
    if quantiles and task is Task.CLASSIFICATION:
        raise typer.BadParameter("classes have no quantiles.", param_hint="--quantile")
    if not all(0 < level < 1 for level in quantiles or ()):
        raise typer.BadParameter("it must lie between 0 and 1.", param_hint="--quantile")
    if time_limit is not None and not time_limit > 0:
        raise typer.BadParameter("it must be above 0.", param_hint="--time-limit")


def _estimator(answers: Answers, quantiles: list[float] | None, **settings: Any) -> "TabularEstimator":
    if answers.classes:
        return tabular.TabularClassifier(**settings)
    return tabular.TabularRegressor(quantiles=sorted(set(quantiles)) if quantiles else None, **settings)


def _say_result(data: Path, result: dict[str, Any], assessment: Assessment) -> None:
    rows = result["rows"]
    say(f"Read {counted(rows['read'], 'row')} from {data}.")
    for note in result["notes"]:
        say(note)
    columns = [
        (each["name"], each["kind"], f"{each['gaps']:,}", each["details"]) for each in result["columns"]
    ]
    say_table([("column", "read as", "gaps", "values"), *columns])
    say(f"Task: {result['task']} of {result['target']!r} ({result['task_reason']}).")
    if result["classes"]:
        say(f"Classes: {listed(result['classes'], 10)}.")
    say("--column NAME=KIND and --task override these choices.")
    say()
    networks, epochs = assessment.model.ensemble.design.networks, counted(result["epochs"], "epoch")
    say(f"Trained {networks} networks on {counted(rows['training'], 'row')} for {epochs}.")
    say(f"Score on {counted(rows['held_out'], 'held-out row')}:")
    say_table(score_table(assessment))
