"""Each of the GPU's scheduling passes on its own. None of this needs a GPU, or the simulated one."""

import numpy as np
import pytest
from interpreter import interpret
from kernel_builders import extents, graph_of, kernels_of

import schuss
from schuss.compiler.cuda import pipeline
from schuss.compiler.cuda.schedule.deterministic_scatter import deterministic_scatter
from schuss.compiler.cuda.schedule.estimate import cost
from schuss.compiler.cuda.schedule.gemm_match import as_gemm, isolate_gemm
from schuss.compiler.cuda.schedule.hazards import find_hazards
from schuss.compiler.cuda.schedule.launch_groups import LaunchPlanner
from schuss.compiler.cuda.schedule.launch_schedule import schedule
from schuss.compiler.cuda.schedule.mapping import KernelSignature, Mapping
from schuss.compiler.cuda.schedule.mapping_search import best_mapping, fits
from schuss.compiler.cuda.schedule.normalize import normalize
from schuss.compiler.cuda.schedule.split_k import split_k
from schuss.compiler.cuda.schedule.tile_fusion import footprint, strip_of
from schuss.compiler.cuda.target import Gpu
from schuss.compiler.unit import CompileUnit
from schuss.ir import primitives as p

H100 = Gpu(capability=90, sm_count=132)


def normalized(function, *shapes):
    return normalize(kernels_of(function, *shapes), H100.costs)


def row_sums():
    (kernel,) = normalized(lambda x: [x.sum(1)], (64, 512))
    return kernel


def two_layers(transposed=False):
    return normalized(lambda x, w: [((x @ w).T if transposed else x @ w) @ w], (32, 32), (32, 32))


def test_col2im_becomes_a_gather_with_the_same_result():
    windows = (p.Window(0, size=3, step=2),)
    before = graph_of(lambda x: [schuss.fold(x, windows, (9,))], (4, 3))
    after, x = deterministic_scatter(before), np.arange(12, dtype=np.float32).reshape(4, 3)
    assert {node.op for node in after.live()} & {p.COL2IM, p.SCATTER, p.GATHER} == {p.GATHER}
    assert interpret(after, [x])[0][0].tolist() == [0, 1, 5, 4, 11, 7, 17, 10, 11]


def test_normalize_coalesces_loops_and_inlines_a_cheap_scalar():
    assert extents(normalized(lambda x: [x + 1], (4, 6))) == [([24], [])]
    scaled = (lambda x, s: [x * s.exp()], (24,), ())
    assert (len(kernels_of(*scaled)), len(normalized(*scaled))) == (2, 1)


@pytest.mark.parametrize(("side", "gemms"), [(1024, [True, False]), (64, [False])])
def test_only_a_large_product_leaves_its_epilogue_for_cublas(side, gemms):
    (kernel,) = normalized(lambda a, b: [(a @ b).tanh()], (side, side), (side, side))
    assert [bool(as_gemm(part, H100.costs)) for part in isolate_gemm(kernel, H100.costs)] == gemms


@pytest.mark.parametrize(("length", "count"), [(1 << 22, 2), (256, 1)])
def test_only_a_long_sum_is_split(length, count):
    parts = split_k(*normalized(lambda x: [x.sum()], (length,)), H100)
    assert (len(parts), parts[0].points) == (count, length)


def test_a_mapping_deals_rows_to_blocks_and_terms_to_threads():
    mapping = Mapping(KernelSignature.of(row_sums(), H100.costs), (8, 32), (1, 4), reduction_first=True)
    assert (mapping.blocks, mapping.reduction_threads, mapping.trips, mapping.uses_shared) == (8, 32, 4, True)
    assert mapping.width(mapping.signature.inner.patterns[0]) == 4


def test_a_warp_that_reads_along_a_row_is_cheaper_and_the_search_does_no_worse():
    signature = KernelSignature.of(row_sums(), H100.costs)
    along, across = (cost(Mapping(signature, (8, 32), (1, 1), first)) for first in (True, False))
    assert along.busy < across.busy
    best = best_mapping(row_sums(), H100)
    assert fits(best.mapping)
    assert best.mapping.reduction_threads > best.mapping.output_threads
    assert best.time(132) <= along.on(8, 132)


def test_hazards_join_only_accesses_that_overlap():
    def function(x, y):
        joined = schuss.cat([x.sum(1), y.sum(1)])
        return [joined[:4].sum(), joined.sum()]

    kernels = normalized(function, (4, 8), (5, 8))
    hazards = find_hazards(kernels)
    (of_y,) = [kernel for kernel in kernels if extents([kernel]) == [([5], [8])]]
    readers = [kernel for kernel in kernels if any(h.earlier is of_y and h.is_raw for h in hazards[kernel])]
    assert hazards[of_y] == []
    assert extents(readers) == [([], [9])]


def test_a_strip_knows_its_rows_by_their_addresses():
    (kernel,) = normalized(lambda x, b: [x + b], (32, 10), (10,))
    strip = strip_of(kernel, 8)
    assert extents([strip.kernel]) == [([4, 10], [])]
    assert [footprint(access, strip) for access in kernel.loads] == [[(40, 8)], None]


@pytest.mark.parametrize("transposed", [False, True])
def test_layers_fuse_vertically_only_if_each_strip_reads_its_own_rows(transposed):
    kernels = two_layers(transposed)
    launch = LaunchPlanner(kernels, H100).launch(kernels, strips=8)
    assert launch is None if transposed else len(launch.vertical) == 2


def test_a_chain_and_an_independent_kernel_share_one_launch():
    kernels = [*two_layers(), row_sums()]
    (launch,) = schedule(kernels, H100, lambda name, text: None)
    assert [strip.whole for strip, _ in launch.vertical] == kernels[:2]
    assert [kernel for kernel, _ in launch.horizontal] == kernels[2:]


def test_every_pass_can_be_printed():
    texts = {}
    unit = CompileUnit(graph_of(lambda x, w: [(x @ w).tanh() @ w], (32, 32), (32, 32)))
    pipeline.compile_unit(unit, H100, lambda name, text: texts.update({name: text()}))
    assert " ".join(name for name, text in texts.items() if text) == (
        "trace hoist narrow simplify slice_writes shorter_sums blocking reroll sparse_updates sorting "
        "deterministic_scatter materialize lower fuse inplace "
        "normalize gemm_match split_k mapping launch_groups schedule memory_plan llvm assembly"
    )
