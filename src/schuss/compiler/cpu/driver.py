"""Emits the function that every thread runs: all the phases, again and again, with barriers between them."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product

from schuss.compiler.cpu import threads as pool
from schuss.compiler.cpu.loops import emit_kernel
from schuss.compiler.cpu.memory import plan_memory
from schuss.compiler.cpu.nest import plan_nest
from schuss.compiler.cpu.partition import Phase, Task
from schuss.compiler.cpu.target import Target
from schuss.compiler.cpu.tiles import round_up
from schuss.compiler.kernel import Buffer
from schuss.compiler.llvm import I32, I64, POINTER, Function, Module, Value
from schuss.ir.storage import CACHE_LINE

ENTRY = "run"
_MOST_INLINED_CYCLES = 2000  # a step this short is bound by latency, which calls and memory would add to


def emit_program(phases: list[Phase], threads: int, checks: int, target: Target) -> tuple[Module, int, bool]:
    """The module, the size of its arena, and whether it should be inlined into one function.

    The entry takes a table of pointers, the number of repeats, the thread's number and the pool. The table holds
    the arena, then the inputs and outputs. The arena starts with the record of failed checks.
    """
    driver = _Driver(phases, threads, checks, target)
    with _denormals_flushed(driver.function, target):
        driver.emit_steps()
    driver.module.define(driver.function, ENTRY)
    return driver.module, driver.scratch_start + threads * driver.scratch_size, driver.inlined


@contextmanager
def _denormals_flushed(function: Function, target: Target) -> Iterator[None]:
    """Arithmetic on denormals can be a hundred times slower, and optimisers' decaying averages are full of them."""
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
        self.phases, self.threads, self.target = phases, threads, target
        self.module = Module()
        self.function = Function(self.module, [POINTER, I64, I64, POINTER])
        self.table, self.repeats, self.thread, self.pool = self.function.parameters
        self.arena = self.table.load(POINTER)
        self.inlined = sum(phase.cycles for phase in phases) < _MOST_INLINED_CYCLES
        self.offsets, self.scratch_start = plan_memory(phases, round_up(8 * (1 + 2 * checks), CACHE_LINE))
        self.nests = {
            (task.kernel, extents): plan_nest(task, extents, target)
            for phase in phases
            for task in phase.tasks
            for extents in _shares(task)
        }
        packed = [nest.packing.size for nest in self.nests.values() if nest.packing]
        self.scratch_size = round_up(max(packed, default=0), CACHE_LINE)
        self.scratch = self.arena.offset(self.thread * self.scratch_size + self.scratch_start)
        self.barrier = pool.emit_barrier(self.module, threads, target) if threads > 1 else None

    def emit_steps(self) -> None:
        function = self.function
        end = function.fresh("end")
        with function.loop(self.repeats):
            for phase in self.phases:
                if phase.guarded:
                    passed = function.fresh("passed")
                    function.branch(self.arena.load(I64).equals(0), passed, end)
                    function.start(passed)
                for task in phase.tasks:
                    self._emit_task(task)
                if self.barrier:
                    function.call(self.barrier, self.pool)
        function.jump(end)
        function.start(end)

    def _emit_task(self, task: Task) -> None:
        parts = [split.parts for split in task.splits]
        with ExitStack() as conditions:
            if math.prod(parts) < self.threads:
                conditions.enter_context(self.function.when(self.thread < math.prod(parts)))
            starts = [
                self.thread.binary("udiv", math.prod(parts[n + 1 :])).binary("urem", split.parts)
                * split.share
                for n, split in enumerate(task.splits)
            ]
            for extents in _shares(task):
                with ExitStack() as own:
                    for start, split, extent in zip(starts, task.splits, extents, strict=True):
                        if split.axis.extent % split.share:
                            last = start + split.share > split.axis.extent
                            own.enter_context(self.function.when(last if extent < split.share else ~last))
                    self._emit_call(task, extents, starts)

    def _emit_call(self, task: Task, extents: tuple[int, ...], starts: list[Value]) -> None:
        attributes = "alwaysinline" if self.inlined else "noinline"
        name, buffers = emit_kernel(self.module, self.nests[task.kernel, extents], len(starts), attributes)
        self.function.call(name, *starts, *map(self._pointer, buffers), self.scratch, self.arena)

    def _pointer(self, buffer: Buffer) -> Value:
        if buffer.slot is None:
            return self.arena.offset(self.offsets[buffer])
        return self.table.offset(8 * (1 + buffer.slot)).load(POINTER)


def _shares(task: Task) -> list[tuple[int, ...]]:
    """The extents that a share can have: along each split axis, the last one may be shorter."""
    extents = [
        dict.fromkeys((split.share, split.axis.extent % split.share or split.share)) for split in task.splits
    ]
    return list(product(*extents))
