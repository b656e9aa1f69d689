"""`schuss train`"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import typer

from schuss import core, tabular
from schuss.command import options, pictures
from schuss.command.report import render
from schuss.command.scores import loss_name, rare_class, remarks, score_table, scored_rows
from schuss.command.terminal import by_target, say, say_json, say_table
from schuss.files import atomic_write
from schuss.tabular import Conventions, Kind, names, read_table
from schuss.tabular.aims import Aims, Loss
from schuss.tabular.answers import Answers, exposed, read_answers, with_weights
from schuss.tabular.assessment import Assessment, assess
from schuss.tabular.dependence import find_time, giveaways
from schuss.tabular.ids import are_rounded
from schuss.tabular.pictures.feature import PictureSettings
from schuss.tabular.sources import folders
from schuss.tabular.splits import HeldOut, hold_out
from schuss.tabular.survey import survey
from schuss.tabular.table import CHOICES, SPELLED_KINDS, Column, Table, counted, listed
from schuss.tabular.targets import Task

if TYPE_CHECKING:
    from schuss.tabular import TabularEstimator


def train(
    data: options.Data,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="The column to predict, in a table. May be repeated."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="MODEL", dir_okay=False, help="The safetensors file to save to.")
    ] = None,
    report: options.Report = None,
    task: Annotated[Task | None, typer.Option(help="By default, guessed from the target's values.")] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=KIND", help=f"How to read a column: {', '.join(CHOICES)}. May be repeated."
        ),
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
    weight: options.Weight = None,
    class_weight: Annotated[
        list[str] | None,
        typer.Option(metavar="CLASS=W", help="How much a class counts, or 'balanced'. May be repeated."),
    ] = None,
    exposure: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="What the target is in proportion to, such as the years insured."
        ),
    ] = None,
    loss: Annotated[
        Loss, typer.Option(help="For regression: poisson suits counts, and tweedie amounts with many zeros.")
    ] = Loss.AUTO,
    tweedie_power: Annotated[
        float, typer.Option(metavar="P", help="The power of the mean with which an amount's variance grows.")
    ] = 1.5,
    quantile: Annotated[
        list[float] | None,
        typer.Option(metavar="Q", help="Predict this quantile and not the mean. May be repeated."),
    ] = None,
    time_limit: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="End the training after about this long.")
    ] = None,
    picture_weights: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            exists=True,
            help="The pretrained network for pictures. By default, it is downloaded.",
        ),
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
    """Train a model on a table or on pictures, and score it on held-out rows."""
    asked = dict(map(_parse_kind, column or []))
    asked |= {exposure: Kind.EXPOSURE} if exposure else {}
    has_mean = loss is not Loss.AUTO or Kind.EXPOSURE in asked.values()
    _check_settings(task, quantile, has_mean, tweedie_power, time_limit)
    task = Task.REGRESSION if quantile or has_mean else task
    by_class = _parse_class_weights(class_weight or [])
    options.check_outputs(data, out=out, report=report)
    core.device(device)  # a missing GPU is reported before a large table is read
    if in_folders := folders.holds_pictures(data):
        target, task = target or [folders.CLASS], task or Task.CLASSIFICATION
        sorted_ = folders.read_classes(data, target=target[0])
        table = sorted_.table
        asked = ({target[0]: Kind.CODE} if task is Task.CLASSIFICATION else {}) | asked
    elif target:
        read = partial(read_table, data, target, sheet=sheet, header=not no_header, encoding=encoding)
        labels = [name for name, kind in asked.items() if kind in SPELLED_KINDS]
        table = _read_with_ids(read, Conventions(decimal, dates, labels=labels), group)
    else:
        raise typer.BadParameter("a table needs it, to say which column to predict.", param_hint="--target")
    kinds = {table[name].name: kind for name, kind in asked.items()}
    goals, notes = (
        _goals(table, target, group=group, time=time, weight=weight, exposure=exposure),
        table.notes,
    )
    weights = table[weight] if weight else None
    answers = [read_answers(each, kinds.pop(each.name, None), task, notes) for each in goals]
    answers = with_weights(answers, weights, notes)
    if by_class and not any(each.classes for each in answers):
        raise typer.BadParameter("the task is regression, which has no classes.", param_hint="--class-weight")
    # The weights are an input only on request, since new rows may well have none.
    apart = [*goals, *([weights] if weights and weights.name not in kinds else [])]
    inputs = Table([each for each in table.columns if all(each is not other for other in apart)])
    verbose = sys.stderr.isatty() if progress is None else progress
    found = survey(inputs, answers[0], kinds, group, PictureSettings(picture_weights, time_limit, verbose))
    notes += found.notes
    answers, sets = exposed(answers, found.exposure, inputs, notes), list[HeldOut]()
    if in_folders:
        answers, sets = pictures.split(sorted_, found, answers[0], notes)
    clock = find_time(inputs, found.inputs, answers[0], time)
    learns_all = not sets
    sets = sets or hold_out(answers[0], found.groups, clock, seed, answers[1:])
    held_out = np.concatenate([each.rows for each in sets])

    settings = {"kinds": kinds, "time_limit": time_limit, "random_state": seed, "verbose": verbose}
    settings |= {"device": device, "precision": precision}
    aims = Aims(by_class, quantile and sorted(set(quantile)), loss, tweedie_power)
    estimator = _estimator(answers[0], aims, **settings)
    scored, complete = estimator.fit_without(held_out, inputs, answers, found, aims)
    if out and learns_all:
        complete()
    assessments, history = assess(scored, inputs, answers, sets), estimator.history_
    suspects = [each for each in found.inputs if not clock or each.column != clock.column]
    leaks = [giveaways(inputs, suspects, each, found.groups) for each in answers]
    training = int(np.any([each.known for each in answers], axis=0).sum()) - len(held_out)
    result = by_target(list(map(_on_target, answers, assessments, leaks))) | {
        "columns": list(map(asdict, estimator.columns_)),
        "notes": notes,
        "rows": {"read": len(table), "training": training, "held_out": len(held_out)},
        "epochs": len(history.loss),
        "best_epoch": (history.best_epoch or 0) + 1,
        "group": found.groups and found.groups.column,
        "time": clock and clock.column,
        "weight": weights and weights.name,
        "exposure": found.exposure and found.exposure.column,
        "seed": seed,
        "model": out and str(out),
    }

    with ExitStack() as stack:  # the page replaces the old one only once the model has
        if report:
            page = render(assessments, data, table, estimator.columns_, history, leaks)
            stack.enter_context(atomic_write(report)).write_bytes(page)
        if out:
            estimator.save(out)
    if as_json:
        say_json(result)
        return
    _say_result(data, result, assessments)
    if out:
        say("The model then learned from the held-out rows too. " * learns_all + f"Saved the model to {out}.")
    else:
        say("The model was not saved: --out MODEL does that.")
    if report:
        say(f"Wrote the report to {report}.")


def _read_with_ids(
    read: Callable[[Conventions], Table], conventions: Conventions, group: str | None
) -> Table:
    """Reads again if an id has more digits than a number holds."""
    table = read(conventions)
    ids = (each for each in table.columns if each.name == group or names.is_id(each.name))
    rounded = [each.name for each in ids if are_rounded(each.values)]
    return read(replace(conventions, labels=[*conventions.labels, *rounded])) if rounded else table


def _parse_kind(text: str) -> tuple[str, Kind]:
    name, _, kind = text.rpartition("=")
    if not name or kind not in CHOICES:
        problem = f"{text!r} is not NAME=KIND, where KIND is one of {', '.join(CHOICES)}."
        raise typer.BadParameter(problem, param_hint="--column")
    return name, Kind(kind)


def _parse_class_weights(texts: list[str]) -> dict[str, float] | str | None:
    if texts == ["balanced"]:
        return texts[0]
    try:
        return {name: float(weight) for name, weight in (text.rsplit("=", 1) for text in texts)} or None
    except ValueError:
        problem = "it is 'balanced', or CLASS=W with a number for W."
        raise typer.BadParameter(problem, param_hint="--class-weight") from None


def _goals(table: Table, targets: list[str], **others: str | None) -> list[Column]:
    """The columns to predict. Each of the `others` is named after its option."""
    goals = {table[name].name: table[name] for name in targets}
    for option, name in others.items():
        if name and table[name].name in goals:
            raise typer.BadParameter("it cannot be the target.", param_hint=f"--{option}")
    return list(goals.values())


def _check_settings(
    task: Task | None, quantiles: list[float] | None, has_mean: bool, power: float, time_limit: float | None
) -> None:
    if quantiles and task is Task.CLASSIFICATION:
        raise typer.BadParameter("classes have no quantiles.", param_hint="--quantile")
    if has_mean and (quantiles or task is Task.CLASSIFICATION):
        raise typer.BadParameter("they are not for classes or quantiles.", param_hint="--loss and --exposure")
    if not all(0 < level < 1 for level in quantiles or ()):
        raise typer.BadParameter("it must lie between 0 and 1.", param_hint="--quantile")
    if not 1 < power < 2:
        raise typer.BadParameter("it must lie between 1 and 2.", param_hint="--tweedie-power")
    if time_limit is not None and not time_limit > 0:
        raise typer.BadParameter("it must be above 0.", param_hint="--time-limit")


def _estimator(first: Answers, aims: Aims, **settings: Any) -> "TabularEstimator":
    if first.classes:
        return tabular.TabularClassifier(class_weight=aims.class_weight, **settings)
    settings |= {"loss": str(aims.loss), "tweedie_power": aims.tweedie_power}
    return tabular.TabularRegressor(quantiles=aims.quantiles, **settings)


def _on_target(answers: Answers, assessments: list[Assessment], leaks: list[str]) -> dict[str, Any]:
    headline = assessments[0]
    return {
        "target": answers.column,
        "task": headline.target.task,
        "task_reason": answers.reason,
        "loss": loss_name(headline.target),
        "classes": answers.classes and list(map(str, answers.classes)),
        **_as_json(headline),
        "scores": [_as_json(each) | {"rows": len(each.truth)} for each in assessments],
        **rare_class(headline.target),
        "giveaways": leaks,
        "remarks": remarks(headline, leaks),
    }


def _as_json(assessment: Assessment) -> dict[str, Any]:
    assert assessment.held_out is not None
    return {
        "split": assessment.held_out.split,
        "split_details": scored_rows(assessment),
        "score": assessment.score,
        "interval": assessment.interval,
        "baseline": assessment.baseline,
    }


def _say_result(data: Path, result: dict[str, Any], assessments: list[list[Assessment]]) -> None:
    rows = result["rows"]
    say(f"Read {counted(rows['read'], 'row')} from {data}.")
    for note in result["notes"]:
        say(note)
    columns = [
        (each["name"], each["kind"], f"{each['gaps']:,}", each["details"]) for each in result["columns"]
    ]
    say_table([("column", "read as", "gaps", "values"), *columns])
    for each in result["targets"]:
        say(f"Task: {each['task']} of {each['target']!r} ({each['task_reason']}).")
        if each["classes"]:
            say(f"Classes: {listed(each['classes'], 10)}.")
    say("--column NAME=KIND, --task, --group and --time override these choices.")
    say()
    networks, epochs = assessments[0][0].model.ensemble.design.networks, counted(result["epochs"], "epoch")
    say(f"Trained {networks} networks on {counted(rows['training'], 'row')} for {epochs}.")
    for own, described in zip(assessments, result["targets"], strict=True):
        subject = f" for {described['target']!r}" * (len(assessments) > 1)
        for each in own:
            say(f"{'Score' if each is own[0] else 'Less cautious score'}{subject} on {scored_rows(each)}:")
            say_table(score_table(each))
        for remark in described["remarks"]:
            say(remark)
