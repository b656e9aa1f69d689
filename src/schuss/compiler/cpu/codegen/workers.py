"""Emits the worker threads' loop, the call that starts them on a job, and the barrier at which they meet."""

from collections.abc import Callable

from schuss.compiler.cpu.target import Target
from schuss.compiler.llvm.builder import I32, I64, POINTER, IRFunction, IRModule, Value
from schuss.ir.storage import CACHE_LINE

# The pool's memory is lines of eight words. The first holds the job and the system's functions, and each
# further one belongs to a thread.
_ENTRY, _TABLE, _REPEATS, _FIRST_ROUND, YIELD, SLEEP, WAKE = range(7)
STATE, LOCK, NUMBER, POOL, _ROUND = range(5)
IDLE, _BUSY, _ASLEEP = range(3)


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
        _call(_word(pool, YIELD))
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
    pool, state = _word(line, POOL).load(POINTER), _word(line, STATE)
    with serve.loop(-1):
        _wait(pool, lambda: _acquire(state).equals(_BUSY), target, target.costs.yields_before_sleep)
        swap = serve.emit(I64, f"cmpxchg {state}, i64 {IDLE}, i64 {_ASLEEP} acq_rel acquire")
        with serve.when(serve.emit(I64, f"extractvalue {{i64, i1}} {swap.name}, 0").equals(IDLE)):
            _call(_word(pool, SLEEP), _word(line, LOCK).load(POINTER), serve.constant(I32, 1))
        _release(_word(line, _ROUND), _word(pool, _FIRST_ROUND).load(I64))  # it may have sat out some jobs
        _run_job(pool, _word(line, NUMBER).load(I64))
        _release(state, serve.constant(I64, IDLE))
    module.define(serve, "serve")

    launch = IRFunction(module, [POINTER, I64, I64, I64, I64])
    pool, workers, *job = launch.parameters
    round = _word(_line(pool, workers.like(0)), _ROUND).load(I64)
    for number, word in zip((_ENTRY, _TABLE, _REPEATS, _FIRST_ROUND), (*job, round), strict=True):
        _word(pool, number).store(word)
    with launch.loop(workers) as loop:
        line = _line(pool, loop.index + 1)
        earlier = launch.emit(I64, f"atomicrmw xchg {_word(line, STATE)}, i64 {_BUSY} acq_rel")
        with launch.when(earlier.equals(_ASLEEP)):
            _call(_word(pool, WAKE), _word(line, LOCK).load(POINTER))
    _run_job(pool, workers.like(0))
    with launch.loop(workers) as loop:
        state = _word(_line(pool, loop.index + 1), STATE)
        _wait(pool, lambda: ~_acquire(state).equals(_BUSY), target)
    module.define(launch, "launch")
    return module
