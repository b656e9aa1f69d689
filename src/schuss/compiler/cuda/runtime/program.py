"""A program that runs on the GPU, as a CUDA graph with every address built in."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from schuss.compiler.cuda.executable import ALL_REDUCE, ARENA, FAILURES, WORKSPACE_BYTES, CudaCall, Gemm
from schuss.compiler.cuda.runtime import driver, loader
from schuss.compiler.cuda.runtime.driver import Handle
from schuss.compiler.cuda.runtime.loader import LoadedCode
from schuss.compiler.cuda.runtime.staging import Location, Staging, locate
from schuss.compiler.program import Observer, Program, failure, too_few_repeats
from schuss.compiler.unit import UNBOUNDED
from schuss.ir import locks, profiling
from schuss.ir.arrays import cupy, explaining_memory, to_host
from schuss.ir.collectives import NCCL_COMMUNICATOR
from schuss.ir.lru import LruCache
from schuss.ir.primitives import Array

if TYPE_CHECKING:
    from schuss.compiler.cuda.runtime.timed import TimedCode

_LAUNCHES_PER_GRAPH = 64  # short steps are recorded several at a time, as graphs take longer to start
_STEPS_PER_LAUNCH = 1 << 10  # if a step is one launch. A desktop's driver stops one that takes seconds

Binding = tuple[Staging, dict[tuple[LoadedCode, int], Handle]]  # with graphs, by code and number of steps


class CudaProgram(Program):
    """States and arguments may be on either side. Outputs are on the GPU."""

    def _prepare(self) -> None:
        graph, self._driver = self._unit.graph, driver.shared_driver()
        self._driver.enter()
        self._plain = loader.load(self._unit, self._driver)
        self._timed: TimedCode | None = None
        self._executable = self._plain.executable
        self._multiplies = any(function is None for function, *_ in self._executable.calls)
        with explaining_memory():
            self._arena = cupy().zeros((self._executable.arena_bytes,), np.uint8)
            self._workspace = cupy().empty((WORKSPACE_BYTES * self._multiplies,), np.uint8)
            self._outputs = [cupy().empty(node.shape, node.dtype) for node in graph.outputs]
        self._failures = np.zeros(1 + 2 * len(self._executable.checks), np.int64)
        self._roles = [
            (slot in self._unit.storages, node.shape[:1] == (UNBOUNDED,))
            for slot, node in enumerate(graph.inputs)
        ]
        # Of the arrays that a run is given: the updated inputs, and the record of failures, which is last.
        self._written = {node.attrs["slot"] for node in graph.updates} | {len(graph.inputs) + 1}
        self._bindings: LruCache[tuple[Location, ...], Binding] = LruCache(3)

    def __call__(self, *arguments: Array, repeat: int = 1) -> list[Array]:
        if repeat < 1:
            raise too_few_repeats(repeat)
        given, states = iter(arguments), self._unit.storages
        with self._running, explaining_memory():
            self._driver.enter()
            arrays = [states[n].array if n in states else next(given) for n in range(len(self._roles))]
            arrays += [self._unit.constants, self._failures]
            code, (staging, graphs) = self._code(), self._binding(arrays)
            runs = self._runs(repeat)
            for steps in runs:
                if (code, steps) not in graphs:
                    graphs[code, steps] = self._record(code, staging, steps)
            staging.send(arrays)
            try:
                for steps, count in runs.items():
                    for _ in range(count):
                        self._driver.run(graphs[code, steps])
                outputs = [output.copy() for output in self._outputs]
            finally:  # after Ctrl-C too, so that the state on the host is of the same step as the rest
                staging.fetch(arrays)
            if self._failures[0]:
                raise failure(self._failures, self._executable.checks)
            return outputs

    def _compile_again(self, observe: Observer) -> None:
        from schuss.compiler.cuda import pipeline

        pipeline.compile_unit(self._unit, self._driver.gpu, observe)

    def _runs(self, repeat: int) -> dict[int, int]:
        """How often to run the graph of each number of steps."""
        if self._executable.repeats:  # in powers of two, so that there are few graphs
            runs = {1 << n: repeat >> n & 1 for n in range(_STEPS_PER_LAUNCH.bit_length())}
            runs[_STEPS_PER_LAUNCH] = repeat // _STEPS_PER_LAUNCH
        else:
            together = max(1, _LAUNCHES_PER_GRAPH // max(1, len(self._executable.calls)))
            runs = {1: repeat % together} | {together: repeat // together}
        return {steps: count for steps, count in runs.items() if count}

    def _code(self) -> LoadedCode:
        if (session := profiling.session) is None:
            return self._plain
        if self._timed is None:
            from schuss.compiler.cuda.runtime.timed import timed

            with locks.compiling:
                self._timed = timed(self._unit, self._driver)
        session.meters[self._timed.meter] = None
        return self._timed

    def _binding(self, arrays: list[Array]) -> Binding:
        roles = [*self._roles, (True, False), (True, False)]
        locations = tuple(locate(array, *role) for array, role in zip(arrays, roles, strict=True))
        stage = partial(Staging, self._driver, arrays, locations, self._written)
        return self._bindings.fetch(locations, lambda: (stage(), {}))

    def _record(self, code: LoadedCode, staging: Staging, steps: int) -> Handle:
        *inputs, failures = staging.addresses
        table = dict(enumerate([*inputs, *(output.data.ptr for output in self._outputs)]))
        table |= {ARENA: self._arena.data.ptr, FAILURES: failures} | code.addresses
        if self._multiplies:  # the handle must be made before recording starts
            workspace, precision = self._workspace.data.ptr, self._unit.precision
            multiply = partial(self._driver.cublas.multiply, workspace=workspace, precision=precision)

        calls = code.executable.calls
        calls = [CudaCall(*call[:3], [steps]) for call in calls] if code.executable.repeats else calls * steps

        def work() -> None:
            follows_launch = False
            for function, sizes, pointers, indices in calls:
                addresses = [table[slot] + offset for slot, offset in pointers]
                if function is None:
                    multiply(Gemm(*sizes), addresses)
                elif function == ALL_REDUCE:
                    handle = to_host(self._unit.storages[pointers[1][0]].array)[NCCL_COMMUNICATOR]
                    self._driver.all_reduce(int(handle), addresses[0], sizes[0], np.dtype(sizes[1]))
                else:
                    early = follows_launch and self._driver.gpu.dependent_launch
                    self._driver.launch(code.module, function, sizes[0], addresses, indices, early)
                follows_launch = function not in (None, ALL_REDUCE)

        return self._driver.record(work)
