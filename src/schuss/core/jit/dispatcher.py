"""Finds the program that stands for a call, or traces one."""

import operator
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from schuss.core.base import grad_edge
from schuss.core.dispatch import ensure_tensor
from schuss.core.jit import pytree
from schuss.core.jit.executor import CallTrace, Executor, Kept
from schuss.core.jit.guards import Guards, observed, worth_observing
from schuss.core.jit.guards.backstop import Backstop, warn_of_stale_trace
from schuss.core.jit.guards.checks import identity
from schuss.core.jit.kept import kept_variables
from schuss.core.jit.versioned import Bookkeeping
from schuss.core.memory.buffers import TraceError
from schuss.core.modes import modes
from schuss.core.tensors import Tensor
from schuss.ir.arrays import is_array
from schuss.ir.lru import LruCache
from schuss.ir.primitives import Shape

_MOST_SIGNATURES = 64
_MOST_SHAPES = 32  # after these, new shapes run eagerly
_STEADY = 16  # unless they come this many times in a row
_MOST_VARIANTS = 8  # of one signature: training and evaluation mode, say
_PATIENCE = 10  # traces in a row before a warning
_MOST_COMPARED_BYTES = 1 << 22


class SlowCompileWarning(UserWarning):
    """A compiled function gives the right results, but does slow work at every call."""


def _is_data(leaf: Any) -> bool:
    """Whether an argument is fed to the program. A parameter is not: its gradient and updates are its own."""
    return not (leaf._trainable or leaf.is_sparse) if isinstance(leaf, Tensor) else is_array(leaf)


def _describe(arguments: Iterable[Any], key: list[Any], data: list[Tensor]) -> None:
    """Add to `key` what the program depends on, and to `data` what it is fed."""
    for argument in arguments:
        if (type(argument) is Tensor and not argument._trainable) or _is_data(argument):
            x = argument if type(argument) is Tensor else ensure_tensor(argument)
            storage = x.storage
            data.append(x)
            key += storage.shape, storage.dtype, storage.device, grad_edge(x) is None
            continue
        leaves, structure = pytree.flatten(argument)
        if structure is None:
            key.append(identity(argument))
        else:
            key.append(structure)
            _describe(leaves, key, data)


class Variant(NamedTuple):
    """A program, and the conditions under which it stands for the function."""

    guards: Guards
    executor: Executor
    backstop: Backstop


