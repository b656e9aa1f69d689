"""Tensor code that runs again and again, traced as often as it takes to do what eager code would."""

import sys
import time
import warnings
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from schuss.compiler import Program
from schuss.compiler.buckets.ladder import Pool
from schuss.core import SlowCompileWarning, tracing
from schuss.core.base import wrap
from schuss.core.jit.families import Numbers, fresh_symbols, refuse_type_tests, settle
from schuss.core.jit.guards import Guards, observed, worth_observing
from schuss.core.jit.guards.backstop import Backstop, Computation, warn_of_stale_trace
from schuss.core.jit.guards.variables import Variable, assign
from schuss.core.memory.buffers import TraceError, Tracer
from schuss.ir.graph import Graph
from schuss.ir.primitives import Array
from schuss.ir.sizes import Binding, Symbols, any_symbolic

Body = Callable[[tracing.Trace], None]

_SUBJECT = "The training step"
_AGREEMENTS_IF_OPAQUE = 32  # native code that no guard covers may draw at random, and seldom act on it
_PATIENCE = 64  # traces in a row before a warning
_MOST_PROGRAMS = 32  # that traces in a row may ask for


class UserCode:
    """All that one run has traced, and a token that is replaced whenever other code may have changed it."""

    def __init__(self) -> None:
        self.token = object()
        self.traced: weakref.WeakSet[Traced] = weakref.WeakSet()
        self.first_call: Guards | None = None  # the run's first trace, if that has left something behind
        self.has_run = False

    def may_have_changed(self) -> None:
        self.token = object()

    def has_changed(self) -> bool:
        return not all(each.is_valid() for each in self.traced)

    def undo_first_call(self) -> None:
        """For when the tensors are as they were before it, so that the model will initialise again."""
        if self.first_call is not None:
            self.first_call.undo()

    def close(self) -> None:
        if not self.has_run:
            self.undo_first_call()


