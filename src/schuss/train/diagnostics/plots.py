"""Figures. Importing this module imports Matplotlib."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

if TYPE_CHECKING:
    from schuss.train.diagnostics.layer_report import LayerReport
    from schuss.train.history import History

Path = str | PathLike[str] | None

_MOST_NAMED_LAYERS = 45
_MOST_MARKED_EPOCHS = 30


def learning_curves(history: "History", path: Path) -> Figure:
    panels = [("loss", {"training": history.loss, "validation": history.val_loss})]
    panels += [(name, {name: series}) for name, series in history.metrics.items()]
    panels += [("gradient norm", {"": history.grad_norm})] if history.grad_norm else []
    panels += [("rate", {"": history.lr})] if len(set(history.lr)) > 1 else []
    with _figure(path, 6.4, 1.6 + 1.6 * len(panels)) as figure:
        heights = [2] + [1] * (len(panels) - 1)
        column = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        for axes, (title, curves) in zip(column, panels, strict=True):
            for label, series in curves.items():
                if series:
                    axes.plot(series, label=label, marker="." if len(series) <= _MOST_MARKED_EPOCHS else "")
            if history.val_loss and history.best_epoch is not None:
                axes.axvline(history.best_epoch, color="gray", linestyle=":", label="best epoch")
            _finish(axes, title, [value for series in curves.values() for value in series])
        if history.val_loss:
            column[0].legend()
        column[-1].set_xlabel("epoch")
        column[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def layer_measures(report: "LayerReport", path: Path) -> Figure:
    layers = report.layers
    with _figure(path, 8, 6.4) as figure:
        variance, gradient, dead = figure.subplots(3, sharex=True)
        variances = [layer.variance for layer in layers]
        variance.plot(variances, marker=".")
        _finish(variance, "output variance", variances)
        norms = {
            depth: each.gradient_norm for depth, each in enumerate(layers) if each.gradient_norm is not None
        }
        gradient.plot(list(norms), list(norms.values()), marker=".")
        _finish(gradient, "gradient norm", list(norms.values()))
        dead.bar(range(len(layers)), [layer.dead for layer in layers])
        dead.set_ylim(0, 1)
        dead.yaxis.set_major_formatter(PercentFormatter(1))
        _finish(dead, "dead units", [])
        if len(layers) <= _MOST_NAMED_LAYERS:
            dead.set_xticks(range(len(layers)), [f"{each.name} {each.kind}" for each in layers], rotation=90)
        else:
            dead.set_xlabel("layer")
    return figure


@contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """One that is saved stays out of pyplot, which would hold on to it. Any other waits for `pyplot.show`."""
    figure = (pyplot.figure if path is None else Figure)(figsize=(width, height), layout="constrained")
    yield figure
    if path is not None:
        figure.savefig(path)


def _finish(axes: Axes, title: str, values: Sequence[float]) -> None:
    """A logarithmic scale for positive values that span more than a factor of 20."""
    shown = [value for value in values if value and np.isfinite(value)]
    if shown and 0 < 20 * min(shown) < max(shown):
        axes.set_yscale("log")
    axes.set_ylabel(title, parse_math=False)
    axes.grid(alpha=0.3)
