"""One page about a model, which needs no other file and runs no script.

Users' text goes only into the template, which escapes it. The plots hold none.
"""

import base64
import io
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from schuss.command.pictures import worst_mistakes
from schuss.command.scores import METRICS, figure, remarks, score_table, scored_rows
from schuss.command.terminal import printable
from schuss.tabular.assessment import Assessment
from schuss.tabular.features import ColumnReport
from schuss.tabular.ranking import Ranking
from schuss.tabular.table import Table
from schuss.tabular.targets import ERROR, ClassTarget, MeanTarget
from schuss.train import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_CLASSES = 30
_MOST_POINTS = 1500
_ROWS_PER_BIN = 20
_INK = "#2563a8"
_CHANCE: dict[str, Any] = {"color": "gray", "linewidth": 0.8, "linestyle": "--"}


def render(
    assessments: Sequence[Sequence[Assessment]],
    data: Path,
    table: Table,
    columns: Sequence[ColumnReport] = (),
    history: History | None = None,
    giveaways: Sequence[Sequence[str]] = (),
) -> bytes:
    """A part for each target. The defaults stand for a model that has not just been trained."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("schuss.command", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(str(value)),
        trim_blocks=True,
    )
    environment.filters["figure"] = figure
    errors = {own[0].target.error_name for own in assessments}
    page = environment.get_template("report.html").render(
        data=data.name,
        notes=table.notes,
        parts=[_part(table, *each) for each in zip_longest(assessments, giveaways, fillvalue=())],
        curves=_curves(history, errors.pop() if len(errors) == 1 else "error") if history else None,
        columns=columns,
    )
    return page.encode(errors="backslashreplace")


def _part(table: Table, assessments: Sequence[Assessment], giveaways: Sequence[str]) -> dict[str, Any]:
    """On one target. Its first assessment is plotted."""
    assessment = assessments[0]
    target = assessment.target
    return {
        "target": target,
        "rows": scored_rows(assessment),
        "scores": [(scored_rows(each), score_table(each)) for each in assessments],
        "remarks": remarks(assessment, giveaways),
        "giveaways": giveaways,
        "ranking": _ranking(assessment, target) if isinstance(target, ClassTarget) else None,
        "confusion": _confusion(assessment, target) if isinstance(target, ClassTarget) else None,
        "residuals": _residuals(assessment, target) if isinstance(target, MeanTarget) else None,
        "mistakes": worst_mistakes(assessment, table),
        "importances": assessment.importances(),
        "main_loss": METRICS[target.main_loss],
    }


def _confusion(assessment: Assessment, target: ClassTarget) -> list[tuple[str, list[int]]]:
    """For each true class, how often each was predicted. Rare and unknown classes are counted as one."""
    shown = np.sort(np.argsort(-np.array(target.frequencies), kind="stable")[:_MOST_CLASSES])
    places = np.full(target.outputs + 1, len(shown))  # the last is that of -1
    places[shown] = range(len(shown))
    counts = np.zeros((len(shown) + 1,) * 2, int)
    np.add.at(counts, (places[assessment.truth], places[assessment.predictions.argmax(axis=1)]), 1)
    names = [str(target.classes[index]) for index in shown]
    if counts[-1].any() or counts[:, -1].any():
        names.append("(any other)")
    return list(zip(names, counts[:, : len(names)].tolist(), strict=False))


def _ranking(assessment: Assessment, target: ClassTarget) -> tuple[str, str] | None:
    """The rarest class that the rows have, and its ROC, precision-recall and calibration plots."""
    present = np.unique(assessment.truth)
    if len(present) < 2:
        return None
    chosen = min(present[present >= 0], key=lambda index: target.frequencies[index] or np.inf)
    chances, positive = assessment.predictions[:, chosen], assessment.truth == chosen
    weights = np.ones(len(chances)) if assessment.weights is None else assessment.weights
    ranking, score = Ranking.of(chances, positive, weights), assessment.score
    plot, (roc, trade, calibration) = _panels(3)
    roc.plot([0, 1], [0, 1], **_CHANCE)
    roc.plot(*ranking.roc, color=_INK)
    roc.set(title="ROC", xlabel="false positive rate", ylabel="true positive rate")
    trade.axhline(np.average(positive, weights=weights), **_CHANCE)
    trade.plot(
        np.append(0, ranking.recall),
        [ranking.precision[0], *ranking.precision],
        color=_INK,
        drawstyle="steps-pre",
    )
    if "recall" in score:
        point = score["recall"], score["precision"]
        trade.plot(*point, "o", color="black")
        trade.annotate(
            "threshold", point, (0, -14 if point[1] > 0.5 else 8), textcoords="offset points", ha="center"
        )
    trade.set(title="Precision-recall", xlabel="recall", ylabel="precision", ylim=(-0.05, 1.05))
    bins = np.array_split(np.argsort(chances), np.clip(len(chances) // _ROWS_PER_BIN, 2, 10))
    predicted, observed = (
        [np.average(each[rows], weights=weights[rows]) for rows in bins] for each in (chances, positive)
    )
    calibration.plot(*[[0, max(*predicted, *observed)]] * 2, **_CHANCE)
    calibration.plot(predicted, observed, color=_INK, marker="o", markersize=4)
    calibration.set(title="Calibration", xlabel="predicted probability", ylabel="share of rows")
    return str(target.classes[chosen]), _embedded(plot)


def _residuals(assessment: Assessment, target: MeanTarget) -> str:
    predicted = target.central(assessment.predictions)
    residuals = assessment.truth - predicted
    some = np.random.default_rng(0).permutation(len(predicted))[:_MOST_POINTS]
    plot, (points, spread) = _panels(2)
    points.scatter(predicted[some], residuals[some], s=9, alpha=0.45, color=_INK, linewidths=0)
    points.axhline(0, color="black", linewidth=0.8)
    points.set(xlabel="predicted", ylabel="true − predicted")
    spread.hist(residuals, bins=40, color=_INK)
    spread.set(xlabel="true − predicted", ylabel="rows")
    return _embedded(plot)


def _curves(history: History, error_name: str) -> str:
    plot, (losses, errors) = _panels(2)
    epochs = np.arange(len(history.loss)) + 1
    losses.plot(epochs, history.loss, color="gray", label="training")
    losses.plot(epochs, history.val_loss, color=_INK, label="validation")
    losses.set(xlabel="epoch", ylabel="loss of one network")
    losses.legend(frameon=False)
    errors.plot(epochs, history.metrics[ERROR], color=_INK, marker="o", markevery=[history.best_epoch or 0])
    errors.set(xlabel="epoch", ylabel=f"{error_name} of the ensemble")
    for axes in (losses, errors):
        axes.locator_params(axis="x", integer=True)
    return _embedded(plot)


def _panels(count: int) -> tuple["Figure", Sequence["Axes"]]:
    from matplotlib.figure import Figure

    plot = Figure(figsize=(9, 3.4), layout="constrained")
    panels = list(plot.subplots(1, count))
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return plot, panels


def _embedded(plot: "Figure") -> str:
    image = io.BytesIO()
    plot.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
