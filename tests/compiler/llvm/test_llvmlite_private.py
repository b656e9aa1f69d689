"""These fail if llvmlite changes the private names that we use, or the reasons for using them."""

import ctypes
import gc
import threading
import weakref

import llvmlite.binding as llvm
import pytest
from llvmlite.binding import ffi

from schuss.compiler.cpu.target import host
from schuss.compiler.llvm import jit, llvmlite_private

TEXT = "define i64 @twice(i64 %x) {\n%y = add i64 %x, %x\nret i64 %y\n}"


def test_the_private_entry_point_takes_what_we_pass():
    emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
    error = ctypes.POINTER(ctypes.c_char_p)
    assert list(emit.argtypes) == [ffi.LLVMTargetMachineRef, ffi.LLVMModuleRef, ctypes.c_int, error]


def test_a_pass_manager_still_inherits_a_dispose_that_frees_nothing():
    assert llvm.ModulePassManager._dispose is ffi.ObjectRef._dispose
    assert llvm.NewPassManager._dispose is not ffi.ObjectRef._dispose


@pytest.mark.skipif(not llvmlite_private.TRIED, reason="this llvmlite is used through public names")
def test_code_is_generated_outside_llvmlites_lock(monkeypatch):
    entry, locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory, []

    def spy(*arguments, emit=entry._cfn):
        other = threading.Thread(target=llvm.get_process_triple)  # which takes the lock
        other.start()
        other.join(10)
        locked.append(other.is_alive())
        return emit(*arguments)

    monkeypatch.setattr(entry, "_cfn", spy)
    jit.machine_code(TEXT, host())
    assert locked == [False]


def test_an_untried_llvmlite_is_used_through_public_names_alone(monkeypatch):
    expected = jit.machine_code(TEXT, host(), jit.inlining)
    monkeypatch.setattr(llvmlite_private, "TRIED", False)
    monkeypatch.delattr(llvmlite_private, "ffi")
    monkeypatch.delattr(llvm.NewPassManager, "_dispose")
    assert jit.machine_code(TEXT, host(), jit.inlining) == expected


def test_a_module_in_a_cycle_is_freed_before_its_context():
    parsed = jit.ParsedModule(TEXT, host())
    parsed.cycle, freed = parsed, weakref.ref(parsed._module)
    del parsed
    gc.collect()  # which would crash
    assert freed() is None
