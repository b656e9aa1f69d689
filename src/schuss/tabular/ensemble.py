"""A network for each fold of a cross-validation, within a limit of time."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from schuss import core
from schuss.ir.primitives import Array
from schuss.tabular import recipe
from schuss.tabular.network import Design, Network
from schuss.tabular.recipe import Rows
from schuss.tabular.targets import ERROR, Target
from schuss.train import History, predict

_MOST_VALIDATION_ROWS = 20_000
_PLENTY_OF_ROWS = 250_000  # beyond it, the networks share the rows out between them


@dataclass(frozen=True)
class Effort:
    folds: int
    max_epochs: int
    deadline: float  # on `time.monotonic`


class Ensemble(NamedTuple):
    networks: list[Network]
    histories: list[History]
    target: Target  # calibrated


def train_ensemble(
    design: Design,
    target: Target,
    rows: Rows,
    validation: Rows | None,
    effort: Effort,
    random: np.random.Generator,
    progress: bool,
) -> Ensemble:
    """With a `validation` set there are as many networks, and each trains on all the rows."""
    networks, histories, outputs, truths = [], [], [], []
    count, last_took = min(effort.folds, len(rows.x)), 0.0
    with _progress(count, effort.max_epochs, progress) as show:

        def after_epoch(fold: int, history: History) -> bool:
            show(fold, history)
            return time.monotonic() > effort.deadline

        for fold, (kept, held) in enumerate(_folds(rows.y, count, validation is None, random)):
            if (began := time.monotonic()) + last_took > effort.deadline and networks:
                break
            kept, batch_size = recipe.whole_batches(random.permutation(kept))
            training, unseen = rows.take(kept), validation or rows.take(held)
            with core.random.using(core.Generator(int(random.integers(2**63)))):
                network = recipe.started(design, training, random)
                watch = partial(after_epoch, fold)
                history = recipe.train(
                    network, target, training, unseen, batch_size, effort.max_epochs, watch
                )
            networks.append(network)
            histories.append(history)
            outputs.append(predict(network, unseen.x))
            truths.append(unseen.y)
            show(fold, history)
            del training  # before the next copy is made
            last_took = time.monotonic() - began
    if validation:
        return Ensemble(networks, histories, target.calibrated(np.mean(outputs, axis=0), validation.y))
    return Ensemble(networks, histories, target.calibrated(np.concatenate(outputs), np.concatenate(truths)))


def _folds(
    y: Array, count: int, holds_out: bool, random: np.random.Generator
) -> Iterator[tuple[Array, Array]]:
    """The rows to train on and to validate on. Each class, or range of values, is dealt out evenly."""
    order = random.permutation(len(y))
    order = order[np.argsort(y[order].ravel(), kind="stable")]
    circle = np.concatenate([random.permutation(order[fold::count]) for fold in range(count)])
    most = max(_PLENTY_OF_ROWS, len(y) // count + 1)
    for fold in range(count):
        size = len(order[fold::count])
        held = min(size, _MOST_VALIDATION_ROWS) if holds_out else 0
        yield circle[held:][:most], circle[:held]
        circle = np.roll(circle, -size)


@contextmanager
def _progress(networks: int, epochs: int, wanted: bool) -> Iterator[Callable[[int, History], None]]:
    """A bar in a terminal, and a line for each network in a log."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    live = wanted and sys.stderr.isatty()
    columns = BarColumn(20), TimeElapsedColumn(), "{task.description}"
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not live) as bar:
        task = bar.add_task("compiling", total=networks)

        def show(fold: int, history: History) -> None:
            done, error = len(history.loss), min(history.metrics[ERROR])
            line = f"network {fold + 1}/{networks}  epoch {done}  validation error {error:.4g}"
            bar.update(task, completed=fold + (1 if history.stop_reason else done / epochs), description=line)
            if wanted and history.stop_reason and not live:
                print(line, file=sys.stderr, flush=True)

        yield show
