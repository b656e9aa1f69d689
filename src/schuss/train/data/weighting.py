"""Sample and class weights, as one array."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from schuss import core
from schuss.ir.arrays import to_host
from schuss.ir.primitives import Array
from schuss.nn import losses
from schuss.train.data.examples import Examples, as_rows, check_finite
from schuss.train.problem import loss_options

ClassWeight = Mapping[int, float] | Sequence[float] | Array | str
Gather = Callable[[Any], list[Any]]  # from a figure for these rows to one for each shard of the data


def weighted(examples: Examples, sample_weight: Any, by_class: Mapping[int, float] | None) -> Examples:
    """The weights have one column, or one for each of a row's labels."""
    weights = None if sample_weight is None else _checked(sample_weight, "sample_weight")
    if weights is not None:
        if weights.shape not in (examples.target.shape[:1], examples.target.shape):
            raise ValueError(
                f"sample_weight has shape {weights.shape}, but y has {examples.target.shape}. "
                "Give one weight per row."
            )
        weights = weights.reshape(len(weights), -1)
    if by_class is not None:
        classes, positions = np.unique(_labels(examples.target), return_inverse=True)
        table = np.array([by_class.get(label, 1.0) for label in classes.tolist()])
        weights = table[positions].reshape(len(examples.target), -1) * (1 if weights is None else weights)
    return replace(examples, weights=weights)


def normalised(examples: Examples, loss: object, by_shard: Gather = lambda own: [own]) -> Examples:
    """With a mean weight of 1, so that a row's part in the loss does not depend on its batch.

    A built-in loss's own class weights count in that mean. Left to itself, it would divide by their sum in
    each batch, and in a batch of one they would cancel.
    """
    weights, keywords = examples.weights, loss_options(loss)
    if weights is None and keywords.get("weight") is None:
        return examples
    averages = keywords.get("reduction", "mean") == "mean"
    own = losses.label_weights(loss, examples.target) if averages else None
    if weights is None and own is None:
        return examples
    weights = np.ones((len(examples.target), 1)) if weights is None else weights
    combined = weights if own is None else weights * own.reshape(len(weights), -1)
    counted = combined[examples.rows()]
    total, count = np.sum(by_shard((counted.sum(), counted.size)), 0)
    if not (mean := total / count) > 0:
        raise ValueError("Every training row, or every validation row, has a weight of zero.")
    return replace(examples, weights=weights / mean)


def class_weights(given: ClassWeight | None, target: Array, by_shard: Gather) -> dict[int, float] | None:
    """The weight of each label. One that is not listed weighs 1."""
    if given is None:
        return None
    classes, counts = np.unique(_labels(target), return_counts=True)
    if isinstance(given, str):
        if given != "balanced":
            raise ValueError(f"class_weight is a mapping, a sequence or 'balanced', not {given!r}.")
        own = Counter(dict(zip(classes.tolist(), counts.tolist(), strict=True)))
        sizes = sum(by_shard(own), Counter[int]())
        return {label: sizes.total() / len(sizes) / size for label, size in sizes.items()}
    if hasattr(given, "items"):  # a pandas Series too, whose labels may be in any order
        by_label = dict(given.items())
        weights = _checked(list(by_label.values()), "class_weight")
        if strangers := [label for label in by_label if not isinstance(label, Real | np.bool_)]:
            raise ValueError(f"class_weight names {strangers[0]!r}, but the labels are numbers.")
        return dict(zip(by_label, weights.tolist(), strict=True))
    weights = _checked(given, "class_weight")
    if weights.ndim != 1 or classes[-1] >= len(weights):
        raise ValueError(f"class_weight has shape {weights.shape}, but y has the label {classes[-1]}.")
    return dict(enumerate(weights.tolist()))


def _checked(given: Any, name: str) -> Array:
    weights = to_host(as_rows(given, name)).astype(np.float64, copy=False)
    check_finite(weights, name, core.float64)
    if len(negative := np.argwhere(weights < 0)):
        raise ValueError(f"{name} is negative at row {negative[0, 0]}. A weight is at least 0.")
    return weights


def _labels(target: Array) -> Array:
    labels = target.astype(np.int64, copy=False)
    if target.dtype.kind == "f" and (target.size > len(target) or (labels != target).any()):
        raise ValueError("class_weight needs y to hold labels, not probabilities. Use sample_weight instead.")
    return labels
