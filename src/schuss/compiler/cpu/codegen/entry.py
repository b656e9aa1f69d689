"""Emits the function that Python calls. It repeats the supersteps, and forks each as a task."""

from collections.abc import Hashable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from schuss.compiler.cpu.codegen.allreduce import emit_all_reduce
from schuss.compiler.cpu.codegen.effort import choose_efforts
from schuss.compiler.cpu.codegen.loops import emit_kernel
from schuss.compiler.cpu.codegen.parallel_compile import address_of, call_indirect
from schuss.compiler.cpu.codegen.prefetch_queue import emit_queue
from schuss.compiler.cpu.codegen.stopwatch import Stopwatch
from schuss.compiler.cpu.codegen.workers import denormals_flushed, emit_parallel_for
from schuss.compiler.cpu.schedule.barriers import Superstep
from schuss.compiler.cpu.schedule.dedup import Calls
from schuss.compiler.cpu.schedule.loop_nest import CanonicalKernel, LoopNest, Nests
from schuss.compiler.cpu.schedule.memory import Arena
from schuss.compiler.cpu.schedule.partition import PartitionedKernel
from schuss.compiler.cpu.schedule.prefetch_queues import Queues, Span, tile_bytes
from schuss.compiler.cpu.schedule.tile_fusion import FusionGroup
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div
from schuss.compiler.llvm.builder import BOOL, I64, POINTER, Effort, IRFunction, IRModule, Value
from schuss.compiler.loopir.kernel import Buffer, Kernel, LoopIndex
from schuss.compiler.loopir.loops import by_inner_loop
from schuss.ir.storage import CACHE_LINE


def emit_program(
    module: IRModule,
    supersteps: list[Superstep],
    threads: int,
    calls: Calls,
    nests: Nests,
    queues: Queues,
    arena: Arena,
    target: Target,
    stopwatch: Stopwatch | None = None,
) -> None:
    """Its function `run` takes a table of pointers (the arena, the inputs, the outputs), the number of
    repeats and the pool. Without a pool, the caller runs every partition in turn.
    """
    efforts, of_callers = choose_efforts(supersteps, calls, target.costs)
    names = {each: emit_kernel(module, each, nests[each], own, target.costs) for each, own in efforts.items()}
    parallel_for = emit_parallel_for(module) if threads > 1 else None
    program = _Program(module, calls, names, nests, queues, arena, parallel_for, of_callers, stopwatch)
    functions = [(own[0].guarded, _emit_leader(program, own)) for own in _outline(supersteps, target)]

    run = IRFunction(module, [POINTER, I64, POINTER])
    table, repeats, pool = run.parameters
    with denormals_flushed(run, target):
        failures, end = table.load(POINTER), run.fresh("end")
        if stopwatch:
            stopwatch.lap(repeats.like(0), None)
        with run.loop(repeats):
            for guarded, name in functions:
                if guarded:
                    passed = run.fresh("passed")
                    run.branch(failures.load(I64).equals(0), passed, end)
                    run.start(passed)
                call_indirect(run, name, table, pool)
        run.jump(end)
        run.start(end)
    module.define(run, "run")


def _outline(supersteps: list[Superstep], target: Target) -> list[list[Superstep]]:
    """Divides the supersteps among functions, since LLVM's time grows faster than a function's length."""
    functions: list[list[Superstep]] = []
    calls = 0
    for loop, run in by_inner_loop(supersteps, attrgetter("loop")):
        for together in [run] if loop else [[superstep] for superstep in run]:
            if not functions or together[0].guarded or calls > target.costs.max_outlined_calls:
                functions.append([])
                calls = 0
            functions[-1] += together
            calls += sum(len(superstep.members) for superstep in together)
    return functions


class _Program(NamedTuple):
    module: IRModule
    calls: Calls
    names: dict[CanonicalKernel, str]
    nests: Nests
    queues: Queues
    plan: Arena
    parallel_for: str | None
    effort: Effort  # of the functions that call kernels
    stopwatch: Stopwatch | None


def _emit_leader(program: _Program, supersteps: list[Superstep]) -> str:
    """A function that only the calling thread runs."""
    function = IRFunction(program.module, [POINTER, POINTER], effort=program.effort)
    table, pool = function.parameters
    zero = function.constant(I64, 0)
    _SuperstepEmitter(program, table, [], zero, zero, pool).emit(supersteps, None)
    return program.module.define(function)


def _emit_task(program: _Program, superstep: Superstep, within: LoopIndex | None) -> str:
    """A function that runs one partition. It gets the steps of the loops around it as one number's digits."""
    function = IRFunction(program.module, [POINTER, I64, I64, I64], effort=program.effort)
    table, number, partition, thread = function.parameters
    steps = _digits(number, [loop.extent for loop in within.nest] if within else [])
    _SuperstepEmitter(program, table, steps, partition, thread).emit([superstep], within)
    return program.module.define(function)


