"""A model's outputs for any number of rows."""

import copy
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from schuss import core
from schuss.core import trees
from schuss.ir.devices import to_cuda
from schuss.ir.primitives import Array
from schuss.nn import Module
from schuss.nn.calling import check_model, device_of, evaluate
from schuss.train.data import as_inputs

# With 1 for a lone row, these are all the batch sizes that get compiled.
_CHUNKS = {"cpu": (512, 128, 32, 8, 2), "cuda": (8192, 2048, 512, 128, 32, 8, 2)}
_CHUNK_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 21}
_EMBEDDED_WIDTH = 64  # a guess at how many floats an integer input turns into


def predict(model: Module, x: Any, *, device: str | None = None) -> Any:
    """The model's output for each row of `x` as a NumPy array, in evaluation mode and without gradients.

    `x` is an array, or a tuple with one for each of the model's arguments. A model that returns a tuple or a
    dictionary of tensors gives the same of arrays. It runs on `device`, by default its own, and is not moved.
    """
    check_model(model)
    inputs, home = as_inputs(x), device_of(model)
    device = core.device(device or home)
    if (home, device) == ("cuda", "cpu"):
        model = copy.deepcopy(model).cpu()
    forward = _forward(model)
    # A trace sets the model's mode and puts it back, which must not happen in the midst of another thread's.
    with vars(forward).setdefault("turn", threading.RLock()):
        return _in_chunks(forward, inputs, device)


def _in_chunks(forward: Callable[..., Any], inputs: Sequence[Array], device: str) -> Any:
    rows = len(inputs[0])
    size = 1 if rows == 1 else _chunk_size(inputs, device)
    if rows == size:
        arrays, structure = _outputs(forward, inputs, device)
        return trees.unflatten(structure, arrays)
    if not rows:  # the shapes still have to come from somewhere
        inputs = tuple(np.zeros((size, *each.shape[1:]), each.dtype) for each in inputs)
    results: list[Array] = []
    for start in range(0, max(rows, 1), size):
        start = max(0, min(start, rows - size))  # the last chunk overlaps the one before
        arrays, structure = _outputs(forward, [each[start : start + size] for each in inputs], device)
        results = results or [_room(array, size, rows) for array in arrays]
        for result, array in zip(results, arrays, strict=True):
            first = start * len(array) // size
            result[first : first + len(array)] = array[: len(result)]
    return trees.unflatten(structure, results)


def _outputs(
    forward: Callable[..., Any], inputs: Sequence[Array], device: str
) -> tuple[list[Array], trees.Structure]:
    outputs, structure = trees.flatten(forward(*(map(to_cuda, inputs) if device == "cuda" else inputs)))
    return [output.numpy(force=True) for output in outputs], structure


def _forward(model: Module) -> Callable[..., Any]:
    """The model keeps its own compiled function, so that the two are freed together."""
    kept = vars(model).get("_predictor")
    if kept is not None and kept.__wrapped__.args[0] is not model:  # a shallow copy holds the original's
        vars(model).pop("_predictor", None)
    if "_predictor" not in vars(model):  # of several threads, the first one's stays
        vars(model).setdefault("_predictor", core.compile(partial(evaluate, model)))
    compiled: Callable[..., Any] = vars(model)["_predictor"]
    return compiled


def _chunk_size(inputs: Sequence[Array], device: str) -> int:
    width = sum(
        math.prod(each.shape[1:]) * (_EMBEDDED_WIDTH if each.dtype.kind == "i" else 1) for each in inputs
    )
    most = min(len(inputs[0]), _CHUNK_ELEMENTS[device] // max(width, 1))
    return next((size for size in _CHUNKS[device] if size <= most), 2)


def _room(output: Array, size: int, rows: int) -> Array:
    if not output.ndim or len(output) % size:
        raise ValueError(
            f"For {size} rows the model gave an output of shape {output.shape}. predict joins outputs along "
            "their first axis, so that must run over the rows."
        )
    return np.empty((len(output) // size * rows, *output.shape[1:]), output.dtype)
