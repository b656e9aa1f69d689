"""The checks on `fit`'s arguments, apart from its data. Each gives the part of a run that they describe."""

import math
import sys
from collections.abc import Sequence

from schuss.core import tracing
from schuss.nn import Module, options
from schuss.nn.calling import check_model, checked_precision
from schuss.optim import LBFGS, AdamW, Optimizer, WeightAverage
from schuss.optim.lr_scheduler import ReduceLROnPlateau
from schuss.train.data.streaming import BatchSource
from schuss.train.lr_schedule import Schedule
from schuss.train.problem import LossFunction, Transform
from schuss.train.stopping import Callback, Monitor, Stopping
from schuss.train.update_rule import UpdateRule

_ROW_MULTIPLE = 32


class _Unstated(int):
    """A default that can be told from the same number given by the user."""


class AtMost(int):
    """A batch size whose one program takes shorter batches too, so that other data compiles nothing new."""

    def room(self, rows: int) -> int:
        return min(int(self), _ROW_MULTIPLE * math.ceil(rows / _ROW_MULTIPLE))


USUAL_BATCH = _Unstated(32)


def check_call(model: Module, loss: LossFunction, transform: Transform | None) -> None:
    check_model(model)
    if not callable(loss) or isinstance(loss, type):
        raise TypeError(
            f"loss must be a function of (output, target), such as F.cross_entropy or nn.MSELoss(), "
            f"not {loss!r}."
        )
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function of a batch, not {transform!r}.")
    if tracing.active():
        raise tracing.refusal("`fit`", "It compiles its own step: call it from plain Python.")


def stopping(
    epochs: int,
    monitor: Monitor,
    patience: int | None,
    tol: float | None,
    callbacks: Callback | Sequence[Callback] | None,
    validates: bool,
) -> Stopping:
    if patience is not None:
        options.count("fit", "patience", patience, least=0)
        if not validates:
            raise ValueError("patience needs rows to validate on: pass validation=0.1, or validation=(x, y).")
    options.require(tol is None or tol >= 0, "fit", "tol", "at least 0", tol)
    listed = [callbacks] if callable(callbacks) else list(callbacks or ())
    options.require(all(map(callable, listed)), "fit", "callbacks", "functions of the history", callbacks)
    return Stopping(options.count("fit", "epochs", epochs, least=0), monitor, patience, tol, listed)


def rule(
    model: Module,
    optimizer: Optimizer | None,
    clip_norm: float | None,
    average: float | WeightAverage | None,
    schedule: Schedule | None,
    monitor: Monitor,
    accumulate: int | str,
    precision: str,
) -> UpdateRule:
    optimizer = AdamW(model.parameters()) if optimizer is None else optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be an instance such as optim.Adam(model.parameters()), not {optimizer!r}."
        )
    options.require(clip_norm is None or clip_norm > 0, "fit", "clip_norm", "above 0", clip_norm)
    if isinstance(optimizer, LBFGS) and (clip_norm, average, schedule) != (None, None, None):
        raise ValueError(
            "LBFGS finds its steps by a line search, so it takes no clip_norm, average or schedule."
        )
    if isinstance(schedule, ReduceLROnPlateau) and schedule.mode != monitor.mode:
        raise ValueError(f"The schedule follows {monitor.name!r}, so it needs mode={monitor.mode!r}.")
    if not isinstance(average, WeightAverage | None):
        average = WeightAverage(optimizer.parameters(), average)
    period, precision = _period(accumulate, optimizer), _precision(precision, model, optimizer)
    return UpdateRule(optimizer, clip_norm, average, accumulate=period, precision=precision)


def _period(accumulate: int | str, optimizer: Optimizer) -> int:
    if accumulate == 1:
        return 1
    if isinstance(optimizer, LBFGS):
        raise ValueError("LBFGS always adds up the gradient over all batches, so it takes no accumulate.")
    if isinstance(accumulate, str):
        wanted = 'a number of batches or "epoch"'
        options.require(accumulate == "epoch", "fit", "accumulate", wanted, accumulate)
        return sys.maxsize
    return options.count("fit", "accumulate", accumulate)


def _precision(precision: str, model: Module, optimizer: Optimizer) -> str:
    if checked_precision("fit", precision, model) == "bfloat16" and isinstance(optimizer, LBFGS):
        raise ValueError('The line search of LBFGS needs exact losses, so it takes no precision="bfloat16".')
    return precision


def batch_size(given: int | None, rows: int, source: BatchSource | None) -> int:
    if source is not None and given is not USUAL_BATCH:
        raise ValueError(
            'A source makes its own batches, so leave out batch_size. The full batch is accumulate="epoch".'
        )
    return rows if source or given is None else options.count("fit", "batch_size", given)
