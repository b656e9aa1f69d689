"""Splits a module, and has LLVM compile the submodules on other threads, where Ctrl-C need not wait."""

import concurrent.futures
import marshal
import os
import sys
from collections.abc import Callable

from schuss.compiler.cpu.target import Target
from schuss.compiler.llvm import jit
from schuss.compiler.llvm.builder import POINTER, IRFunction, IRModule, Value


def compile_in_parallel(module: IRModule, target: Target, inlined: bool, threads: int) -> bytes:
    """A marshalled list of object files. A function's code does not depend on its submodule."""
    characters = sum(map(len, module.definitions))
    most = min(threads, target.costs.max_submodules, characters // target.costs.min_submodule)
    submodules = [module] if inlined or most < 2 else _cut(module, most)
    texts = [submodule.text(jit.ATTRIBUTES) for submodule in submodules]
    return marshal.dumps(_at_once(lambda text: jit.machine_code(text, target, inlined), texts), 4)


def call_indirect(function: IRFunction, name: str, *arguments: Value) -> None:
    """The linker reserves no room for the stubs of direct calls."""
    function.call(address_of(function, name), *arguments)


def address_of(function: IRFunction, name: str) -> Value:
    """That of another function, from a word that the linker fills."""
    word = f"@{name}.address"
    function.module.declarations[word] = f"{word} = internal global ptr @{name}"
    return Value(function, POINTER, word).load(POINTER)


def _cut(module: IRModule, count: int) -> list[IRModule]:
    bins: list[dict[str, str]] = [{} for _ in range(count)]
    for text in sorted(module.definitions, key=len, reverse=True):
        min(bins, key=lambda bin: sum(map(len, bin)))[text] = module.definitions[text]

    def submodule(own: dict[str, str]) -> IRModule:
        body, names = "".join(own), set(own.values())
        used = {name: text for name, text in module.declarations.items() if name in body}
        foreign = {n: f"declare void @{n}()" for n in module.definitions.values() if n not in names}
        return IRModule(used | foreign, own, names)

    return [submodule(bin) for bin in bins if bin]


def _at_once(work: Callable[[str], bytes], texts: list[str]) -> list[bytes]:
    try:
        pool = concurrent.futures.ThreadPoolExecutor(len(texts))
        results = pool.map(work, texts)
    except RuntimeError:  # Python starts no more threads once the main one has ended
        return list(map(work, texts))
    try:
        objects = list(results)
    except BaseException:
        # The submodules under way finish unwatched. A child forked meanwhile would find LLVM's locks held.
        pool.shutdown(wait=False)
        if sys.platform != "win32":
            os.register_at_fork(before=pool.shutdown)
        raise
    pool.shutdown()
    return objects
