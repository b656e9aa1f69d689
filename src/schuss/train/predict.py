"""A model's outputs for any number of rows."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any

import numpy as np

from schuss import core
from schuss.compiler.buckets.ladder import Pool
from schuss.compiler.series import Series
from schuss.core import Tensor
from schuss.core.dispatch import placed
from schuss.core.jit import pytree
from schuss.core.jit.dispatcher import Dispatcher, Variant
from schuss.core.jit.families import Family, Numbers
from schuss.core.jit.guards.backstop import Backstop
from schuss.core.jit.guards.checks import Check
from schuss.core.jit.versioned import Bookkeeping
from schuss.core.modes import modes
from schuss.ir import locks, profiling
from schuss.ir.primitives import Array, DType, Shape
from schuss.nn import Module
from schuss.nn.calling import ByKeyword, as_module, by_position, checked_precision, device_of, keywords_of
from schuss.nn.inputs import evaluate
from schuss.train.data.examples import as_inputs, readable
from schuss.train.data.sequences import batches_of_one_length, lengths_of, with_lengths
from schuss.train.data.streaming import by_batch, is_source, joined_rows

SEQUENCE_BATCH = 16
_LONGEST_CHUNK = 8192
_ENOUGH_ROWS = 512  # a longer chunk pays only if every layer is narrow
_ENOUGH_PICTURES = 4  # for the weights of the last layers, which have few pixels
_CHUNK_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 22}
_EMBEDDED_WIDTH = 64  # a guess at how many floats an integer input turns into
_MOST_PREPARED = 1 << 27  # weights, of which a prepared copy is worth its memory
_MOST_REMEMBERED = 256  # shapes
_attaching = locks.reentrant_lock()


def predict(model: Module, x: Any, *, device: str | None = None, precision: str = "float32") -> Any:
    """The model's output for each row of `x` as a NumPy array, in evaluation mode and without gradients.

    `x` is an array, a tuple or dictionary of the model's arguments, or a source of batches. A list's rows
    may differ in length. A model that returns a tuple or a dictionary of tensors gives the same of arrays. It
    runs on `device`, by default its own, and is not moved. With `precision="bfloat16"`, large products
    round their operands to that type, as in `fit`.
    """
    predictor = getattr(model, "_predictor", None)
    if predictor is None or predictor.model is not model:
        predictor = _attach_predictor(model := as_module(model))
    elif (device is None or device == "cpu") and (output := predictor.fast_path(x, precision)) is not None:
        return output
    precision = checked_precision("predict", precision, model)
    if keywords := keywords_of(x):
        return predict(predictor.taking(keywords), by_position(x), device=device, precision=precision)
    home = device_of(model)
    device = core.device(home if device is None else device)
    if (home, device) == ("cuda", "cpu"):
        return predict(copy.deepcopy(model).cpu(), x, precision=precision)
    if is_source(x):
        return by_batch(partial(predict, model, device=device, precision=precision), model, x)
    inputs = with_lengths(model, as_inputs(x, ragged=True), x)[0]
    if lengths_of(inputs):
        return _by_length(model, inputs, device, precision)
    size = _chunk_size(model, inputs, device)
    repeats = device == "cpu" and len(inputs[0]) > size
    in_series = repeats and sum(weight.numel() for weight in model.parameters()) <= _MOST_PREPARED
    form = predictor.form(precision, in_series)
    with Series():
        return _in_chunks(partial(form.outputs, device, size), inputs, size)


def batch_outputs(
    model: Module, inputs: Sequence[Array], device: str, precision: str = "float32"
) -> tuple[list[Array], pytree.Structure]:
    """For up to `SEQUENCE_BATCH` rows. Batches of any length and of any size share a few programs."""
    copies = 2 if len(inputs[0]) == 1 else 1  # a lone row would have programs of its own
    repeated = [each.repeat(copies, 0) for each in inputs]
    arrays, structure = _attach_predictor(model).form(precision).outputs(device, SEQUENCE_BATCH, repeated)
    for array in arrays:
        _check_rows(array, len(repeated[0]))
    return [array[: len(array) // copies] for array in arrays], structure


def _by_length(model: Module, inputs: Sequence[Array], device: str, precision: str) -> Any:
    """Rows of one length run together, so none is padded. Outputs of unequal shapes come as a list."""
    results: list[Any] = [None] * len(inputs[0])
    for rows in batches_of_one_length(np.arange(len(results)), lengths_of(inputs), SEQUENCE_BATCH):
        arrays, structure = batch_outputs(model, [each[rows] for each in inputs], device, precision)
        for row, *parts in zip(rows, *(np.split(array, len(rows)) for array in arrays), strict=True):
            results[row] = parts
    return pytree.unflatten(structure, map(joined_rows, zip(*results, strict=True)))


class _AnyRows(Family[Variant]):
    """But for a lone row, the rows' number is always a symbol. So earlier calls change no bit of a result."""

    def __init__(self, pool: Pool, inputs: list[Tensor]) -> None:
        super().__init__(pool)
        self._places = list(itertools.accumulate((x.ndim for x in inputs[:-1]), initial=0))

    def is_exact(self, numbers: Numbers, has_repeated: bool) -> bool:
        return (numbers[0] == 1 or self.is_rigid()) and super().is_exact(numbers, has_repeated)

    def relatives(self, numbers: Numbers) -> list[Numbers]:
        longer = tuple(n + (place in self._places) for place, n in enumerate(numbers))
        return [longer, *super().relatives(numbers)]


