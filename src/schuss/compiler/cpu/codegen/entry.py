"""Emits the function that every thread runs: it repeats all the supersteps, with a barrier after each."""

import math
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from operator import attrgetter

from schuss.compiler.cpu.codegen.allreduce import emit_all_reduce
from schuss.compiler.cpu.codegen.loops import emit_kernel
from schuss.compiler.cpu.codegen.parallel_compile import call_indirect
from schuss.compiler.cpu.codegen.stopwatch import Stopwatch
from schuss.compiler.cpu.codegen.workers import emit_barrier
from schuss.compiler.cpu.schedule.barriers import Superstep
from schuss.compiler.cpu.schedule.dedup import Calls
from schuss.compiler.cpu.schedule.loop_nest import CanonicalKernel, Nests
from schuss.compiler.cpu.schedule.memory import Arena
from schuss.compiler.cpu.schedule.partition import PartitionedKernel
from schuss.compiler.cpu.schedule.tile_fusion import FusionGroup
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div
from schuss.compiler.llvm.builder import BOOL, I32, I64, POINTER, IRFunction, IRModule, Value
from schuss.compiler.loopir.kernel import Buffer, LoopIndex
from schuss.compiler.loopir.loops import by_inner_loop


def emit_program(
    supersteps: list[Superstep],
    threads: int,
    calls: Calls,
    nests: Nests,
    arena: Arena,
    target: Target,
    stopwatch: Stopwatch | None = None,
) -> tuple[IRModule, bool]:
    """The module, and whether its kernels are to be inlined.

    Its function `run` takes a table of pointers (the arena, the inputs, the outputs), the number of repeats,
    the thread's number and the pool. Without a pool, the caller runs every thread's partition in turn.
    """
    module, costs = IRModule(fused_multiply_add=target.fused_multiply_add), target.costs
    groups = [group for superstep in supersteps for group in superstep.groups]
    optimised = len(calls) <= costs.max_optimised_calls
    inlined = optimised and sum(group.cycles for group in groups) < costs.max_inlined_cycles
    attributes = "alwaysinline" if inlined else "noinline"
    names = {each: emit_kernel(module, each, nest, attributes, costs) for each, nest in nests.items()}
    barrier = emit_barrier(module, threads, target) if threads > 1 else None
    emitter, functions = _SuperstepEmitter(module, threads, calls, names, barrier, arena, stopwatch), []
    for own in _outline(supersteps, target):
        name = module.define(emitter.emit(own), attributes=attributes if optimised else "noinline optnone")
        functions.append((own[0].guarded, name))

    run = IRFunction(module, [POINTER, I64, I64, POINTER])
    table, repeats, caller, pool = run.parameters
    with _denormals_flushed(run, target):
        failures, end = table.load(POINTER), run.fresh("end")
        if stopwatch:
            stopwatch.lap(caller, None)
        with run.loop(repeats):
            for guarded, name in functions:
                if guarded:
                    passed = run.fresh("passed")
                    run.branch(failures.load(I64).equals(0), passed, end)
                    run.start(passed)
                call_indirect(run, name, table, caller, pool)
        run.jump(end)
        run.start(end)
    module.define(run, "run")
    return module, inlined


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


@contextmanager
def _denormals_flushed(function: IRFunction, target: Target) -> Iterator[None]:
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


