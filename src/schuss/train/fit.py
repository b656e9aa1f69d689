"""`fit`: check the arguments, and put the parts of a run together."""

from collections.abc import Sequence
from contextlib import ExitStack
from numbers import Real
from os import PathLike
from typing import Any

from schuss import core
from schuss.compiler.capacity import require_memory
from schuss.core import tracing
from schuss.nn import Module, losses, options
from schuss.nn.calling import check_model, float_type, in_mode
from schuss.optim import LBFGS, AdamW, Optimizer, WeightAverage
from schuss.optim.lr_scheduler import ReduceLROnPlateau
from schuss.train.checkpoint import Checkpoint, describe, describe_data, describe_model, describe_optimizer
from schuss.train.data import Examples, checked_examples
from schuss.train.history import History
from schuss.train.loop import Callback, Loop, Stopping
from schuss.train.method import Method
from schuss.train.metrics import Metrics, by_name
from schuss.train.order import Order
from schuss.train.reuse import seeded
from schuss.train.scheduling import Schedule, scheduled
from schuss.train.split import split
from schuss.train.task import Loss, Task, Transform
from schuss.train.validation import Monitor, Scorer
from schuss.train.weighting import ClassWeight, class_weights, normalised, weighted

_COPIES = 5  # of the weights: an optimiser's two moments, and three to fall back on after divergence


def fit(
    model: Module,
    x: Any,
    y: Any,
    *,
    loss: Loss,
    optimizer: Optimizer | None = None,
    epochs: int = 10,
    batch_size: int | None = 32,
    validation: float | Sequence[Any] | None = None,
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
) -> History:
    """Train `model` in place on compiled code, and return the record of the run.

    Args:
        x: Rows of inputs: an array, tensor, list or dataframe, or a tuple with one for each of the model's
            arguments.
        y: Their targets.
        loss: A function of (output, target) that gives the batch's mean, or one value per row.
        optimizer: AdamW by default. With the same one, a second `fit` carries on.
        batch_size: None is the full batch, and 1 is on-line learning.
        validation: `(x, y)`, `(x, y, sample_weight)`, or the share of rows to hold out.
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

    Raises:
        DivergenceError: The loss or the weights stopped being finite. The last good weights are restored.
        CheckpointMismatchError: The checkpoint is from another model, other data or other settings.
    """
    _check_call(model, loss, transform)
    named_metrics = by_name(metrics)
    watched = Monitor.checked(monitor, mode, named_metrics, validates=validation is not None)
    stopping = _stopping(epochs, watched, patience, tol, callbacks, validates=validation is not None)
    method = _method(model, optimizer, clip_norm, average, schedule, watched)
    training, held_out = _data(model, x, y, loss, validation, sample_weight, class_weight, seed)
    size = len(training) if batch_size is None else options.count("fit", "batch_size", batch_size)
    task = Task(model, loss, training, size, transform)
    scorer = Scorer(task, held_out, named_metrics) if held_out or named_metrics else None
    file = None
    if checkpoint is not None:
        settings: dict[str, Any] = {
            "loss": loss,
            "batch_size": size,
            "schedule": schedule,
            "transform": transform,
        }
        settings |= {"clip_norm": clip_norm, "average": method.average and method.average.decay}
        settings |= {"shuffle": shuffle, "seed": seed, "list of metrics": list(named_metrics)}
        file = Checkpoint(checkpoint, _identity(task, held_out, method, stopping, settings))
    with ExitStack() as stack:
        if optimizer is None:  # nobody can use its step again
            stack.callback(method.optimizer.cache.entries.clear)
        if seed is not None:
            stack.enter_context(core.random.using(seeded(method, seed)))
        stack.enter_context(in_mode(model, training=True))
        method = stack.enter_context(scheduled(method, schedule, task, epochs))
        shuffles = shuffle and size < len(training)
        order = Order(training.rows(), int(core.random.bits(())) if shuffles else None)
        return Loop(task, method, order, scorer, stopping, file).run(progress)


def _check_call(model: Module, loss: Loss, transform: Transform | None) -> None:
    check_model(model)
    sizes = [each.numel() * each.dtype.itemsize for each in model.parameters()]
    require_memory(_COPIES * sum(sizes), "Training this model", "Use a smaller one.")
    if not callable(loss) or isinstance(loss, type):
        raise TypeError(
            f"loss must be a function of (output, target), such as F.cross_entropy or nn.MSELoss(), "
            f"not {loss!r}."
        )
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function of a batch, not {transform!r}.")
    if tracing.active():
        raise tracing.refusal("`fit`", "It compiles its own step: call it from plain Python.")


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


def _identity(
    task: Task, held_out: Examples | None, method: Method, stopping: Stopping, settings: dict[str, Any]
) -> dict[str, str]:
    """All that must be the same in a run that resumes. How long it goes on may change."""
    drifts = settings["schedule"] is not None or bool(stopping.callbacks)
    return {
        "model": describe_model(task.model),
        "training data": describe_data(task.examples),
        "validation data": describe_data(held_out),
        "optimiser": describe_optimizer(method.optimizer, drifts),
        "monitor": f"the {stopping.monitor.mode} of {stopping.monitor.name}",
        "patience": "none" if stopping.patience is None else "one",
        "tol": "none" if stopping.tol is None else "one",
        **{name: describe(value) for name, value in settings.items()},
    }


def _data(
    model: Module,
    x: Any,
    y: Any,
    loss: Loss,
    validation: float | Sequence[Any] | None,
    sample_weight: Any,
    class_weight: ClassWeight | None,
    seed: int | None,
) -> tuple[Examples, Examples | None]:
    """The training rows, and the validation rows if there are any."""
    training, held_out = checked_examples(x, y, float_type(model)), None
    by_class = class_weights(class_weight, training.target)
    training = weighted(training, sample_weight, by_class)
    if isinstance(validation, tuple | list) and len(validation) in (2, 3):
        held_x, held_y, held_weights = (*validation, None)[:3]
        held_out = checked_examples(held_x, held_y, float_type(model), prefix="validation ")
        held_out = weighted(held_out, held_weights, by_class)
    elif isinstance(validation, Real):
        # Not from the global generator: a second `fit` must not validate on rows that the first trained on.
        training, held_out = split(training, float(validation), seed or 0, losses.is_classification(loss))
    elif validation is not None:
        raise TypeError("validation must be a share of the rows, (x, y) or (x, y, sample_weight).")
    return normalised(training, loss), held_out and normalised(held_out, loss)
