"""Emits the function that every thread runs: all the phases, again and again, with barriers between them."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import product
from typing import NamedTuple

import numpy as np

from schuss.compiler.cpu.codegen.allreduce import emit_exchange
from schuss.compiler.cpu.codegen.loops import emit_routine
from schuss.compiler.cpu.codegen.parallel_compile import call_any_piece
from schuss.compiler.cpu.runtime.thread_pool import emit_barrier
from schuss.compiler.cpu.schedule.barriers import Phase
from schuss.compiler.cpu.schedule.dedup import Routines
from schuss.compiler.cpu.schedule.loop_plan import plan_nest
from schuss.compiler.cpu.schedule.memory import plan_arena
from schuss.compiler.cpu.schedule.partition import Task
from schuss.compiler.cpu.schedule.tile_fusion import Group
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div
from schuss.compiler.llvm.builder import BOOL, I32, I64, POINTER, IRFunction, IRModule, Value
from schuss.compiler.loopir.kernel import Buffer, Expr


class Emitted(NamedTuple):
    module: IRModule
    arena_bytes: int
    inlined: bool  # its kernels are meant to be inlined into one function


def emit_program(phases: list[Phase], threads: int, checks: int, target: Target) -> Emitted:
    """The function `run` takes a table of pointers, the number of repeats, the thread's number and the pool.

    Without a pool, the caller takes every thread's share in turn.

    The table holds the arena, then the inputs and outputs.
    """
    driver = _Driver(phases, threads, checks, target)
    stretches = [(stretch[0].guarded, driver.emit_stretch(stretch)) for stretch in _stretches(phases, target)]
    run = IRFunction(driver.module, [POINTER, I64, I64, POINTER])
    table, repeats, caller, pool = run.parameters
    with _denormals_flushed(run, target):
        failures, end = table.load(POINTER), run.fresh("end")
        with run.loop(repeats):
            for guarded, name in stretches:
                if guarded:
                    passed = run.fresh("passed")
                    run.branch(failures.load(I64).equals(0), passed, end)
                    run.start(passed)
                call_any_piece(run, name, table, caller, pool)
        run.jump(end)
        run.start(end)
    driver.module.define(run, "run")
    return Emitted(driver.module, driver.plan.shared_size + threads * driver.plan.own_size, driver.inlined)


def _stretches(phases: list[Phase], target: Target) -> list[list[Phase]]:
    """Each becomes a function, since LLVM's time grows faster than a function's length."""
    stretches: list[list[Phase]] = []
    calls = 0
    for phase in phases:
        if not stretches or phase.guarded or calls > target.costs.max_outlined_calls:
            stretches.append([])
            calls = 0
        stretches[-1].append(phase)
        calls += len(phase.tasks)
    return stretches


@contextmanager
def _denormals_flushed(function: IRFunction, target: Target) -> Iterator[None]:
    """Arithmetic on denormals can be a hundred times slower, and optimisers' averages decay into them."""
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


