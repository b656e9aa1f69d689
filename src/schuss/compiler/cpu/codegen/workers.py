"""Emits the thread pool: the workers' loop, and the call by which a program forks a task and joins it.

A task is a function to call once for each partition. Thread t of a team of n runs the partitions t, t + n and
so on, so that it finds their data in its cache. Once idle, it steals any that nobody has begun. A join waits
for partitions, not for threads, so a worker that is asleep, slow or without a core holds nothing up.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from schuss.compiler.cpu.target import Target
from schuss.compiler.llvm.builder import BOOL, I32, I64, POINTER, IRFunction, IRModule, Value

# The pool's memory is records of three blocks, so that words with different writers share no pair of cache
# lines. A word is named by its place in a record.
_BLOCK = 16
RECORD_WORDS = 3 * _BLOCK
# The first record is the pool's own. A job is the serial number of a fork, above its number of partitions.
_JOB, _TASK, _TABLE, _STEP, TEAM = range(5)
FORK_JOIN, YIELD, SLEEP, WAKE = range(_BLOCK, _BLOCK + 4)
_PARTITION_BITS = 13
# Record n + 1 has worker n's words, and the last jobs for which partition n was claimed and done.
NUMBER, POOL, LOCK, _ASLEEP = range(4)
_CLAIMED, _DONE = _BLOCK, 2 * _BLOCK


@contextmanager
def denormals_flushed(function: IRFunction, target: Target) -> Iterator[None]:
    """Flushes them to zero: they can be a hundred times slower, and optimisers' averages decay into them."""
    if target.x86:
        control = function.stack(4)
        function.effect("x86.sse.stmxcsr", control)
        saved = control.load(I32)
        control.store(saved | 0x8040)
        function.effect("x86.sse.ldmxcsr", control)
        yield
        control.store(saved)
        function.effect("x86.sse.ldmxcsr", control)
    else:
        saved = function.intrinsic("aarch64.get.fpcr", I64)
        function.effect("aarch64.set.fpcr", saved | 1 << 24)
        yield
        function.effect("aarch64.set.fpcr", saved)


def emit_parallel_for(module: IRModule) -> str:
    """A program's way to run a task: on the pool, or without one by taking the partitions in turn.

    It takes the pool, the task, a table, a step and the number of partitions. The task takes the table, the
    step, and the numbers of a partition and of the thread. Partition 0 stays with the caller, thread 0.
    """
    function = IRFunction(module, [POINTER, POINTER, POINTER, I64, I64])
    pool, task, table, step, partitions = function.parameters
    alone = pool.equals(Value(function, POINTER, "null"))
    with function.when(alone), function.loop(partitions) as partition:
        function.call(task, table, step, partition.index, step.like(0))
    with function.when(~alone):
        _call(_word(pool, FORK_JOIN), *function.parameters)
    return module.define(function, attributes="noinline")


def emit_pool(target: Target) -> IRModule:
    module = IRModule()
    module.define(_emit_serve(module, target), "serve")
    module.define(_emit_fork_join(module, target), "fork_join")
    return module


def _emit_serve(module: IRModule, target: Target) -> IRFunction:
    function, costs = IRFunction(module, [POINTER]), target.costs
    (record,) = function.parameters
    pool, thread = _word(record, POOL).load(POINTER), _word(record, NUMBER).load(I64)
    with denormals_flushed(function, target), function.loop(-1, [thread.like(0)]) as forever:
        (last,) = forever.carried

        def has_moved_on(job: Value) -> Value:
            return ~_acquire(_word(pool, _JOB)).equals(job)

        def is_wanted() -> Value:
            return has_moved_on(last) & (thread < _acquire(_word(pool, TEAM)))

        with function.when(~_wait(pool, is_wanted, target, costs.yields_before_sleep)):
            _release(_word(record, _ASLEEP), thread.like(1))
            function.write("fence seq_cst")  # so either a fork sees this word, or the worker sees its job
            with function.when(is_wanted()):
                _wake(pool, record)
            _call(_word(pool, SLEEP), _word(record, LOCK).load(POINTER), function.constant(I32, 1))
        job = _acquire(_word(pool, _JOB))
        team = _acquire(_word(pool, TEAM))  # if it is a later job's, this one has nothing left to claim
        with function.when(thread < team):
            _work(pool, job, thread, team, lambda: has_moved_on(job), target)
        forever.carried = [job]
    return function


