"""The passes for a GPU, in order."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter

from schuss.compiler.cuda.codegen.entry import ATTRIBUTES, emit_flags, emit_launch
from schuss.compiler.cuda.executable import ALL_REDUCE, ARENA, FAILURES, CudaCall, CudaExecutable
from schuss.compiler.cuda.schedule.deterministic_scatter import deterministic_scatter
from schuss.compiler.cuda.schedule.gemm_match import as_gemm, isolate_gemm
from schuss.compiler.cuda.schedule.launch_groups import Launch
from schuss.compiler.cuda.schedule.launch_schedule import schedule
from schuss.compiler.cuda.schedule.normalize import normalize
from schuss.compiler.cuda.schedule.split_k import split_k
from schuss.compiler.cuda.target import Gpu
from schuss.compiler.intmath import round_up
from schuss.compiler.llvm import jit
from schuss.compiler.llvm.all_reduce import length_of
from schuss.compiler.llvm.builder import IRModule
from schuss.compiler.loopir.kernel import Access, Buffer, LoopIndex
from schuss.compiler.loopir.loops import by_inner_loop, lifetimes_over_loops
from schuss.compiler.lowering.memory_plan import first_fit
from schuss.compiler.lowering.pipeline import Rewrite, listed, to_kernels
from schuss.compiler.passes.blocking import block_regions
from schuss.compiler.passes.simplify import simplify
from schuss.compiler.passes.sorting import expand_sorts
from schuss.compiler.passes.sorting.long_sorts import bitonic_sort
from schuss.compiler.program import Observer
from schuss.compiler.unit import CompileUnit

_ALIGNMENT = 256  # bytes, as cuBLAS likes

_Steps = dict[LoopIndex, int]  # outermost first
_Call = Callable[[_Steps], CudaCall]


def compile_unit(unit: CompileUnit, gpu: Gpu, observe: Observer = lambda name, text: None) -> CudaExecutable:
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
    emitted = [(at.loop, call) for at in launches for call in _calls(module, at, offsets, bool(checks), gpu)]
    calls = list(_unrolled(emitted, {}))
    text = module.text(ATTRIBUTES, "ptx_kernel")
    observe("llvm", lambda: text)
    code = assemble(text, gpu)
    observe("assembly", code.decode)
    return CudaExecutable(code, arena_bytes, calls, checks)


def assemble(text: str, gpu: Gpu) -> bytes:
    return jit.assembly(text, gpu, optimise=True).encode()


def _aligned_bytes(buffer: Buffer) -> int:
    return round_up(buffer.size * buffer.dtype.itemsize, _ALIGNMENT)


def _unrolled(calls: list[tuple[LoopIndex | None, _Call]], steps: _Steps) -> Iterator[CudaCall]:
    """A loop's code is compiled once, and launched for each of its steps."""
    for loop, run in by_inner_loop(calls, itemgetter(0), next(reversed(steps), None)):
        if loop is None:
            yield from (call(steps) for _, call in run)
        else:
            for step in range(loop.extent)[:: -1 if loop.reverse else 1]:
                yield from _unrolled(run, steps | {loop: step})


def _calls(
    module: IRModule, launch: Launch, offsets: dict[Buffer, int], checks: bool, gpu: Gpu
) -> list[_Call]:
    def pointer(buffer: Buffer, elements: int = 0) -> tuple[int, int]:
        slot, start = (ARENA, offsets[buffer]) if buffer.slot is None else (buffer.slot, 0)
        return slot, start + elements * buffer.dtype.itemsize

    if found := as_gemm(launch.kernels[0], gpu.costs):
        gemm, accesses = found
        return [lambda steps: CudaCall(None, gemm, [pointer(a.buffer, _origin(a, steps)) for a in accesses])]
    if all_reduce := launch.kernels[0].all_reduce:
        message, handles = (pointer(arg.payload.buffer) for arg in all_reduce.args)
        before, after = (
            CudaCall(name, [1], [(FAILURES, 0), message]) for name in emit_flags(module, all_reduce, gpu)
        )
        summing = CudaCall(ALL_REDUCE, [length_of(all_reduce), all_reduce.dtype.name], [message, handles])
        return [lambda _: before, lambda _: summing, lambda _: after]
    name, blocks = emit_launch(module, launch, checks, gpu)
    pointers = [(FAILURES, 0), *map(pointer, launch.buffers)]
    return [lambda steps: CudaCall(name, [blocks], pointers, list(steps.values()))]


def _origin(access: Access, steps: _Steps) -> int:
    (index,) = access.indices
    return index.constant + sum(index.factor(loop) * step for loop, step in steps.items())