class Dispatcher(Bookkeeping):
    """The variants of one function."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self.function = function
        self.name: str = name or getattr(function, "__name__", type(function).__name__)
        self.variants: LruCache[tuple[Any, ...], list[Variant]] = LruCache(_MOST_SIGNATURES)
        self.latest: Variant | None = None  # what the last call found ready, if anything
        self.traces = self.traces_in_a_row = self.unrepeatable_in_a_row = 0
        self.warned = False
        self.trusted = True  # until the backstop finds a change that the guards have missed
        self.shapes: set[tuple[Shape, ...]] = set()
        self.newcomer: tuple[tuple[Shape, ...], int] = (), 0

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.latest = None
        if modes.trace is not None or modes.differentiating:
            return self.function(*args, **kwargs)
        key: list[Any] = [modes.grad, modes.generator]
        data: list[Tensor] = []
        _describe(args, key, data)
        if kwargs:
            _describe((kwargs,), key, data)
            key.append("keywords")
        signature = tuple(key)

        reason = None
        for variant in self.variants.get(signature, ()):
            guards, executor, backstop = variant
            if (change := guards.changed()) is not None:
                reason = reason or f"depends on `{change}`, which changes"
            elif executor.fits():
                backstop.calls_left -= 1
                if backstop.calls_left < 0 and backstop.is_due():
                    return self.trace_again(variant, args, kwargs)(data)
                self.latest, self.traces_in_a_row, self.newcomer = variant, 0, ((), 0)
                return executor(data)
        if self.admits(tuple(x.shape for x in data)):
            reason = reason or "is called with other shapes or Python values"
            return self.trace(signature, args, kwargs, reason)(data)
        self.warn("keeps meeting new shapes, and runs those uncompiled. Pad the arguments to a few sizes")
        leaves, structure = pytree.flatten((args, kwargs))
        args, kwargs = pytree.unflatten(
            structure, [ensure_tensor(leaf) if _is_data(leaf) else leaf for leaf in leaves]
        )
        return self.function(*args, **kwargs)

    def admits(self, shapes: tuple[Shape, ...]) -> bool:
        """Whether these shapes get a program. Counts decide and times do not, so that runs repeat."""
        latest, count = self.newcomer
        self.newcomer = shapes, count + 1 if shapes == latest else 1
        if len(self.shapes) < _MOST_SHAPES or self.newcomer[1] >= _STEADY:
            self.shapes.add(shapes)
        return shapes in self.shapes

    def trace(self, signature: tuple[Any, ...], args: Any, kwargs: Any, reason: str) -> Executor:
        self.traces += 1
        debugging = self.traces == 1 and sys.gettrace() is not None  # a debugger cannot share a trace
        if debugging or not (self.trusted and worth_observing(self.unrepeatable_in_a_row)):
            self.unrepeatable_in_a_row += 1
            return self.record(args, kwargs).link(repeatable=False)

        leaves = pytree.flatten((args, kwargs))[0]
        others = {f"argument {place}": leaf for place, leaf in enumerate(leaves) if not _is_data(leaf)}
        began = time.perf_counter()
        roots = {self.name: self.function, **others}
        executor, guards = observed(lambda: self.record(args, kwargs, kept_variables), roots)
        backstop, effect = Backstop(began, time.perf_counter() - began), _side_effect(guards, executor)
        try:
            executor.link(repeatable=effect is None)
        except BaseException:  # Ctrl-C while compiling, say
            guards.undo()
            raise
        if effect is None:
            self.keep(signature, Variant(guards, executor, backstop))
        self.unrepeatable_in_a_row = 0 if effect is None else self.unrepeatable_in_a_row + 1
        self.traces_in_a_row += 1
        if self.traces_in_a_row >= _PATIENCE:
            self.warn(
                f"is traced again at every call, because it {effect or reason}. Keep what varies in tensors"
            )
        elif effect is None and guards.compared_bytes > _MOST_COMPARED_BYTES:
            self.warn("compares large arrays or lists at every call. Capture `from_numpy(array)` instead")
        return executor

    def trace_again(self, variant: Variant, args: Any, kwargs: Any) -> Executor:
        """The backstop. This trace stands for the call, so the call is right whatever it finds."""
        began, executor = time.perf_counter(), self.record(args, kwargs, lambda _: variant.executor.kept)
        if not executor.link(repeatable=executor.unrepeatable() is None).agrees_with(variant.executor):
            self.traces, self.trusted = self.traces + 1, False
            self.variants.clear()
            warn_of_stale_trace(f"The compiled `{self.name}`", stacklevel=4)
        variant.backstop.traced(began)
        return executor

    def record(self, args: Any, kwargs: Any, kept: Kept = lambda _: []) -> Executor:
        leaves, structure = pytree.flatten((args, kwargs))
        given = [ensure_tensor(leaf) if _is_data(leaf) else None for leaf in leaves]
        with CallTrace(kept) as trace:
            leaves = [
                old if x is None else trace.placeholder(x) for old, x in zip(leaves, given, strict=True)
            ]
            count, (args, kwargs) = len(trace.placeholders), pytree.unflatten(structure, leaves)
            result = self.function(*args, **kwargs)
            leaves_after, structure_after = pytree.flatten((args, kwargs))
            if structure_after != structure or not all(map(operator.is_, leaves, leaves_after)):
                raise TraceError(
                    f"`{self.name}` changes a list or dictionary that it was given, but a compiled function "
                    "gets copies of those. Return the new values, or change the tensors in place."
                )
            return Executor(trace, result, count)

    def keep(self, signature: tuple[Any, ...], variant: Variant) -> None:
        self.variants.put(signature, [variant, *self.variants.get(signature, ())][:_MOST_VARIANTS])

    def warn(self, problem: str) -> None:
        if not self.warned:
            self.warned = True
            warnings.warn(
                f"The compiled `{self.name}` is slow: it {problem}.", SlowCompileWarning, stacklevel=5
            )


def _side_effect(guards: Guards, executor: Executor) -> str | None:
    """What the function has just done that its program alone would not do again."""
    if guards.opaque:
        return guards.opaque
    if (change := guards.changed()) is not None:
        return f"changes `{change}`"
    return executor.unrepeatable()
