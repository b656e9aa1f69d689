"""The passes for a GPU, in order."""

from schuss.compiler.cuda.codegen.entry import ATTRIBUTES, emit_launch
from schuss.compiler.cuda.executable import ARENA, FAILURES, CudaCall, CudaExecutable
from schuss.compiler.cuda.schedule.deterministic_scatter import deterministic_scatter
from schuss.compiler.cuda.schedule.gemm_match import as_gemm, isolate_gemm
from schuss.compiler.cuda.schedule.launch_groups import Launch
from schuss.compiler.cuda.schedule.launch_schedule import schedule
from schuss.compiler.cuda.schedule.normalize import normalize
from schuss.compiler.cuda.schedule.split_k import split_k
from schuss.compiler.cuda.target import Gpu
from schuss.compiler.intmath import round_up
from schuss.compiler.llvm import jit
from schuss.compiler.llvm.builder import IRModule
from schuss.compiler.loopir.kernel import Buffer
from schuss.compiler.lowering.memory_plan import first_fit
from schuss.compiler.lowering.pipeline import listed, to_kernels
from schuss.compiler.passes.simplify import simplify
from schuss.compiler.program import Observer
from schuss.compiler.unit import CompileUnit

_ALIGNMENT = 256  # bytes, as cuBLAS likes


def compile_unit(unit: CompileUnit, gpu: Gpu, observe: Observer = lambda name, text: None) -> CudaExecutable:
    dense, rewrites = [None] * len(unit.graph.inputs), {"deterministic_scatter": deterministic_scatter}
    kernels, _, checks = to_kernels(unit, dense, simplify, observe, **rewrites)
    if any(kernel.all_reduce for kernel in kernels):
        raise ValueError('MPI ranks train on CPUs. Leave out either `comm` or device="cuda".')
    kernels = normalize(kernels, gpu.costs)
    observe("normalize", lambda: listed(kernels))
    kernels = [part for kernel in kernels for part in isolate_gemm(kernel, gpu.costs)]
    observe("gemm_match", lambda: listed(kernels))
    kernels = [part for kernel in kernels for part in split_k(kernel, gpu)]
    observe("split_k", lambda: listed(kernels))
    launches = schedule(kernels, gpu, observe)
    observe("schedule", lambda: listed(launches))

    uses = [[buffer for buffer in launch.buffers if buffer.slot is None] for launch in launches]
    offsets, arena_bytes = first_fit(uses, 0, _aligned_bytes)
    observe("memory_plan", lambda: listed(f"{buffer} at byte {at}" for buffer, at in offsets.items()))
    module = IRModule()
    calls = [_call(module, launch, offsets, bool(checks), gpu) for launch in launches]
    text = module.text(ATTRIBUTES, "ptx_kernel")
    observe("llvm", lambda: text)
    code = assemble(text, gpu)
    observe("assembly", code.decode)
    return CudaExecutable(code, arena_bytes, calls, checks)


def assemble(text: str, gpu: Gpu) -> bytes:
    return jit.assembly(text, gpu, optimise=True).encode()


def _aligned_bytes(buffer: Buffer) -> int:
    return round_up(buffer.size * buffer.dtype.itemsize, _ALIGNMENT)


def _call(module: IRModule, launch: Launch, offsets: dict[Buffer, int], checks: bool, gpu: Gpu) -> CudaCall:
    def pointer(buffer: Buffer, elements: int = 0) -> tuple[int, int]:
        slot, start = (ARENA, offsets[buffer]) if buffer.slot is None else (buffer.slot, 0)
        return slot, start + elements * buffer.dtype.itemsize

    if found := as_gemm(launch.kernels[0], gpu.costs):
        gemm, accesses = found
        return CudaCall(None, gemm, [pointer(at.buffer, at.indices[0].constant) for at in accesses])
    name, blocks = emit_launch(module, launch, checks, gpu)
    return CudaCall(name, [blocks], [(FAILURES, 0), *map(pointer, launch.buffers)])
