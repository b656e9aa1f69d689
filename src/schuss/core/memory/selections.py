"""`x[i]` for a traced integer `i`.

Eagerly that is a view. A graph's views have fixed positions, so here it is a gathered copy, which is kept in
step with `x`: a write to either one reaches the other.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from schuss.core.base import wrap
from schuss.core.memory.buffers import TensorStorage, Tracer
from schuss.core.modes import modes
from schuss.core.tracing import Trace

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor


class _Selection(NamedTuple):
    source: TensorStorage  # the root of `x`
    copy: weakref.ref[Tensor]
    read: Callable[[], Tensor]
    write: Callable[[Tensor], object]


# By the storage of the copy. Weak, since a traced tensor that stays alive counts as kept by the user.
_selections: weakref.WeakKeyDictionary[Trace, weakref.WeakKeyDictionary[TensorStorage, _Selection]]
_selections = weakref.WeakKeyDictionary()


def linked(x: Tensor, read: Callable[[], Tensor], write: Callable[[Tensor], object]) -> Tensor:
    """The part of `x` that `read` gives and `write` replaces."""
    assert modes.trace is not None
    copy = read().clone()
    selection = _Selection(x.storage.root or x.storage, weakref.ref(copy), read, write)
    _selections.setdefault(modes.trace, weakref.WeakKeyDictionary())[copy.storage] = selection
    return copy


def pass_on_write(trace: Trace, root: TensorStorage) -> None:
    """Carry a write up to the tensor that `root` was selected from, and then down to all its selections."""
    if (selections := _selections.get(trace)) is None:
        return
    if (selection := selections.get(root)) is not None:
        copy = selection.copy()
        selection.write(wrap(root) if copy is None else copy)
        return
    stale = {root}
    for storage, selection in list(selections.items()):  # each comes after its source
        if selection.source in stale and type(storage) is Tracer:  # not one of a finished loop
            stale.add(storage)
            fresh = selection.read()
            trace.write(storage, trace.read(fresh.storage))
            storage.writes += 1
            if modes.grad and (copy := selection.copy()) is not None:
                copy._grad_fn = fresh.clone()._grad_fn
