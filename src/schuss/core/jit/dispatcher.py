"""Finds the program that stands for a call, or traces one."""

import itertools
import operator
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from schuss.compiler.cache import collector_paused
from schuss.core.base import grad_edge
from schuss.core.dispatch import ensure_tensor
from schuss.core.jit import pytree
from schuss.core.jit.alerts import SlowCompileWarning
from schuss.core.jit.executor import CallTrace, Executor, Kept
from schuss.core.jit.families import (
    MOST_VARIANTS,
    Family,
    Member,
    Numbers,
    Pattern,
    fresh_symbols,
    refuse_type_tests,
    settle,
)
from schuss.core.jit.guards import Guards, observed, worth_observing
from schuss.core.jit.guards.backstop import Backstop, warn_of_stale_trace
from schuss.core.jit.guards.checks import identity
from schuss.core.jit.guards.variables import Variable
from schuss.core.jit.kept import kept_variables
from schuss.core.jit.versioned import Bookkeeping
from schuss.core.memory.buffers import TraceError
from schuss.core.modes import modes
from schuss.core.tensors import Tensor
from schuss.ir.arrays import is_array
from schuss.ir.lru import LruCache
from schuss.ir.primitives import Shape
from schuss.ir.sizes import Binding, Symbols

_MOST_SIGNATURES = 64
_PATIENCE = 10  # traces in a row before a warning
_MOST_COMPARED_BYTES = 1 << 22
_MOST_STATE_SHAPES = 4
_RIGID = (
    "needs other code for each size, as when Python loops over a length, and runs rare sizes uncompiled. "
    "Write such a loop with `scan`, or pad the arguments to a few sizes"
)
_GROWING_STATE = (
    "reads a tensor whose shape keeps changing, as a cache in an attribute does, and now runs uncompiled. "
    "Pass that tensor as an argument, and return the new one"
)


def _is_data(leaf: Any) -> bool:
    """Whether an argument is fed to the program. A parameter is not: its gradient and updates are its own."""
    return not (leaf._trainable or leaf.is_sparse) if isinstance(leaf, Tensor) else is_array(leaf)


def _describe(arguments: Iterable[Any], key: list[Any], numbers: list[int], data: list[Tensor]) -> None:
    """Add what the program is fed to `data`, lengths and integers to `numbers`, and all else to `key`."""
    for argument in arguments:
        if (kind := type(argument)) is tuple or kind is list:
            key += kind, len(argument)
            _describe(argument, key, numbers, data)
        elif (kind is Tensor and not argument._trainable) or _is_data(argument):
            x = argument if kind is Tensor else ensure_tensor(argument)
            storage = x.storage
            data.append(x)
            numbers += storage.shape
            key += len(storage.shape), storage.dtype, storage.device, grad_edge(x) is None
        elif kind is int:
            numbers.append(argument)
            key.append(int)
        else:
            leaves, structure = pytree.flatten(argument)
            key.append(structure or identity(argument))
            if structure is not None:
                _describe(leaves, key, numbers, data)


class Variant(NamedTuple):
    """A program, and the conditions under which it stands for the function."""

    guards: Guards
    executor: Executor
    backstop: Backstop


NewFamily = Callable[[list[Tensor]], Family[Variant]]


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    data: list[Tensor]
    signature: tuple[tuple[Any, ...], Numbers]


