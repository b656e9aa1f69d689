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
from schuss.compiler.cpu.codegen import workers
from schuss.compiler.cpu.runtime.settings import MOST_THREADS
from schuss.compiler.cpu.target import host
from schuss.compiler.llvm.jit import ATTRIBUTES, Library, machine_code
from schuss.ir import locks
from schuss.ir.storage import aligned_zeros


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _python(name: str, result: type, *parameters: type) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


class _Code(NamedTuple):
    code: bytes


def _compile() -> _Code:
    return _Code(machine_code(workers.emit_pool(host()).text(ATTRIBUTES), host()))


class ThreadPool:
    def __init__(self) -> None:
        with locks.compiling:
            library = Library(host(), fetch(("pool", host()), _Code, _compile).code)
        record_bytes = 8 * workers.RECORD_WORDS
        memory = aligned_zeros((MOST_THREADS + 2) * record_bytes)
        memory = memory[-memory.ctypes.data % record_bytes :][: (MOST_THREADS + 1) * record_bytes]
        for needed in (library, memory):  # workers outlive the interpreter's last clean-up
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(needed))
        self._serve = library.address("serve")
        self._records, self._start = memory.view(np.int64).reshape(MOST_THREADS + 1, -1), memory.ctypes.data
        if sys.platform == "win32":
            give_way = ctypes.CDLL("kernel32").SwitchToThread
        else:
            give_way = ctypes.CDLL(None).sched_yield
        functions = (give_way, ctypes.pythonapi.PyThread_acquire_lock, ctypes.pythonapi.PyThread_release_lock)
        self._records[0, [workers.YIELD, workers.SLEEP, workers.WAKE]] = list(map(_address, functions))
        self._records[0, workers.FORK_JOIN] = library.address("fork_join")
        self._workers = self._team = 0
        self.in_use = locks.lock()

    def team_of(self, threads: int) -> int:
        """The pool's address, for a program. The caller holds `in_use`, and is itself the first thread."""
        if threads != self._team:
            while self._workers < threads - 1:
                self._workers += 1  # first, so that Ctrl-C cannot leave two with one number
                self._spawn_worker(self._workers)
            self._team = self._records[0, workers.TEAM] = threads
        return self._start

    def _spawn_worker(self, number: int) -> None:
        """If the system starts no more threads, the others steal this one's partitions."""
        pointer = ctypes.c_void_p
        lock = _python("PyThread_allocate_lock", pointer)()
        _python("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)(lock, 1)
        record = self._records[number + 1]
        record[[workers.LOCK, workers.NUMBER, workers.POOL]] = lock, number, self._start
        _python("PyThread_start_new_thread", ctypes.c_long, pointer, pointer)(self._serve, record.ctypes.data)


shared_pool = cache(ThreadPool)

if sys.platform != "win32":
    os.register_at_fork(after_in_child=shared_pool.cache_clear)  # the workers stay behind in the parent
