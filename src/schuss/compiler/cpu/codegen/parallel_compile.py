"""Has LLVM compile a module in parts, on other threads, while Python writes the rest of it.

Ctrl-C need not wait for those threads. A function's code does not depend on the submodule that it falls in.
"""

import concurrent.futures
import marshal
import os
import re
import sys
from collections.abc import Callable
from functools import partial

from schuss.compiler.cpu.target import Target
from schuss.compiler.llvm import jit
from schuss.compiler.llvm.builder import POINTER, Effort, IRFunction, IRModule, Value

_SYMBOL = re.compile(r"@[\w.]+")

Definitions = dict[str, str]  # as in a module


class CompilingModule(IRModule):
    """A context manager, which owns the threads."""

    def __init__(self, target: Target, threads: int) -> None:
        super().__init__(fused_multiply_add=target.fused_multiply_add)
        self._target, self._threads = target, threads
        self._pool: concurrent.futures.Executor | None = None
        self._waiting: dict[int, Definitions] = {2: {}, 0: {}}  # by level of code generation
        self._results: list[Callable[[], bytes]] = []
        self._passes: jit.Passes | None = None  # with any, the module stays whole

    def __enter__(self) -> "CompilingModule":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._results.clear()
        if self._pool is None:
            return
        self._pool.shutdown(wait=error is None, cancel_futures=True)
        # The submodules under way finish unwatched. A child forked meanwhile would find LLVM's locks held.
        if error is not None and sys.platform != "win32":
            os.register_at_fork(before=self._pool.shutdown)

    def define(self, function: IRFunction, name: str | None = None, attributes: str = "") -> str:
        known = len(self.definitions)
        name = super().define(function, name, attributes)
        if function.effort is Effort.INLINE:
            self._passes = jit.inlining
        if len(self.definitions) > known and not self._passes:
            level = 0 if function.effort is Effort.NONE else 2
            waiting = self._waiting[level]
            waiting[next(reversed(self.definitions))] = name
            if _length(waiting) >= self._target.costs.streamed_submodule:
                self._start(self._submodule(waiting), level)
                waiting.clear()
        return name

    def machine_code(self) -> bytes:
        """A marshalled list of object files."""
        if self._passes:
            self._start(self, 2)
        for level, waiting in self._waiting.items():
            count = min(self._threads, _length(waiting) // self._target.costs.min_submodule)
            for part in _dealt(waiting, max(1, count)):
                self._start(self._submodule(part), level)
        return marshal.dumps([result() for result in self._results], 4)

    def assembly(self) -> str:
        return jit.ParsedModule(self.text(jit.ATTRIBUTES), self._target).assembly(self._passes)

    def _start(self, module: IRModule, level: int) -> None:
        # Parsing takes many short calls, after each of which another thread would wait for the GIL.
        parse = partial(jit.ParsedModule, module.text(jit.ATTRIBUTES), self._target, level)
        work, passes = parse().machine_code, self._passes
        try:
            self._pool = self._pool or concurrent.futures.ThreadPoolExecutor(self._threads)
            self._results.append(self._pool.submit(work, passes).result)
        except RuntimeError:  # Python starts no more threads once the main one has ended
            self._results.append(partial(parse().machine_code, passes))  # the first may still be queued

    def _submodule(self, own: Definitions) -> IRModule:
        symbols, names = set(_SYMBOL.findall("".join(own))), set(own.values())
        used = {key: text for key, text in self.declarations.items() if _SYMBOL.findall(text)[0] in symbols}
        foreign = (name for name in self.definitions.values() if name not in names)
        used |= {name: f"declare void @{name}()" for name in foreign if f"@{name}.address" in symbols}
        return IRModule(used, own, names)


def call_indirect(function: IRFunction, name: str, *arguments: Value) -> None:
    """The linker reserves no room for the stubs of direct calls."""
    function.call(address_of(function, name), *arguments)


def address_of(function: IRFunction, name: str) -> Value:
    """That of another function, from a word that the linker fills."""
    word = f"@{name}.address"
    function.module.declarations[word] = f"{word} = internal global ptr @{name}"
    return Value(function, POINTER, word).load(POINTER)


def _length(definitions: Definitions) -> int:
    return sum(map(len, definitions))


def _dealt(definitions: Definitions, count: int) -> list[Definitions]:
    """In at most `count` parts of about the same length."""
    parts: list[Definitions] = [{} for _ in range(count)]
    for text in sorted(definitions, key=len, reverse=True):
        min(parts, key=_length)[text] = definitions[text]
    return [part for part in parts if part]
