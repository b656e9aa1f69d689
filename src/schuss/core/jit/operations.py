"""The program of a hot eager operation: a compiled call that needs no guards, and has higher derivatives."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from schuss.core.autograd.engine import grad
from schuss.core.dispatch import clone
from schuss.core.jit import pytree
from schuss.core.jit.executor import CallTrace, Executor
from schuss.core.jit.warmup import Operation
from schuss.core.memory.buffers import TensorStorage, TraceError
from schuss.core.modes import enable_grad, modes
from schuss.core.random import current, using
from schuss.core.tensors import Tensor
from schuss.ir.primitives import Array

_TENSOR = object()


class CompiledOperation:
    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        leaves, self._structure = pytree.flatten((args, kwargs))
        self._function, self._generator = function, current()
        self._leaves = [_TENSOR if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        tensors = _tensors(leaves)
        with CallTrace() as trace:
            executor = Executor(trace, self._fresh([trace.placeholder(x) for x in tensors]), len(tensors))
        self._written = executor.written_arguments()
        if executor.unrepeatable() or any(tensors[place].requires_grad for place in self._written):
            raise TraceError
        self._draws = self._generator.state.storage in trace.written
        self._executor = executor.link(repeatable=True, training=True)
        self._is_replayed = False

    @classmethod
    def of(cls, function: Callable[..., Any], args: Any, kwargs: Any) -> Self | None:
        try:
            return cls(function, args, kwargs)
        except TraceError:  # it looks at values, say
            return None

    def __call__(self, data: list[Tensor]) -> Any:
        if self._is_replayed:  # higher derivatives are being taken, for which the program would run in vain
            return NotImplemented
        if not modes.grad:
            return self._executor(data)
        before = []
        if self._written or self._draws:
            written = [data[place] for place in self._written] + [self._generator.state] * self._draws
            before = [(x.storage, x.storage.array.copy()) for x in written]
        return self._executor(data, partial(self._replay, before))

    def _apply(self, tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        leaves = [next(given) if leaf is _TENSOR else leaf for leaf in self._leaves]
        args, kwargs = pytree.unflatten(self._structure, leaves)
        return self._function(*args, **kwargs)

    def _fresh(self, tensors: Sequence[Tensor]) -> Any:
        """A program's results are new, so a function that gives back an argument, or a view, has none."""
        result, given = self._apply(tensors), {x.storage for x in tensors}
        if any((x.storage.root or x.storage) in given for x in _tensors(result)):
            raise TraceError
        return result

    def _replay(
        self, before: list[tuple[TensorStorage, Array]], arguments: list[Tensor], seeds: dict[int, Tensor]
    ) -> list[Tensor | None]:
        """The gradient of each argument, from a second call that is recorded on the tape."""
        self._is_replayed = True
        with _restored(before), using(self._generator), enable_grad():
            # Copies, since one argument may be a function of another.
            arguments = [clone(x) if x.requires_grad else x for x in arguments]
            results = list(dict.fromkeys(_tensors(self._apply(arguments))))
        variables = [x for x in arguments if x.requires_grad]
        outputs = [results[place] for place in seeds]
        found = iter(grad(outputs, variables, list(seeds.values()), True, modes.grad, allow_unused=True))
        return [next(found) if x.requires_grad else None for x in arguments]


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


Operation.compile = CompiledOperation.of
