"""A graph as native code, bound to its state and ready to run."""

import ctypes
import os
import sys
import threading
from collections import OrderedDict
from typing import TYPE_CHECKING

import numpy as np

from schuss.compiler import settings
from schuss.compiler.source import Source
from schuss.ir.graph import Graph
from schuss.ir.primitives import Array
from schuss.ir.storage import Storage, aligned_zeros

if TYPE_CHECKING:
    from schuss.compiler.cache import Executable
    from schuss.compiler.cpu.jit import Library

_MOST_LOADED = 256
_Entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)

_loaded: OrderedDict[object, tuple["Executable", "Library"]] = OrderedDict()
_compiling = threading.RLock()

if sys.platform != "win32":
    # A child forked in the midst of compiling would find LLVM's lock held for ever.
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling._at_fork_reinit,
    )


def _address(array: Array) -> int:
    """`array.ctypes.data`, at a fifth of the cost: NumPy's ABI puts it right after the object's header."""
    return ctypes.c_int64.from_address(id(array) + object.__basicsize__).value


class Program:
    def __init__(self, graph: Graph) -> None:
        self._source = Source(graph)
        self._target = settings.current_target()
        held = set(graph.states.values())
        # The table of pointers holds the arena, the inputs, the constants and the outputs.
        self._argument_slots = [1 + slot for slot, node in enumerate(graph.inputs) if node not in held]
        self._outputs = [
            (slot, n.shape, n.dtype) for slot, n in enumerate(graph.outputs, 2 + len(graph.inputs))
        ]
        self._table = (ctypes.c_int64 * (2 + len(graph.inputs) + len(graph.outputs)))()
        self._table[1 + len(graph.inputs)] = _address(self._source.constants)
        self._running = threading.Lock()
        self._key: object = None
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
            if self._conditions != (Storage.moves, settings.get_num_threads()):
                self._bind()
            table, outputs = self._table, []
            for slot, argument in zip(self._argument_slots, arguments, strict=True):
                table[slot] = _address(argument)
            for slot, shape, dtype in self._outputs:
                outputs.append(np.empty(shape, dtype))
                table[slot] = _address(outputs[-1])
            if self._threads == 1:
                self._call(ctypes.addressof(table), repeat, 0, 0)
            else:
                from schuss.compiler.cpu.threads import shared_pool

                shared_pool().run(self._entry, ctypes.addressof(table), repeat, self._threads)
            if self._failures[0]:
                raise self._failure()
            return outputs

    def explain(self, after: str = "schedule") -> str:
        """The program as text, after one of the passes: trace, simplify, lower, fuse, schedule, llvm, assembly."""
        from schuss.compiler.pipeline import compile_source

        texts = {}
        with _compiling:
            compile_source(self._source, self._target, settings.get_num_threads(), texts.__setitem__)
            if after not in texts:
                raise ValueError(f"There is no pass {after!r}. The passes are {', '.join(texts)}.")
            return texts[after]()

    def _bind(self) -> None:
        states = {node.attrs["slot"]: storage for storage, node in self._source.graph.states.items()}
        with _compiling:
            threads = settings.get_num_threads()
            if self._key != (key := self._identity(threads)):
                executable, self._library = _load(key, self._source, threads)
                self._arena = aligned_zeros(executable.arena_bytes)
                for slot, strides, size in executable.moves:
                    states[slot].move(strides, size)
                # The same code serves the storages where they now are.
                self._key = self._identity(threads)
                _loaded[self._key] = executable._replace(moves=[]), self._library
                self._threads, self._checks = executable.threads, executable.checks
                self._entry = self._library.address("run")
                self._call = _Entry(self._entry)
                self._table[0] = _address(self._arena)
                self._failures = (ctypes.c_int64 * (1 + 2 * len(self._checks))).from_buffer(self._arena.data)
            for slot, storage in states.items():
                self._table[1 + slot] = _address(storage.array)
            self._conditions = Storage.moves, threads

    def _identity(self, threads: int) -> tuple[object, ...]:
        return self._target, threads, self._source.layouts(), self._source.structure

    def _failure(self) -> IndexError:
        record = list(self._failures)
        ctypes.memset(self._failures, 0, ctypes.sizeof(self._failures))
        number = record[1::2].index(1)
        return IndexError(self._checks[number].format(record[2 + 2 * number]))


def _load(key: tuple[object, ...], source: Source, threads: int) -> tuple["Executable", "Library"]:
    """From this process's memory, or else from the disk, or else from the compiler."""
    if key not in _loaded:
        from schuss.compiler import cache
        from schuss.compiler.cpu.jit import Library

        executable = cache.read(key)
        if executable is None:
            from schuss.compiler.pipeline import compile_source

            executable = compile_source(source, key[0], threads)
            cache.write(key, executable)
        _loaded[key] = executable, Library(executable.code)
    _loaded.move_to_end(key)
    while len(_loaded) > _MOST_LOADED:
        _loaded.popitem(last=False)
    return _loaded[key]
