"""A graph as native code, bound to its state and ready to run."""

import ctypes
import threading
import weakref
from collections.abc import Callable

import numpy as np

from schuss.compiler import settings
from schuss.compiler.source import Source
from schuss.ir.graph import Graph
from schuss.ir.primitives import Array
from schuss.ir.storage import Storage


def _address(array: Array) -> int:
    """`array.ctypes.data`, at a fifth of the cost: NumPy's ABI puts it right after the object's header."""
    return ctypes.c_int64.from_address(id(array) + object.__basicsize__).value


class Program:
    def __init__(self, graph: Graph) -> None:
        self._source = Source(graph)
        self._target = settings.current_target()
        # The table of pointers holds the arena, the inputs, the constants and the outputs.
        inputs = len(graph.inputs)
        self._argument_places = [1 + slot for slot in range(inputs) if slot not in self._source.storages]
        self._outputs = [
            (place, node.shape, node.dtype) for place, node in enumerate(graph.outputs, 2 + inputs)
        ]
        self._table = (ctypes.c_int64 * (2 + inputs + len(graph.outputs)))()
        self._table[1 + inputs] = _address(self._source.constants)
        self._running = threading.Lock()
        self._release: weakref.finalize[..., Program] | None = None
        self._bind()

    def __call__(self, *arguments: Array, repeat: int = 1) -> list[Array]:
        """Run the graph `repeat` times, at least once, and return the last run's outputs as new arrays.

        `arguments` are the inputs that are not states, in order: aligned, C-contiguous and of the declared
        shapes and types. An updated input shares memory with no other. A run in which a check fails raises
        `IndexError` and updates nothing.
        """
        if repeat < 1:
            raise ValueError(f"A program runs at least once, not {repeat} times.")
        with self._running:
            _kept_alive = [storage.array for storage in self._unsettled]  # another thread may move them
            if self._conditions != (Storage.moves, settings.get_num_threads()):
                self._bind()
            table, outputs = self._table, []
            for place, argument in zip(self._argument_places, arguments, strict=True):
                table[place] = _address(argument)
            for place, shape, dtype in self._outputs:
                outputs.append(np.empty(shape, dtype))
                table[place] = _address(outputs[-1])
            self._code.run(ctypes.addressof(table), repeat, self._failed)
            if self._failed.value:
                raise self._failure()
            return outputs

    def explain(self, after: str = "schedule") -> str:
        """The program as text, after a pass: trace, simplify, lower, fuse, schedule, llvm or assembly."""
        from schuss.compiler import loading, pipeline

        texts: dict[str, str] = {}

        def observe(name: str, text: Callable[[], str]) -> None:
            texts[name] = text() if name == after else ""

        with loading.lock:
            pipeline.compile_source(self._source, self._target, settings.get_num_threads(), observe)
        if after not in texts:
            raise ValueError(f"There is no pass {after!r}. The passes are {', '.join(texts)}.")
        return texts[after]

    def _bind(self) -> None:
        from schuss.compiler import loading  # here, since LLVM takes longer to import than NumPy

        with loading.lock:
            threads = settings.get_num_threads()
            self._code = loading.load(self._source, self._target, threads)
            if self._release:
                self._release()
            arena = self._code.take_arena()
            self._release = weakref.finalize(self, self._code.give_back, arena)
            self._table[0] = _address(arena)
            self._failures = arena[: 8 * (1 + 2 * len(self._code.executable.checks))].view(np.int64)
            self._failed = ctypes.c_int64.from_address(self._table[0])
            for slot, storage in self._source.storages.items():
                self._table[1 + slot] = _address(storage.array)
            self._unsettled = [storage for storage in self._source.storages.values() if not storage.padded]
            self._conditions = Storage.moves, threads

    def _failure(self) -> IndexError:
        record = self._failures.tolist()
        self._failures[:] = 0
        number = record[1::2].index(1)
        return IndexError(self._code.executable.checks[number].format(record[2 + 2 * number]))
