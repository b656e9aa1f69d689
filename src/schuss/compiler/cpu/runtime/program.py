"""A program that runs on this processor, through a table of pointers."""

import ctypes
import weakref
from collections.abc import Callable
from functools import partial

import numpy as np

from schuss.compiler.cpu.executable import CpuExecutable
from schuss.compiler.cpu.runtime import settings, workspace
from schuss.compiler.program import Observer, Program, failure, too_few_repeats
from schuss.compiler.series import Series
from schuss.ir import locks, profiling
from schuss.ir.primitives import Array
from schuss.ir.storage import Storage, Strided

# `_DATA[id(array) >> 3]` is `array.ctypes.data` at a tenth of the cost, which a one-row call would feel. In
# CPython `id` is the address, and NumPy's ABI puts the data pointer right after the object's header. It stays
# in this module, and `test_an_arrays_id_leads_to_its_data` fails if either changes.
_DATA = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_int64))


class CpuProgram(Program):
    def _prepare(self) -> None:
        graph, self._target = self._unit.graph, settings.current_target()
        # The table of pointers holds the arena, the inputs, the constants and the outputs.
        inputs = len(graph.inputs)
        states = {slot for slot, storage in self._unit.storages.items() if type(storage) is not Strided}
        places = [1 + slot for slot in range(inputs) if slot not in states]
        self._places = list(enumerate(places))  # of each argument's pointer
        self._outputs = [(at, node.shape, node.dtype) for at, node in enumerate(graph.outputs, 2 + inputs)]
        table = np.zeros(2 + inputs + len(graph.outputs), np.int64)
        self._table, self._table_address = table.data, table.ctypes.data
        self._table[1 + inputs] = self._unit.constants.ctypes.data
        self._release: weakref.finalize[..., CpuProgram] | None = None
        self._bind()

    def __call__(self, *arguments: Array, repeat: int = 1) -> list[Array]:
        if repeat < 1:
            raise too_few_repeats(repeat)
        if len(arguments) != len(self._places):
            raise ValueError(f"The program takes {len(self._places)} arguments, not {len(arguments)}.")
        with self._running:
            if self._moves != Storage.moves or self._threads != settings.get_num_threads():
                self._bind()
            table, outputs = self._table, []
            for number, place in self._places:
                table[place] = _DATA[id(arguments[number]) >> 3]
            for place, shape, dtype in self._outputs:
                outputs.append(output := np.empty(shape, dtype))
                table[place] = _DATA[id(output) >> 3]
            if repeat == 1:
                self._one_step()
            else:
                self._steps(repeat)
            if self._failed.value:
                raise failure(self._failures, self._code.executable.checks)
            return outputs

    def as_function(self) -> Callable[[Array], Array]:
        """A faster call for one argument and one output: `__call__`'s loops cost as much as a small model."""
        ((_, argument_place),), ((output_place, shape, dtype),) = self._places, self._outputs
        table, running, empty, threads = self._table, self._running, np.empty, settings.get_num_threads

        def function(argument: Array) -> Array:
            with running:
                if self._moves != Storage.moves or self._threads != threads():
                    self._bind()
                output = empty(shape, dtype)
                table[argument_place] = _DATA[id(argument) >> 3]
                table[output_place] = _DATA[id(output) >> 3]
                self._one_step()
                if self._failed.value:
                    raise failure(self._failures, self._code.executable.checks)
                return output

        return function

    def _compile_again(self, observe: Observer) -> None:
        from schuss.compiler.cpu import pipeline

        pipeline.compile_unit(self._unit, self._target, settings.get_num_threads(), observe)

    def _bind(self) -> None:
        # Here, since LLVM takes longer to import than NumPy.
        from schuss.compiler.cpu.runtime import loader

        with locks.compiling:
            threads = settings.get_num_threads()
            self._code = loader.load(self._unit, self._target, threads)
            if (session := profiling.session) is not None:
                from schuss.compiler.cpu.runtime.timed import timed

                self._code = timed(self._code, self._unit, self._target, threads)
                session.meters[self._code.meter] = None
            if self._release:
                self._release()
            if self._code.executable.arena_bytes < workspace.LEAST_SHARED_BYTES and not self._unit.in_series:
                self._use_own_arena()
            else:
                self._use_workspace()
            for slot, storage in self._unit.storages.items():
                self._table[1 + slot] = storage.array.ctypes.data
            # Another thread may move a storage in the midst of a run.
            self._leases = [storage.lease() for storage in self._unit.storages.values()]
            self._moves, self._threads = Storage.moves, threads

    def _use_own_arena(self) -> None:
        arena = self._code.take_arena()
        self._release = weakref.finalize(self, self._code.give_back, arena)
        self._table[0] = arena.ctypes.data
        self._failures, self._failed = _record(arena, self._code.executable)
        self._steps: Callable[[int], None] = partial(self._code.run, self._table_address, failed=self._failed)
        self._one_step = self._code.one_step(self._table_address, self._failed)

    def _use_workspace(self) -> None:
        code, table, address, unit = self._code, self._table, self._table_address, self._unit
        memory = workspace.Workspace.shared()

        def steps(repeat: int) -> None:
            with memory.lent(code.executable, Series.ticket(unit)) as (arena, is_prepared):
                if unit.in_series:
                    unit.constants[-1] = not is_prepared
                table[0] = arena.ctypes.data
                failures, failed = _record(arena, code.executable)
                code.run(address, repeat, failed)
                if failed.value:
                    raise failure(failures, code.executable.checks)

        with memory.lent(code.executable):  # so that a step too large for the machine is refused at once
            self._steps, self._one_step, self._failed = steps, partial(steps, 1), ctypes.c_int64()


def _record(arena: Array, executable: CpuExecutable) -> tuple[Array, ctypes.c_int64]:
    """That of failed checks, and its first word."""
    words = arena[: 8 * (1 + 2 * len(executable.checks))].view(np.int64)
    return words, ctypes.c_int64.from_address(arena.ctypes.data)
