"""A program's code, compiled again so that it times each kernel."""

import ctypes
import time
from collections.abc import Iterator
from functools import cache

from schuss.compiler.cache import collector_paused
from schuss.compiler.cpu.codegen.stopwatch import Stopwatch, emit_clock
from schuss.compiler.cpu.pipeline import compile_unit
from schuss.compiler.cpu.runtime.loader import LoadedCode
from schuss.compiler.cpu.target import Target, host
from schuss.compiler.llvm import jit
from schuss.compiler.loopir.kernel import Kernel
from schuss.compiler.loopir.work import work_of
from schuss.compiler.unit import CompileUnit
from schuss.ir.lru import LruCache
from schuss.ir.profiling import Work

_WAITING = Work((), "waiting for other threads")

_timed: LruCache[object, "TimedCode"] = LruCache(32)


class _Clock:
    """Finds the counter's rate, which processors do not tell."""

    def __init__(self) -> None:
        self._library = jit.Library(host(), jit.machine_code(emit_clock().text(jit.ATTRIBUTES), host()))
        self._read = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library.address("read"))
        self._start = self._now()

    def seconds_per_tick(self) -> float:
        seconds, ticks = self._now()
        return (seconds - self._start[0]) / (ticks - self._start[1])

    def _now(self) -> tuple[float, int]:
        self._read(ctypes.byref(ticks := ctypes.c_int64()))
        return time.perf_counter(), ticks.value


_clock = cache(_Clock)


class TimedCode(LoadedCode):
    def __init__(self, unit: CompileUnit, target: Target, threads: int) -> None:
        self._clock, self._watch = _clock(), Stopwatch()
        with collector_paused():
            super().__init__(compile_unit(unit, target, threads, stopwatch=self._watch), target)
        kernels = [key for key, _ in self._watch.taken() if isinstance(key, Kernel)]
        self._work = work_of(kernels, unit.graph.inputs)

    def meter(self) -> Iterator[tuple[Work, int, float]]:
        sums, tick = dict(self._watch.taken()), self._clock.seconds_per_tick()
        for kernel, work in reversed(self._work.items()):
            yield work, sums["runs", kernel], sums[kernel] * tick
        yield _WAITING, 0, sums.get("barrier", 0) * tick


def timed(code: LoadedCode, unit: CompileUnit, target: Target, threads: int) -> TimedCode:
    """The same kernels as in `code`, so the same bits. The caller holds `locks.compiling`."""
    key = code.executable.code, *(node.origin for node in unit.graph.live())
    return _timed.fetch(key, lambda: TimedCode(unit.before_moving(code.moved), target, threads))