class _Driver:
    def __init__(self, phases: list[Phase], threads: int, checks: int, target: Target) -> None:
        self.threads, costs = threads, target.costs
        groups = [group for phase in phases for group in phase.groups]
        tasks = [task for group in groups for task in group.tasks]
        optimised = len(tasks) <= costs.max_optimised_calls
        self.inlined = optimised and sum(group.cycles for group in groups) < costs.max_inlined_cycles
        self.module = IRModule(fused_multiply_add=target.fused_multiply_add)

        routines = Routines(target)
        self.calls = {
            task.kernel: {
                own: routines.call(task, own) for own in _extents(task) if not task.kernel.all_reduce
            }
            for task in tasks
        }
        distinct = dict.fromkeys(call.routine for calls in self.calls.values() for call in calls.values())
        self.nests = {routine: plan_nest(routine, target) for routine in distinct}
        attributes = "alwaysinline" if self.inlined else "noinline"
        self.names = {
            r: emit_routine(self.module, r, nest, attributes, costs) for r, nest in self.nests.items()
        }
        self.attributes = attributes if optimised else "noinline optnone"
        self.barrier = emit_barrier(self.module, threads, target) if threads > 1 else None

        self.scratch = {
            kernel: [_bytes(self.nests[call.routine].scratch_bytes) for call in calls.values()]
            for kernel, calls in self.calls.items()
        }
        self.private = {buffer: dimension for group in groups for buffer, dimension in group.private.items()}
        self.plan = plan_arena(phases, checks, self.scratch)

    def emit_stretch(self, phases: list[Phase]) -> str:
        self.function = IRFunction(self.module, [POINTER, I64, POINTER])
        self.table, self.caller, self.pool = self.function.parameters
        self.arena = self.table.load(POINTER)
        for phase in phases:
            self._emit_phase(phase)
        return self.module.define(self.function, attributes=self.attributes)

    def _emit_phase(self, phase: Phase) -> None:
        alone = self.pool.equals(Value(self.function, POINTER, "null"))
        turns = alone.select(self.threads, self.caller.like(1)) if self.barrier else 1
        with self.function.loop(turns) as turn:
            self.thread = self.caller + turn.index
            self.own_memory = self.arena.offset(self.thread * self.plan.own_size + self.plan.shared_size)
            for group in phase.groups:
                if group.share:
                    self._emit_strips(group, group.share)
                elif exchange := group.tasks[0].kernel.all_reduce:
                    self._emit_exchange(exchange)
                else:
                    self._emit_share(group.tasks[0])
        if self.barrier:
            with self.function.when(~alone):
                call_any_piece(self.function, self.barrier, self.pool, self.caller)

    @contextmanager
    def _first_threads(self, count: int) -> Iterator[None]:
        with self.function.when(self.thread < count) if count < self.threads else nullcontext():
            yield

    def _emit_exchange(self, exchange: Expr) -> None:
        with self._first_threads(1):  # which is the one that Python called, together or alone
            message, handles = (self._start(operand.payload.buffer, []) for operand in exchange.args)
            emit_exchange(exchange, message, handles, self.arena)

    def _emit_share(self, task: Task) -> None:
        parts = [split.parts for split in task.splits]
        with self._first_threads(math.prod(parts)):
            numbers = [self.thread // math.prod(parts[n + 1 :]) % parts[n] for n in range(len(parts))]
            self._emit_task(task, [n * split.share for n, split in zip(numbers, task.splits, strict=True)])

    def _emit_strips(self, group: Group, share: int) -> None:
        axis, length = group.tasks[0].splits[0]
        with self._first_threads(ceil_div(axis.extent, share)):
            first = self.thread * share
            left = axis.extent - first
            with self.function.loop(((left < share).select(left, share) + (length - 1)) // length) as loop:
                for task in group.tasks:
                    self._emit_task(task, [loop.index * length + first], loop.index)

    def _emit_task(self, task: Task, starts: list[Value], strip: Value | None = None) -> None:
        calls = self.calls[task.kernel].items()
        for (extents, call), scratch in zip(calls, self.scratch[task.kernel], strict=True):
            with ExitStack() as conditions:
                for start, (axis, share), extent in zip(starts, task.splits, extents, strict=True):
                    if axis.extent % share:
                        short = start + share > axis.extent
                        conditions.enter_context(self.function.when(short if extent < share else ~short))
                pointers = [self._start(b, starts).offset(at * b.dtype.itemsize) for b, at in call.pointers]
                repeated = strip and extents[0] == task.splits[0].share
                first = strip.equals(0) if strip and repeated else self.function.constant(BOOL, 1)
                frame = self.arena, self.own_memory.offset(self.plan.own[scratch]), first
                call_any_piece(self.function, self.names[call.routine], *starts, *pointers, *frame)

    def _start(self, buffer: Buffer, starts: list[Value]) -> Value:
        if buffer.slot is not None:
            return self.table.offset(8 * (1 + buffer.slot)).load(POINTER)
        if buffer not in self.private:
            return self.arena.offset(self.plan.shared[buffer])
        # The kernel indexes the whole buffer, so it gets the address at which that would begin.
        assert buffer.strides is not None
        stride = buffer.strides[self.private[buffer]] * buffer.dtype.itemsize
        return self.own_memory.offset(self.plan.own[buffer] - starts[0] * stride)


def _bytes(size: int) -> Buffer:
    return Buffer((size,), np.dtype(np.uint8), size=size)


def _extents(task: Task) -> Iterator[tuple[int, ...]]:
    """Those that a share can have: along each split axis, the last share may be shorter."""
    return product(*(dict.fromkeys((share, axis.extent % share or share)) for axis, share in task.splits))
