"""Data that comes as batches, from a loader or any other iterable, and reading ahead of the step."""

import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np

from schuss.core.jit import pytree
from schuss.ir.locks import cached_property
from schuss.ir.primitives import Array, DType
from schuss.nn import Module
from schuss.nn.calling import by_position, keywords_of
from schuss.train.data.examples import Examples, as_inputs, checked_examples

T = TypeVar("T")
Inputs = tuple[Array, ...]

_AHEAD_BYTES = 8 << 20
_MOST_AHEAD = 64  # batches


class BatchSource:
    """The user's batches, checked. Each is `(x, y)`, `((x1, x2), y)`, `(x1, x2, y)` or `({...}, y)`."""

    def __init__(self, batches: Iterable[Any], float_type: DType, prefix: str = "") -> None:
        if isinstance(batches, Iterator):
            raise TypeError(
                f"The {prefix}batches come from an iterator, which one epoch would use up. Pass something "
                "that can be iterated again: a DataLoader, a list, or an object with an `__iter__` method."
            )
        self._batches, self._float_type, self._prefix = batches, float_type, prefix
        self.keywords: tuple[str, ...] = ()
        # The pass that shows the first batch goes on as the first epoch, so no batch is made in vain.
        begun = self._checked(iter(batches))
        self.first = next(begun)
        self._begun: Iterator[Examples] | None = itertools.chain([self.first], begun)

    def __iter__(self) -> Iterator[Examples]:
        begun, self._begun = self._begun, None
        return begun or self._checked(iter(self._batches))

    def prefetched(self, least: int = 1) -> Iterator[list[Examples]]:
        """One pass, read ahead. A last batch of fewer than `least` rows joins the one before."""
        batches = iter(self) if least == 1 else _without_short_end(iter(self), least)
        return read_ahead(batches, min(max(_AHEAD_BYTES // max(self.first.nbytes, 1), 2), _MOST_AHEAD))

    @cached_property
    def stated_length(self) -> int | None:
        try:
            return len(self._batches)  # type: ignore[arg-type]
        except TypeError:  # a DataLoader has the method even if its data has no length
            return None

    @cached_property
    def length(self) -> int:
        """How many batches a pass has. If the source does not say, a pass counts them."""
        return self.stated_length or sum(1 for _ in self)

    def beginning(self, most_bytes: int) -> "Examples | BatchSource":
        """The first batches in memory: as one array of rows, if they are alike."""
        first = list(itertools.islice(self, 1 + most_bytes // max(self.first.nbytes, 1)))
        if len({batch.signature() for batch in first}) == 1:
            return Examples.joined(first)
        return BatchSource([(batch.inputs, batch.target) for batch in first], self._float_type)

    def _checked(self, batches: Iterator[Any]) -> Iterator[Examples]:
        number = -1
        for number, given in enumerate(batches):
            has_labels = isinstance(given, Mapping) and "labels" in given  # as transformers' collators give
            batch = (given, given["labels"]) if has_labels else given
            if not isinstance(batch, tuple | list) or len(batch) < 2:
                raise TypeError(
                    f"Without y, the {self._prefix}data must give batches such as (x, y), "
                    f"but item {number} is {_kind(batch)}."
                )
            prefix = f"{self._prefix}batch {number}'s "
            self.keywords = self.keywords or (() if number else keywords_of(batch[0]))
            require_keywords(keywords_of(batch[0]), self.keywords, f"{prefix}x")
            examples = checked_examples(_arguments(batch[:-1]), batch[-1], self._float_type, prefix)
            yield examples.copy()  # the source may fill the same buffers again
        if number < 0:
            raise ValueError(f"The source of {self._prefix}batches gave none. Can it be iterated only once?")


def require_keywords(given: tuple[str, ...], wanted: tuple[str, ...], name: str) -> None:
    if given != wanted:
        raise ValueError(f"{name} has the keywords {list(given)}, and the first inputs had {list(wanted)}.")


def _kind(batch: Any) -> str:
    size = f" of length {len(batch)}" if isinstance(batch, tuple | list) else ""
    return f"of type {type(batch).__name__}{size}"


def _arguments(items: Any) -> tuple[Any, ...]:
    """The model's, whether they stand in the batch itself or together in its first item."""
    nested = len(items) == 1 and (isinstance(items[0], tuple | Mapping) or _is_collated(items[0]))
    return tuple(by_position(items[0]) if nested else items)


def _without_short_end(batches: Iterator[Examples], least: int) -> Iterator[Examples]:
    held = next(batches)
    for batch in batches:
        if len(batch) < least and batch.signature() == held.signature():
            held = Examples.joined([held, batch])
        else:
            yield held
            held = batch
    yield held


def is_source(data: Any) -> bool:
    """As opposed to rows. A list is a source if it holds tuples of arrays, and a tuple never is."""
    if hasattr(data, "shape") or hasattr(data, "__array__") or isinstance(data, tuple | Mapping):
        return False
    if isinstance(data, Sequence):
        return bool(data) and all(map(_is_batch, data))
    return isinstance(data, Iterable)


def _is_batch(item: Any) -> bool:
    if not (isinstance(item, tuple) or _is_collated(item)) or not item:
        return False
    return bool(getattr(item[0], "shape", ())) or _is_batch(by_position(item[0]))


def _is_collated(item: Any) -> bool:
    """A DataLoader turns each tuple into a list of its own tensors."""
    return (
        isinstance(item, list)
        and bool(item)
        and (hasattr(item[0], "detach") or isinstance(item[0], Mapping) or _is_collated(item[0]))
    )


def by_batch(predict: Callable[[Any], Any], model: Module, batches: Iterable[Any]) -> Any:
    """The predictions for all the batches, joined."""
    inputs = map(partial(_inputs, inspect.signature(model.forward)), batches)
    results = [pytree.flatten(predict(x)) for ready in read_ahead(inputs, 2) for x in ready]
    if not results:
        raise ValueError("The source of batches gave none. Has it been used up?")
    outputs = zip(*(arrays for arrays, _ in results), strict=True)
    return pytree.unflatten(results[0][1], map(joined_rows, outputs))


def joined_rows(parts: Sequence[Array]) -> Array | list[Array]:
    """As one array, or as a list if the rows differ in shape."""
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return [row for part in parts for row in part]


def _inputs(forward: inspect.Signature, batch: Any) -> Inputs | dict[str, Array]:
    """The last of a batch's items is a target, unless the model cannot do without it."""
    if keywords := keywords_of(named := batch[0] if isinstance(batch, tuple | list) and batch else batch):
        return dict(zip(keywords, (each.copy() for each in as_inputs(by_position(named))), strict=True))
    if isinstance(batch, tuple | list):
        try:
            forward.bind(*(x := _arguments(batch[:-1] or batch)))
        except TypeError:
            x = _arguments(batch)
    else:
        x = (batch,)
    return tuple(each.copy() for each in as_inputs(x))


def read_ahead(items: Iterator[T], depth: int) -> Iterator[list[T]]:
    """Another thread makes up to `depth` items in advance. Each turn gives all that are ready."""
    reader = ThreadPoolExecutor(1, "schuss-reader")
    try:
        pending = deque(reader.submit(next, items, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            ready = [item]
            while pending and pending[0].done() and not pending[0].exception():
                if (item := pending[0].result()) is None:
                    break
                ready.append(item)
                pending.popleft()
            pending.extend(reader.submit(next, items, None) for _ in ready)
            yield ready
        reader.shutdown(cancel_futures=True)
    finally:
        reader.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a slow source
