"""A program's code, compiled again so that it reads the GPU's clock after each launch."""

from collections.abc import Iterator

import numpy as np

from schuss.compiler.cache import collector_paused
from schuss.compiler.cuda.executable import LAP_WORDS, LAPS, Lap
from schuss.compiler.cuda.pipeline import compile_unit
from schuss.compiler.cuda.runtime.driver import Driver
from schuss.compiler.cuda.runtime.loader import LoadedCode
from schuss.compiler.cuda.schedule.launch_groups import Launch
from schuss.compiler.loopir.work import work_of
from schuss.compiler.unit import CompileUnit
from schuss.ir.arrays import cupy, to_host
from schuss.ir.lru import LruCache
from schuss.ir.profiling import Work

_timed: LruCache[object, "TimedCode"] = LruCache(32)


class TimedCode(LoadedCode):
    def __init__(self, unit: CompileUnit, device: Driver) -> None:
        launches: list[Launch] = []
        with collector_paused():
            executable = compile_unit(unit, device.gpu, timed=launches)
        super().__init__(executable, device)
        self._laps = cupy().zeros((Lap.FIRST_LAUNCH + len(launches), LAP_WORDS), np.int64)
        self.addresses[LAPS] = self._laps.data.ptr
        work = work_of([kernel for launch in launches for kernel in launch.kernels], unit.graph.inputs)
        self._shares = [[(work[k], share) for k, share in launch.shares.items()] for launch in launches]

    def meter(self) -> Iterator[tuple[Work, int, float]]:
        laps = to_host(self._laps).tolist()
        self._laps.fill(0)
        idle = laps[Lap.EMPTY][0] / max(laps[Lap.EMPTY][1], 1)
        for (nanoseconds, count, runs), shares in zip(laps[Lap.FIRST_LAUNCH :], self._shares, strict=True):
            seconds = max(nanoseconds - idle * count, runs) * 1e-9  # noise must not hide a launch
            yield from ((work, runs, seconds * share) for work, share in shares)


def timed(unit: CompileUnit, device: Driver) -> TimedCode:
    """The same launches as in the plain code, so the same bits. The caller holds `locks.compiling`."""
    key = device.gpu, unit.structure, *(node.origin for node in unit.graph.live())
    return _timed.fetch(key, lambda: TimedCode(unit, device))
