"""The passes for a GPU, in order."""

from functools import partial

from schuss.compiler.cuda.codegen.calls import CallEmitter
from schuss.compiler.cuda.codegen.entry import ATTRIBUTES
from schuss.compiler.cuda.executable import CudaExecutable
from schuss.compiler.cuda.schedule.deterministic_scatter import deterministic_scatter
from schuss.compiler.cuda.schedule.gemm_match import isolate_gemm
from schuss.compiler.cuda.schedule.launch_groups import Launch
from schuss.compiler.cuda.schedule.launch_schedule import schedule
from schuss.compiler.cuda.schedule.normalize import normalize
from schuss.compiler.cuda.schedule.split_k import split_k
from schuss.compiler.cuda.target import Gpu
from schuss.compiler.intmath import round_up
from schuss.compiler.llvm import jit
from schuss.compiler.llvm.builder import IRModule
from schuss.compiler.loopir.kernel import Buffer
from schuss.compiler.loopir.loops import lifetimes_over_loops
from schuss.compiler.lowering.memory_plan import first_fit
from schuss.compiler.lowering.pipeline import Rewrite, listed, to_kernels
from schuss.compiler.passes.blocking import block_regions
from schuss.compiler.passes.simplify import simplify
from schuss.compiler.passes.sorting import expand_sorts
from schuss.compiler.passes.sorting.long_sorts import bitonic_sort
from schuss.compiler.program import Observer
from schuss.compiler.unit import CompileUnit

_ALIGNMENT = 256  # bytes, as cuBLAS likes


def compile_unit(
    unit: CompileUnit,
    gpu: Gpu,
    observe: Observer = lambda name, text: None,
    timed: list[Launch] | None = None,
) -> CudaExecutable:
    """Given the list `timed`, it puts the launches there, and its code times each."""
    gpu = gpu._replace(bfloat16=unit.precision == "bfloat16" and gpu.capability >= 80)
    rewrites: dict[str, Rewrite] = {
        "blocking": partial(block_regions, costs=gpu.costs.blocking),
        "sorting": partial(expand_sorts, long_sort=bitonic_sort),
        "deterministic_scatter": deterministic_scatter,
    }
    kernels, _, checks = to_kernels(unit, [None] * len(unit.graph.inputs), simplify, observe, **rewrites)
    kernels = normalize(kernels, gpu.costs)
    observe("normalize", lambda: listed(kernels))
    kernels = [part for kernel in kernels for part in isolate_gemm(kernel, gpu.costs)]
    observe("gemm_match", lambda: listed(kernels))
    kernels = [part for kernel in kernels for part in split_k(kernel, gpu)]
    observe("split_k", lambda: listed(kernels))
    launches = schedule(kernels, gpu, observe)
    observe("schedule", lambda: listed(launches))

    uses = [[buffer for buffer in launch.buffers if buffer.slot is None] for launch in launches]
    uses = lifetimes_over_loops(uses, [launch.loop for launch in launches])
    offsets, arena_bytes = first_fit(uses, 0, _aligned_bytes)
    observe("memory_plan", lambda: listed(f"{buffer} at byte {at}" for buffer, at in offsets.items()))
    module = IRModule()
    calls = CallEmitter(module, offsets, bool(checks), gpu).emit(launches, timed is not None)
    if timed is not None:
        timed += launches
    text = module.text(ATTRIBUTES, "ptx_kernel")
    observe("llvm", lambda: text)
    code = assemble(text, gpu)
    observe("assembly", code.decode)
    return CudaExecutable(code, arena_bytes, calls, checks, any(each.repeats_program for each in launches))


def assemble(text: str, gpu: Gpu) -> bytes:
    return jit.assembly(text, gpu, optimise=True).encode()


def _aligned_bytes(buffer: Buffer) -> int:
    return round_up(buffer.size * buffer.dtype.itemsize, _ALIGNMENT)