def _digits(number: Value, bases: list[int]) -> list[Value]:
    """The most significant first."""
    if len(bases) < 2:
        return [number] * len(bases)
    return [*_digits(number // bases[-1], bases[:-1]), number % bases[-1]]


@dataclass
class _SuperstepEmitter:
    program: _Program
    table: Value
    steps: list[Value]  # of the loops around the code that is being emitted
    partition: Value
    thread: Value
    pool: Value | None = None  # only the leader has it

    def __post_init__(self) -> None:
        self.function, self.plan, self.arena = (
            self.table.function,
            self.program.plan,
            self.table.load(POINTER),
        )
        self.own_memory = self.arena.offset(self.partition * self.plan.own_size + self.plan.shared_size)

    def emit(self, supersteps: list[Superstep], within: LoopIndex | None) -> None:
        for loop, run in by_inner_loop(supersteps, attrgetter("loop"), within):
            if loop and (run[0].synchronised or run[0].loop is not loop or not self._forks(run[0])):
                self._emit_loop(loop, run)
                continue
            for superstep in run:
                if self._forks(superstep):
                    self._emit_fork(superstep, within)
                else:
                    self._emit_superstep(superstep)

    def _forks(self, superstep: Superstep) -> bool:
        return bool(self.pool and self.program.parallel_for) and superstep.partitions > 1

    def _emit_loop(self, loop: LoopIndex, body: list[Superstep]) -> None:
        count = self.arena.offset(self.plan.shared[loop.count]).load(I64) if loop.count else loop.extent
        with (
            self.function.when(~count.equals(0)) if isinstance(count, Value) else nullcontext(),
            self.function.loop(count) as turn,
        ):
            self.steps.append(count - 1 - turn.index if loop.reverse else turn.index)
            self.emit(body, loop)
            self.steps.pop()

    def _emit_fork(self, superstep: Superstep, within: LoopIndex | None) -> None:
        assert self.pool
        assert self.program.parallel_for
        number = self.function.constant(I64, 0)
        for loop, step in zip(within.nest if within else (), self.steps, strict=True):
            number = number * loop.extent + step
        task = address_of(self.function, _emit_task(self.program, superstep, within))
        arguments = self.pool, task, self.table, number, number.like(superstep.partitions)
        call_indirect(self.function, self.program.parallel_for, *arguments)
        self._lap("barrier")

    def _emit_superstep(self, superstep: Superstep) -> None:
        if stopwatch := self.program.stopwatch:
            stopwatch.count(self.partition, [member.kernel for member in superstep.members])
        most = superstep.partitions
        for group in superstep.groups:
            self.private, count = group.private, group.partitions
            with self.function.when(self.partition < count) if count < most else nullcontext():
                if group.partition:
                    self._emit_strips(group, group.partition)
                elif all_reduce := group.members[0].kernel.all_reduce:  # so on the thread that Python called
                    message, handles = (self._start(arg.payload.buffer) for arg in all_reduce.args)
                    emit_all_reduce(all_reduce, message, handles, self.arena)
                    self._lap(group.members[0].kernel)
                else:
                    self._emit_partition(group.members[0])

    def _emit_partition(self, member: PartitionedKernel) -> None:
        numbers = _digits(self.partition, [split.partitions for split in member.splits])
        self._emit_call(member, [n * split.size for n, split in zip(numbers, member.splits, strict=True)])

    def _emit_strips(self, group: FusionGroup, size: int) -> None:
        axis, length = group.members[0].splits[0]
        left = axis.extent - self.partition * size
        strips = ((left < size).select(left, size) + (length - 1)) // length
        with self.function.loop(strips) as loop:
            self.strip_number = self.partition * ceil_div(size, length) + loop.index
            # After the last strip comes another thread's.
            self.next_strip = (loop.index + 1 < strips).select(self.strip_number + 1, self.strip_number)
            for member in group.members:
                self._emit_call(member, [self.strip_number * member.splits[0].size], loop.index)

    def _emit_call(self, member: PartitionedKernel, starts: list[Value], strip: Value | None = None) -> None:
        calls, names = self.program.calls[member.kernel], self.program.names
        for call, scratch in zip(calls, self.plan.scratch[member.kernel], strict=True):
            with ExitStack() as conditions:
                for start, (axis, size), extent in zip(starts, member.splits, call.extents, strict=True):
                    if axis.extent % size:
                        short = start + size > axis.extent
                        conditions.enter_context(self.function.when(short if extent < size else ~short))
                pointers = [self._start(b).offset(at * b.dtype.itemsize) for b, at in call.pointers]
                repeated = strip and call.extents[0] == member.splits[0].size
                first = strip.equals(0) if strip and repeated else self.function.constant(BOOL, 1)
                queue = self._queue(member.kernel, self.program.nests[call.canonical])
                context = self.arena, self.own_memory.offset(self.plan.own[scratch]), first, queue
                call_indirect(self.function, names[call.canonical], *starts, *self.steps, *pointers, *context)
        self._lap(member.kernel)

    def _queue(self, kernel: Kernel, nest: LoopNest) -> Value:
        def start(span: Span) -> Value:
            strip = self.next_strip if span.of_next_strip else self.strip_number
            return self._start(span.buffer).offset(strip * span.stride + span.start)

        if not nest.queued_lines:
            return self.table  # which it does not read
        spans = self.program.queues.get(kernel, [])
        piece = min(tile_bytes(spans, nest), nest.queued_lines * CACHE_LINE)
        return emit_queue([(start(span), span.size) for span in spans], piece, self.own_memory)

    def _lap(self, key: Hashable) -> None:
        if stopwatch := self.program.stopwatch:
            stopwatch.lap(self.thread, key)

    def _start(self, buffer: Buffer) -> Value:
        if buffer.slot is not None:
            return self.table.offset(8 * (1 + buffer.slot)).load(POINTER)
        if buffer in self.plan.shared:
            return self.arena.offset(self.plan.shared[buffer])
        # The kernel indexes the whole buffer, so it gets the address at which that would begin.
        if blocks := self.plan.local.get(buffer):
            numbers = _digits(self.partition, [each.number for each in blocks])
            firsts = {each.dimension: n * each.length for each, n in zip(blocks, numbers, strict=True)}
        else:
            firsts = {self.private[buffer]: self.strip_number * buffer.shape[self.private[buffer]]}
        assert buffer.strides is not None
        start = self.own_memory.offset(self.plan.own[buffer])
        for dimension, first in firsts.items():
            start = start.offset(first * (-buffer.strides[dimension] * buffer.dtype.itemsize))
        return start
