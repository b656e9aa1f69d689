"""The program of a hot eager operation: a compiled call that needs no guards, and has higher derivatives."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from schuss.core.autograd.engine import grad
from schuss.core.dispatch import clone
from schuss.core.jit import pytree
from schuss.core.jit.executor import CallTrace, Executor
from schuss.core.jit.families import Family, Member, Numbers, fresh_symbols
from schuss.core.jit.layouts import strides_of
from schuss.core.memory.buffers import TensorStorage, TraceError
from schuss.core.modes import enable_grad, modes
from schuss.core.random import current, using
from schuss.core.tensors import Tensor
from schuss.core.tracing import suspended
from schuss.ir.primitives import Array
from schuss.ir.sizes import Binding

_TENSOR = object()
_MOST_TRACES = 6  # with symbolic sizes, for one kind of call


class CompiledOperation:
    """A call's program and its gradient's. Raises `TraceError` if there can be none."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, lengths: Numbers = ()) -> None:
        """`lengths` are those of all the tensors in turn, if some of them are symbols."""
        leaves, self._structure = pytree.flatten((args, kwargs))
        self._function, self._generator = function, current()
        self._leaves = [_TENSOR if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self._in_place: int | None = None
        tensors, given = _tensors(leaves), iter(lengths)
        with CallTrace() as trace:
            shapes = [tuple(itertools.islice(given, x.ndim)) for x in tensors]
            placeholders = list(map(trace.placeholder, tensors, shapes))
            executor = Executor(trace, self._traced(trace, placeholders), len(tensors))
            placeholders.clear()
        self._written = executor.written_arguments()
        writes_history = any(tensors[place].requires_grad for place in self._written)
        if writes_history or executor.dead_ends or executor.unrepeatable():
            raise TraceError
        self._draws = self._generator.state.storage in trace.written
        is_dense = lengths or self._in_place is not None
        strides = [None if is_dense else strides_of(x.storage.array) for x in tensors]
        self._executor = executor.link(repeatable=True, training=True, strides=strides)
        self._is_replayed = False

    def __call__(self, data: list[Tensor]) -> Any:
        if self._is_replayed:  # higher derivatives are being taken, for which the program would run in vain
            return NotImplemented
        before = []
        if modes.grad and (self._written or self._draws):
            written = [data[place] for place in self._written] + [self._generator.state] * self._draws
            before = [(x.storage, x.storage.array.copy()) for x in written]
        if self._in_place is None:
            return self._executor(data, partial(self._replay, before))
        target = data[self._in_place]
        data[self._in_place] = clone(target) if modes.grad else target  # for the gradient
        return target.copy_(self._executor(data, partial(self._replay, before)))

    def _apply(self, tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        leaves = [next(given) if leaf is _TENSOR else leaf for leaf in self._leaves]
        args, kwargs = pytree.unflatten(self._structure, leaves)
        return self._function(*args, **kwargs)

    def _traced(self, trace: CallTrace, tensors: Sequence[Tensor]) -> Any:
        """A program's results are new. One that is an argument, written in place, is copied there after."""
        copies = list(map(clone, tensors))
        result = self._apply(copies)
        for place, (x, copy) in enumerate(zip(tensors, copies, strict=True)):
            if trace.read(copy.storage) is not trace.read(x.storage):
                if copy is result:
                    self._in_place = place
                else:
                    x.copy_(copy)
        given = {x.storage for x in copies}
        if self._in_place is None and any((x.storage.root or x.storage) in given for x in _tensors(result)):
            raise TraceError
        return result

    def _replay(
        self, before: list[tuple[TensorStorage, Array]], arguments: list[Tensor], seeds: dict[int, Tensor]
    ) -> list[Tensor | None]:
        """The gradient of each argument, from a second call that is recorded on the tape."""
        self._is_replayed = True
        with suspended(), _restored(before), using(self._generator), enable_grad():
            # Copies, since one argument may be a function of another.
            arguments = [clone(x) if x.requires_grad else x for x in arguments]
            given = [clone(x) if place == self._in_place else x for place, x in enumerate(arguments)]
            results = list(dict.fromkeys(_tensors(self._apply(given))))
        variables = [x for x in arguments if x.requires_grad]
        outputs = [results[place] for place in seeds]
        found = iter(grad(outputs, variables, list(seeds.values()), True, modes.grad, allow_unused=True))
        return [next(found) if x.requires_grad else None for x in arguments]


class OneSize:
    """Serves the calls that have the shapes of its first."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: Callable[[list[Tensor]], Any] | None = None

    def __call__(self, data: list[Tensor], args: Any, kwargs: Any) -> Any:
        if self._compiled is None:
            try:
                self._compiled = CompiledOperation(self._function, args, kwargs)
            except Exception:  # it looks at values, say. NumPy raises again what is the caller's fault
                self._compiled = lambda _: NotImplemented
        return self._compiled(data)


class AnySizes:
    """Serves calls whose lengths change, from a few traces with symbolic sizes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._traces_left = function, _MOST_TRACES
        self._family: Family[CompiledOperation] = Family()

    def __call__(self, data: list[Tensor], args: Any, kwargs: Any) -> Any:
        family, lengths = self._family, tuple([n for x in data for n in x.storage.shape])
        for member, sizes in family.fitting(lengths):
            with Binding(member.symbols, sizes, family.pool):
                return member.variant(data)
        if not self._traces_left or (pattern := family.generalise(lengths)) is None:
            return NotImplemented
        self._traces_left -= 1
        with fresh_symbols(pattern.sizes(lengths), family.pool) as symbols:
            try:
                compiled = CompiledOperation(self._function, args, kwargs, pattern.numbers(symbols))
            except Exception:  # if plain integers fail too, it is with them that the user should see it
                return NotImplemented
            family.keep(Member(pattern, symbols, compiled))
            return compiled(data)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.flatten(tree)[0] if isinstance(leaf, Tensor)]


@contextmanager
def _restored(contents: list[tuple[TensorStorage, Array]]) -> Iterator[None]:
    """Within the block the storages hold these again. What it writes to them is taken back."""
    present = [(storage, storage.array.copy()) for storage, _ in contents]
    try:
        for storage, array in contents:
            storage.array[...] = array
        yield
    finally:
        for storage, array in present:
            storage.array[...] = array
