"""Scores that `fit` knows by name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from schuss.core import Tensor
from schuss.ir.primitives import Array, Shape

Metric = Callable[[Any, Tensor], Any]
Metrics = Metric | str | Sequence[Metric | str] | Mapping[str, Metric | str]


def accuracy(output: Tensor, target: Tensor) -> float:
    """The share of labels that are right, from one logit per class or one per yes-or-no answer.

    A label that names no class, such as the -100 of padding, does not count.
    """
    logits, labels = output.numpy(), target.numpy()
    if logits.size == labels.size:
        if labels.ndim == 2 and labels.shape[1] > 1 and np.allclose(labels.sum(1), 1):  # one class per row
            return float(np.mean(logits.argmax(1) == labels.argmax(1)))
        return float(np.mean((logits.ravel() > 0) == (labels.ravel() > 0.5)))
    axis = _class_axis(logits.shape, labels.shape)
    counted = (labels >= 0) & (labels < logits.shape[axis])
    return float(np.mean((logits.argmax(axis).reshape(labels.shape) == labels)[counted]))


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
    named = {getattr(function, "__name__", type(function).__name__): function for function in functions}
    if len(named) < len(functions):
        raise ValueError("Two metrics have the same name. Pass a dictionary from names to metrics.")
    return named


def _function(metric: Metric | str) -> Metric:
    if callable(metric):
        return metric
    if metric not in KNOWN:
        raise ValueError(
            f"A metric is a function of (output, target) or one of {list(KNOWN)}, not {metric!r}."
        )
    return KNOWN[metric]