class Predictor(Bookkeeping):
    """A model's compiled evaluation. The model has a slot for it, so that the two are freed together."""

    def __init__(self, model: Module, precision: str = "float32", in_series: bool = False) -> None:
        self.model, self._precision = model, precision
        self._pool = Pool(learns=False)
        function, family = MethodType(evaluate, model), partial(_AnyRows, self._pool)
        self.dispatcher = Dispatcher(function, "model", family, precision=precision, in_series=in_series)
        self._programs: dict[Shape, tuple[DType, Check, Backstop, Callable[[Array], Array]]] = {}
        self._by_keyword: dict[tuple[str, ...], Module] = {}
        self._forms = {(precision, in_series): self}
        # A trace sets the model's mode and puts it back, which must not happen in the midst of another's.
        self._lock = locks.reentrant_lock()

    def form(self, precision: str, in_series: bool = False) -> "Predictor":
        """The one whose programs are compiled with these options."""
        if (precision, in_series) not in self._forms:
            form = Predictor(self.model, precision, in_series)
            form._lock = self._lock
            self._forms.setdefault((precision, in_series), form)
        return self._forms[precision, in_series]

    def taking(self, keywords: tuple[str, ...]) -> Module:
        """The same one each time, for the sake of its programs."""
        return self._by_keyword.setdefault(keywords, ByKeyword(self.model, keywords))

    def fast_path(self, x: Any, precision: str) -> Array | None:
        """The output, if `x` is like an earlier chunk and its program is still valid. It makes no tensor."""
        if type(x) is not np.ndarray or (known := self._programs.get(x.shape)) is None:
            return None
        dtype, changed, backstop, function = known
        if x.dtype != dtype or precision != self._precision:
            return None
        if modes.trace is not None or profiling.session or changed() is not None:
            return None
        backstop.calls_left -= 1
        if backstop.calls_left < 0 and backstop.is_due():
            return None
        return function(x if x.flags.carray else x.copy())

    def outputs(
        self, device: str, size: int, inputs: Sequence[Array]
    ) -> tuple[list[Array], pytree.Structure]:
        """For one chunk. If it has fewer rows than `size`, it runs in the program of those that have all."""
        chunk = tuple(placed(readable(each), device) for each in inputs)
        is_plain = len(chunk) == 1 and len(chunk[0]) == size
        if is_plain and (output := self.fast_path(chunk[0], self._precision)) is not None:
            return [output], None
        with self._lock:
            self._pool.room = 1 << (size - 1).bit_length()
            outputs, structure = pytree.flatten(self.dispatcher.call(chunk, {}))
            arrays = [output.numpy(force=True) for output in outputs]
            if not self.dispatcher.trusted:
                self._programs.clear()
            elif is_plain and self.dispatcher.latest is not None:
                self._remember(chunk[0], self.dispatcher.latest)
        return arrays, structure

    def _remember(self, x: Array, variant: Variant) -> None:
        if len(self._programs) >= _MOST_REMEMBERED:
            self._programs.clear()
        if (program := variant.executor.bare_program()) is not None:
            self._programs[x.shape] = x.dtype, variant.guards.changed, variant.backstop, program.as_function()


