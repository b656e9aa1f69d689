"""`fit`: put the parts of a run together."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from typing import Any

from schuss import core
from schuss.ir.host_memory import make_room, require_memory
from schuss.nn import Module
from schuss.nn.calling import device_of, in_mode, keywords_of, taking
from schuss.optim import Optimizer, WeightAverage
from schuss.train import arguments
from schuss.train.checkpoint import fingerprint
from schuss.train.checkpoint.checkpointer import Checkpointer
from schuss.train.checkpoint.file import Checkpoint
from schuss.train.checkpoint.train_state import TrainState
from schuss.train.data.examples import is_mapped
from schuss.train.data.prepare import DataPreparer, first_rows, shared_keywords
from schuss.train.data.sampler import Sampler, ShardSampler
from schuss.train.data.streaming import BatchSource
from schuss.train.data.weighting import ClassWeight
from schuss.train.history import History
from schuss.train.loop import TrainingLoop
from schuss.train.lr_schedule import Schedule, scheduled
from schuss.train.metrics import Metrics, by_name
from schuss.train.problem import LossFunction, TrainingProblem, Transform
from schuss.train.process_group import ProcessGroup, joined
from schuss.train.step.first_call import make_first_call
from schuss.train.step.step_cache import seeded
from schuss.train.stopping import Callback, Monitor
from schuss.train.update_rule import UpdateRule
from schuss.train.validation import Scorer

_COPIES = 5  # of the weights: an optimiser's two moments, and three to fall back on after divergence


def fit(
    model: Module,
    x: Any,
    y: Any = None,
    *,
    loss: LossFunction,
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

    The model, loss, optimiser and schedule may be PyTorch's, and then hold the result too.

    Args:
        x: Rows of inputs: an array, tensor, list or dataframe, or a tuple or dictionary with one for each
            of the model's arguments. The rows of a list may differ in length. Without `y`, anything that
            gives batches `(x, y)` each time it is iterated.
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
        world = stack.enter_context(joined(comm, sharded))
        if "torch" in sys.modules:  # or nothing here can be PyTorch's
            from schuss.pytorch.training import adopted

            parts = adopted(model, loss, optimizer, schedule, metrics, transform, callbacks)
            model, loss, optimizer, schedule, metrics, transform, callbacks = stack.enter_context(parts)
        arguments.check_call(model, loss, transform)
        seed, checkpoint = world.broadcast((seed, checkpoint))
        home, validates = device_of(model), validation is not None
        world.connect(device := core.device(home if device is None else device))
        named_metrics = by_name(metrics)
        tracked = Monitor.checked(monitor, mode, named_metrics, validates)
        stopping = arguments.stopping(epochs, tracked, patience, tol, callbacks, validates)
        rule = arguments.rule(model, optimizer, clip_norm, average, schedule, tracked, accumulate, precision)

        preparer = DataPreparer(taking(model, keywords_of(x)), loss, device, world, seed or 0)
        training, held_out = preparer.data(x, y, validation, sample_weight, class_weight)
        source, examples = training if isinstance(training, BatchSource) else None, first_rows(training)
        model = taking(model, shared_keywords(training, x, held_out, validation))
        size = arguments.batch_size(batch_size, sum(world.by_shard(len(examples))), source)
        problem = TrainingProblem(model, loss, examples, size, transform, source, device, world)
        if isinstance(batch_size, arguments.AtMost):
            problem = replace(problem, room=batch_size.room(problem.size))
        _place(problem, rule, home)

        if optimizer is None:  # nobody can use its step again
            stack.callback(rule.optimizer.cache.entries.clear)
        if seed is not None:
            stack.enter_context(core.random.using(seeded(rule, seed)))
        stack.enter_context(in_mode(model, training=True))
        stack.callback(problem.code.close)
        if checkpoint is not None or world.size > 1 or rule.retries_steps:
            make_first_call(problem, shuffle)
        others = {"schedule": schedule, "shuffle": shuffle, "seed": seed, "list of metrics": [*named_metrics]}
        run = fingerprint.Fingerprint(problem, held_out, rule, stopping, others)
        if world.size > 1:
            run.require_same_on_all_ranks()
        file = None if checkpoint is None else Checkpoint(checkpoint, run.identity(), run.code())

        scorer = Scorer(problem, held_out, named_metrics) if held_out or named_metrics else None
        rule = stack.enter_context(scheduled(rule, schedule, problem, epochs))
        sampler, checkpointer = _sampler(problem, rule, shuffle), None
        if file is not None or world.size > 1:
            state = _aligned(TrainState(problem, rule), world)
            checkpointer = None if file is None else Checkpointer(file, state, sampler, world)
        return TrainingLoop(problem, rule, sampler, scorer, stopping, checkpointer).run(progress)


def _place(problem: TrainingProblem, rule: UpdateRule, home: str) -> None:
    """Bring all that is trained from `home` to the problem's device."""
    size = _COPIES * sum(each.numel() * each.dtype.itemsize for each in rule.optimizer.parameters())
    if not rule.optimizer.cache.entries:  # its first call, so earlier runs may have left theirs behind
        make_room(size)
    if problem.device == "cpu":
        require_memory(size, "Training this model", "Use a smaller one.")
    if problem.device != home:
        for part in problem.parts.values():
            if isinstance(part, Module):
                part.to(problem.device)
        rule.move(problem.device)


def _aligned(state: TrainState, world: ProcessGroup) -> TrainState:
    """Give every rank the weights, moments and random state of rank 0."""
    storages = {name: storage for storage, name in state.names().items()}
    world.require_same({"optimiser's state": "\n".join(sorted(storages))})
    world.broadcast_tensors(storages[name] for name in sorted(storages))
    return state


def _sampler(problem: TrainingProblem, rule: UpdateRule, shuffle: bool) -> Sampler:
    examples, world = problem.examples, problem.world
    # Backtracking must follow the gradient of the very loss that checks it, which takes the rows in order.
    if not shuffle or problem.source or problem.batch_size >= problem.size or rule.backtracks(problem):
        return Sampler(examples.rows(), None)
    seed = world.broadcast(int(core.random.bits(())))
    if world.sharded:
        return ShardSampler(examples.rows(), seed, world.rank)
    return Sampler(examples.rows(), seed, frugal=any(map(is_mapped, examples.inputs)))
