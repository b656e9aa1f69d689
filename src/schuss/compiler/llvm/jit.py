"""From LLVM IR to machine code, and from machine code to addresses in this process."""

import re
import weakref
from typing import Protocol

import llvmlite.binding as llvm

from schuss.compiler.llvm import llvmlite_private

# Nothing may call into a C library: no `memset` for a loop of zeros, no `__chkstk` for a large frame.
ATTRIBUTES = 'nounwind noredzone "no-builtins" "probe-stack"="inline-asm"'

_BADLY_MODELLED = "ampere1b", "oryon-1"  # LLVM aborts on a pair of loads when it schedules for these

# Engines that are no longer used. The next `Library` frees them, since a fork waits for that and not for a
# finaliser, which would be holding llvmlite's lock.
_unused: list[llvm.ExecutionEngine] = []


class Processor(Protocol):
    """As LLVM names it."""

    @property
    def triple(self) -> str: ...

    @property
    def cpu(self) -> str: ...

    @property
    def features(self) -> str: ...


def _machine(target: Processor) -> llvm.TargetMachine:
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
        cpu, features, opt=2, reloc="pic", codemodel="small"
    )


def _parsed(text: str, target: Processor, machine: llvm.TargetMachine, optimise: bool) -> llvm.ModuleRef:
    if "windows" in target.triple and target.triple.startswith("x86"):
        text = re.sub(r"(?:ccc )?void (?=[@%](?!llvm\.))", "win64cc void ", text)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    if optimise:
        options = llvm.PipelineTuningOptions(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
        builder = llvm.create_pass_builder(machine, options)
        passes = builder.getModulePassManager()
        passes.run(module, builder)
        llvmlite_private.dispose(passes)
    return module


def machine_code(text: str, target: Processor, optimise: bool = False) -> bytes:
    """Kernels arrive already tiled and unrolled, so LLVM's own optimiser is needed only to inline."""
    machine = _machine(target)
    return llvmlite_private.emit_object(machine, _parsed(text, target, machine, optimise))


def assembly(text: str, target: Processor, optimise: bool = False) -> str:
    machine = _machine(target)
    return str(machine.emit_assembly(_parsed(text, target, machine, optimise)))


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
