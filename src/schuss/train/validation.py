"""Scoring the model between epochs."""

import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from schuss import core
from schuss.core.jit import pytree
from schuss.ir.primitives import Array
from schuss.nn import losses
from schuss.nn.calling import float_type
from schuss.nn.normalization import holding_frozen
from schuss.train.data.batch_plan import RankSlice
from schuss.train.data.examples import NO_LABEL, Examples
from schuss.train.data.prepare import Data, first_rows
from schuss.train.data.sequences import batches_of_one_length
from schuss.train.data.streaming import BatchSource
from schuss.train.history import History
from schuss.train.metrics import Metric, is_accuracy, with_loss_settings
from schuss.train.predict import SEQUENCE_BATCH, batch_outputs, predict
from schuss.train.problem import TrainingProblem, as_target, loss_options, mean_loss

_PART_ELEMENTS = 1 << 22  # of inputs and outputs, held at one time
_FEWEST_ROWS = 512  # in a part: enough for `predict` to use its largest chunk


class Scorer:
    """Scores what `predict` gives, so that scoring the model again repeats the logged value."""

    def __init__(
        self, problem: TrainingProblem, held_out: Data | None, metrics: Mapping[str, Metric]
    ) -> None:
        """Without held-out rows, the metrics are measured on the training rows."""
        self._model, self._loss = problem.model, problem.loss
        self._metrics = {
            name: with_loss_settings(metric, problem.loss, problem.model) for name, metric in metrics.items()
        }
        self._data, self._validates = held_out or problem.source or problem.examples, held_out is not None
        self._world, self._device = problem.world, problem.device
        self._float_type = float_type(problem.model)
        self._part_rows = _FEWEST_ROWS
        self._prepared, self._is_ragged = False, bool(first_rows(self._data).lengths())

    def record(self, history: History) -> None:
        if not self._prepared:
            self.prepare()
        loss, scores = self._scores()
        if self._validates:
            history.val_loss.append(loss)
        for name, score in scores.items():
            history.metrics.setdefault(name, []).append(score)

    def _scores(self) -> tuple[float, dict[str, float]]:
        """The loss and the metrics. A metric sees all the rows at once, as one such as AUC must."""
        total, rows, kept = 0.0, 0.0, []
        with core.no_grad(), holding_frozen():
            for part in self._parts():
                outputs = self._outputs(part)[0]
                weights = None if part.weights is None else core.from_numpy(part.weights)
                loss = mean_loss(self._loss, *self._tensors(outputs, part.target), weights)
                count = self._count(part)
                total, rows = total + float(loss) * count, rows + count
                kept += [(*outputs, part.target)] if self._metrics else []
            scores = {}
            if self._metrics:
                everything = itertools.chain.from_iterable(self._world.allgather(kept))
                *by_output, targets = zip(*everything, strict=True)
                outputs, target = [_joined(each, 0) for each in by_output], _joined(targets, NO_LABEL)
                arguments = self._tensors(outputs, target)
                scores = {name: float(metric(*arguments)) for name, metric in self._metrics.items()}
        return self._world.sum(total) / (self._world.sum(rows) or 1), self._world.broadcast(scores)

    def _count(self, part: Examples) -> float:
        """What the loss of these rows is a mean over: it may leave labels out, or weigh them."""
        options = loss_options(self._loss)
        if part.weights is not None or options.get("reduction", "mean") != "mean":
            return len(part)
        own = losses.label_weights(self._loss, part.target)
        if own is not None:
            return float(own.sum())
        return part.target.size if losses.is_classification(self._loss) else len(part)

    def _parts(self) -> Iterator[Examples]:
        """This rank's rows."""
        rank, ranks = (0, 1) if self._world.sharded else (self._world.rank, self._world.size)
        if isinstance(data := self._data, BatchSource):
            return itertools.islice(itertools.chain.from_iterable(data.prefetched()), rank, None, ranks)
        if data.lengths():
            return map(
                data.take, batches_of_one_length(data.rows(), data.lengths(), SEQUENCE_BATCH)[rank::ranks]
            )
        first, own, _ = RankSlice.even(len(data), rank, ranks)
        starts = range(first, first + own, self._part_rows)
        return (data.part(start, min(start + self._part_rows, first + own)) for start in starts)

    def _outputs(self, part: Examples) -> tuple[list[Array], pytree.Structure]:
        if self._is_ragged:
            return batch_outputs(self._model, part.inputs, self._device)
        return pytree.flatten(predict(self._model, part.inputs, device=self._device))

    def _tensors(self, outputs: list[Array], target: Array) -> tuple[Any, Any]:
        output = pytree.unflatten(self._structure, map(core.from_numpy, outputs))
        return output, as_target(core.from_numpy(target), self._float_type)

    def prepare(self) -> None:
        """Try the model on some rows: a mistake shows before training, and the output's size is known."""
        sample = first_rows(self._data).part(0, 1 if self._is_ragged else _FEWEST_ROWS)
        (outputs, self._structure), self._prepared = self._outputs(sample), True
        for metric in filter(is_accuracy, self._metrics.values()):
            with warnings.catch_warnings(action="ignore"):  # these rows may all be padding
                metric(*self._tensors(outputs, sample.target))
        elements = sum(each.size for each in (*sample.inputs, *outputs))
        self._part_rows = max(_FEWEST_ROWS, _PART_ELEMENTS * len(sample) // elements)


def _joined(parts: Sequence[Array], filler: int) -> Array:
    """Parts of unequal length are padded, which a metric can tell only from labels."""
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    if filler and parts[0].dtype.kind != "i":
        raise ValueError("Metrics take targets of unequal length only if those are labels. Monitor val_loss.")
    longest = np.max([part.shape[1:] for part in parts], 0)
    widths = ([(0, 0), *((0, n) for n in longest - part.shape[1:])] for part in parts)
    return np.concatenate([np.pad(*each, constant_values=filler) for each in zip(parts, widths, strict=True)])
