"""`fit`: check the arguments, and put the parts of a run together."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from typing import Any

from schuss import core
from schuss.compiler.capacity import require_memory
from schuss.core import tracing
from schuss.nn import Module, options
from schuss.nn.calling import check_model, device_of, float_type, in_mode
from schuss.optim import LBFGS, AdamW, Optimizer, WeightAverage
from schuss.optim.lr_scheduler import ReduceLROnPlateau
from schuss.train import identity
from schuss.train.checkpoint import Checkpoint
from schuss.train.data import is_mapped
from schuss.train.history import History
from schuss.train.intake import Intake
from schuss.train.loop import Callback, Loop, Stopping
from schuss.train.method import Method
from schuss.train.metrics import Metrics, by_name
from schuss.train.order import Order, ShardOrder
from schuss.train.reuse import seeded
from schuss.train.scheduling import Schedule, scheduled
from schuss.train.sources import Source
from schuss.train.task import Loss, Task, Transform
from schuss.train.team import Team, joined
from schuss.train.validation import Monitor, Scorer
from schuss.train.weighting import ClassWeight

_COPIES = 5  # of the weights: an optimiser's two moments, and three to fall back on after divergence


class _Unstated(int):
    """A default that can be told from the same number given by the user."""


_USUAL_BATCH = _Unstated(32)


def fit(
    model: Module,
    x: Any,
    y: Any = None,
    *,
    loss: Loss,
    optimizer: Optimizer | None = None,
    epochs: int = 10,
    batch_size: int | None = _USUAL_BATCH,
    accumulate: int | str = 1,
    validation: Any = None,
    patience: int | None = None,
    metrics: Metrics | None = None,
    monitor: str | None = None,
    mode: str | None = None,
    sample_weight: Any = None,
    class_weight: ClassWeight | None = None,
    schedule: Schedule | None = None,
    clip_norm: float | None = None,
    average: float | WeightAverage | None = None,
    tol: float | None = None,
    transform: Transform | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    callbacks: Callback | Sequence[Callback] | None = None,
    checkpoint: str | PathLike[str] | None = None,
    progress: bool = True,
    device: str | None = None,
    precision: str = "float32",
    comm: Any = None,
    sharded: bool = False,
) -> History:
    """Train `model` in place on compiled code, and return the record of the run.

    Args:
        x: Rows of inputs: an array, tensor, list or dataframe, or a tuple with one for each of the model's
            arguments. Without `y`, anything that gives batches `(x, y)` each time it is iterated.
        y: Their targets.
        loss: A function of (output, target) that gives the batch's mean, or one value per row.
        optimizer: AdamW by default. With the same one, a second `fit` carries on.
        batch_size: None is the full batch, and 1 is on-line learning.
        accumulate: Update once for this many batches, or once an "epoch", from their mean gradient.
        validation: `(x, y)`, `(x, y, sample_weight)`, a source of batches, or the share of rows to hold out.
        patience: Stop after this many epochs without a better score, and end with the best weights.
        metrics: "accuracy", "mae", "rmse" or functions of (output, target), in a list or by name in a dict.
        monitor: The score that decides the best epoch: "val_loss" by default, or a metric's name.
        mode: Whether that score is best at its "min" or its "max".
        sample_weight: A weight for each row.
        class_weight: A weight for each label, or "balanced".
        schedule: One of `optim.lr_scheduler`, "cosine", "one_cycle", or a function from the number of the
            step to a factor on the rate.
        clip_norm: Scale the gradient down to at most this norm.
        average: Validate, and end with, an average of the weights that decays by this factor per step.
        tol: Measure the gradient over all rows after each epoch, and stop once its norm is below this.
        transform: Tensor code for each training batch's inputs, or its inputs and target.
        seed: Fixes the split, the order of rows, dropout and the transform, apart from the global generator.
        callbacks: Each is called with the history after every epoch. Returning True stops the run.
        checkpoint: A file that is written as training goes. If it exists, the run resumes from it, and ends
            after `epochs` in all.
        progress: Whether to report on standard error.
        device: "cpu" or "cuda". The model and the optimiser move there, and stay. By default, where it is.
        precision: With "bfloat16" the step's products use that type. Sums and weights stay float32.
        comm: An mpi4py communicator, whose ranks all make this call and share each batch.
        sharded: Whether each rank brings rows of its own, rather than all the same ones.

    Raises:
        DivergenceError: The loss or the weights stopped being finite. The last good weights are restored.
        CheckpointMismatchError: The checkpoint is from another model, other data or other settings.
    """
    with ExitStack() as stack:
        team = stack.enter_context(joined(comm, sharded))
        _check_call(model, loss, transform)
        device, seed = _device(model, device, team), team.first(seed)
        named_metrics = by_name(metrics)
        watched = Monitor.checked(monitor, mode, named_metrics, validates=validation is not None)
        stopping = _stopping(epochs, watched, patience, tol, callbacks, validates=validation is not None)
        method = _method(model, optimizer, clip_norm, average, schedule, watched)
        method = replace(method, accumulate=_period(accumulate, method))
        method = replace(method, precision=_precision(precision, model, method))
        intake = Intake(model, loss, device, team, seed or 0)
        training, held_out = intake.data(x, y, validation, sample_weight, class_weight)
        source, examples = (training, training.first) if isinstance(training, Source) else (None, training)
        size = _batch_size(batch_size, sum(team.by_shard(len(examples))), source)
        task = Task(model, loss, examples, size, transform, source, device, team)
        _move(task, method)
        if optimizer is None:  # nobody can use its step again
            stack.callback(method.optimizer.cache.entries.clear)
        if seed is not None:
            stack.enter_context(core.random.using(seeded(method, seed)))
        stack.enter_context(in_mode(model, training=True))
        settings = {"schedule": schedule, "shuffle": shuffle, "seed": seed}
        run = identity.Run(
            task, held_out, method, stopping, {**settings, "list of metrics": list(named_metrics)}
        )
        if team.size > 1:
            run.require_same_on_all_ranks()
        file = None if checkpoint is None else Checkpoint(checkpoint, run.identity(), team)
        scorer = Scorer(task, held_out, named_metrics) if held_out or named_metrics else None
        method = stack.enter_context(scheduled(method, schedule, task, epochs))
        return Loop(task, method, _order(task, shuffle), scorer, stopping, file).run(progress)


def _check_call(model: Module, loss: Loss, transform: Transform | None) -> None:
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


def _device(model: Module, name: str | None, team: Team) -> str:
    device = core.device(name or device_of(model))
    if device == "cuda" and team.size > 1:
        raise ValueError('Ranks train on the CPU only. Leave out either comm or device="cuda".')
    if device == "cpu":
        sizes = [each.numel() * each.dtype.itemsize for each in model.parameters()]
        require_memory(_COPIES * sum(sizes), "Training this model", "Use a smaller one.")
    return device


def _move(task: Task, method: Method) -> None:
    if task.device == device_of(task.model) == "cpu":
        return
    for part in task.model, task.loss, task.transform:
        if isinstance(part, Module):
            part.to(task.device)
    method.move(task.device)


def _stopping(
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


def _method(
    model: Module,
    optimizer: Optimizer | None,
    clip_norm: float | None,
    average: float | WeightAverage | None,
    schedule: Schedule | None,
    monitor: Monitor,
) -> Method:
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
    return Method(optimizer, clip_norm, average)


def _period(accumulate: int | str, method: Method) -> int:
    if accumulate == 1:
        return 1
    if isinstance(method.optimizer, LBFGS):
        raise ValueError("LBFGS always adds up the gradient over all batches, so it takes no accumulate.")
    if isinstance(accumulate, str):
        options.require(
            accumulate == "epoch", "fit", "accumulate", 'a number of batches or "epoch"', accumulate
        )
        return sys.maxsize
    return options.count("fit", "accumulate", accumulate)


def _precision(precision: str, model: Module, method: Method) -> str:
    if options.choice("fit", "precision", precision, ("float32", "bfloat16")) == "float32":
        return precision
    if isinstance(method.optimizer, LBFGS):
        raise ValueError('The line search of LBFGS needs exact losses, so it takes no precision="bfloat16".')
    if float_type(model) != core.float32:
        raise ValueError('precision="bfloat16" is for float32 weights. Call model.float() first.')
    return precision


def _batch_size(batch_size: int | None, rows: int, source: Source | None) -> int:
    if source is not None and batch_size is not _USUAL_BATCH:
        raise ValueError(
            'A source makes its own batches, so leave out batch_size. The full batch is accumulate="epoch".'
        )
    return rows if source or batch_size is None else int(options.count("fit", "batch_size", batch_size))


def _order(task: Task, shuffle: bool) -> Order:
    examples, team = task.examples, task.team
    if not shuffle or task.batch_size >= sum(task.shards):  # which holds for a source, too
        return Order(examples.rows(), None)
    seed = team.first(int(core.random.bits(())))
    if team.sharded:
        return ShardOrder(examples.rows(), seed, team.rank)
    return Order(examples.rows(), seed, frugal=any(map(is_mapped, examples.inputs)))
