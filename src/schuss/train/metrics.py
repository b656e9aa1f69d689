"""Scores that `fit` knows by name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from schuss.core import Tensor
from schuss.ir.primitives import Array

Metric = Callable[[Any, Tensor], Any]
Metrics = Metric | str | Sequence[Metric | str] | Mapping[str, Metric | str]


def accuracy(output: Tensor, target: Tensor) -> float:
    """The share of labels that are right, from one logit per class or one per yes-or-no answer."""
    logits, labels = output.numpy(), target.numpy()
    if logits.size == labels.size:
        if labels.ndim == 2 and labels.shape[1] > 1 and np.allclose(labels.sum(1), 1):  # one class per row
            return float(np.mean(logits.argmax(1) == labels.argmax(1)))
        return float(np.mean((logits.ravel() > 0) == (labels.ravel() > 0.5)))
    classes_first = logits.ndim > 2 and logits.shape[:-1] != labels.shape
    return float(np.mean(logits.argmax(1 if classes_first else -1).ravel() == labels.ravel()))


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
