"""From `fit`'s arguments to the training data and the validation data."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from schuss.ir.primitives import DType
from schuss.nn import Module
from schuss.nn.calling import by_position, float_type, keywords_of
from schuss.train.data.examples import Examples, checked_sequences
from schuss.train.data.sequences import with_lengths
from schuss.train.data.split import split
from schuss.train.data.streaming import BatchSource, is_source, require_keywords
from schuss.train.data.weighting import ClassWeight, class_weights, normalised, weighted
from schuss.train.problem import LossFunction
from schuss.train.process_group import ProcessGroup

Data = Examples | BatchSource


def first_rows(data: Data) -> Examples:
    """All the rows of arrays, or the first batch of a source."""
    return data.first if isinstance(data, BatchSource) else data


def shared_keywords(training: Data, x: Any, held_out: Data | None, validation: Any) -> tuple[str, ...]:
    """Under which the model takes the inputs, if they come as dictionaries."""
    ours = training.keywords if isinstance(training, BatchSource) else keywords_of(x)
    if held_out is not None and not isinstance(validation, Real):
        require_keywords(
            held_out.keywords if isinstance(held_out, BatchSource) else keywords_of(validation[0]),
            ours,
            "validation x",
        )
    return ours


@dataclass(frozen=True)
class DataPreparer:
    model: Module
    loss: LossFunction
    device: str
    world: ProcessGroup
    seed: int  # not from the global generator: a second `fit` must not validate on what the first trained on

    def data(
        self, x: Any, y: Any, validation: Any, sample_weight: Any, class_weight: ClassWeight | None
    ) -> tuple[Data, Data | None]:
        if self.world.size > 1:
            given = {"y": y, "validation": validation, "sample_weight": sample_weight}
            names = [name for name, value in given.items() if value is not None]
            self.world.require_same({"arguments": f"{names} and sharded={self.world.sharded}"})
        if y is None:
            source = self._source(x, validation, sample_weight is not None or class_weight is not None)
            return source, source if validation is x else self._held_out(validation, None)
        if is_source(x) and not isinstance(x, list):
            raise TypeError(
                f"x is of type {type(x).__name__}, not an array. If it gives batches (x, y), leave out y."
            )
        training = self._examples(x, y)
        by_class = class_weights(class_weight, training.target, self.world.by_shard)
        training = weighted(training, sample_weight, by_class)
        if not isinstance(validation, Real):
            return self._normalised(training), self._held_out(validation, by_class)
        training, held_out = split(training, float(validation), self.seed, self.loss)
        return self._normalised(training), self._normalised(held_out)

    @property
    def float_type(self) -> DType:
        return float_type(self.model)

    def _examples(self, x: Any, y: Any, prefix: str = "") -> Examples:
        examples = checked_sequences(by_position(x), y, self.float_type, prefix, self.device)
        if examples.lengths() and self.world.sharded:
            raise ValueError("Ranks cannot shard rows of unequal length. Give all of them the same rows.")
        inputs, takes_lengths = with_lengths(self.model, examples.inputs, by_position(x))
        has_filler = examples.target_lengths is None or examples.target.dtype.kind == "i"
        return replace(examples, inputs=inputs, may_pad=takes_lengths and has_filler)

    def _source(self, x: Any, validation: Any, is_weighted: bool) -> BatchSource:
        if not (is_source(x) or isinstance(x, list | tuple)):
            raise TypeError("fit needs the targets y, unless x gives batches (x, y) as a DataLoader does.")
        if isinstance(validation, Real):
            raise ValueError(
                "A share cannot be held out of a source, whose rows may come in any order. "
                "Pass validation=(x, y), or a second source."
            )
        if is_weighted:
            raise ValueError(
                "sample_weight and class_weight need all the rows as arrays. With a source of batches, "
                "weigh in the loss, as nn.CrossEntropyLoss(weight) does."
            )
        return BatchSource(x, self.float_type)

    def _held_out(self, validation: Any, by_class: dict[int, float] | None) -> Data | None:
        if validation is None:
            return None
        if is_source(validation):
            if by_class is not None:
                raise ValueError("class_weight weighs the validation rows too, so pass those as (x, y).")
            return BatchSource(validation, self.float_type, "validation ")
        if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
            raise TypeError(
                "validation must be a share of the rows, (x, y), (x, y, sample_weight), or batches."
            )
        x, y, weights = (*validation, None)[:3]
        held_out = self._examples(x, y, "validation ")
        return self._normalised(weighted(held_out, weights, by_class))

    def _normalised(self, examples: Examples) -> Examples:
        return normalised(examples, self.loss, self.world.by_shard)
