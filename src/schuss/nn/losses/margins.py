"""Losses that ask for a margin: between classes, between ranks, or between embeddings."""

import math
from collections.abc import Callable
from functools import partial

from schuss import core
from schuss.core import Tensor
from schuss.nn import options
from schuss.nn.activations import softplus
from schuss.nn.losses.base import GeneralLoss, matched, reduced, takes_legacy_reduction
from schuss.nn.losses.classification import binary_cross_entropy_with_logits
from schuss.nn.shapes import checked_labels, class_mask, pad
from schuss.nn.similarity import pairwise_distance

Distance = Callable[[Tensor, Tensor], Tensor]


def _hinge(x: Tensor) -> Tensor:
    return x.clamp(min=0)


def _check_axes(*tensors: Tensor) -> None:
    if len({x.ndim for x in tensors}) > 1:
        shapes = " and ".join(str(x.shape) for x in tensors)
        raise ValueError(f"The shapes are {shapes}, but must have the same number of axes.")


@takes_legacy_reduction
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    """`input1` should be the larger where the target is 1, and `input2` where it is -1."""
    _check_axes(input1, input2, target)
    return reduced(_hinge(margin - target * (input1 - input2)), reduction)


@takes_legacy_reduction
def hinge_embedding_loss(
    input: Tensor, target: Tensor, margin: float = 1.0, *, reduction: str = "mean"
) -> Tensor:
    """The distance `input` should be 0 where the target is 1, and at least `margin` where it is -1."""
    input, target = matched(input, target)
    terms = core.where(target != -1, input, 0) + core.where(target != 1, _hinge(margin - input), 0)
    return reduced(terms, reduction)


@takes_legacy_reduction
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    """The rows' cosine should be 1 where the target is 1, and at most `margin` where it is -1."""
    if not input1.ndim == input2.ndim == target.ndim + 1 <= 2:
        raise ValueError(
            f"The shapes are {input1.shape}, {input2.shape} and {target.shape}, "
            "but must be (N, D), (N, D) and (N,)."
        )
    first, second = (core.square(x).sum(-1) + 1e-12 for x in (input1, input2))
    cosine = (input1 * input2).sum(-1) * core.rsqrt(first * second)
    terms = core.where(target == 1, 1 - cosine, 0) + core.where(target == -1, _hinge(cosine - margin), 0)
    return reduced(terms, reduction)


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Distance | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """The negative should be further than the positive by `margin`. With `swap`, from the positive too."""
    options.positive("A triplet loss", "margin", margin)
    _check_axes(anchor, positive, negative)
    distance = distance_function or pairwise_distance
    far = distance(anchor, negative)
    far = core.minimum(far, distance(positive, negative)) if swap else far
    return reduced(_hinge(margin + distance(anchor, positive) - far), reduction)


@takes_legacy_reduction
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    distance = partial(pairwise_distance, p=p, eps=eps)
    return triplet_margin_with_distance_loss(
        anchor, positive, negative, distance_function=distance, margin=margin, swap=swap, reduction=reduction
    )


@takes_legacy_reduction
def soft_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The logistic loss, for targets of 1 and -1."""
    return reduced(softplus(-core.mul(*matched(input, target))), reduction)


@takes_legacy_reduction
def multilabel_soft_margin_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """Each row's mean binary cross-entropy."""
    return reduced(
        binary_cross_entropy_with_logits(input, target, weight, reduction="none").mean(-1), reduction
    )


@takes_legacy_reduction
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """The label's score should lead every other by `margin`, as in a support vector machine."""
    options.require(p in (1, 2), "multi_margin_loss", "p", "1 or 2", p)
    if input.ndim not in (1, 2) or target.ndim > 1 or target.numel() != input[..., 0].numel():
        raise ValueError(
            f"The scores have shape {input.shape} and the labels {target.shape}, but must be (N, C) and (N,)."
        )
    is_label = class_mask(target, input.shape[-1])
    own = core.where(is_label, input, 0).sum(-1, keepdim=True)
    terms = core.where(is_label, 0, core.relu(margin - own + input) ** p).mean(-1)
    return reduced(terms if weight is None else terms * weight[target], reduction)


@takes_legacy_reduction
def multilabel_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """Each label's score should lead each other class's by 1. A row of `target` lists labels up to a -1."""
    if input.ndim not in (1, 2) or target.shape != input.shape:
        raise ValueError(
            f"The scores have shape {input.shape} and the labels {target.shape}, but both must be (N, C)."
        )
    is_listed = (target < 0).cumsum(-1) == 0
    labels, scores = core.where(is_listed, target, 0).long(), input.double()
    counts = core.zeros_like(scores).scatter_add(
        -1, checked_labels(labels, input.shape[-1]), is_listed.double()
    )
    # The classes that a label does not lead by 1 are the first few of the others, in falling order.
    others = core.where(counts == 0, -scores, math.inf).sort().values
    rivals = core.searchsorted(others, 1 - scores)
    shortfalls = rivals * (1 - scores) - pad(others.cumsum(-1), (1, 0)).gather(-1, rivals)
    return reduced(core.where(counts == 0, 0, counts * shortfalls).mean(-1).to(input.dtype), reduction)


class MarginRankingLoss(GeneralLoss):
    function = margin_ranking_loss

    def __init__(self, margin: float = 0.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self._keep(margin=margin)


class CosineEmbeddingLoss(MarginRankingLoss):
    function = cosine_embedding_loss


class HingeEmbeddingLoss(GeneralLoss):
    function = hinge_embedding_loss

    def __init__(self, margin: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self._keep(margin=margin)


class TripletMarginLoss(GeneralLoss):
    function = triplet_margin_loss

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        *,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        self._keep(margin=options.positive(self, "margin", margin), p=p, eps=eps, swap=swap)


class TripletMarginWithDistanceLoss(GeneralLoss):
    function = triplet_margin_with_distance_loss

    def __init__(
        self,
        *,
        distance_function: Distance | None = None,
        margin: float = 1.0,
        swap: bool = False,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction=reduction)
        self._keep(
            distance_function=distance_function, margin=options.positive(self, "margin", margin), swap=swap
        )


class SoftMarginLoss(GeneralLoss):
    function = soft_margin_loss


class MultiLabelSoftMarginLoss(GeneralLoss):
    function = multilabel_soft_margin_loss

    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self._keep(weight=weight)


class MultiMarginLoss(GeneralLoss):
    function = multi_margin_loss

    def __init__(
        self, p: int = 1, margin: float = 1.0, weight: Tensor | None = None, *, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        self._keep(p=p, margin=margin, weight=weight)


class MultiLabelMarginLoss(GeneralLoss):
    function = multilabel_margin_loss
