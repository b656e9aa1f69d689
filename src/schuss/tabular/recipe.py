"""How one network for a table is sized, started and trained. The same numbers serve every table."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from schuss import core, optim
from schuss.ir.primitives import Array
from schuss.tabular import landmarks
from schuss.tabular.features import Feature, LabelFeature, QuantityFeature
from schuss.tabular.network import Design, Network
from schuss.tabular.targets import ERROR, Target
from schuss.train import History, fit

_RATE, _DECAY = 3e-3, 0.02
_BEND_RATE, _GATE_RATE = 0.3 * _RATE, 3 * _RATE
_BATCHES_PER_EPOCH, _LEAST_BATCH, _MOST_BATCH = 40, 32, 256
_LEAST_BATCHES = 8  # in an epoch: a tiny table is gone through several times
_AVERAGED_EPOCHS = 3
_PATIENCE = 20
_MOST_ROWS_SEEN = 4_000_000  # over all epochs
_SURVEYED_ROWS = 10_000  # for the landmarks


class Rows(NamedTuple):
    x: Array
    y: Array

    def take(self, rows: Array | slice) -> "Rows":
        return Rows(self.x[rows], self.y[rows])


def design_for(features: Sequence[Feature], target: Target) -> Design:
    numbers = sum(each.width for each in features if isinstance(each, QuantityFeature))
    categories = [len(each.names) + 1 for each in features if isinstance(each, LabelFeature)]
    inputs = numbers + len(categories)
    embedding = 8 if inputs <= 64 else 4 if inputs <= 256 else 2
    return Design(
        numbers, categories, target.outputs, embedding, pieces=24, steps=32, hidden=[128] * 3, dropout=0.1
    )


def whole_batches(rows: Array) -> tuple[Array, int]:
    """The rows, with the first ones again to fill the last batch, and the size of a batch.

    A short batch would be one more program to compile.
    """
    size = 2 ** round(math.log2(len(rows) / _BATCHES_PER_EPOCH))
    size = min(max(size, _LEAST_BATCH), _MOST_BATCH)
    return np.resize(rows, size * max(math.ceil(len(rows) / size), _LEAST_BATCHES)), size


def started(design: Design, training: Rows, random: np.random.Generator) -> Network:
    """A new network whose knots and thresholds suit these rows, which are in random order."""
    network, sample = Network(design), training.take(slice(_SURVEYED_ROWS))
    if not design.numbers:
        return network
    for number in range(design.numbers):
        network.curves.place(number, landmarks.knots(sample.x[:, number], design.pieces))
    gains = landmarks.thresholds(*sample, random)
    best = [split for split in gains if split.column < design.numbers][: design.steps]
    for step, split in enumerate(best):
        network.steps.place(step, *split, height=2 * math.sqrt(gains[split] / gains[best[0]]))
    return network


def train(
    network: Network,
    target: Target,
    training: Rows,
    validation: Rows,
    batch_size: int,
    max_epochs: int,
    after_epoch: Callable[[History], bool],
) -> History:
    """Leaves the network with the running average of its weights as it was in the best epoch."""

    def error(outputs: core.Tensor, encoded: core.Tensor) -> float:
        return target.error(outputs.numpy(), encoded.numpy())

    return fit(
        network,
        *training,
        loss=target.loss,
        optimizer=_optimizer(network),
        epochs=min(max_epochs, math.ceil(_MOST_ROWS_SEEN / len(training.x))),
        batch_size=batch_size,
        average=1 - 1 / (_AVERAGED_EPOCHS * min(len(training.x) / batch_size, 300)),
        validation=validation,
        metrics={ERROR: error},
        monitor=ERROR,
        mode="min",
        patience=_PATIENCE,
        callbacks=after_epoch,
        progress=False,
    )


def _optimizer(network: Network) -> optim.Optimizer:
    def named(*endings: str) -> list[core.Tensor]:
        return [weight for name, weight in network.named_parameters() if name.endswith(endings)]

    groups = [
        {"params": named("weight", "bias", "line", "gap", "table"), "weight_decay": _DECAY},
        {"params": named("bends"), "lr": _BEND_RATE},
        {"params": named("gate"), "lr": _GATE_RATE},
    ]
    return optim.AdamW([each for each in groups if each["params"]], _RATE, (0.9, 0.99), weight_decay=0)
