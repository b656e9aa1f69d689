"""The training problem: a model's loss on some examples."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

from schuss import core
from schuss.core import Tensor, autograd, tracing
from schuss.core.distributed import batch_shard
from schuss.core.distributed.batch_shard import BatchShard
from schuss.core.distributed.collectives import Ranks
from schuss.core.jit.warmup import on_numpy
from schuss.ir.arrays import on_cuda
from schuss.ir.graph import Graph
from schuss.ir.locks import cached_property
from schuss.ir.primitives import Array, DType
from schuss.nn import Module, losses
from schuss.nn.calling import float_type
from schuss.nn.inputs import attributes_kept, call, converted
from schuss.nn.normalization import holding_frozen
from schuss.train.data.batch_plan import BatchPlan
from schuss.train.data.examples import BatchSignature, Examples, is_readable, uploaded
from schuss.train.data.sequences import batches_of_one_length
from schuss.train.data.streaming import BatchSource
from schuss.train.process_group import SINGLE_PROCESS, ProcessGroup
from schuss.train.step.traced import UserCode

LossFunction = Callable[[Any, Tensor], Tensor]
Transform = Callable[..., Any]

_HELD_BYTES = 32 << 20  # of a source's first batches, for trial runs

NOTHING_TO_TRAIN = (
    "The loss depends on none of the optimiser's parameters, so nothing would be trained. "
    "Are they all frozen, or do they belong to another model?"
)


class Batch(NamedTuple):
    """Rows of `Examples`, in the types that the data has."""

    inputs: Sequence[Tensor]
    target: Tensor
    weights: Tensor | None = None
    shard: BatchShard | None = None  # if other ranks have the rest of the batch

    @classmethod
    def of(cls, data: Sequence[Tensor], signature: BatchSignature, shard: BatchShard | None = None) -> Self:
        target, *weights = data[signature.inputs :]
        return cls(data[: signature.inputs], target, weights[0] if weights else None, shard)

    @property
    def size(self) -> int | Tensor:
        """On all ranks together."""
        return self.target.shape[0] if self.shard is None else self.shard.total


@dataclass(frozen=True)
class TrainingProblem:
    """A model, its loss and the training data. With a `source`, `examples` is only its first batch."""

    model: Module
    loss: LossFunction
    examples: Examples
    batch_size: int
    transform: Transform | None = None
    source: BatchSource | None = None
    device: str = "cpu"
    world: ProcessGroup = SINGLE_PROCESS
    code: UserCode = field(default_factory=UserCode)
    room: int = 0  # if given, one program takes all batches of up to so many rows

    @property
    def parts(self) -> dict[str, Any]:
        """The user's objects that compute the loss."""
        return {"model": self.model, "loss": self.loss, "transform": self.transform}

    @property
    def ranks(self) -> Ranks | None:
        """For sums in compiled code, if other processes have part of each batch."""
        return self.world.ranks

    def total(self, value: float) -> float:
        """The sum of a figure over all processes."""
        return self.world.sum(value)

    @cached_property
    def shard_sizes(self) -> list[int]:
        """How many rows each distinct part of the data has."""
        return self.world.by_shard(len(self.examples))

    @property
    def size(self) -> int:
        """The rows of all shards."""
        return sum(self.shard_sizes)

    @property
    def min_batch(self) -> int:
        with holding_frozen():
            return self.model.min_batch

    def batch_plan(self) -> BatchPlan:
        return BatchPlan.of(self.size, self.batch_size, self.min_batch)

    def batches(self) -> int:
        """How many an epoch has."""
        if self.source is not None:
            return self._source_length
        return self._batches_of_one_length if self.sorts_by_length else self.batch_plan().total

    @property
    def sorts_by_length(self) -> bool:
        return bool(self.examples.lengths()) and not self.examples.may_pad

    @cached_property
    def _batches_of_one_length(self) -> int:
        return len(batches_of_one_length(self.examples.rows(), self.examples.lengths(), self.batch_size))

    @cached_property
    def _source_length(self) -> int:
        return max(self.world.by_shard(self.source.length if self.source else 0))

    @cached_property
    def resident(self) -> list[Array] | None:
        """The arrays where a program reads them in place, or None if they must be streamed."""
        arrays = self.examples.arrays()
        if self.examples.lengths():
            return None
        if self.device == "cuda":
            return list(map(uploaded, arrays)) if on_cuda(arrays[0]) else None
        return arrays if all(map(is_readable, arrays)) else None

    def held(self, source: BatchSource, most_bytes: int = _HELD_BYTES) -> Self:
        """The same problem on the first batches of its source, held in memory."""
        if isinstance(rows := source.beginning(most_bytes), BatchSource):
            if self.world.size == 1:
                return replace(self, source=rows)
            rows = rows.first
        return replace(self, examples=rows, batch_size=self.size, source=None)

    def forward(self, batch: Batch) -> tuple[Any, Tensor]:
        """The model's output, and the target to hold it against."""

        def run(*inputs: Tensor) -> tuple[Any, Tensor]:
            target = as_target(batch.target, float_type(self.model))
            if self.transform is None:
                return self.model(*inputs), target
            *changed, target = _transformed(self.transform, [*inputs], target.clone())
            return self.model(*changed), target

        return call(run, batch.inputs, self.model)

    @property
    def sums(self) -> bool:
        """Whether what is minimised is the sum over rows. The losses that are reported are means even so."""
        return loss_options(self.loss).get("reduction") == "sum"

    def batch_loss(self, batch: Batch) -> Tensor:
        """The batch's mean loss, or this rank's term of it. If it `sums`, the gradient is the sum's."""
        with batch_shard.within(shard := batch.shard), holding_frozen():
            loss = mean_loss(self.loss, *self.forward(batch), batch.weights)
        loss = loss if shard is None else loss * shard.fraction.to(loss.dtype)
        return _with_scaled_gradient(loss, batch.size) if self.sums else loss

    def graph(self) -> Graph:
        """The loss of one whole batch, to look at rather than to run."""
        size, signature = self.batch_plan().size, self.examples.signature()
        with attributes_kept(self.model), tracing.Trace() as trace, core.enable_grad():
            data = [trace.argument((size, *shape), dtype) for shape, dtype in signature.specs]
            return trace.finish([self.batch_loss(Batch.of(data, signature))])

    def sample(self, rows: int) -> Batch:
        """At most this many rows, spread evenly over the examples, to run eagerly."""
        chosen = self.examples.take(self.examples.rows()[:: math.ceil(len(self.examples) / rows)])
        return Batch(list(map(core.from_numpy, chosen.inputs)), core.from_numpy(chosen.target))