class Traced:
    """Each trace stands for one run of the code, until the code is *steady*: one program then does the rest.

    It is steady once a trace changes no Python state that it reads, and agrees with the trace before. So a
    first call initialises once, and a counter or NumPy's random numbers move on at every step. It holds no
    data, so that an optimiser can keep it for the next `fit`.
    """

    def __init__(
        self, roots: Mapping[str, Any], compile: Callable[[Graph], Program], pool: Pool | None, varies: bool
    ) -> None:
        """With a `pool`, it has symbolic sizes. If it `varies`, the user's code sees some of them."""
        self._roots, self._compile, self._pool, self._varies = roots, compile, pool, varies
        self._symbols: Symbols | None = None  # of the graph
        self.steady = False
        self.guards: Guards | None = None
        self._computation: Computation | None = None
        self._program: Program | None = None
        self._token: object = None
        self._unspent = False  # whether the latest trace has yet to run
        self._changes_inputs = False  # whether it has changed Python state that it read
        self._erratic = False  # whether two traces have differed although their guards held
        self._agreements = self._in_a_row = 0
        self._outputs: list[tuple[Variable, Any]] = []  # that it has left in Python state
        self._unfilled: dict[Tracer, Array] = {}  # the tensors among all that it has left, until it runs
        self._results: list[Tracer] = []  # those, if their shapes can change, so that each run makes its own
        self._kept = 0  # how many those were
        self._structures: set[int] = set()  # of the traces in a row

    def is_valid(self) -> bool:
        return self.guards is not None and self.guards.changed() is None

    def admits(self, sizes: Numbers) -> bool:
        return self._symbols is None or self._symbols.admit(sizes)

    def prepare(self, body: Body, code: UserCode, sizes: Numbers = ()) -> None:
        """Make sure that the latest trace stands for the next run."""
        current, valid = code.token is self._token, self.is_valid()
        if not current:
            self._token = code.token
            code.traced.add(self)
        if current and self._unspent and (self._changes_inputs or valid):
            return
        foreign = self.guards is None or self.guards.ran_foreign_code
        checking = self.steady and valid and (current or not foreign) and not self._unfilled
        if checking and not self._backstop.is_due():
            return
        with Binding(None) if self._pool is None else fresh_symbols(sizes, self._pool):
            guards = self._trace(body, valid)
        if not code.has_run and code.first_call is None and (guards.initialises or self._kept):
            code.first_call = guards
        if not self._agreements and (checking or (current and valid and guards.opaque)):
            self._erratic = True
            if checking:
                warn_of_stale_trace(_SUBJECT, stacklevel=1)
        self._judge(guards)

    def program(self) -> Program:
        """That of the latest trace."""
        if self._program is None:
            with Binding(self._symbols, self._symbols.values if self._symbols else (), self._pool):
                self._program = self._compile(self._graph)
        return self._program

    def spend(self, code: UserCode, sizes: Numbers = ()) -> Callable[..., object]:
        """After `prepare`: the program for the next run, and for any number if the code is `steady`."""
        program, self._unspent, code.has_run = self.program(), False, True
        while self._unfilled:
            tracer, array = self._unfilled.popitem()
            tracer.fill(array)
            tracer.updated = True
        if self._outputs:
            assign(self._outputs)
        return program if self._pool is None else partial(self._run, sizes)

    def _run(self, sizes: Numbers, *arguments: Array, repeat: int) -> None:
        with Binding(self._symbols, sizes, self._pool):
            outputs = self.program()(*arguments, repeat=repeat)
        for tracer, array in zip(self._results, outputs, strict=True):
            tracer.fill(array)
        self._results = []

    def _trace(self, body: Body, valid: bool) -> Guards:
        began, guards = time.perf_counter(), self.guards
        doubtful = not valid or (self._in_a_row > 1 and not self._agreements)
        self.steady = False  # should the trace fail
        if guards is None or (doubtful and worth_observing(self._in_a_row)):
            trace, guards = observed(lambda: _recorded(body), self._roots)
            if not guards.ran_foreign_code and guards.changed():  # the optimiser has made its state
                _, guards = observed(lambda: None, self._roots)
            guards.ignore_outputs()
            self._backstop, valid = Backstop(began, time.perf_counter() - began), True
        else:
            trace = _recorded(body)
        if self._varies:
            refuse_type_tests(guards)
            settle(guards.written)
        self.guards, self._outputs, self._unspent = guards, guards.outputs(), True
        # Old guards that hold only now prove nothing: a counter may have come round.
        self._changes_inputs = not valid or guards.changed() is not None
        self._adopt(trace)
        self._backstop.traced(began)
        return guards

    def _adopt(self, trace: tracing.Trace) -> None:
        earlier, computation = self._computation, Computation(trace.finish())
        agrees = computation == earlier
        self._agreements = self._agreements + 1 if agrees else 0
        trace.forget_garbage(self._kept)
        varies = any(any_symbolic(tracer.shape) for tracer in trace.escaped())
        self._results, self._unfilled = (trace.escaped(), {}) if varies else ([], trace.keep_escaped())
        self._kept = len(self._unfilled) + len(self._results)
        if self._kept or not (agrees and earlier and computation.shares_state_with(earlier)):
            self._graph, self._computation, self._program = (
                trace.finish(map(wrap, self._results)),
                computation,
                None,
            )
            self._symbols = Binding.present().symbols
        self._structures.add(computation.structure_hash())

    def _judge(self, guards: Guards) -> None:
        needed = _AGREEMENTS_IF_OPAQUE if guards.opaque else int(guards.ran_foreign_code)
        needed += guards.ran_foreign_code and sys.gettrace() is not None  # a debugger sees only the last
        changing = self._erratic or self._changes_inputs or guards.varies or bool(self._results)
        self.steady = self._agreements >= needed and not changing
        self._in_a_row = 0 if self.steady else self._in_a_row + 1
        change = None if self.steady or guards.varies else guards.changed()
        cause = (
            f"changes `{change}`"
            if change
            else guards.opaque or ("keeps a tensor" if self._results else "keeps changing")
        )
        if self.steady:
            self._structures.clear()
        elif len(self._structures) > _MOST_PROGRAMS:
            raise TraceError(
                f"{_SUBJECT} {cause}, and needs another program nearly every time. Keep what varies in "
                "tensors, and draw with schuss.rand, randn or randint."
            )
        elif self._in_a_row == _PATIENCE:
            warnings.warn(
                f"{_SUBJECT} is slow: it is traced again at every step, because it {cause}. Keep what varies "
                "in buffers, and draw with schuss.rand, randn or randint.",
                SlowCompileWarning,
                stacklevel=1,
            )


def _recorded(body: Body) -> tracing.Trace:
    with tracing.Trace() as trace:
        body(trace)
    if trace.unrepeatable:
        raise TraceError(f"{_SUBJECT} {trace.unrepeatable}, which a program cannot do again.")
    trace.grads.clear()
    return trace
