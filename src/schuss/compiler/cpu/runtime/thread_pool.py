"""The worker threads.

Workers live entirely in native code, so starting a program is one call that Ctrl-C cannot cut in two. They
are started, put to sleep and woken through Python's own portable C functions, which need no interpreter lock.
`test_pythons_c_functions_start_workers_and_wake_them` fails if those change.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from schuss.compiler.cache import fetch
from schuss.compiler.cpu.codegen.workers import IDLE, LOCK, NUMBER, POOL, SLEEP, STATE, WAKE, YIELD, emit_pool
from schuss.compiler.cpu.runtime.settings import MOST_THREADS
from schuss.compiler.cpu.target import host
from schuss.compiler.llvm.jit import ATTRIBUTES, Library, machine_code
from schuss.ir import locks
from schuss.ir.storage import CACHE_LINE, aligned_zeros


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _python(name: str, result: type, *parameters: type) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


class _Code(NamedTuple):
    code: bytes


def _compile() -> _Code:
    return _Code(machine_code(emit_pool(host()).text(ATTRIBUTES), host()))


class ThreadPool:
    def __init__(self) -> None:
        with locks.compiling:
            library = Library(host(), fetch(("pool", host()), _Code, _compile).code)
        memory = aligned_zeros((MOST_THREADS + 1) * CACHE_LINE)
        for needed in (library, memory):  # workers outlive the interpreter's last clean-up
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(needed))
        self._serve = library.address("serve")
        self._launch = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(library.address("launch"))
        self._lines, self._start = memory.view(np.int64).reshape(-1, CACHE_LINE // 8), memory.ctypes.data
        if sys.platform == "win32":
            give_way = ctypes.CDLL("kernel32").SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        functions = (give_way, ctypes.pythonapi.PyThread_acquire_lock, ctypes.pythonapi.PyThread_release_lock)
        self._lines[0, [YIELD, SLEEP, WAKE]] = [_address(function) for function in functions]
        self._workers = 0
        self.in_use = locks.lock()

    def run(self, entry: int, table: int, repeats: int, threads: int) -> None:
        """The caller holds `in_use`, and is itself the first of the threads."""
        while self._workers < threads - 1:
            self._spawn_worker()
        self._launch(self._start, threads - 1, entry, table, repeats)

    def _spawn_worker(self) -> None:
        number, pointer = self._workers + 1, ctypes.c_void_p
        lock = _python("PyThread_allocate_lock", pointer)()
        _python("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)(lock, 1)
        self._lines[number + 1, [STATE, LOCK, NUMBER, POOL]] = IDLE, lock, number, self._start
        start = _python("PyThread_start_new_thread", ctypes.c_long, pointer, pointer)
        if start(self._serve, self._start + (number + 1) * CACHE_LINE) == -1:
            raise RuntimeError("The system starts no more threads. Ask for fewer with `set_num_threads`.")
        self._workers = number


shared_pool = cache(ThreadPool)

if sys.platform != "win32":
    os.register_at_fork(after_in_child=shared_pool.cache_clear)  # the workers stay behind in the parent
