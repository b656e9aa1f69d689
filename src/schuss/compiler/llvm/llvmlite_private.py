"""The only uses of llvmlite's private names. With an untried version, its public ones stand in."""

import ctypes

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

TRIED = llvmlite.__version__.startswith("0.50.")


def dispose(passes: llvm.ModulePassManager) -> None:
    """Frees its 130 KB, which its own `close` leaks."""
    if TRIED:
        llvm.NewPassManager._dispose(passes)
        passes.detach()


def emit_object(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """Without llvmlite's global lock, so that threads compile at once. They share no context or machine."""
    if not TRIED:
        return bytes(machine.emit_object(module))
    with ffi.OutputString() as error:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    code = ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code
