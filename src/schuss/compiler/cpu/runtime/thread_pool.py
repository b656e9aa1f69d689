"""The worker threads, and the barrier at which a program's threads meet.

Workers live entirely in native code, so starting a program is one call that Ctrl-C cannot cut in two. They
are started, put to sleep and woken through Python's own portable C functions, which need no interpreter lock.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache

import numpy as np

from schuss.compiler.cpu.target import Target, host
from schuss.compiler.llvm.builder import I32, I64, POINTER, IRFunction, IRModule, Value
from schuss.compiler.llvm.jit import ATTRIBUTES, Library, machine_code
from schuss.compiler.settings import MOST_THREADS
from schuss.ir import locks
from schuss.ir.storage import CACHE_LINE, aligned_zeros

# The pool's memory is lines of eight words. The first holds the job and the system's functions, and each
# further one belongs to a thread.
_ENTRY, _TABLE, _REPEATS, _FIRST_ROUND, _YIELD, _SLEEP, _WAKE = range(7)
_STATE, _LOCK, _NUMBER, _POOL, _ROUND = range(5)
_IDLE, _BUSY, _ASLEEP = range(3)


def _word(line: Value, number: int) -> Value:
    return line.offset(8 * number)


def _line(pool: Value, number: Value) -> Value:
    return pool.offset((number + 1) * CACHE_LINE)


def _acquire(word: Value) -> Value:
    return word.function.emit(I64, f"load atomic i64, {word} acquire, align 8")


def _release(word: Value, content: Value) -> None:
    word.function.write(f"store atomic {content}, {word} release, align 8")


def _call(pointer: Value, *arguments: Value) -> None:
    pointer.function.call(pointer.load(POINTER), *arguments)


def _wait(pool: Value, done: Callable[[], Value], target: Target, most_yields: int = -1) -> None:
    """Spin until `done`, but give the core away now and then: whoever we wait for may need it."""
    function = pool.function
    end = function.fresh("waited")
    with function.loop(most_yields):
        with function.loop(target.costs.spins_before_yield):
            spin = function.fresh("spin")
            function.branch(done(), end, spin)
            function.start(spin)
            if target.x86:
                function.effect("x86.sse2.pause")
            else:
                function.effect("aarch64.hint", function.constant(I32, 1))
        _call(_word(pool, _YIELD))
    function.jump(end)
    function.start(end)


def emit_barrier(module: IRModule, threads: int, target: Target) -> str:
    """A dissemination barrier. In each round a thread waits for one twice as far away, who has by then heard
    from as many others. A line has one writer and a few readers, where one counter would have them all.
    """
    function = IRFunction(module, [POINTER, I64])
    pool, thread = function.parameters
    own = _word(_line(pool, thread), _ROUND)
    with function.loop((threads - 1).bit_length()) as loop:
        round = own.load(I64) + 1
        _release(own, round)
        other = _word(_line(pool, (thread + (thread.like(1) << loop.index)) % threads), _ROUND)
        _wait(pool, lambda: _acquire(other) >= round, target)
    return module.define(function, attributes="noinline")


def _run_job(pool: Value, thread: Value) -> None:
    table, repeats = _word(pool, _TABLE).load(POINTER), _word(pool, _REPEATS).load(I64)
    _call(_word(pool, _ENTRY), table, repeats, thread, pool)


def emit_pool(target: Target) -> IRModule:
    module = IRModule()

    serve = IRFunction(module, [POINTER])
    (line,) = serve.parameters
    pool, state = _word(line, _POOL).load(POINTER), _word(line, _STATE)
    with serve.loop(-1):
        _wait(pool, lambda: _acquire(state).equals(_BUSY), target, target.costs.yields_before_sleep)
        swap = serve.emit(I64, f"cmpxchg {state}, i64 {_IDLE}, i64 {_ASLEEP} acq_rel acquire")
        with serve.when(serve.emit(I64, f"extractvalue {{i64, i1}} {swap.name}, 0").equals(_IDLE)):
            _call(_word(pool, _SLEEP), _word(line, _LOCK).load(POINTER), serve.constant(I32, 1))
        _release(_word(line, _ROUND), _word(pool, _FIRST_ROUND).load(I64))  # it may have sat out some jobs
        _run_job(pool, _word(line, _NUMBER).load(I64))
        _release(state, serve.constant(I64, _IDLE))
    module.define(serve, "serve")

    launch = IRFunction(module, [POINTER, I64, I64, I64, I64])
    pool, workers, *job = launch.parameters
    round = _word(_line(pool, workers.like(0)), _ROUND).load(I64)
    for number, word in zip((_ENTRY, _TABLE, _REPEATS, _FIRST_ROUND), (*job, round), strict=True):
        _word(pool, number).store(word)
    with launch.loop(workers) as loop:
        line = _line(pool, loop.index + 1)
        earlier = launch.emit(I64, f"atomicrmw xchg {_word(line, _STATE)}, i64 {_BUSY} acq_rel")
        with launch.when(earlier.equals(_ASLEEP)):
            _call(_word(pool, _WAKE), _word(line, _LOCK).load(POINTER))
    _run_job(pool, workers.like(0))
    with launch.loop(workers) as loop:
        state = _word(_line(pool, loop.index + 1), _STATE)
        _wait(pool, lambda: ~_acquire(state).equals(_BUSY), target)
    module.define(launch, "launch")
    return module


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _python(name: str, result: type, *parameters: type) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


class ThreadPool:
    def __init__(self) -> None:
        with locks.compiling:
            library = Library(host(), machine_code(emit_pool(host()).text(ATTRIBUTES), host()))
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
        self._lines[0, [_YIELD, _SLEEP, _WAKE]] = [_address(function) for function in functions]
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
        self._lines[number + 1, [_STATE, _LOCK, _NUMBER, _POOL]] = _IDLE, lock, number, self._start
        start = _python("PyThread_start_new_thread", ctypes.c_long, pointer, pointer)
        if start(self._serve, self._start + (number + 1) * CACHE_LINE) == -1:
            raise RuntimeError("The system starts no more threads. Ask for fewer with `set_num_threads`.")
        self._workers = number


shared_pool = cache(ThreadPool)

if sys.platform != "win32":
    os.register_at_fork(after_in_child=shared_pool.cache_clear)  # the workers stay behind in the parent
