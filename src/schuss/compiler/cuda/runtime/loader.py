"""Finds a program's code, and hands it to the driver."""

from schuss.compiler import cache
from schuss.compiler.cuda.executable import CudaExecutable
from schuss.compiler.cuda.runtime.driver import Driver
from schuss.compiler.unit import CompileUnit
from schuss.ir.lru import LruCache

_loaded: LruCache[object, "LoadedCode"] = LruCache(64)


class LoadedCode:
    def __init__(self, executable: CudaExecutable, device: Driver) -> None:
        self.executable, self.module = executable, device.load(executable.code)
        self.addresses: dict[int, int] = {}  # of the slots that are its own


def load(unit: CompileUnit, device: Driver) -> LoadedCode:
    """From this process, or else from disk, or else by compiling."""

    def compile() -> CudaExecutable:
        from schuss.compiler.cuda import pipeline

        return pipeline.compile_unit(unit, device.gpu)

    key = device.gpu, unit.structure
    return _loaded.fetch(key, lambda: LoadedCode(cache.fetch(key, CudaExecutable, compile), device))