def _with_scaled_gradient(loss: Tensor, factor: int | Tensor) -> Tensor:
    """The same value, with `factor` times the gradient."""
    return loss.detach() + ((loss - loss.detach()) * factor).to(loss.dtype)


def loss_options(loss: object) -> dict[str, Any]:
    """The keywords with which a built-in loss is called. A user's own has none that are known."""
    return getattr(losses.builtin(loss), "keywords", {})


def as_target(target: Tensor, floats: DType) -> Tensor:
    return converted(target, floats if target.dtype.kind == "f" else core.int64)


def mean_loss(loss: LossFunction, output: Any, target: Tensor, weights: Tensor | None) -> Tensor:
    with losses.base.empty_as_zero(), on_numpy():
        values = _unreduced(loss, weights)(output, target)
    if not isinstance(values, Tensor):
        raise TypeError(f"The loss must return a tensor, not {type(values).__name__}.")
    rows = target.shape[0]
    if isinstance(output, Tensor) and {output.shape, target.shape} == {(rows,), (rows, 1)}:
        _refuse_outer_broadcast(values, output, target)
    if weights is None:
        return values.mean()
    if not values.ndim or values.numel() % weights.numel():
        raise ValueError(
            f"Sample and class weights need the loss of each row, but for {len(weights)} rows the loss has "
            f"shape {values.shape}. Leave the mean out of it, as reduction='none' does."
        )
    return (values.reshape(*weights.shape, -1) * weights.to(values.dtype).unsqueeze(-1)).mean()


def _refuse_outer_broadcast(values: Tensor, output: Tensor, target: Tensor) -> None:
    """A column less a row broadcasts to a square, and a model trained on that learns only the mean."""
    mixed = {(output.shape, True), (target.shape, False)}  # with whether each has a gradient
    for node in set(autograd.tape_of([values])) - set(autograd.tape_of([output])):
        result, *operands = (getattr(each, "shape", None) for each in node.saved or [None])
        met = {(shape, parent is not None) for shape, parent in zip(operands, node.parents, strict=True)}
        if target.shape[0] > 1 and result == target.shape[:1] * 2 and mixed <= met:
            raise ValueError(
                f"The loss broadcasts an output of shape {output.shape} against a target of shape "
                f"{target.shape}, which compares every row with every other. Give the two one shape."
            )


def _unreduced(loss: LossFunction, weights: Tensor | None) -> LossFunction:
    """A built-in loss gives a value for each weight, and leaves the rows apart. A user's own is as it is."""
    if weights is None and loss_options(loss).get("reduction") != "sum":
        return loss
    if weights is not None and weights.shape[1] > 1 and (terms := losses.builtin(loss)):
        return partial(terms, reduction="none")
    return losses.per_row(loss) or loss


def _transformed(transform: Transform, inputs: list[Tensor], target: Tensor) -> list[Tensor]:
    """A transform that needs one argument more than there are inputs gets the target too, and returns it."""
    try:
        inspect.signature(transform.forward if isinstance(transform, Module) else transform).bind(*inputs)
        given, kept = inputs, [target]
    except TypeError:
        given, kept = [*inputs, target], []
    result = transform(*given)
    results = list(result) if isinstance(result, tuple | list) else [result]
    if len(results) != len(given) or not all(isinstance(each, Tensor) for each in results):
        raise TypeError(f"The transform got {len(given)} tensors and must return as many, not {result!r}.")
    return [*results, *kept]