def _attach_predictor(model: Module) -> Predictor:
    with _attaching:  # the first thread's stays
        if (kept := getattr(model, "_predictor", None)) is None or kept.model is not model:
            object.__setattr__(model, "_predictor", kept := Predictor(model))
    return kept


def _Predictor(model: Module) -> None:
    """A model's pickle may call this where its predictor was. The next `predict` makes another."""


def _in_chunks(forward: Callable[[Sequence[Array]], Any], inputs: Sequence[Array], size: int) -> Any:
    rows = len(inputs[0])
    if rows == size:
        arrays, structure = forward(inputs)
        for array in arrays if rows > 1 else ():
            _check_rows(array, rows)
        return pytree.unflatten(structure, arrays)
    if not rows:  # the shapes still have to come from somewhere
        inputs = tuple(np.zeros((size, *each.shape[1:]), each.dtype) for each in inputs)
    starts = [*range(0, max(rows, 1), size), max(rows, size)]
    if rows % size == 1 and size > 2:  # a lone row would have a program of its own
        starts[-2] -= 1
    results: list[Array] = []
    for start, stop in itertools.pairwise(starts):
        arrays, structure = forward([each[start:stop] for each in inputs])
        results = results or [_allocate_result(array, stop, rows) for array in arrays]
        for result, array in zip(results, arrays, strict=True):
            first = start * len(array) // (stop - start)
            result[first : first + len(array)] = array[: len(result)]
    return pytree.unflatten(structure, results)


def _chunk_size(model: Module, inputs: Sequence[Array], device: str) -> int:
    if (rows := len(inputs[0])) <= 2:
        return rows or 2
    width = sum(
        math.prod(each.shape[1:]) * (_EMBEDDED_WIDTH if each.dtype.kind == "i" else 1) for each in inputs
    )
    most = _CHUNK_ELEMENTS[device] // max(width, 1)
    if all(each.ndim == 2 and each.dtype.kind == "f" for each in inputs):
        most = max(most, min(4 * most, _ENOUGH_ROWS))  # a dense layer's weights are read once a chunk
    most = max(most, min(4 * most, _ENOUGH_PICTURES))
    if min(most, rows) > _ENOUGH_ROWS:
        widest = max([1, *(length for weight in model.parameters() for length in weight.shape)])
        most = min(most, max(_CHUNK_ELEMENTS[device] // widest, _ENOUGH_ROWS))
    return min(rows, 1 << (min(max(most, 2), _LONGEST_CHUNK).bit_length() - 1))


def _allocate_result(output: Array, size: int, rows: int) -> Array:
    _check_rows(output, size)
    return np.empty((len(output) // size * rows, *output.shape[1:]), output.dtype)


def _check_rows(output: Array, size: int) -> None:
    if not output.ndim or len(output) % size:
        raise ValueError(
            f"For {size} rows the model gave an output of shape {output.shape}. predict joins outputs along "
            "their first axis, so that must run over the rows."
        )
