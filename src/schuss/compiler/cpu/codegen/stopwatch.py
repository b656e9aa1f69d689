"""Emits the reads of the processor's counter by which a profile times each kernel."""

from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from schuss.compiler.llvm.builder import I64, POINTER, IRFunction, IRModule, Value


def emit_clock() -> IRModule:
    """Its function `read` stores the counter at an address."""
    function = IRFunction(module := IRModule(), [POINTER])
    function.parameters[0].store(function.intrinsic("readcyclecounter", I64))
    module.define(function, "read")
    return module


class Stopwatch:
    """Sums the ticks of the thread that Python called. Its code holds addresses, so it is never cached."""

    def __init__(self) -> None:
        self._last = np.zeros(1, np.int64)
        self._sums: dict[Hashable, np.ndarray] = {}

    def lap(self, caller: Value, key: Hashable) -> None:
        """Adds the ticks since the last lap to the sum of `key`."""
        function = caller.function
        with function.when(caller.equals(0)):
            now, last = function.intrinsic("readcyclecounter", I64), _pointer(function, self._last)
            self._add(key, now - last.load(I64))
            last.store(now)

    def count(self, caller: Value, keys: Iterable[Hashable]) -> None:
        """Adds one to the sum of `("runs", key)`, for each."""
        with caller.function.when(caller.equals(0)):
            for key in keys:
                self._add(("runs", key), caller.like(1))

    def taken(self) -> Iterator[tuple[Hashable, int]]:
        """Each sum, which then starts again."""
        for key, word in self._sums.items():
            yield key, int(word[0])
            word[0] = 0

    def _add(self, key: Hashable, amount: Value) -> None:
        word = _pointer(amount.function, self._sums.setdefault(key, np.zeros(1, np.int64)))
        word.store(word.load(I64) + amount)


def _pointer(function: IRFunction, array: np.ndarray) -> Value:
    return Value(function, POINTER, f"inttoptr (i64 {array.ctypes.data} to ptr)")
