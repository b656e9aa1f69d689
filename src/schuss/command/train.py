"""`schuss train`"""

import sys
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import typer

from schuss import core, tabular
from schuss.command import options
from schuss.command.report import render
from schuss.command.scores import rare_class, remarks, score_table, scored_rows
from schuss.command.terminal import say, say_json, say_table
from schuss.files import atomic_write
from schuss.tabular import Conventions, Kind, names, read_table
from schuss.tabular.answers import Answers, read_answers
from schuss.tabular.assessment import Assessment, assess
from schuss.tabular.dependence import find_time, giveaways
from schuss.tabular.ids import are_rounded
from schuss.tabular.splits import hold_out
from schuss.tabular.survey import survey
from schuss.tabular.table import LABEL_KINDS, Column, Table, counted, listed
from schuss.tabular.targets import Task

if TYPE_CHECKING:
    from schuss.tabular import TabularEstimator


def train(
    data: options.Data,
    target: Annotated[list[str], typer.Option(metavar="COLUMN", help="The column to predict.")],
    out: Annotated[
        Path | None, typer.Option(metavar="MODEL", dir_okay=False, help="The safetensors file to save to.")
    ] = None,
    report: options.Report = None,
    task: Annotated[Task | None, typer.Option(help="By default, guessed from the target's values.")] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=KIND", help=f"How to read a column: {', '.join(Kind)}. May be repeated."),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Hold out whole groups of this column. By default, an id that recurs; '' for none.",
        ),
    ] = None,
    time: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Score on the latest rows too. By default, a date that the target drifts with; '' for none.",
        ),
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
    read = partial(read_table, data, target, sheet=sheet, header=not no_header, encoding=encoding)
    table = read(conventions=Conventions(decimal, dates, labels=labels))
    ids = (each for each in table.columns if each.name == group or names.is_id(each.name))
    if rounded := [each.name for each in ids if are_rounded(each.values)]:
        table = read(conventions=Conventions(decimal, dates, labels=labels + rounded))
    kinds = {table[name].name: kind for name, kind in asked.items()}
    goal, notes = _goal(table, target, group=group, time=time), table.notes
    answers = read_answers(goal, kinds.pop(goal.name, None), Task.REGRESSION if quantile else task, notes)
    inputs = Table([each for each in table.columns if each is not goal])
    found = survey(inputs, answers, kinds, group)
    clock = find_time(inputs, found.features, answers, time)
    sets = hold_out(answers, found.groups, clock, seed)
    held_out = np.concatenate([each.rows for each in sets])

    verbose = sys.stderr.isatty() if progress is None else progress
    settings = {"kinds": kinds, "time_limit": time_limit, "random_state": seed, "verbose": verbose}
    estimator = _estimator(answers, quantile, **settings, device=device, precision=precision)
    scored, complete = estimator.fit_without(held_out, inputs, answers, found)
    if out:
        complete()
    assessments, history = assess(scored, inputs, answers, sets), estimator.history_
    suspects = [each for each in found.features if not clock or each.column != clock.column]
    headline, leaks = assessments[0], giveaways(inputs, suspects, answers, found.groups)
    result = {
        "target": goal.name,
        "task": scored.target.task,
        "task_reason": answers.reason,
        "classes": answers.classes and list(map(str, answers.classes)),
        "columns": list(map(asdict, estimator.columns_)),
        "notes": notes,
        "rows": {
            "read": len(table),
            "training": int(answers.known.sum()) - len(held_out),
            "held_out": len(held_out),
        },
        "epochs": len(history.loss),
        "best_epoch": (history.best_epoch or 0) + 1,
        **_as_json(headline),
        "scores": [_as_json(each) | {"rows": len(each.truth)} for each in assessments],
        "group": found.groups and found.groups.column,
        "time": clock and clock.column,
        **rare_class(scored.target),
        "giveaways": leaks,
        "remarks": remarks(headline, leaks),
        "seed": seed,
        "model": out and str(out),
    }

    with ExitStack() as stack:  # the page replaces the old one only once the model has
        if report:
            page = render(assessments, data, notes, estimator.columns_, history, leaks)
            stack.enter_context(atomic_write(report)).write_bytes(page)
        if out:
            estimator.save(out)
    if as_json:
        say_json(result)
        return
    _say_result(data, result, assessments)
    if out:
        say(f"The model then learned from the held-out rows too. Saved the model to {out}.")
    else:
        say("The model was not saved: --out MODEL does that.")
    if report:
        say(f"Wrote the report to {report}.")


def _parse_kind(text: str) -> tuple[str, Kind]:
    name, _, kind = text.rpartition("=")
    if not name or kind not in list(Kind):
        problem = f"{text!r} is not NAME=KIND, where KIND is one of {', '.join(Kind)}."
        raise typer.BadParameter(problem, param_hint="--column")
    return name, Kind(kind)


def _goal(table: Table, targets: list[str], **splitters: str | None) -> Column:
    """The column to predict. Each of the `splitters` is named after its option."""
    goal = table[targets[0]]
    if any(table[name] is not goal for name in targets):
        problem = (
            f"a model has one target, and these are {listed(targets)}. Train a model for each, and keep the "
            "others out of its inputs with --column NAME=ignore."
        )
        raise typer.BadParameter(problem, param_hint="--target")
    for option, name in splitters.items():
        if name and table[name] is goal:
            raise typer.BadParameter("it cannot be the target.", param_hint=f"--{option}")
    return goal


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


def _as_json(assessment: Assessment) -> dict[str, Any]:
    assert assessment.held_out is not None
    return {
        "split": assessment.held_out.split,
        "split_details": scored_rows(assessment),
        "score": assessment.score,
        "interval": assessment.interval,
        "baseline": assessment.baseline,
    }


def _say_result(data: Path, result: dict[str, Any], assessments: list[Assessment]) -> None:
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
    say("--column NAME=KIND, --task, --group and --time override these choices.")
    say()
    networks, epochs = assessments[0].model.ensemble.design.networks, counted(result["epochs"], "epoch")
    say(f"Trained {networks} networks on {counted(rows['training'], 'row')} for {epochs}.")
    for each in assessments:
        say(f"{'Score' if each is assessments[0] else 'Less cautious score'} on {scored_rows(each)}:")
        say_table(score_table(each))
    for remark in result["remarks"]:
        say(remark)
