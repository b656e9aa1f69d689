"""One page about a model, which needs no other file and runs no script.

Users' text goes only into the template, which escapes it. The plots hold none.
"""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from schuss.command.scores import METRICS, figure, score_table
from schuss.command.terminal import printable
from schuss.tabular.assessment import Assessment
from schuss.tabular.features import ColumnReport
from schuss.tabular.targets import ERROR, ClassTarget, MeanTarget
from schuss.train import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_CLASSES = 30
_MOST_POINTS = 1500
_INK = "#2563a8"


def render(
    assessment: Assessment,
    data: Path,
    notes: Sequence[str],
    columns: Sequence[ColumnReport] = (),
    history: History | None = None,
) -> bytes:
    """`columns` and `history` are there for a model that has just been trained."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("schuss.command", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(str(value)),
        trim_blocks=True,
    )
    environment.filters["figure"] = figure
    target = assessment.model.target
    page = environment.get_template("report.html").render(
        target=target,
        data=data.name,
        rows=len(assessment.truth),
        notes=notes,
        scores=score_table(assessment),
        confusion=_confusion(assessment, target) if isinstance(target, ClassTarget) else None,
        residuals=_residuals(assessment, target) if isinstance(target, MeanTarget) else None,
        importances=assessment.importances(),
        main_loss=METRICS[target.main_loss],
        curves=_curves(history, target.error_name) if history else None,
        columns=columns,
    )
    return page.encode(errors="backslashreplace")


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


def _residuals(assessment: Assessment, target: MeanTarget) -> str:
    predicted = target.central(assessment.predictions)
    residuals = assessment.truth - predicted
    some = np.random.default_rng(0).permutation(len(predicted))[:_MOST_POINTS]
    plot, (points, spread) = _two_panels()
    points.scatter(predicted[some], residuals[some], s=9, alpha=0.45, color=_INK, linewidths=0)
    points.axhline(0, color="black", linewidth=0.8)
    points.set(xlabel="predicted", ylabel="true − predicted")
    spread.hist(residuals, bins=40, color=_INK)
    spread.set(xlabel="true − predicted", ylabel="rows")
    return _embedded(plot)


def _curves(history: History, error_name: str) -> str:
    plot, (losses, errors) = _two_panels()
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


def _two_panels() -> tuple["Figure", Sequence["Axes"]]:
    from matplotlib.figure import Figure

    plot = Figure(figsize=(9, 3.4), layout="constrained")
    panels = list(plot.subplots(1, 2))
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return plot, panels


def _embedded(plot: "Figure") -> str:
    image = io.BytesIO()
    plot.savefig(image, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
