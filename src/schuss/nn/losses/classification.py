"""Losses for classes. Scores are `(C,)`, `(N, C)` or `(N, C, ...)`, and labels lack the class axis."""

import numpy as np

from schuss import core
from schuss.core import Tensor, tracing
from schuss.core.dispatch import insist
from schuss.ir.primitives import Array
from schuss.nn import options
from schuss.nn.activations import softplus
from schuss.nn.losses.base import Loss, builtin, floats, loss_function, matched, reduced
from schuss.nn.shapes import class_mask

_IGNORED = -100


def _classes_last(scores: Tensor) -> Tensor:
    return scores.movedim(1, -1) if scores.ndim > 2 else scores


def _class_weights(weight: Tensor | None, scores: Tensor) -> Tensor:
    if weight is None:
        return core.tensor(1, scores.dtype)
    weight = core.as_tensor(weight, scores.dtype)
    if weight.shape != scores.shape[-1:]:
        raise ValueError(f"The class weights have shape {weight.shape}, for {scores.shape[-1]} classes.")
    return weight


def _labels(input: Tensor, target: Tensor) -> Tensor:
    shape = input.shape[:1] + input.shape[2:] if input.ndim > 1 else ()
    if input.ndim == 0 or target.shape not in (shape, (*shape, 1)):
        raise ValueError(
            f"The scores have shape {input.shape} and the labels {target.shape}. With the classes along "
            f"axis 1 of the scores, the labels must have shape {shape}."
        )
    if target.dtype.kind == "f":
        insist(target == core.floor(target), "A class label is not a whole number. Is this a regression?")
    return (target if target.shape == shape else target.reshape(shape)).long()


def _picked(values: Tensor, mask: Tensor) -> Tensor:
    return core.where(mask, values, 0).sum(-1)


def _times(logs: Tensor, shares: Tensor) -> Tensor:
    """A class that is impossible adds nothing if its share is 0."""
    return core.where(logs.isinf() & (shares == 0), 0, logs) * shares


class _Labelled:
    """Scores with the classes last, a mask of each label's class, and the weight of each label."""

    def __init__(self, input: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> None:
        labels = _labels(input, target)
        self.scores = _classes_last(input)
        ignored = labels == ignore_index
        # Eager code can look, and usually saves a fifth of the loss's time.
        self.ignored = ignored if tracing.active() or ignored.numpy(force=True).any() else None
        self.mask = class_mask(self._counted(labels), self.scores.shape[-1])
        self.weights = None if weight is None else _picked(_class_weights(weight, self.scores), self.mask)

    def _counted(self, values: Tensor) -> Tensor:
        return values if self.ignored is None else core.where(self.ignored, 0, values)

    def weighted(self, terms: Tensor) -> Tensor:
        return terms if self.weights is None else _times(terms, self.weights)

    def reduced(self, terms: Tensor, reduction: str) -> Tensor:
        if self.ignored is None and self.weights is None and terms.numel():
            return reduced(terms, reduction)
        weights = core.ones_like(terms) if self.weights is None else self.weights
        return reduced(self._counted(terms), reduction, self._counted(weights))


def _softmax_less_label(
    g: Tensor, y: Tensor, scores: Tensor, mask: Tensor, top: Tensor, exps: Tensor, total: Tensor
) -> Tensor:
    return exps * (g / total).unsqueeze(-1) - core.where(mask, g.unsqueeze(-1), 0)


@core.custom_gradient(_softmax_less_label)
def _surprise(scores: Tensor, mask: Tensor, top: Tensor, exps: Tensor, total: Tensor) -> Tensor:
    """The last three are functions of `scores`, passed in so that the gradient can use them again."""
    return core.log(total) - (_picked(scores, mask) - top)


@loss_function
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = _IGNORED,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`-log softmax(input)` at each label. A target of the input's shape holds class probabilities."""
    input, target = floats(input), core.as_tensor(target)
    smoothing = options.share("cross_entropy", "label_smoothing", label_smoothing)
    if target.shape == input.shape and input.ndim and (target.dtype.kind == "f" or input.shape[-1] > 1):
        return reduced(_soft_cross_entropy(input, target, weight, smoothing), reduction)
    rows = _Labelled(input, target, weight, ignore_index)
    top = rows.scores.detach().amax(-1)
    exps = core.exp(rows.scores - top.unsqueeze(-1))
    terms = rows.weighted(_surprise(rows.scores, rows.mask, top, exps, exps.sum(-1)))
    if smoothing:
        logs = core.log_softmax(rows.scores, -1)
        uniform = (logs if weight is None else _times(logs, _class_weights(weight, logs))).mean(-1)
        terms = (terms * (1 - smoothing) if smoothing < 1 else 0) - uniform * smoothing
    return rows.reduced(terms, reduction)


def _soft_cross_entropy(input: Tensor, target: Tensor, weight: Tensor | None, smoothing: float) -> Tensor:
    if target.dtype.kind != "f":
        raise TypeError(
            f"The scores and the target both have shape {input.shape}, so the target must be probabilities, "
            f"in floats rather than {target.dtype}. Labels need one more axis of scores, for the classes."
        )
    scores, shares = _classes_last(input), _classes_last(target.to(input.dtype))
    if smoothing:
        shares = shares * (1 - smoothing) + smoothing / scores.shape[-1]
    return -_times(core.log_softmax(scores, -1), shares * _class_weights(weight, scores)).sum(-1)


@loss_function
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = _IGNORED,
    reduction: str = "mean",
) -> Tensor:
    """`-input` at each label, for log-probabilities."""
    rows = _Labelled(floats(input), core.as_tensor(target), weight, ignore_index)
    return rows.reduced(rows.weighted(-_picked(rows.scores, rows.mask)), reduction)