def _emit_fork_join(module: IRModule, target: Target) -> IRFunction:
    function = IRFunction(module, [POINTER, POINTER, POINTER, I64, I64])
    pool, task, table, step, partitions = function.parameters
    team, leader = _word(pool, TEAM).load(I64), step.like(0)
    job = (_word(pool, _JOB).load(I64) >> _PARTITION_BITS) + 1 << _PARTITION_BITS | partitions
    for name, value in (_TASK, task), (_TABLE, table), (_STEP, step):
        _word(pool, name).store(value)
    _release(_word(pool, _JOB), job)
    function.write("fence seq_cst")
    with _counting(leader.like(1), (team < partitions).select(team, partitions)) as worker:
        _wake(pool, _record(pool, worker))

    def are_all_done() -> Value:
        """It does not branch on any one, so that their cache misses overlap."""
        with function.loop(partitions - 1, [function.constant(BOOL, 1)]) as loop:
            loop.carried[0] &= _acquire(_word(_record(pool, loop.index + 1), _DONE)).equals(job)
        return loop.carried[0]

    function.call(task, table, step, leader, leader)
    _work(pool, job, leader, team, are_all_done, target)
    _wait(pool, are_all_done, target)
    return function


def _wake(pool: Value, record: Value) -> None:
    """Releases a worker's lock, once for each time that it has gone to sleep."""
    function, asleep = pool.function, _word(record, _ASLEEP)
    with function.when(_acquire(asleep).equals(1)):
        earlier = function.emit(I64, f"atomicrmw xchg {asleep}, i64 0 acq_rel")
        with function.when(earlier.equals(1)):
            _call(_word(pool, WAKE), _word(record, LOCK).load(POINTER))


def _work(
    pool: Value, job: Value, thread: Value, team: Value, is_over: Callable[[], Value], target: Target
) -> None:
    """Runs the thread's own partitions. It gives the others' owners a moment, and then steals."""
    function, partitions = pool.function, job & (1 << _PARTITION_BITS) - 1
    with _counting(thread, partitions, team) as partition:
        _run_unless_claimed(pool, job, partition, thread)
    with (
        function.when(~_spin(function, is_over, target.costs.spins_before_steal, target)),
        _counting(thread.like(0), partitions) as turn,
    ):
        _run_unless_claimed(pool, job, partitions - 1 - (turn + thread) % partitions, thread)


def _run_unless_claimed(pool: Value, job: Value, partition: Value, thread: Value) -> None:
    """A job lasts until its partitions are done, so whoever claims one may read the job's other words."""
    function, record = pool.function, _record(pool, partition)
    claimed = _word(record, _CLAIMED)
    earlier = _acquire(claimed)
    with function.when((earlier < job) & (partition > 0)):
        swap = function.emit(I64, f"cmpxchg {claimed}, {earlier}, {job} acq_rel acquire")
        with function.when(function.emit(BOOL, f"extractvalue {{i64, i1}} {swap.name}, 1")):
            table, step = _word(pool, _TABLE).load(POINTER), _word(pool, _STEP).load(I64)
            _call(_word(pool, _TASK), table, step, partition, thread)
            _release(_word(record, _DONE), job)


def _wait(pool: Value, is_over: Callable[[], Value], target: Target, most_yields: int = -1) -> Value:
    """Spins, but gives the core away now and then: whoever it waits for may need it. False if it gives up."""
    function = pool.function
    with function.loop(most_yields) as loop:
        over = _spin(function, is_over, target.costs.spins_before_yield, target)
        with function.when(~over):
            _call(_word(pool, YIELD))
        loop.done = over | loop.index.equals(most_yields - 1)
    return over


def _spin(function: IRFunction, is_over: Callable[[], Value], most: int, target: Target) -> Value:
    with function.loop(most) as loop:
        over = is_over()
        with function.when(~over):
            if target.x86:
                function.effect("x86.sse2.pause")
            else:  # Arm's own hint for this takes no time
                function.effect("aarch64.isb", function.constant(I32, 15))
        loop.done = over | loop.index.equals(most - 1)
    return over


@contextmanager
def _counting(start: Value, stop: Value, step: Value | int = 1) -> Iterator[Value]:
    with start.function.when(start < stop), start.function.loop(-1, [start]) as loop:
        yield loop.carried[0]
        loop.carried[0] += step
        loop.done = loop.carried[0] >= stop


def _record(pool: Value, number: Value) -> Value:
    return pool.offset((number + 1) * (8 * RECORD_WORDS))


def _word(record: Value, name: int) -> Value:
    return record.offset(8 * name)


def _acquire(word: Value) -> Value:
    return word.function.emit(I64, f"load atomic i64, {word} acquire, align 8")


def _release(word: Value, content: Value) -> None:
    word.function.write(f"store atomic {content}, {word} release, align 8")


def _call(pointer: Value, *arguments: Value) -> None:
    pointer.function.call(pointer.load(POINTER), *arguments)
