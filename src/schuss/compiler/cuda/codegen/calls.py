"""Turns launches into the calls of one step: to their functions, to cuBLAS and to NCCL."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import itemgetter

from schuss.compiler.cuda.codegen.entry import emit_flags, emit_lap, emit_launch
from schuss.compiler.cuda.executable import ALL_REDUCE, ARENA, FAILURES, LAPS, CudaCall, Lap
from schuss.compiler.cuda.schedule.gemm_match import as_gemm
from schuss.compiler.cuda.schedule.launch_groups import Launch
from schuss.compiler.cuda.target import Gpu
from schuss.compiler.llvm.all_reduce import length_of
from schuss.compiler.llvm.builder import IRModule
from schuss.compiler.loopir.kernel import Access, Buffer, Kernel, LoopIndex
from schuss.compiler.loopir.loops import by_inner_loop

_Steps = dict[LoopIndex, int]  # outermost first
_Call = Callable[[_Steps], CudaCall]


@dataclass
class CallEmitter:
    module: IRModule
    offsets: dict[Buffer, int]  # in the arena
    has_checks: bool
    gpu: Gpu

    def emit(self, launches: list[Launch], timed: bool) -> list[CudaCall]:
        calls: list[tuple[LoopIndex | None, _Call]] = []
        if timed and launches:
            start = launches[0]._replace(kernels=[Kernel((), (), ())], repeats=launches[0].repeats_program)
            calls += [(None, self._lap(start, row)) for row in (Lap.BETWEEN_STEPS, Lap.EMPTY)]
        for row, launch in enumerate(launches, Lap.FIRST_LAUNCH):
            calls += [(launch.loop, call) for call in self._calls(launch)]
            if timed:
                calls.append((launch.loop, self._lap(launch, row)))
        return list(_unrolled(calls, {}))

    def _calls(self, launch: Launch) -> list[_Call]:
        if found := as_gemm(launch.kernels[0], self.gpu.costs):
            gemm, accesses = found
            return [lambda steps: CudaCall(None, gemm, [self._origin(each, steps) for each in accesses])]
        if all_reduce := launch.kernels[0].all_reduce:
            message, handles = (self._pointer(arg.payload.buffer) for arg in all_reduce.args)
            flags = emit_flags(self.module, all_reduce, self.gpu)
            before, after = (CudaCall(name, [1], [(FAILURES, 0), message]) for name in flags)
            summing = CudaCall(ALL_REDUCE, [length_of(all_reduce), all_reduce.dtype.name], [message, handles])
            return [lambda _: before, lambda _: summing, lambda _: after]
        name = emit_launch(self.module, launch, self.has_checks, self.gpu)
        pointers = [(FAILURES, 0), *map(self._pointer, launch.buffers)]
        return [lambda steps: CudaCall(name, [launch.blocks], pointers, list(steps.values()))]

    def _lap(self, launch: Launch, row: int) -> _Call:
        name = emit_lap(self.module, launch, row, self.gpu)
        pointers = [(LAPS, 0), *map(self._pointer, launch.counts)]
        return lambda steps: CudaCall(name, [1], pointers, list(steps.values()))

    def _pointer(self, buffer: Buffer, elements: int = 0) -> tuple[int, int]:
        slot, start = (ARENA, self.offsets[buffer]) if buffer.slot is None else (buffer.slot, 0)
        return slot, start + elements * buffer.dtype.itemsize

    def _origin(self, access: Access, steps: _Steps) -> tuple[int, int]:
        (index,) = access.indices
        moved = sum(index.factor(loop) * step for loop, step in steps.items())
        return self._pointer(access.buffer, index.constant + moved)


def _unrolled(calls: list[tuple[LoopIndex | None, _Call]], steps: _Steps) -> Iterator[CudaCall]:
    """A loop's code is compiled once, and launched for each of its steps."""
    for loop, run in by_inner_loop(calls, itemgetter(0), next(reversed(steps), None)):
        if loop is None:
            yield from (call(steps) for _, call in run)
        else:
            for step in range(loop.extent)[:: -1 if loop.reverse else 1]:
                yield from _unrolled(run, steps | {loop: step})
