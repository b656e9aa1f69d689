"""Tensor code that runs again and again, traced as often as it takes to do what eager code would."""

import time
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from schuss.compiler import Program
from schuss.core import SlowCompileWarning, tracing
from schuss.core.jit.guards import Guards, observed, worth_observing
from schuss.core.jit.guards.backstop import Backstop, Computation, warn_of_stale_trace
from schuss.core.memory.buffers import TraceError
from schuss.ir.graph import Graph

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

    def may_have_changed(self) -> None:
        self.token = object()

    def has_changed(self) -> bool:
        return not all(each.is_valid() for each in self.traced)


class Traced:
    """Each trace stands for one run of the code, until the code is *steady*: one program then does the rest.

    It is steady once a trace changes no Python state that it reads, and agrees with the trace before. So a
    first call initialises once, and a counter or NumPy's random numbers move on at every step. It holds no
    data, so that an optimiser can keep it for the next `fit`.
    """

    def __init__(self, roots: Mapping[str, Any], compile: Callable[[Graph], Program]) -> None:
        self._roots, self._compile = roots, compile
        self.steady = False
        self.has_effects = False  # whether the latest trace changed Python state
        self._guards: Guards | None = None
        self._computation: Computation | None = None
        self._program: Program | None = None
        self._token: object = None
        self._unspent = False  # whether the latest trace has yet to run
        self._trusted = True  # until the backstop finds a change that the guards have missed
        self._agreements = self._in_a_row = 0
        self._kept = 0  # traced values that the code has put away, as in an attribute
        self._structures: set[int] = set()  # of the traces in a row

    def is_valid(self) -> bool:
        return self._guards is not None and self._guards.changed() is None

    def prepare(self, body: Body, code: UserCode) -> None:
        """Make sure that the latest trace stands for the next run."""
        current = code.token is self._token
        if not current:
            self._token = code.token
            code.traced.add(self)
        if current and self._unspent and (self.has_effects or self.is_valid()):
            return
        only_own_code = self._guards is not None and not self._guards.ran_foreign_code
        if not (self.steady and self.is_valid() and (current or only_own_code)):
            self._trace(body)
        elif self._backstop.is_due():
            self._trace(body)
            if not self._agreements:
                self._trusted = False
                warn_of_stale_trace(_SUBJECT, stacklevel=1)

    def program(self) -> Program:
        """That of the latest trace."""
        if self._program is None:
            self._program = self._compile(self._graph)
        return self._program

    def spend(self, body: Body, code: UserCode) -> Program:
        """The program for the next run, and for any number of runs if the code is `steady`."""
        self.prepare(body, code)
        self._unspent = False
        return self.program()

    def _trace(self, body: Body) -> None:
        began, guards = time.perf_counter(), self._guards
        doubtful = not self.is_valid() or (self._in_a_row > 1 and not self._agreements)
        self.steady = False  # should the trace fail
        if guards is None or (doubtful and worth_observing(self._in_a_row)):
            trace, guards = observed(lambda: _recorded(body), self._roots)
            self._backstop = Backstop(began, time.perf_counter() - began)
        else:
            trace = _recorded(body)
        if not guards.ran_foreign_code and guards.changed():  # the optimiser has made its state
            _, guards = observed(lambda: None, self._roots)
        self.has_effects = guards.changed() is not None
        if self.has_effects:
            guards.accept_outputs()
        self._guards, self._unspent = guards, True
        self._adopt(trace)
        self._judge(guards)
        self._backstop.traced(began)

    def _adopt(self, trace: tracing.Trace) -> None:
        earlier, computation = self._computation, Computation(trace.finish())
        agrees = computation == earlier
        self._agreements = self._agreements + 1 if agrees else 0
        trace.forget_garbage(self._kept)
        self._kept = trace.keep_escaped()
        if self._kept or not (agrees and earlier and computation.shares_state_with(earlier)):
            self._graph, self._computation, self._program = trace.finish(), computation, None
        self._structures.add(computation.structure_hash())

    def _judge(self, guards: Guards) -> None:
        cause = guards.opaque if guards.varies else (change := guards.changed()) and f"changes `{change}`"
        needed = _AGREEMENTS_IF_OPAQUE if guards.opaque else int(guards.ran_foreign_code)
        self.steady = self._trusted and not cause and self._agreements >= needed
        self._in_a_row = 0 if self.steady else self._in_a_row + 1
        cause = cause or guards.opaque or "computes something else each time"
        if self.steady:
            self._structures.clear()
        elif len(self._structures) > _MOST_PROGRAMS:
            raise TraceError(
                f"{_SUBJECT} {cause}, and needs another program nearly every time. Keep what varies in "
                "tensors, and draw with schuss.rand, randn or randint."
            )
        elif self._in_a_row == _PATIENCE and self._trusted:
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
