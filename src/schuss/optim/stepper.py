"""An optimiser's step in an eager loop: on NumPy at first, and as one program once it is hot."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from schuss import core
from schuss.core import Tensor, TraceError, tracing
from schuss.core.jit.warmup import Tally, on_numpy, spent

_MOST_TRACES = 8  # More mean that other weights have gradients at each step, or that settings keep changing.
_PASSES, _PRIMITIVES = 4, 8  # for each weight, as a tally counts them


class Stepper:
    def __init__(self, may_compile: bool) -> None:
        self._may_compile, self._tally = may_compile, Tally()
        self._compiled: Any = None

    @property
    def traces(self) -> int:
        return 0 if self._compiled is None else int(self._compiled.traces)

    def run(self, step: Callable[[], None], weights: Sequence[Tensor], fused: bool) -> None:
        kinds = {type(weight._grad) for weight in weights} - {Tensor, type(None)}  # sparse, say
        if fused and not kinds:
            self._run_compiled(step)
            return
        if self._may_compile and not kinds and self._tally.is_hot():
            try:
                self._run_compiled(step)
            except TraceError:  # before anything has changed: the weights overlap, say
                self._may_compile = False
            else:
                self._may_compile = self.traces < _MOST_TRACES
                return
        with on_numpy() if self._may_compile else nullcontext():  # or its parts would compile before it
            step()
        sizes = [weight.numel() for weight in weights if weight._grad is not None and not weight.is_cuda]
        self._tally.add(spent(_PASSES * sum(sizes), _PRIMITIVES * len(sizes)))

    def _run_compiled(self, step: Callable[[], None]) -> None:
        if self._compiled is None:
            self._compiled = core.compile(partial(_in_place, step))
        self._compiled()


def _in_place(step: Callable[[], None]) -> None:
    trace: Any = tracing.active()
    if trace is not None:
        trace.keeps_layouts = True
    step()
