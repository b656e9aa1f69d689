"""The passes for a CPU, in order."""

from schuss.compiler.cpu.codegen.entry import emit_program
from schuss.compiler.cpu.codegen.parallel_compile import compile_in_parallel
from schuss.compiler.cpu.executable import CpuExecutable
from schuss.compiler.cpu.schedule.barriers import schedule
from schuss.compiler.cpu.schedule.bf16_packing import pack_bfloat16
from schuss.compiler.cpu.schedule.layout import choose_layouts
from schuss.compiler.cpu.schedule.split_k import split_reductions
from schuss.compiler.cpu.target import Target
from schuss.compiler.llvm import jit
from schuss.compiler.lowering.pipeline import listed, to_kernels
from schuss.compiler.passes.simplify import simplify
from schuss.compiler.passes.winograd import apply_winograd
from schuss.compiler.program import Observer
from schuss.compiler.unit import CompileUnit
from schuss.ir.graph import Graph


def compile_unit(
    unit: CompileUnit, target: Target, most_threads: int, observe: Observer = lambda name, text: None
) -> CpuExecutable:
    bfloat16 = unit.precision == "bfloat16" and target.fast_bfloat16

    def rewrite(graph: Graph) -> Graph:
        # Winograd's sums cancel, for which bfloat16 has too few digits.
        graph, costs = simplify(graph), target.costs
        return graph if bfloat16 else apply_winograd(graph, costs.winograd_start, costs.winograd_element)

    kernels, movable, checks = to_kernels(unit, unit.layouts(), rewrite, observe)
    if bfloat16:
        kernels = pack_bfloat16(kernels, target)
    vectorised = split_reductions(choose_layouts(kernels, target), target)
    supersteps, threads = schedule(vectorised, target, most_threads)
    observe("schedule", lambda: listed(supersteps))
    module, arena_bytes, inlined = emit_program(supersteps, threads, len(checks), target)
    observe("llvm", lambda: module.text(jit.ATTRIBUTES))
    observe("assembly", lambda: jit.assembly(module.text(jit.ATTRIBUTES), target, inlined))

    code = compile_in_parallel(module, target, inlined, most_threads)
    moves = [(buffer.slot or 0, buffer.strides, buffer.size) for buffer in movable if buffer.strides]
    return CpuExecutable(code, arena_bytes, threads, moves, checks)
