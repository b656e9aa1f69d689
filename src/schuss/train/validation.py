"""Scoring the model between epochs, and deciding which epoch was best."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from schuss import core
from schuss.core import trees
from schuss.ir.primitives import Array
from schuss.nn.calling import float_type
from schuss.train.data import Examples
from schuss.train.history import History
from schuss.train.metrics import MODES, Metric
from schuss.train.predict import predict
from schuss.train.task import Task, as_target, mean_loss

_BLOCK_ELEMENTS = 1 << 22  # of inputs and outputs, held at one time
_FEWEST_ROWS = 512  # in a block: enough for `predict` to use its largest chunk


class Scorer:
    """Scores what `predict` gives, so that scoring the model again repeats the logged value."""

    def __init__(self, task: Task, held_out: Examples | None, metrics: Mapping[str, Metric]) -> None:
        """Without held-out rows, the metrics are measured on the training rows."""
        self._model, self._loss, self._metrics = task.model, task.loss, metrics
        self._examples, self._validates = held_out or task.examples, held_out is not None
        self._float_type = float_type(task.model)
        self._block = _FEWEST_ROWS

    def record(self, history: History) -> None:
        loss, scores = self._scores()
        if self._validates:
            history.val_loss.append(loss)
        for name, score in scores.items():
            history.metrics.setdefault(name, []).append(score)

    def _scores(self) -> tuple[float, dict[str, float]]:
        """The loss and the metrics. A metric sees all the rows at once, as one such as AUC must."""
        total, block, kept = 0.0, self._block, []
        with core.no_grad():
            for start in range(0, len(self._examples), block):
                part = self._examples.part(start, start + block)
                outputs, structure = trees.flatten(predict(self._model, part.inputs))
                weights = None if part.weights is None else core.from_numpy(part.weights)
                loss = mean_loss(self._loss, *self._tensors(structure, outputs, part.target), weights)
                total += float(loss) * len(part)
                kept += [(*outputs, part.target)] if self._metrics else []
            scores = {}
            if kept:
                *outputs, target = map(np.concatenate, zip(*kept, strict=True))
                arguments = self._tensors(structure, outputs, target)
                scores = {name: float(metric(*arguments)) for name, metric in self._metrics.items()}
        return total / len(self._examples), scores

    def _tensors(self, structure: trees.Structure, outputs: list[Array], target: Array) -> tuple[Any, Any]:
        output = trees.unflatten(structure, map(core.from_numpy, outputs))
        return output, as_target(core.from_numpy(target), self._float_type)

    def prepare(self) -> None:
        """Try the model on some rows: a wrong shape shows before training, and the output's size is known."""
        sample = self._examples.part(0, _FEWEST_ROWS)
        arrays = [*sample.inputs, *trees.flatten(predict(self._model, sample.inputs))[0]]
        self._block = max(_FEWEST_ROWS, _BLOCK_ELEMENTS * len(sample) // sum(each.size for each in arrays))


@dataclass(frozen=True)
class Monitor:
    """The series in the history by which epochs are compared."""

    name: str
    mode: str

    @classmethod
    def checked(
        cls, name: str | None, mode: str | None, metrics: Mapping[str, Metric], validates: bool
    ) -> Self:
        losses = ["val_loss", "loss"] if validates else ["loss"]
        name = losses[0] if name is None else name
        if name not in (*losses, *metrics):
            raise ValueError(f"monitor must be one of {[*losses, *metrics]}, not {name!r}.")
        mode = mode or ("min" if name in losses else MODES.get(metrics[name]))
        if mode not in ("min", "max"):
            raise ValueError(f"Say whether {name!r} is best when low or high, with mode='min' or mode='max'.")
        return cls(name, mode)

    def improves(self, score: float, best: float | None) -> bool:
        if best is None:
            return not math.isnan(score)
        return score < best if self.mode == "min" else score > best
