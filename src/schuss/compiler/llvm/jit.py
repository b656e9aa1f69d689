"""From LLVM IR to machine code, and from machine code to addresses in this process."""

import re
import weakref
from collections.abc import Callable
from typing import Protocol

import llvmlite.binding as llvm

from schuss.compiler.llvm import llvmlite_private

# Nothing may call into a C library: no `memset` for a loop of zeros, no `__chkstk` for a large frame.
ATTRIBUTES = 'nounwind noredzone "no-builtins" "probe-stack"="inline-asm"'

_BADLY_MODELLED = "ampere1b", "oryon-1"  # LLVM aborts on a pair of loads when it schedules for these

# Engines that are no longer used. The next `Library` frees them, since a fork waits for that and not for a
# finaliser, which would be holding llvmlite's lock.
_unused: list[llvm.ExecutionEngine] = []

Passes = Callable[[llvm.PassBuilder], llvm.ModulePassManager]  # that run before code generation


class Processor(Protocol):
    """As LLVM names it."""

    @property
    def triple(self) -> str: ...

    @property
    def cpu(self) -> str: ...

    @property
    def features(self) -> str: ...


def _machine(target: Processor, level: int = 2) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, features = target.triple, target.features
    if "windows" in triple:
        # LLVM loads only ELF there, and probes the stack inline only for other systems. So the code is
        # Linux's, but for Windows' calling convention and the register that it keeps to itself on Arm.
        triple = triple.partition("-")[0] + "-unknown-linux-gnu"
        features += "" if triple.startswith("x86") else ",+reserve-x18"
    cpu = "generic" if target.cpu in _BADLY_MODELLED else target.cpu
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=level, reloc="pic", codemodel="small"
    )


class ParsedModule:
    """To be compiled once, on any thread. `level` is that of code generation."""

    def __init__(self, text: str, target: Processor, level: int = 2) -> None:
        if "windows" in target.triple and target.triple.startswith("x86"):
            text = re.sub(r"(?:ccc )?void (?=[@%](?!llvm\.))", "win64cc void ", text)
        self._machine = machine = _machine(target, level)
        self._module = module = llvm.parse_assembly(text, llvm.create_context())
        # In a cycle, such as a traceback's, the collector might otherwise free the module's context first.
        weakref.finalize(self, module.close).atexit = False
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()

    def machine_code(self, passes: Passes | None = None) -> bytes:
        return llvmlite_private.emit_object(self._machine, self._after(passes))

    def assembly(self, passes: Passes | None = None) -> str:
        return str(self._machine.emit_assembly(self._after(passes)))

    def _after(self, passes: Passes | None) -> llvm.ModuleRef:
        if passes:
            options = llvm.PipelineTuningOptions(speed_level=2)
            options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
            builder = llvm.create_pass_builder(self._machine, options)
            manager = passes(builder)
            manager.run(self._module, builder)
            llvmlite_private.dispose(manager)
        return self._module


def inlining(_: llvm.PassBuilder) -> llvm.ModulePassManager:
    """Kernels arrive tiled and unrolled, so the rest of -O2 would double the time and gain nothing."""
    manager = llvm.ModulePassManager()
    manager.add_global_opt_pass()  # makes the calls direct
    manager.add_always_inliner_pass()
    manager.add_global_dead_code_eliminate_pass()
    manager.add_instruction_combine_pass()
    return manager


def machine_code(text: str, target: Processor, passes: Passes | None = None) -> bytes:
    return ParsedModule(text, target).machine_code(passes)


def assembly(text: str, target: Processor, optimise: bool = False) -> str:
    return ParsedModule(text, target).assembly(llvm.PassBuilder.getModulePassManager if optimise else None)


class Library:
    """Object files linked and loaded into this process, for as long as this object lives."""

    def __init__(self, host: Processor, *objects: bytes) -> None:
        """The caller holds `locks.compiling`."""
        while _unused:
            _unused.pop().close()
        # llvmlite's memory manager keeps code and constants together, as the small code model needs.
        empty = llvm.parse_assembly("", llvm.create_context())
        self._engine = llvm.create_mcjit_compiler(empty, _machine(host), use_lmm=True)
        weakref.finalize(self, _unused.append, self._engine)
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))
