"""The passes for a CPU, in order, each with the name by which `Program.explain` prints its result."""

from functools import partial

from schuss.compiler.cpu.codegen.entry import emit_program
from schuss.compiler.cpu.codegen.parallel_compile import CompilingModule
from schuss.compiler.cpu.codegen.stopwatch import Stopwatch
from schuss.compiler.cpu.executable import CpuExecutable
from schuss.compiler.cpu.schedule.barriers import place_barriers
from schuss.compiler.cpu.schedule.bf16_packing import pack_bfloat16
from schuss.compiler.cpu.schedule.dedup import deduplicate
from schuss.compiler.cpu.schedule.layout import choose_layouts
from schuss.compiler.cpu.schedule.loop_plan import plan_nest
from schuss.compiler.cpu.schedule.memory import localise, plan_arena
from schuss.compiler.cpu.schedule.operands.input_copies import InputCopies
from schuss.compiler.cpu.schedule.operands.setup import Setup
from schuss.compiler.cpu.schedule.partition import partition_kernels
from schuss.compiler.cpu.schedule.prefetch_queues import plan_queues
from schuss.compiler.cpu.schedule.sparse.marks import mark_sparse_factors, settle_marks
from schuss.compiler.cpu.schedule.split_k import split_reductions
from schuss.compiler.cpu.schedule.tile_fusion import fuse_tiles
from schuss.compiler.cpu.schedule.wavefronts import to_wavefronts
from schuss.compiler.cpu.target import Target
from schuss.compiler.llvm import jit
from schuss.compiler.lowering.invariants import copy_invariant_operands
from schuss.compiler.lowering.pipeline import Rewrite, listed, to_kernels
from schuss.compiler.passes.blocking import block_regions
from schuss.compiler.passes.segments import sum_by_segments
from schuss.compiler.passes.simplify import simplify
from schuss.compiler.passes.sorting import expand_sorts
from schuss.compiler.passes.sorting.long_sorts import radix_sort
from schuss.compiler.passes.winograd import WinogradCosts, apply_winograd
from schuss.compiler.program import Observer
from schuss.compiler.unit import CompileUnit
from schuss.ir.graph import Graph


def compile_unit(
    unit: CompileUnit,
    target: Target,
    most_threads: int,
    observe: Observer = lambda name, text: None,
    stopwatch: Stopwatch | None = None,
) -> CpuExecutable:
    bfloat16, costs = unit.precision == "bfloat16" and target.fast_bfloat16, target.costs

    def winograd(graph: Graph) -> Graph:
        cached = costs.winograd_cached_element, target.l2_bytes / costs.strips_in_l2
        prices = WinogradCosts(costs.winograd_start, costs.winograd_element, costs.winograd_weight, *cached)
        # Its sums cancel, for which bfloat16 has too few digits.
        return graph if bfloat16 else apply_winograd(graph, prices, target.lanes)

    def segments(graph: Graph) -> Graph:
        return sum_by_segments(
            graph, costs.min_segment_width, costs.min_segment_elements, costs.max_plain_terms
        )

    rewrites: dict[str, Rewrite] = {
        "blocking": partial(block_regions, costs=costs.blocking),
        "sorting": partial(expand_sorts, long_sort=radix_sort),
        "segments": segments,
        "winograd": winograd,
    }
    kernels, movable, checks = to_kernels(unit, unit.layouts(), simplify, observe, **rewrites)
    kernels = copy_invariant_operands(kernels)
    observe("invariants", lambda: listed(kernels))
    kernels = pack_bfloat16(kernels, target) if bfloat16 else kernels
    observe("bf16_packing", lambda: listed(kernels))
    kernels = mark_sparse_factors(kernels, target)
    observe("sparse", lambda: listed(kernels))
    setup = Setup(kernels, unit) if unit.in_series else None
    copies = InputCopies(costs)
    kernels = copies.offered(setup.rest if setup else kernels)
    observe("input_copies", lambda: listed(kernels))
    vectorised = settle_marks(copies.settled(choose_layouts(kernels, target)))
    observe("layout", lambda: listed(vectorised))
    vectorised = split_reductions(vectorised, target)
    observe("split_k", lambda: listed(vectorised))
    vectorised = setup.before(vectorised, target) if setup else vectorised
    observe("setup", lambda: listed(vectorised))
    members, threads = partition_kernels(vectorised, target, most_threads)
    observe("partition", lambda: listed(members))
    wavefronts, guarded = to_wavefronts(members, in_order=threads == 1)
    observe("wavefronts", lambda: listed(f"# wavefront\n{listed(each)}" for each in wavefronts))
    fused = fuse_tiles(wavefronts, target, serial=threads == 1)
    observe("tile_fusion", lambda: listed(f"# wavefront\n{listed(each)}" for each in fused))
    supersteps = place_barriers(fused, guarded, costs, serial=threads == 1)
    observe("schedule", lambda: listed(supersteps))
    local = localise(members, supersteps, threads, target) if threads > 1 else {}
    calls, distinct = deduplicate([member for each in supersteps for member in each.members], target)
    observe("dedup", lambda: listed(canonical.kernel for canonical in distinct))
    nests = {canonical: plan_nest(canonical, target) for canonical in distinct}
    queues, nests = plan_queues(supersteps, calls, nests, costs)
    observe("loop_plan", lambda: listed(nests.values()))
    arena = plan_arena(supersteps, local, calls, nests, len(checks))
    observe("memory", arena.__str__)
    with CompilingModule(target, most_threads) as module:
        emit_program(module, supersteps, threads, calls, nests, queues, arena, target, stopwatch)
        observe("llvm", lambda: module.text(jit.ATTRIBUTES))
        observe("assembly", module.assembly)
        code = module.machine_code()

    moves = [(buffer.slot or 0, buffer.strides, buffer.size) for buffer in movable if buffer.strides]
    size = arena.shared_size + threads * arena.own_size
    cycles = sum(each.cycles * each.kernel.repeats * each.partitions for each in members)
    return CpuExecutable(code, size, threads, moves, checks, arena.zeros(threads), cycles)
