"""Emits the function that every thread runs: all the phases, again and again, with barriers between them."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import product
from typing import NamedTuple

import numpy as np

from schuss.compiler.cpu.codegen.allreduce import emit_exchange
from schuss.compiler.cpu.codegen.loops import emit_kernel
from schuss.compiler.cpu.codegen.parallel_compile import call_indirect
from schuss.compiler.cpu.runtime.thread_pool import emit_barrier
from schuss.compiler.cpu.schedule.barriers import Superstep
from schuss.compiler.cpu.schedule.dedup import Canonicaliser
from schuss.compiler.cpu.schedule.loop_plan import plan_nest
from schuss.compiler.cpu.schedule.memory import plan_arena
from schuss.compiler.cpu.schedule.partition import PartitionedKernel
from schuss.compiler.cpu.schedule.tile_fusion import FusionGroup
from schuss.compiler.cpu.target import Target
from schuss.compiler.intmath import ceil_div
from schuss.compiler.llvm.builder import BOOL, I32, I64, POINTER, IRFunction, IRModule, Value
from schuss.compiler.loopir.kernel import Buffer, Expr


class Emitted(NamedTuple):
    module: IRModule
    arena_bytes: int
    inlined: bool  # its kernels are meant to be inlined into one function


def emit_program(supersteps: list[Superstep], threads: int, checks: int, target: Target) -> Emitted:
    """The function `run` takes a table of pointers, the number of repeats, the thread's number and the pool.

    Without a pool, the caller takes every thread's share in turn.

    The table holds the arena, then the inputs and outputs.
    """
    entry = _EntryEmitter(supersteps, threads, checks, target)
    functions = [
        (outlined[0].guarded, entry.emit_outlined(outlined)) for outlined in _outline(supersteps, target)
    ]
    run = IRFunction(entry.module, [POINTER, I64, I64, POINTER])
    table, repeats, caller, pool = run.parameters
    with _denormals_flushed(run, target):
        failures, end = table.load(POINTER), run.fresh("end")
        with run.loop(repeats):
            for guarded, name in functions:
                if guarded:
                    passed = run.fresh("passed")
                    run.branch(failures.load(I64).equals(0), passed, end)
                    run.start(passed)
                call_indirect(run, name, table, caller, pool)
        run.jump(end)
        run.start(end)
    entry.module.define(run, "run")
    return Emitted(entry.module, entry.plan.shared_size + threads * entry.plan.own_size, entry.inlined)


def _outline(supersteps: list[Superstep], target: Target) -> list[list[Superstep]]:
    """Each becomes a function, since LLVM's time grows faster than a function's length."""
    functions: list[list[Superstep]] = []
    calls = 0
    for superstep in supersteps:
        if not functions or superstep.guarded or calls > target.costs.max_outlined_calls:
            functions.append([])
            calls = 0
        functions[-1].append(superstep)
        calls += len(superstep.members)
    return functions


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


class _EntryEmitter:
    def __init__(self, supersteps: list[Superstep], threads: int, checks: int, target: Target) -> None:
        self.threads, costs = threads, target.costs
        groups = [group for superstep in supersteps for group in superstep.groups]
        members = [member for group in groups for member in group.members]
        optimised = len(members) <= costs.max_optimised_calls
        self.inlined = optimised and sum(group.cycles for group in groups) < costs.max_inlined_cycles
        self.module = IRModule(fused_multiply_add=target.fused_multiply_add)

        canonicaliser = Canonicaliser(target)
        self.calls = {
            member.kernel: {
                own: canonicaliser.call(member, own)
                for own in _extents(member)
                if not member.kernel.all_reduce
            }
            for member in members
        }
        distinct = dict.fromkeys(call.canonical for calls in self.calls.values() for call in calls.values())
        self.nests = {canonical: plan_nest(canonical, target) for canonical in distinct}
        attributes = "alwaysinline" if self.inlined else "noinline"
        self.names = {
            r: emit_kernel(self.module, r, nest, attributes, costs) for r, nest in self.nests.items()
        }
        self.attributes = attributes if optimised else "noinline optnone"
        self.barrier = emit_barrier(self.module, threads, target) if threads > 1 else None

        self.scratch = {
            kernel: [_bytes(self.nests[call.canonical].scratch_bytes) for call in calls.values()]
            for kernel, calls in self.calls.items()
        }
        self.private = {buffer: dimension for group in groups for buffer, dimension in group.private.items()}
        self.plan = plan_arena(supersteps, checks, self.scratch)

    def emit_outlined(self, supersteps: list[Superstep]) -> str:
        self.function = IRFunction(self.module, [POINTER, I64, POINTER])
        self.table, self.caller, self.pool = self.function.parameters
        self.arena = self.table.load(POINTER)
        for superstep in supersteps:
            self._emit_superstep(superstep)
        return self.module.define(self.function, attributes=self.attributes)

    def _emit_superstep(self, superstep: Superstep) -> None:
        serial = self.pool.equals(Value(self.function, POINTER, "null"))
        turns = serial.select(self.threads, self.caller.like(1)) if self.barrier else 1
        with self.function.loop(turns) as turn:
            self.thread = self.caller + turn.index
            self.own_memory = self.arena.offset(self.thread * self.plan.own_size + self.plan.shared_size)
            for group in superstep.groups:
                if group.partition:
                    self._emit_strips(group, group.partition)
                elif exchange := group.members[0].kernel.all_reduce:
                    self._emit_exchange(exchange)
                else:
                    self._emit_partition(group.members[0])
        if self.barrier:
            with self.function.when(~serial):
                call_indirect(self.function, self.barrier, self.pool, self.caller)

    @contextmanager
    def _first_threads(self, count: int) -> Iterator[None]:
        with self.function.when(self.thread < count) if count < self.threads else nullcontext():
            yield

    def _emit_exchange(self, exchange: Expr) -> None:
        with self._first_threads(1):  # which is the one that Python called, together or alone
            message, handles = (self._start(operand.payload.buffer, []) for operand in exchange.args)
            emit_exchange(exchange, message, handles, self.arena)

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
        calls = self.calls[member.kernel].items()
        for (extents, call), scratch in zip(calls, self.scratch[member.kernel], strict=True):
            with ExitStack() as conditions:
                for start, (axis, size), extent in zip(starts, member.splits, extents, strict=True):
                    if axis.extent % size:
                        short = start + size > axis.extent
                        conditions.enter_context(self.function.when(short if extent < size else ~short))
                pointers = [self._start(b, starts).offset(at * b.dtype.itemsize) for b, at in call.pointers]
                repeated = strip and extents[0] == member.splits[0].size
                first = strip.equals(0) if strip and repeated else self.function.constant(BOOL, 1)
                context = self.arena, self.own_memory.offset(self.plan.own[scratch]), first
                call_indirect(self.function, self.names[call.canonical], *starts, *pointers, *context)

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


def _extents(member: PartitionedKernel) -> Iterator[tuple[int, ...]]:
    """Those that a share can have: along each split axis, the last share may be shorter."""
    return product(*(dict.fromkeys((size, axis.extent % size or size)) for axis, size in member.splits))
