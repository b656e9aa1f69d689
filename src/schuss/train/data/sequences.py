"""Rows of unequal length, and the batches in which no padding reaches a model that does not know of it."""

import inspect
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from schuss.core import dtypes
from schuss.ir.primitives import Array
from schuss.nn import Module


class Sequences:
    """Passes for an array that is padded to the longest row, but holds only the rows' own steps."""

    def __init__(self, steps: Array, lengths: Array) -> None:
        self.steps, self.lengths, self.starts = steps, lengths, lengths.cumsum() - lengths
        self.shape = len(lengths), int(lengths.max()), *steps.shape[1:]
        self.dtype, self.size = dtypes.holding(steps.dtype), steps.size

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: Array | slice) -> Array:
        return self.padded(rows, 0)

    def padded(self, rows: Array | slice, filler: int) -> Array:
        """To the longest of these rows."""
        places = np.arange(self.lengths[rows].max(initial=0))
        own = places < self.lengths[rows, None]
        batch = np.full((*own.shape, *self.shape[2:]), filler, self.dtype)
        batch[own] = self.steps[(self.starts[rows, None] + places)[own]]
        return batch

    def position(self, step: int) -> tuple[int, int]:
        """The row of one of the `steps`, and its place in that."""
        row = int(self.starts.searchsorted(step, "right")) - 1
        return row, step - int(self.starts[row])


def _is_listed(data: Any) -> bool:
    return isinstance(data, list) or (getattr(data, "dtype", None) == np.dtype(object) and data.ndim == 1)


def is_ragged(data: Any) -> bool:
    """Whether it is a list, or a column of objects, whose rows differ in length."""
    if not _is_listed(data):
        return False
    is_row = (isinstance(row, list | tuple) or bool(getattr(row, "shape", ())) for row in data)
    return all(is_row) and len(set(map(len, data))) > 1


def with_lengths(model: Module, inputs: Sequence[Any], x: Any) -> tuple[tuple[Any, ...], bool]:
    """The model's arguments, and whether it takes the rows' `lengths`, so that it may get them padded.

    `inputs` come from `x`. Its rows may be of one length by chance if they are listed. An array's are padded.
    """
    ragged, first = lengths_of(inputs), inputs[0]
    are_sequences = len(first.shape) > 1 and _is_listed(x[0] if isinstance(x, tuple) else x)
    if not (ragged or are_sequences) or any(not np.array_equal(each, ragged[0]) for each in ragged):
        return tuple(inputs), False
    parameters = inspect.signature(model.forward).parameters
    names = list(parameters)
    if names[len(inputs) : len(inputs) + 1] != ["lengths"]:
        return tuple(inputs), "lengths" in names[: len(inputs)]
    if ragged:
        return (*inputs, ragged[0]), True
    is_needed = parameters["lengths"].default is inspect.Parameter.empty
    return (*inputs, *[np.full(len(first), first.shape[1])] * is_needed), False


def lengths_of(arrays: Sequence[Sized]) -> list[Array]:
    return [each.lengths for each in arrays if isinstance(each, Sequences)]


def batches_of_one_length(order: Array, lengths: Sequence[Array], size: int) -> list[Array]:
    """Up to `size` rows each. Each batch stands where one of its rows does in `order`."""
    kinds = np.unique(np.column_stack(lengths)[order], axis=0, return_inverse=True)[1].ravel()
    by_kind = np.split(kinds.argsort(kind="stable"), np.bincount(kinds).cumsum()[:-1])
    batches = [places[start : start + size] for places in by_kind for start in range(0, len(places), size)]
    # The first or last of many places would put all the full batches at one end of the epoch.
    return [order[places] for places in sorted(batches, key=lambda places: places[order[places].argmin()])]