@dataclass
class _SuperstepEmitter:
    module: IRModule
    threads: int
    calls: Calls
    names: dict[CanonicalKernel, str]
    barrier: str | None
    plan: Arena
    stopwatch: Stopwatch | None

    def emit(self, supersteps: list[Superstep]) -> IRFunction:
        self.function = IRFunction(self.module, [POINTER, I64, POINTER])
        self.table, self.caller, self.pool = self.function.parameters
        self.arena = self.table.load(POINTER)
        self.serial = self.pool.equals(Value(self.function, POINTER, "null"))
        self.steps: list[Value] = []  # of the loops around the code that is being emitted
        self._emit_body(supersteps, None)
        return self.function

    def _emit_body(self, supersteps: list[Superstep], within: LoopIndex | None) -> None:
        for loop, run in by_inner_loop(supersteps, attrgetter("loop"), within):
            if loop is None:
                for superstep in run:
                    self._emit_superstep(superstep)
                continue
            count = self.arena.offset(self.plan.shared[loop.count]).load(I64) if loop.count else loop.extent
            with (
                self.function.when(~count.equals(0)) if isinstance(count, Value) else nullcontext(),
                self.function.loop(count) as turn,
            ):
                self.steps.append(count - 1 - turn.index if loop.reverse else turn.index)
                self._emit_body(run, loop)
                self.steps.pop()
            if loop.count or not run[-1].synchronised:  # a loop of no steps has passed no barrier either
                self._emit_barrier()

    def _emit_superstep(self, superstep: Superstep) -> None:
        if self.stopwatch:
            self.stopwatch.count(self.caller, [member.kernel for member in superstep.members])
        turns = self.serial.select(self.threads, self.caller.like(1)) if self.barrier else 1
        with self.function.loop(turns) as turn:
            self.thread = self.caller + turn.index
            self.own_memory = self.arena.offset(self.thread * self.plan.own_size + self.plan.shared_size)
            for group in superstep.groups:
                self.private = group.private
                if group.partition:
                    self._emit_strips(group, group.partition)
                elif all_reduce := group.members[0].kernel.all_reduce:
                    with self._first_threads(1):  # which is always the one that Python called
                        message, handles = (self._start(arg.payload.buffer, []) for arg in all_reduce.args)
                        emit_all_reduce(all_reduce, message, handles, self.arena)
                    self._lap(group.members[0].kernel)
                else:
                    self._emit_partition(group.members[0])
        if superstep.synchronised:
            self._emit_barrier()

    def _emit_barrier(self) -> None:
        if self.barrier:
            with self.function.when(~self.serial):
                call_indirect(self.function, self.barrier, self.pool, self.caller)
                self._lap("barrier")

    def _lap(self, key: Hashable) -> None:
        if self.stopwatch:
            self.stopwatch.lap(self.caller, key)

    @contextmanager
    def _first_threads(self, count: int) -> Iterator[None]:
        with self.function.when(self.thread < count) if count < self.threads else nullcontext():
            yield

    def _emit_partition(self, member: PartitionedKernel) -> None:
        counts = [split.partitions for split in member.splits]
        with self._first_threads(math.prod(counts)):
            numbers = [self.thread // math.prod(counts[n + 1 :]) % counts[n] for n in range(len(counts))]
            self._emit_call(member, [n * split.size for n, split in zip(numbers, member.splits, strict=True)])

    def _emit_strips(self, group: FusionGroup, size: int) -> None:
        axis, length = group.members[0].splits[0]
        with self._first_threads(ceil_div(axis.extent, size)):
            first = self.thread * size
            left = axis.extent - first
            with self.function.loop(((left < size).select(left, size) + (length - 1)) // length) as loop:
                for member in group.members:
                    self._emit_call(member, [loop.index * length + first], loop.index)

    def _emit_call(self, member: PartitionedKernel, starts: list[Value], strip: Value | None = None) -> None:
        for call, scratch in zip(self.calls[member.kernel], self.plan.scratch[member.kernel], strict=True):
            with ExitStack() as conditions:
                for start, (axis, size), extent in zip(starts, member.splits, call.extents, strict=True):
                    if axis.extent % size:
                        short = start + size > axis.extent
                        conditions.enter_context(self.function.when(short if extent < size else ~short))
                pointers = [self._start(b, starts).offset(at * b.dtype.itemsize) for b, at in call.pointers]
                repeated = strip and call.extents[0] == member.splits[0].size
                first = strip.equals(0) if strip and repeated else self.function.constant(BOOL, 1)
                context = self.arena, self.own_memory.offset(self.plan.own[scratch]), first
                call_indirect(
                    self.function, self.names[call.canonical], *starts, *self.steps, *pointers, *context
                )
        self._lap(member.kernel)

    def _start(self, buffer: Buffer, starts: list[Value]) -> Value:
        if buffer.slot is not None:
            return self.table.offset(8 * (1 + buffer.slot)).load(POINTER)
        if buffer not in self.private:
            return self.arena.offset(self.plan.shared[buffer])
        # The kernel indexes the whole buffer, so it gets the address at which that would begin.
        assert buffer.strides is not None
        stride = buffer.strides[self.private[buffer]] * buffer.dtype.itemsize
        return self.own_memory.offset(self.plan.own[buffer] - starts[0] * stride)
