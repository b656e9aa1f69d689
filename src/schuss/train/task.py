"""What is being minimised: a model's loss on some examples."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from schuss import core
from schuss.core import Tensor, autograd, tracing
from schuss.ir.graph import Graph
from schuss.ir.primitives import DType
from schuss.nn import Module, losses
from schuss.nn.calling import float_type, input_types
from schuss.train.data import Examples

Loss = Callable[[Any, Tensor], Tensor]
Transform = Callable[..., Any]


class Batch(NamedTuple):
    """Rows of `Examples`, in the types that the data has."""

    inputs: Sequence[Tensor]
    target: Tensor
    weights: Tensor | None

    @property
    def size(self) -> int:
        return len(self.target)


class Batching(NamedTuple):
    size: int
    whole: int  # how many batches have that size
    last: int  # the size of one more batch, or 0

    @property
    def total(self) -> int:
        return self.whole + bool(self.last)


@dataclass(frozen=True)
class Task:
    model: Module
    loss: Loss
    examples: Examples
    batch_size: int
    transform: Transform | None = None

    def batching(self) -> Batching:
        """A last batch that is too small for the model joins the one before."""
        rows, least = len(self.examples), self.model.min_batch
        if (size := min(self.batch_size, rows)) < least:
            raise ValueError(
                f"The model needs batches of at least {least} rows to train, as batch norm does, "
                f"but these would have {size}."
            )
        whole, last = divmod(rows, size)
        if not 0 < last < least:
            return Batching(size, whole, last)
        return Batching(size, whole - 1, size + last) if whole > 1 else Batching(rows, 1, 0)

    @cached_property
    def _types(self) -> list[DType]:
        return input_types(self.model, self.examples.inputs)

    def forward(self, batch: Batch) -> tuple[Any, Tensor]:
        """The model's output, and the target to hold it against."""
        inputs = [each.to(dtype) for each, dtype in zip(batch.inputs, self._types, strict=True)]
        target = as_target(batch.target, float_type(self.model))
        if self.transform is not None:
            *inputs, target = _transformed(self.transform, inputs, target)
        return self.model(*inputs), target

    def batch_loss(self, batch: Batch) -> Tensor:
        return mean_loss(self.loss, *self.forward(batch), batch.weights)

    def graph(self) -> Graph:
        """The loss of one batch, to look at rather than to run."""
        size, count = self.batching().size, len(self.examples.inputs)
        with tracing.Trace() as trace, core.enable_grad():
            data = [trace.argument((size, *each.shape[1:]), each.dtype) for each in self.examples.arrays()]
            weights = None if self.examples.weights is None else data[-1]
            return trace.finish([self.batch_loss(Batch(data[:count], data[count], weights))])

    def sample(self, rows: int) -> Batch:
        """At most this many rows, spread evenly over the examples, to run eagerly."""
        chosen = self.examples.rows()[:: math.ceil(len(self.examples) / rows)]
        inputs = [core.from_numpy(each[chosen]) for each in self.examples.inputs]
        return Batch(inputs, core.from_numpy(self.examples.target[chosen]), None)


def as_target(target: Tensor, floats: DType) -> Tensor:
    return target.to(floats if target.dtype.kind == "f" else core.int64)


def mean_loss(loss: Loss, output: Any, target: Tensor, weights: Tensor | None) -> Tensor:
    values = (loss if weights is None else _unreduced(loss, weights))(output, target)
    if not isinstance(values, Tensor):
        raise TypeError(f"The loss must return a tensor, not {type(values).__name__}.")
    if isinstance(output, Tensor) and {output.shape, target.shape} == {(len(target),), (len(target), 1)}:
        _refuse_all_pairs(values, output, target)
    if weights is None:
        return values.mean()
    if not values.ndim or values.numel() % weights.numel():
        raise ValueError(
            f"Sample and class weights need the loss of each row, but for {len(weights)} rows the loss has "
            f"shape {values.shape}. Leave the mean out of it, as reduction='none' does."
        )
    return (values.reshape(*weights.shape, -1) * weights.to(values.dtype).unsqueeze(-1)).mean()


def _refuse_all_pairs(values: Tensor, output: Tensor, target: Tensor) -> None:
    """A column less a row broadcasts to a square, and a model trained on that learns only the mean."""
    mixed = {(output.shape, True), (target.shape, False)}  # with whether each has a gradient
    for record in set(autograd.history([values])) - set(autograd.history([output])):
        result, *operands = (getattr(each, "shape", None) for each in record.saved or [None])
        met = {(shape, parent is not None) for shape, parent in zip(operands, record.parents, strict=True)}
        if len(target) > 1 and result == (len(target),) * 2 and mixed <= met:
            raise ValueError(
                f"The loss broadcasts an output of shape {output.shape} against a target of shape "
                f"{target.shape}, which compares every row with every other. Give the two one shape."
            )


def _unreduced(loss: Loss, weights: Tensor) -> Loss:
    """A built-in loss gives a value for each weight. A user's own has to do so by itself."""
    if weights.shape[1] > 1 and (terms := losses.builtin(loss)):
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
