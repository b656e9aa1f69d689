"""Scores that `fit` knows by name."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from schuss.core import Tensor
from schuss.ir.primitives import Array, Shape
from schuss.nn import Module, Sequential, Sigmoid, losses
from schuss.nn import functional as F
from schuss.train.problem import loss_options

Metric = Callable[[Any, Tensor], Any]
Metrics = Metric | str | Sequence[Metric | str] | Mapping[str, Metric | str]

_THRESHOLDS: dict[object, float] = {F.binary_cross_entropy: 0.5, F.binary_cross_entropy_with_logits: 0.0}


def accuracy(
    output: Tensor, target: Tensor, *, threshold: float | None = None, ignore_index: int | None = None
) -> float:
    """The share of labels that are right, from one score per class or one per yes-or-no answer.

    An answer is yes above `threshold`: 0 for a logit, and 0.5 for a probability. `ignore_index` does not
    count, nor does a label that names no class, such as the -100 of padding.
    """
    scores, labels = output.numpy(), target.numpy()
    if scores.size != labels.size:
        axis = _class_axis(scores.shape, labels.shape)
        counted = (labels >= 0) & (labels < scores.shape[axis]) & (labels != ignore_index)
        return float(np.mean((scores.argmax(axis).reshape(labels.shape) == labels)[counted]))
    if (one_hot := _one_hot_axis(labels)) is not None:
        return float(np.mean(scores.reshape(labels.shape).argmax(one_hot) == labels.argmax(one_hot)))
    if threshold is None:
        raise ValueError(
            "The loss does not say whether the output is a logit, which means yes above 0, or a "
            "probability, which means yes above 0.5. Give accuracy the threshold, as in "
            "metrics=functools.partial(schuss.train.metrics.accuracy, threshold=0.5)."
        )
    if (labels > 1).any():
        raise ValueError(
            f"accuracy got one output for each label, so those must mean no or yes, unlike {labels.max()}. "
            "Several classes need an output for each."
        )
    return float(np.mean(((scores.ravel() > threshold) == (labels.ravel() > 0.5))[labels.ravel() >= -1]))


def _one_hot_axis(target: Array) -> int | None:
    """The axis along which the target divides each row among the classes, as a one-hot target does."""
    axes = [axis for axis in (1, -1) if target.ndim > 1 and target.shape[axis] > 1]
    return next((axis for axis in axes if np.allclose(target.sum(axis), 1)), None)


def _class_axis(logits: Shape, labels: Shape) -> int:
    if len(logits) < 3 or logits[:-1] != labels:
        return min(1, len(logits) - 1)
    if logits[:1] + logits[2:] == labels:
        raise ValueError(
            f"For labels of shape {labels}, an output of shape {logits} may have its classes second or last. "
            "Pass a metric of your own, such as `lambda output, y: (output.argmax(1) == y).float().mean()`."
        )
    return -1


def mae(output: Tensor, target: Tensor) -> float:
    return float(np.abs(_errors(output, target)).mean())


def rmse(output: Tensor, target: Tensor) -> float:
    return float(np.sqrt(np.square(_errors(output, target)).mean()))


def _errors(output: Tensor, target: Tensor) -> Array:
    if output.numel() != target.numel():
        raise ValueError(
            f"An output of shape {output.shape} does not match a target of shape {target.shape}."
        )
    return np.subtract(output.numpy().ravel(), target.numpy().ravel(), dtype=np.float64)


KNOWN: dict[str, Metric] = {metric.__name__: metric for metric in (accuracy, mae, rmse)}
MODES: dict[Metric, str] = {accuracy: "max", mae: "min", rmse: "min"}


def mode_of(metric: Metric) -> str | None:
    return MODES.get(_unbound(metric))


def with_loss_settings(metric: Metric, loss: object, model: Module) -> Metric:
    """`accuracy` learns from the loss what the output means. What the user has told it stands."""
    if _unbound(metric) is not accuracy:
        return metric
    ignored = loss_options(loss).get("ignore_index")
    bound = partial(accuracy, threshold=_threshold(loss, model), ignore_index=ignored)
    return partial(bound, **getattr(metric, "keywords", {}))


def is_accuracy(metric: Metric) -> bool:
    return _unbound(metric) is accuracy


def _threshold(loss: object, model: Module) -> float | None:
    """Where the loss does not say, a last layer that is a sigmoid does."""
    if (bound := losses.builtin(loss)) is not None and bound.func in _THRESHOLDS:
        return _THRESHOLDS[bound.func]
    while type(model) is Sequential and len(model):
        model = model[-1]
    return 0.5 if type(model) is Sigmoid else None


def by_name(metrics: Metrics | None) -> dict[str, Metric]:
    given = metrics if isinstance(metrics, Mapping) else _by_own_names(metrics)
    if taken := given.keys() & {"loss", "val_loss"}:
        raise ValueError(
            f"A metric named {min(taken)!r} would hide the loss of that name. "
            "Pass a dictionary from other names to metrics."
        )
    return {name: _function(metric) for name, metric in given.items()}


def _by_own_names(metrics: Metric | str | Sequence[Metric | str] | None) -> dict[str, Metric]:
    listed = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics or ()
    functions = list(map(_function, listed))
    named = {_name(function): function for function in functions}
    if len(named) < len(functions):
        raise ValueError("Two metrics have the same name. Pass a dictionary from names to metrics.")
    return named


def _name(metric: Metric) -> str:
    return getattr(_unbound(metric), "__name__", type(metric).__name__)


def _unbound(metric: Metric) -> Metric:
    return metric.func if isinstance(metric, partial) and metric.func in MODES else metric


def _function(metric: Metric | str) -> Metric:
    if callable(metric):
        return metric
    if metric not in KNOWN:
        raise ValueError(
            f"A metric is a function of (output, target) or one of {list(KNOWN)}, not {metric!r}."
        )
    return KNOWN[metric]
