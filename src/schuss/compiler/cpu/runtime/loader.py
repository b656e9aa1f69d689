"""Finds a graph's native code: in this process, or else on disk, or else by compiling it."""

import ctypes
import marshal
from collections.abc import Callable
from copy import copy
from functools import partial

from schuss.compiler import cache
from schuss.compiler.cpu.executable import CpuExecutable
from schuss.compiler.cpu.runtime.thread_pool import shared_pool
from schuss.compiler.cpu.runtime.thread_tuner import ThreadTuner
from schuss.compiler.cpu.runtime.workspace import new_arena
from schuss.compiler.cpu.target import Target, host
from schuss.compiler.llvm.jit import Library
from schuss.compiler.unit import CompileUnit
from schuss.ir.lru import LruCache
from schuss.ir.primitives import Array

_loaded: LruCache[object, "LoadedCode"] = LruCache(256)
# Those of the programs that were dropped last. Touching fresh memory can take longer than a short run.
_spare_arenas: LruCache[int, tuple["LoadedCode", Array]] = LruCache(3)


class LoadedCode:
    """An executable, loaded. Any number of programs may run it, each in an arena."""

    def __init__(self, executable: CpuExecutable, target: Target) -> None:
        self.executable, self.moved = executable, [slot for slot, _, _ in executable.moves]
        self._library = Library(host(), *marshal.loads(executable.code))
        self._entry = self._library.address("run")
        self._run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(self._entry)
        threads = executable.threads
        self._tuner = ThreadTuner(threads, target.costs, executable.cycles) if threads > 1 else None

    def run(self, table: int, repeats: int, failed: ctypes.c_int64) -> None:
        def run_steps(count: int, team: int) -> bool:
            self._run(table, count, pool.team_of(team) if team > 1 else 0)
            return not failed.value

        # While another Python thread has the workers, the cores are taken anyway.
        if self._tuner is None or (pool := shared_pool()).in_use.locked():
            self._run(table, repeats, 0)
        else:
            with pool.in_use:
                self._tuner.run(repeats, run_steps)

    def one_step(self, table: int, failed: ctypes.c_int64) -> Callable[[], None]:
        """`run` for one repeat. On one thread it is a bare native call, with `from_param` done once."""
        if self._tuner is not None:
            return partial(self.run, table, 1, failed)
        return partial(ctypes.CFUNCTYPE(None)(self._entry), *map(ctypes.c_int64.from_param, (table, 1, 0)))

    def take_arena(self) -> Array:
        if spare := _spare_arenas.pop(self._entry, None):
            return spare[1]
        return new_arena(self.executable)

    def give_back(self, arena: Array) -> None:
        _spare_arenas.put(self._entry, (self, arena))


def load(unit: CompileUnit, target: Target, threads: int) -> LoadedCode:
    """The unit's code. Also moves the graph's state into the layouts that the code has chosen for it."""

    def compile() -> CpuExecutable:
        from schuss.compiler.cpu.pipeline import compile_unit

        return compile_unit(unit, target, threads)

    key = target, threads, unit.layouts(), unit.structure
    code = _loaded.fetch(key, lambda: LoadedCode(cache.fetch(key, CpuExecutable, compile), target))
    if moves := code.executable.moves:
        for slot, strides, size in moves:
            unit.storages[slot].move(strides, size)
        # The same code serves that state where it now is.
        code = copy(code)
        code.executable = code.executable._replace(moves=[])
        _loaded.put((target, threads, unit.layouts(), unit.structure), code)
    return code