def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """For log-probabilities. The reduction `"batchmean"` gives the mean of the rows' divergences."""
    input, target = matched(input, target)
    if log_target:
        terms = core.exp(target) * core.where(target == -core.inf, 0, target - input)
    else:
        terms = _times(core.log(core.where(target == 0, 1, target)) - input, target)
    return terms.sum() / terms.shape[0] if reduction == "batchmean" else reduced(terms, reduction)


def _scaled(terms: Tensor, name: str, weight: Tensor | None) -> Tensor:
    if weight is None:
        return terms
    weight = core.as_tensor(weight, terms.dtype)
    if (product := terms * weight).shape != terms.shape:
        raise ValueError(f"The output has shape {terms.shape}, which {name} of {weight.shape} would enlarge.")
    return product


def _bounded_log(x: Tensor) -> Tensor:
    return core.maximum(core.log(x), -100)


@core.custom_gradient(
    lambda g, y, p, target: (
        g * (p - target) / core.maximum(p * (1 - p), 1e-12),
        lambda: g * (_bounded_log(1 - p) - _bounded_log(p)),
    )
)
def _binary_surprise(p: Tensor, target: Tensor) -> Tensor:
    return (target - 1) * _bounded_log(1 - p) - target * _bounded_log(p)


@loss_function
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """For probabilities. `binary_cross_entropy_with_logits` is more accurate than a sigmoid and this."""
    input, target = matched(input, target)
    # NaN passes, so that a run that diverges is reported as one.
    insist(
        ~((input < 0) | (input > 1)),
        "binary_cross_entropy got an output outside 0 to 1. Logits need binary_cross_entropy_with_logits.",
    )
    insist((target >= 0) & (target <= 1), "binary_cross_entropy got a target outside 0 to 1.")
    return reduced(_scaled(_binary_surprise(input, target), "weight", weight), reduction)


@loss_function
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`pos_weight` multiplies the part of the loss that positive targets cause."""
    input, target = matched(input, target)
    if pos_weight is None:
        terms = softplus(input) - target * input
    else:
        terms = (1 - target) * softplus(input) + _scaled(target, "pos_weight", pos_weight) * softplus(-input)
    return reduced(_scaled(terms, "weight", weight), reduction)


def is_classification(loss: object) -> bool:
    """Whether `loss` is a built-in loss whose targets are classes."""
    classifiers = (cross_entropy, nll_loss, binary_cross_entropy, binary_cross_entropy_with_logits)
    return (bound := builtin(loss)) is not None and bound.func in classifiers


def label_weights(loss: object, labels: Array) -> Array | None:
    """What a built-in loss weighs each label by: its class's weight, or 0 if it is ignored.

    The loss's own mean divides by their sum over the batch, and `per_row` leaves that to its caller. None
    stands for equal weights.
    """
    bound = builtin(loss)
    if bound is None or bound.func not in (cross_entropy, nll_loss):
        return None
    if labels.dtype.kind == "f" and labels.size > len(labels):  # probabilities
        return None
    counted, table = labels != bound.keywords.get("ignore_index", _IGNORED), bound.keywords.get("weight")
    if table is None:
        return None if counted.all() else counted.astype(np.float64)
    # A label out of range is left for the loss to report.
    table = core.as_tensor(table, core.float64).numpy(force=True)
    return np.where(counted, table.take(labels.astype(np.int64), mode="clip"), 0)


class CrossEntropyLoss(Loss):
    function = cross_entropy

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = _IGNORED,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction=reduction)
        smoothing = options.share(self, "label_smoothing", label_smoothing)
        self._keep(weight=weight, ignore_index=ignore_index, label_smoothing=smoothing)


class NLLLoss(Loss):
    function = nll_loss

    def __init__(
        self, weight: Tensor | None = None, *, ignore_index: int = _IGNORED, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        self._keep(weight=weight, ignore_index=ignore_index)


class BCELoss(Loss):
    function = binary_cross_entropy

    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self._keep(weight=weight)


class BCEWithLogitsLoss(Loss):
    function = binary_cross_entropy_with_logits

    def __init__(
        self, weight: Tensor | None = None, *, reduction: str = "mean", pos_weight: Tensor | None = None
    ) -> None:
        super().__init__(reduction=reduction)
        self._keep(weight=weight, pos_weight=pos_weight)