class Dispatcher(Bookkeeping):
    """The variants of one function: some for exact shapes, and in each family some for any sizes."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        family: NewFamily = lambda _: Family(),
        **options: Any,
    ) -> None:
        """`family` makes one for calls whose tensors are like those given. `options` are for `Program`."""
        self.function, self.family, self.options = function, family, options
        self.name: str = name or getattr(function, "__name__", type(function).__name__)
        self.variants: LruCache[tuple[Any, ...], list[Variant]] = LruCache(_MOST_SIGNATURES)
        self.families: LruCache[tuple[Any, ...], Family[Variant]] = LruCache(_MOST_SIGNATURES)
        self.latest: Variant | None = None  # what the last call found ready, if anything
        self.traces = self.traces_in_a_row = self.unrepeatable_in_a_row = 0
        self.state_shapes: set[tuple[Shape, ...]] = set()  # of the traces in a row that could not be kept
        self.written: list[Variable] = []  # by the last trace that was observed
        self.warned = self.has_repeated = False
        self.trusted = True  # until the backstop finds a change that the guards have missed

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.latest = None
        if modes.trace is not None or modes.differentiating:
            return self.function(*args, **kwargs)
        key: list[Any] = [modes.grad, modes.generator]
        numbers: list[int] = []
        data: list[Tensor] = []
        _describe(args, key, numbers, data)
        if kwargs:
            _describe((kwargs,), key, numbers, data)
            key.append("keywords")
        signature = tuple(key), tuple(numbers)

        reason = None
        for variant in self.variants.get(signature, ()):
            guards, executor, backstop = variant
            if (change := guards.changed()) is not None:
                reason = reason or f"depends on `{change}`, which changes"
            elif executor.fits():
                backstop.calls_left -= 1
                if backstop.calls_left < 0 and backstop.is_due():
                    with Binding(None):
                        return self.trace_again(variant, Call(args, kwargs, data, signature))(data)
                self.latest, self.traces_in_a_row, self.has_repeated = variant, 0, True
                return executor(data)
        return self.call_anew(Call(args, kwargs, data, signature), reason)

    def call_anew(self, call: Call, reason: str | None) -> Any:
        """No exact variant is ready for this call."""
        if len(self.state_shapes) > _MOST_STATE_SHAPES:
            return self.run_eagerly(call, _GROWING_STATE)
        key, numbers = call.signature
        family = self.families.get(key) or self.families.put(key, self.family(call.data))
        if family.is_exact(numbers, self.has_repeated):
            return self.trace_exactly(call, reason)(call.data)
        fitting = family.fitting(numbers)
        for member, sizes in fitting:
            if (change := member.variant.guards.changed()) is not None:
                reason = reason or f"depends on `{change}`, which changes"
            elif member.variant.executor.fits() and self.still_stands(member, call):
                self.latest, self.traces_in_a_row = member.variant, 0
                with Binding(member.symbols, sizes, family.pool):
                    return member.variant.executor(call.data)
        if family.is_rigid() and not fitting:
            return self.run_eagerly(call, _RIGID)
        if (pattern := family.generalise(numbers)) is not None:
            with fresh_symbols(pattern.sizes(numbers), family.pool) as symbols:
                if (executor := self.trace_symbolically(call, reason, family, pattern, symbols)) is not None:
                    return executor(call.data)
        executor = self.trace_exactly(call, reason)
        if pattern is not None or family.refusals:
            family.refusals, family.own_programs = family.refusals + 1, family.own_programs + 1
        return executor(call.data)

    def trace_symbolically(
        self, call: Call, reason: str | None, family: Family[Variant], pattern: Pattern, symbols: Symbols
    ) -> Executor | None:
        """None if it fails. If plain integers fail too, it is with them that the user should see it."""
        made, is_new = family.pool.made, not family.fitting(call.signature[1])
        try:
            executor, variant = self.trace(call, reason, pattern.numbers(symbols))
        except Exception:
            return None
        if variant is not None:
            family.keep(Member(pattern, symbols, variant))
        if is_new and (variant is not None or symbols.pinned):
            family.own_programs += family.pool.made - made
        return executor

    def trace_exactly(self, call: Call, reason: str | None) -> Executor:
        with Binding(None):
            executor, variant = self.trace(call, reason or "is called with other shapes or Python values")
        if variant is not None:
            earlier = self.variants.get(call.signature, ())
            self.variants.put(call.signature, [variant, *earlier][:MOST_VARIANTS])
        return executor

    def run_eagerly(self, call: Call, problem: str) -> Any:
        """The last resort, where each call would compile a program that never runs again."""
        self.warn(problem, stacklevel=6)
        leaves, structure = pytree.flatten((call.args, call.kwargs))
        args, kwargs = pytree.unflatten(structure, [ensure_tensor(x) if _is_data(x) else x for x in leaves])
        return self.function(*args, **kwargs)

    @collector_paused()
    def trace(
        self, call: Call, reason: str | None, numbers: Numbers | None = None
    ) -> tuple[Executor, Variant | None]:
        """What runs this call, and what may run later ones. `numbers` replace its lengths and integers."""
        self.traces += 1
        debugging = self.traces == 1 and sys.gettrace() is not None  # a debugger cannot share a trace
        if debugging or not (self.trusted and worth_observing(self.unrepeatable_in_a_row)):
            self.unrepeatable_in_a_row += 1
            executor = self.record(call, numbers)
            settle(self.written if numbers else ())
            return executor.link(repeatable=False, **self.options), None

        leaves = pytree.flatten((call.args, call.kwargs))[0]
        others = {f"argument {place}": leaf for place, leaf in enumerate(leaves) if not _is_data(leaf)}
        began = time.perf_counter()
        roots = {self.name: self.function, **others}
        executor, guards = observed(lambda: self.record(call, numbers, kept_variables), roots)
        backstop, effect = Backstop(began, time.perf_counter() - began), _side_effect(guards, executor)
        self.written = guards.written
        if numbers is not None:
            refuse_type_tests(guards)
            settle(self.written)
        try:
            executor.link(repeatable=effect is None, **self.options)
        except BaseException:  # Ctrl-C while compiling, say
            guards.undo()
            raise
        self.unrepeatable_in_a_row = 0 if effect is None else self.unrepeatable_in_a_row + 1
        if effect is None:
            self.state_shapes.clear()
        self.traces_in_a_row += bool(effect or reason)
        if self.traces_in_a_row >= _PATIENCE:
            self.warn(
                f"is traced again at every call, because it {effect or reason}. Keep what varies in tensors"
            )
        elif effect is None and guards.compared_bytes > _MOST_COMPARED_BYTES:
            self.warn("compares large arrays or lists at every call. Capture `from_numpy(array)` instead")
        return executor, Variant(guards, executor, backstop) if effect is None else None

    def trace_again(self, variant: Variant, call: Call, numbers: Numbers | None = None) -> Executor:
        """The backstop. This trace stands for the call, so the call is right whatever it finds."""
        began, executor = time.perf_counter(), self.record(call, numbers, lambda _: variant.executor.kept)
        executor.link(repeatable=executor.unrepeatable() is None, **self.options)
        with Binding(None):
            agrees = executor.agrees_with(variant.executor)
        if not agrees:
            self.traces, self.trusted = self.traces + 1, False
            self.variants.clear()
            self.families.clear()
            warn_of_stale_trace(f"The compiled `{self.name}`", stacklevel=4 if numbers is None else 6)
        variant.backstop.traced(began)
        return executor

    def still_stands(self, member: Member[Variant], call: Call) -> bool:
        """The backstop of a symbolic trace, which is made again at the sizes that it had."""
        backstop = member.variant.backstop
        backstop.calls_left -= 1
        if self.trusted and backstop.calls_left < 0 and backstop.is_due():
            with fresh_symbols(member.symbols.values) as symbols:
                self.trace_again(member.variant, call, member.pattern.numbers(symbols))
        return self.trusted

    def record(self, call: Call, numbers: Numbers | None, kept: Kept = lambda _: []) -> Executor:
        leaves, structure = pytree.flatten((call.args, call.kwargs))
        given = [ensure_tensor(leaf) if _is_data(leaf) else None for leaf in leaves]
        stand_ins = iter(call.signature[1] if numbers is None else numbers)
        with CallTrace(kept) as trace:
            for place, x in enumerate(given):
                if x is not None:
                    leaves[place] = trace.placeholder(x, tuple(itertools.islice(stand_ins, x.ndim)))
                elif type(leaves[place]) is int:
                    leaves[place] = next(stand_ins)
            count, (args, kwargs) = len(trace.placeholders), pytree.unflatten(structure, leaves)
            result = self.function(*args, **kwargs)
            leaves_after, structure_after = pytree.flatten((args, kwargs))
            if structure_after != structure or not all(map(operator.is_, leaves, leaves_after)):
                raise TraceError(
                    f"`{self.name}` changes a list or dictionary that it was given, but a compiled function "
                    "gets copies of those. Return the new values, or change the tensors in place."
                )
            if self.unrepeatable_in_a_row:
                self.state_shapes.add(tuple(node.shape for node in trace.graph.states.values()))
            return Executor(trace, result, count)

    def warn(self, problem: str, stacklevel: int = 8) -> None:
        if not self.warned:
            self.warned = True
            warnings.warn(
                f"The compiled `{self.name}` is slow: it {problem}.",
                SlowCompileWarning,
                stacklevel=stacklevel,
            )


def _side_effect(guards: Guards, executor: Executor) -> str | None:
    """What the function has just done that its program alone would not do again."""
    if guards.opaque:
        return guards.opaque
    if (change := guards.changed()) is not None:
        return f"changes `{change}`"
    return executor.unrepeatable()
