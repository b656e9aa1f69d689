"""How the networks for a table are sized, started and trained. The same numbers serve every table."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from schuss import core, optim
from schuss.core import Tensor
from schuss.ir.primitives import Array
from schuss.tabular import landmarks, strangers
from schuss.tabular.answers import Answers
from schuss.tabular.dependence import Groups
from schuss.tabular.features import Feature, LabelFeature, QuantityFeature
from schuss.tabular.folds import Folds, assigned, deal
from schuss.tabular.members.blend import Blend
from schuss.tabular.members.sampling import Dealt
from schuss.tabular.members.training import blended
from schuss.tabular.model import encode, for_each_fold, id_inputs
from schuss.tabular.network import Design, Ensemble
from schuss.tabular.objective import Objective
from schuss.tabular.scoring import stacking
from schuss.tabular.scoring.feature import ScoredFeature
from schuss.tabular.table import Table
from schuss.tabular.targets import ERROR, CountTarget, Target
from schuss.train import History, fit, predict
from schuss.train.arguments import AtMost

_HIDDEN, _DROPOUT = [96, 96, 96], 0.05
_PIECES, _STEPS, _STEP_HEIGHT = 16, 32, 0.6
_RATE, _BEND_RATE, _GATE_RATE = 1e-2, 3e-3, 2e-2
_DECAY = 0.05
_AVERAGED_STEPS = 200
_PATIENCE = 20
_EPOCHS = 100  # with fewer allowed, the other members get less effort too
_EVENTS, _FEWEST_BATCHES, _LARGEST_BATCH = 32, 12, 4096  # in a batch; in an epoch; in rows
_MOST_ROWS_SEEN = 2_000_000  # by each fold, over all epochs
_MOST_CELLS = 1 << 25  # of inputs, in all the folds together
_ROWS_PER_SECOND = 10_000  # of each fold: a third of what one core manages
_SURVEYED_ROWS = 10_000  # for the landmarks
_EXTRA_WORK = 0.3  # what `extend` may add to the steps that `train` took
_FREE_ROWS = 4000  # and so many rows more, which take less time than starting does


class Labelled(NamedTuple):
    table: Table
    answers: Sequence[Answers]  # the folds are balanced for the first
    exposures: Array | None = None  # then the answers are rates
    scores: Mapping[str, Array] | None = None  # of text and pictures, out of fold

    @property
    def rows(self) -> Array:
        """Those with a value for some target."""
        return np.flatnonzero(np.any([each.known for each in self.answers], axis=0))

    @property
    def is_weighted(self) -> bool:
        return len(self.answers) > 1 or self.answers[0].weights is not None


class Trained(NamedTuple):
    ensemble: Ensemble
    blend: Blend | None
    targets: list[Target]  # calibrated
    history: History
    folds: Folds  # as rows of the table
    features: list[Feature]  # with their scorers
    data: Labelled


@dataclass(frozen=True)
class Recipe:
    features: Sequence[Feature]
    objective: Objective
    folds: int
    max_epochs: int
    deadline: float  # on `time.monotonic`
    progress: bool
    device: str
    precision: str
    groups: Groups | None = None

    def train(
        self, data: Labelled, rows: Array, validation: Labelled | None, random: np.random.Generator
    ) -> Trained:
        """With a `validation` set, every fold trains on all the `rows`."""
        recipe, data = self._stacked(data, rows, random)
        folds = recipe._deal(data, rows, len(rows), validation is None, random)
        return recipe._run(data, folds, validation, _MOST_ROWS_SEEN, None, random)

    def extend(self, trained: Trained, data: Labelled, rows: Array, random: np.random.Generator) -> Trained:
        """Carries on with more `rows` in the folds, for a fraction of the work that `trained` took."""
        before = trained.folds
        total = len(np.union1d(before.training, before.validation)) + len(rows)
        recipe, data = self._stacked(data, data.rows, random)
        folds = before.joined(recipe._deal(data, rows, total, True, random, before.batch_size), random)
        work = _EXTRA_WORK * len(trained.history.loss) * len(before.training) + _FREE_ROWS
        return recipe._run(data, folds, None, work - len(folds.training) / 2, trained.ensemble, random)

    def _stacked(self, data: Labelled, rows: Array, random: np.random.Generator) -> tuple[Self, Labelled]:
        """With the columns' scorers fitted to these `rows`, in at most half of the time."""
        if not any(isinstance(each, ScoredFeature) for each in self.features):
            return self, data
        units = strangers.kept_whole(self.groups, rows, random)
        folds = assigned(np.nan_to_num(data.answers[0].values[rows]), stacking.FOLDS, random, units)
        y, deadline = self.objective.encode(data.answers, rows), (time.monotonic() + self.deadline) / 2
        features, scores = stacking.stacked(
            self.features, data.table, rows, folds, y, self.objective, deadline
        )
        return replace(self, features=features), data._replace(scores=scores)

    def _deal(
        self,
        data: Labelled,
        rows: Array,
        total: int,
        holds_out: bool,
        random: np.random.Generator,
        batch_size: int | None = None,
    ) -> Folds:
        """`rows` are some of a `total` that the folds will have."""
        most = math.ceil(self._most_rows(self._design(), total) * len(rows) / total)
        units = strangers.kept_whole(self.groups, rows, random) if holds_out else None
        dealt = deal(
            np.nan_to_num(data.answers[0].values[rows]),
            self.folds,
            most,
            holds_out,
            random,
            units,
            batch_size,
        )
        size = batch_size or max(dealt.batch_size, self._least_batch(data, rows, len(dealt.training)))
        return Folds(rows[dealt.training], rows[dealt.validation], size)

    def _least_batch(self, data: Labelled, rows: Array, length: int) -> int:
        """The gradient of a rate comes from its events, and is mostly noise in a batch with only a few."""
        if not self.objective.is_weighted or not isinstance(self.objective.targets[0], CountTarget):
            return 1
        for_events = _EVENTS / np.mean(data.answers[0].values[rows] > 0)
        return 1 << int(math.log2(max(1, min(for_events, length / _FEWEST_BATCHES, _LARGEST_BATCH))))

    def _run(
        self,
        data: Labelled,
        folds: Folds,
        validation: Labelled | None,
        rows_seen: float,
        start: Ensemble | None,
        random: np.random.Generator,
    ) -> Trained:
        """Trains new networks, or a copy of `start`, until each fold has seen about `rows_seen` rows."""
        design, ids = self._design(), id_inputs(self.features)
        x, y = self._encoded(data, np.concatenate([folds.training, folds.validation]))
        (x, x_unseen), (y, y_unseen) = (np.split(each, [len(folds.training)]) for each in (x, y))
        if validation is not None:
            encoded = self._encoded(validation, validation.rows)
            x_unseen, y_unseen = (for_each_fold(each, design.folds) for each in encoded)
        strangers.hide_unseen(x_unseen, x, ids)
        with core.random.using(core.Generator(int(random.integers(2**63)))):
            if start is None:
                ensemble = _started(design, self.objective, x[:_SURVEYED_ROWS], y[:_SURVEYED_ROWS], random)
            else:
                ensemble = Ensemble.holding(design, start.state_dict())
            epochs = min(self.max_epochs, max(1, math.ceil(rows_seen / len(x))))
            history = self._fit(ensemble, x, y, (x_unseen, y_unseen), folds, epochs)
        outputs = predict(ensemble, x_unseen).mean(axis=2)
        if validation is None:
            training, held = Dealt(folds.training, x, y), Dealt(folds.validation, x_unseen, y_unseen)
        else:  # one fold stands for all
            training = Dealt(folds.training[:, :1], x[:, :1], y[:, :1])
            held = Dealt(-1 - validation.rows[:, None], x_unseen[:, :1], y_unseen[:, :1])
            outputs = outputs.mean(axis=1, keepdims=True)
        effort = min(1, self.max_epochs / _EPOCHS)
        blend, *unseen = blended(
            design, self.objective, training, held, outputs, effort, self.deadline, random
        )
        # Training chose the weights' device and layout, and so the order of sums. A copy is on the CPU, and
        # predicts as a loaded one does.
        ensemble = Ensemble.holding(design, ensemble.state_dict())
        strangers.forget_unseen(ensemble, x, ids)
        targets = self.objective.calibrated(*unseen)
        return Trained(ensemble, blend, targets, history, folds, list(self.features), data)

    def _design(self) -> Design:
        scores = sum(each.width for each in self.features if isinstance(each, ScoredFeature))
        numbers = scores + sum(each.width for each in self.features if isinstance(each, QuantityFeature))
        categories = [len(each.names) + 1 for each in self.features if isinstance(each, LabelFeature)]
        inputs, outputs = numbers + len(categories), sum(each.outputs for each in self.objective.targets)
        embedding = 8 if inputs <= 24 else 4 if inputs <= 128 else 2
        return Design(
            self.folds, numbers, categories, outputs, embedding, _PIECES, _STEPS, _HIDDEN, _DROPOUT, scores
        )

    def _most_rows(self, design: Design, rows: int) -> int:
        """Each fold has a copy of its rows, so a large table is shared out. An epoch must fit in the time."""
        in_memory = max(math.ceil(rows / design.folds), _MOST_CELLS // (design.folds * design.inputs))
        return int(min(in_memory, max(1, self.deadline - time.monotonic()) * _ROWS_PER_SECOND))

    def _encoded(self, data: Labelled, rows: Array) -> tuple[Array, Array]:
        return encode(self.features, data.table, [], rows, data.scores), self.objective.encode(
            data.answers, rows
        )

    def _fit(
        self,
        ensemble: Ensemble,
        x: Array,
        y: Array,
        validation: tuple[Array, Array],
        folds: Folds,
        epochs: int,
    ) -> History:
        """Ends with the running average of the weights as it was in the best epoch."""
        design, batch_size = ensemble.design, folds.batch_size
        attributes = strangers.attributes(
            x[:, 0, : design.numbers - design.scores], folds.training[:, 0], self.groups
        )
        return fit(
            ensemble,
            x,
            y,
            loss=self.objective.loss,
            optimizer=_optimizer(ensemble),
            epochs=epochs,
            batch_size=AtMost(batch_size),
            average=1 - 1 / min(_AVERAGED_STEPS, 3 * len(x) / batch_size),
            validation=validation,
            metrics={ERROR: self.objective.ensemble_error},
            monitor=ERROR,
            mode="min",
            patience=_PATIENCE,
            transform=strangers.disguise(design.inputs, id_inputs(self.features), attributes),
            callbacks=_timer(self.deadline),
            progress=self.progress,
            device=self.device,
            precision=self.precision,
        )


def _started(
    design: Design, objective: Objective, x: Array, y: Array, random: np.random.Generator
) -> Ensemble:
    """New networks, each with the knots and thresholds that suit the rows of its own fold."""
    ensemble = Ensemble(design)
    for fold in range(design.folds if design.numbers else 0):
        for number in range(design.numbers):
            ensemble.curves.place(fold, number, landmarks.knots(x[:, fold, number], design.pieces))
        goals, weights = objective.signals(y[:, fold]) if objective.is_weighted else (y[:, fold], None)
        gains = landmarks.thresholds(x[:, fold], goals, random, weights)
        best = [split for split in gains if split.column < design.numbers][: design.steps]
        for step, split in enumerate(best):
            ensemble.steps.place(fold, step, *split, _STEP_HEIGHT * math.sqrt(gains[split] / gains[best[0]]))
    return ensemble


def _timer(deadline: float) -> Callable[[History], bool]:
    """A callback that stops when another epoch like the last would end too late."""
    ends: list[float] = []

    def is_late(_: History) -> bool:
        ends.append(time.monotonic())
        return 2 * ends[-1] - ends[-2:][0] > deadline

    return is_late


def _optimizer(ensemble: Ensemble) -> optim.Optimizer:
    def named(*endings: str) -> list[Tensor]:
        return [weight for name, weight in ensemble.named_parameters() if name.endswith(endings)]

    groups = [
        {"params": named("weight", "bias", "line", "gap", "table"), "weight_decay": _DECAY},
        {"params": named("bends"), "lr": _BEND_RATE},
        {"params": named("gate"), "lr": _GATE_RATE},
    ]
    return optim.AdamW([each for each in groups if each["params"]], _RATE, (0.9, 0.99), weight_decay=0)
