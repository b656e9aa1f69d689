"""`fit`: put the parts of a run together."""

from collections.abc import Sequence
from contextlib import ExitStack
from os import PathLike
from typing import Any

from schuss import core
from schuss.ir.host_memory import require_memory
from schuss.nn import Module
from schuss.nn.calling import device_of, in_mode
from schuss.optim import Optimizer, WeightAverage
from schuss.train import arguments
from schuss.train.checkpoint import fingerprint
from schuss.train.checkpoint.file import Checkpoint
from schuss.train.data.examples import is_mapped
from schuss.train.data.prepare import Intake
from schuss.train.data.sampler import Order, ShardOrder
from schuss.train.data.streaming import Source
from schuss.train.data.weighting import ClassWeight
from schuss.train.history import History
from schuss.train.loop import Callback, Loop
from schuss.train.lr_schedule import Schedule, scheduled
from schuss.train.metrics import Metrics, by_name
from schuss.train.problem import Loss, Task, Transform
from schuss.train.process_group import joined
from schuss.train.step.first_call import make_first_call
from schuss.train.step.step_cache import seeded
from schuss.train.update_rule import Method
from schuss.train.validation import Monitor, Scorer

_COPIES = 5  # of the weights: an optimiser's two moments, and three to fall back on after divergence


def fit(
    model: Module,
    x: Any,
    y: Any = None,
    *,
    loss: Loss,
    optimizer: Optimizer | None = None,
    epochs: int = 10,
    batch_size: int | None = arguments.USUAL_BATCH,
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
        loss: A function of (output, target) that gives the batch's loss, or one value per row.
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
        device: "cpu" or "cuda". The model and the optimiser move there and stay. None leaves them be.
        precision: With "bfloat16" the step's products use that type. Sums and weights stay float32.
        comm: An mpi4py communicator, whose ranks all make this call and share each batch.
        sharded: Whether each rank brings rows of its own, rather than all the same ones.

    Raises:
        DivergenceError: The loss or the weights stopped being finite. The last good weights are restored.
        CheckpointMismatchError: The checkpoint is from another model, other data or other settings.
    """
    with ExitStack() as stack:
        team = stack.enter_context(joined(comm, sharded))
        arguments.check_call(model, loss, transform)
        seed, checkpoint = team.first((seed, checkpoint))
        home, validates = device_of(model), validation is not None
        device = arguments.device(home if device is None else device, team)
        named_metrics = by_name(metrics)
        watched = Monitor.checked(monitor, mode, named_metrics, validates)
        stopping = arguments.stopping(epochs, watched, patience, tol, callbacks, validates)
        method = arguments.method(
            model, optimizer, clip_norm, average, schedule, watched, accumulate, precision
        )

        intake = Intake(model, loss, device, team, seed or 0)
        training, held_out = intake.data(x, y, validation, sample_weight, class_weight)
        source, examples = (training, training.first) if isinstance(training, Source) else (None, training)
        size = arguments.batch_size(batch_size, sum(team.by_shard(len(examples))), source)
        task = Task(model, loss, examples, size, transform, source, device, team)
        _place(task, method, home)

        if optimizer is None:  # nobody can use its step again
            stack.callback(method.optimizer.cache.entries.clear)
        if seed is not None:
            stack.enter_context(core.random.using(seeded(method, seed)))
        stack.enter_context(in_mode(model, training=True))
        if checkpoint is not None or team.size > 1 or method.tries_steps_out:
            make_first_call(task, shuffle)
        others = {"schedule": schedule, "shuffle": shuffle, "seed": seed, "list of metrics": [*named_metrics]}
        run = fingerprint.Run(task, held_out, method, stopping, others)
        if team.size > 1:
            run.require_same_on_all_ranks()
        file = None if checkpoint is None else Checkpoint(checkpoint, run.identity(), run.code(), team)

        scorer = Scorer(task, held_out, named_metrics) if held_out or named_metrics else None
        method = stack.enter_context(scheduled(method, schedule, task, epochs))
        return Loop(task, method, _order(task, method, shuffle), scorer, stopping, file).run(progress)


def _place(task: Task, method: Method, home: str) -> None:
    """Bring all that is trained from `home` to the task's device."""
    if task.device == "cpu":
        sizes = [each.numel() * each.dtype.itemsize for each in method.optimizer.parameters()]
        require_memory(_COPIES * sum(sizes), "Training this model", "Use a smaller one.")
    if task.device != home:
        for part in task.model, task.loss, task.transform:
            if isinstance(part, Module):
                part.to(task.device)
        method.move(task.device)


def _order(task: Task, method: Method, shuffle: bool) -> Order:
    examples, team = task.examples, task.team
    # A checked step must follow the gradient of the very loss that checks it, which takes the rows in order.
    if not shuffle or task.source or task.batch_size >= sum(task.shards) or method.checks_steps(task):
        return Order(examples.rows(), None)
    seed = team.first(int(core.random.bits(())))
    if team.sharded:
        return ShardOrder(examples.rows(), seed, team.rank)
    return Order(examples.rows(), seed, frugal=any(map(is_mapped, examples.inputs)))
