"""Each scheduling pass on its own. The first test of each is the example in its module's docstring."""

from dataclasses import replace

import numpy as np
import pytest
from cpu_targets import TARGETS
from kernel_builders import extents, kernels_of

from schuss.compiler.cpu.schedule import tile_fusion
from schuss.compiler.cpu.schedule.barriers import Superstep, place_barriers
from schuss.compiler.cpu.schedule.bf16_packing import DOT, PAIR, pack_bfloat16
from schuss.compiler.cpu.schedule.dedup import deduplicate
from schuss.compiler.cpu.schedule.layout import Vectorised, choose_layouts
from schuss.compiler.cpu.schedule.loop_plan import plan_nest
from schuss.compiler.cpu.schedule.memory import localise, plan_arena
from schuss.compiler.cpu.schedule.min_sum import Candidate, Preference, solve
from schuss.compiler.cpu.schedule.partition import AxisSplit, partition_kernels, partitioned
from schuss.compiler.cpu.schedule.prefetch_queues import plan_queues
from schuss.compiler.cpu.schedule.register_tile import best_tile
from schuss.compiler.cpu.schedule.split_k import split_reductions
from schuss.compiler.cpu.schedule.tile_fusion import FusionGroup, fuse_tiles
from schuss.compiler.cpu.schedule.wavefronts import to_wavefronts
from schuss.compiler.loopir.kernel import Access, Axis, Buffer, Index, Kernel, Store, expression, load
from schuss.compiler.loopir.view_indexing import dense_strides
from schuss.ir import primitives as p

AVX2 = TARGETS["avx2"]
FLOAT32 = np.dtype(np.float32)


def with_costs(**costs):
    return replace(AVX2, costs=AVX2.costs._replace(**costs))


def laid_out(function, *shapes):
    return choose_layouts(kernels_of(function, *shapes), AVX2)


def unsplit(function, *shapes):
    return [partitioned(*kernel, (), AVX2) for kernel in laid_out(function, *shapes)]


def nest_of(function, *shapes):
    _, (canonical,) = deduplicate(unsplit(function, *shapes), AVX2)
    return plan_nest(canonical, AVX2)


def dense(*shape):
    return Buffer(shape, FLOAT32, strides=dense_strides(shape), size=int(np.prod(shape)))


def by_hand(formula, operand, result, split):
    """A copy or a sum, written as for `einsum`, which two threads divide along the axis `split`."""
    read, written = formula.split("->")
    axes = dict(zip(read + written, map(Axis, operand.shape + result.shape), strict=True))

    def access(buffer, letters):
        return Access(buffer, tuple(Index.of(axes[letter]) for letter in letters))

    free, reduced = tuple(axes[n] for n in written), tuple(axes[n] for n in read if n not in written)
    value = load(access(operand, read))
    value = expression(p.SUM, (value,), FLOAT32, frozenset(reduced)) if reduced else value
    kernel = Kernel(free, reduced, (Store(access(result, written), value),))
    return partitioned(kernel, free[-1], (AxisSplit(axes[split], axes[split].extent // 2),), AVX2)


def softmax(x):
    e = x.exp()
    return [e / e.sum(1, keepdim=True)]


def test_bf16_packing_converts_each_operand_and_halves_the_reduction():
    kernels = pack_bfloat16(kernels_of(lambda a, b: [a @ b], (64, 64), (64, 64)), AVX2)
    assert extents(kernels) == [([64, 32], []), ([32, 64], []), ([64, 64], [32])]
    assert [kernel.stores[0].value.op for kernel in kernels[:2]] == [PAIR, PAIR]
    assert kernels[2].reductions[0].args[0].op is DOT


@pytest.mark.parametrize(("units", "vector", "strides"), [(3, 0, (1, 64)), (64, 1, (64, 1))])
def test_layout_puts_the_batch_innermost_only_in_a_narrow_layer(units, vector, strides):
    first, _ = laid_out(lambda x, w, v: [(x @ w).tanh() @ v], (64, 32), (32, units), (units, 1))
    assert first.vector is first.kernel.free[vector]
    assert first.kernel.stores[0].access.buffer.strides == strides


@pytest.mark.parametrize(
    ("rows", "loops"),
    [
        (4096, [([16, 64], [256]), ([64], [16])]),
        (1024, [([16, 64], [64]), ([64], [16])]),
        (256, [([4, 64], [64]), ([64], [4])]),
        (100, [([64], [100])]),
    ],
)
def test_split_k_cuts_a_long_sum_into_chunks_and_a_shorter_one_into_quarters(rows, loops):
    split = split_reductions(laid_out(lambda x: [x.sum(0)], (rows, 64)), AVX2)
    assert extents(kernel for kernel, _ in split) == loops


def test_partition_keeps_each_threads_rows_from_layer_to_layer():
    kernels = laid_out(lambda x, w, v: [x @ w @ v], *[(64, 64)] * 3)
    members, threads = partition_kernels(kernels, AVX2, most_threads=2)
    assert threads == 2
    assert [member.splits for member in members] == [(AxisSplit(k.free[0], 32),) for k, _ in kernels]


@pytest.mark.parametrize(("offered", "taken"), [(6, 6), (16, 16), (49, 32), (64, 32)])
def test_partition_takes_all_threads_or_a_power_of_two(offered, taken):
    kernels = laid_out(lambda x, w, v: [x @ w @ v], (768, 192), (192, 192), (192, 192))
    assert partition_kernels(kernels, AVX2, offered)[1] == taken


@pytest.mark.parametrize("rows", [1, 3])
def test_partition_takes_no_threads_that_would_only_wait(rows):
    kernels = laid_out(lambda x: [x.exp()], (rows, 16))
    assert partition_kernels(kernels, with_costs(min_thread_work=0, false_sharing=0), 64)[1] == rows


def test_partition_keeps_a_threads_rows_where_their_reader_adds_a_halo():
    kernels = laid_out(lambda x: [(e := x.exp())[:-2] + e[1:-1] + e[2:], e.sum(1)], (256, 4096))
    members, threads = partition_kernels(kernels, AVX2, most_threads=8)
    assert threads == 8
    assert all(member.splits == (AxisSplit(member.kernel.free[0], 32),) for member in members)


def test_partition_leaves_a_short_program_to_one_thread():
    (member,), threads = partition_kernels(laid_out(lambda x: [x + 1], (8, 64)), AVX2, most_threads=8)
    assert (threads, member.splits) == (1, ())


@pytest.mark.parametrize(("price", "axis"), [(0, 1), (AVX2.costs.false_sharing, 0)])
def test_false_sharing_turns_a_partition_by_columns_into_one_by_rows(price, axis):
    """An odd number of rows makes columns the more even cut, but their stores meet in every row."""
    kernel = by_hand("ij->ij", dense(3, 256), dense(3, 256), split="i").kernel
    target = with_costs(min_thread_work=1, false_sharing=price)
    (member,), _ = partition_kernels([Vectorised(kernel, kernel.free[1])], target, most_threads=2)
    assert [split.axis for split in member.splits] == [member.kernel.free[axis]]


def test_a_wavefront_ends_only_where_a_thread_reads_anothers_results():
    exp = dense(64, 64)
    a = by_hand("ij->ij", dense(64, 64), exp, split="i")
    b = by_hand("ij->j", exp, dense(64), split="j")
    c = by_hand("ij->i", exp, dense(64), split="i")
    assert to_wavefronts([a, b, c], in_order=False) == ([[a, c], [b]], None)


@pytest.mark.parametrize(
    ("formula", "operand", "late"), [("i->ij", (64,), True), ("ij->ij", (64, 64), False)]
)
def test_a_kernel_runs_just_before_its_reader_only_if_it_expands(formula, operand, late):
    middle, result = dense(64, 64), dense(64, 64)
    writer = by_hand(formula, dense(*operand), result, split="i")
    first = by_hand("ij->ij", dense(64, 64), middle, split="i")
    second = by_hand("ij->j", middle, dense(64), split="j")
    reader = by_hand("ij->ij", result, middle, split="i")  # it overwrites what `second` reads
    wavefronts, _ = to_wavefronts([writer, first, second, reader], in_order=False)
    early, last = ([first], [writer, reader]) if late else ([writer, first], [reader])
    assert wavefronts == [early, [second], last]


def test_tile_fusion_keeps_one_strip_of_a_softmaxs_exponentials():
    members, threads = partition_kernels(laid_out(softmax, (3840, 256)), AVX2, most_threads=1)
    ((group,),) = fuse_tiles([members], AVX2, serial=True)
    assert (threads, group.partition) == (1, 3840)
    assert [member.splits[0].size for member in group.members] == [120, 120]
    assert [buffer.shape for buffer in group.private] == [(120, 256), (120,)]


def test_tile_fusion_takes_in_a_sum_by_chunks_and_puts_off_what_does_not_fit():
    rows, sums, other = dense(4096, 256), dense(16, 256), dense(4096, 256)
    writer = by_hand("ij->ij", dense(4096, 256), rows, split="i")
    whole = by_hand("ij->ij", other, dense(4096, 256), split="i")._replace(splits=())
    source = by_hand("ij->ij", dense(4096, 256), other, split="i")
    chunk, row, column = Axis(16), Axis(256), Axis(256)
    term = load(Access(rows, (Index.sum([(Index.of(chunk), 256), (Index.of(row), 1)]), Index.of(column))))
    total = expression(p.SUM, (term,), FLOAT32, frozenset([row]))
    stores = (Store(Access(sums, (Index.of(chunk), Index.of(column))), total),)
    reader = partitioned(Kernel((chunk, column), (row,), stores), column, (AxisSplit(chunk, 8),), AVX2)
    chain = [source, writer, whole, reader]
    assert list(tile_fusion._runs(chain, AVX2)) == [[source, writer, reader], [whole]]
    ((group,),) = fuse_tiles([[writer, reader]], AVX2, serial=False)
    assert [member.splits[0].size for member in group.members] == [256, 1]
    assert rows in group.private
    assert rows.shape == (256, 256)


def test_a_product_prefetches_the_rows_that_later_kernels_touch_first():
    kernels = laid_out(lambda x, w: softmax(x @ w), (4096, 96), (96, 128))
    members, _ = partition_kernels(kernels, AVX2, most_threads=2)
    ((group,),) = fuse_tiles([members], AVX2, serial=False)
    calls, distinct = deduplicate(group.members, AVX2)
    nests = {canonical: plan_nest(canonical, AVX2) for canonical in distinct}
    queues, nests = plan_queues([Superstep([group])], calls, nests, AVX2.costs)
    ((product, spans),), rows = queues.items(), group.members[0].splits[0].size
    assert [(span.size, span.of_next_strip) for span in spans] == [(rows * 512, False), (rows * 384, True)]
    assert [nest for nest in nests.values() if nest.queued_lines] == [nests[calls[product][0].canonical]]


def test_tile_fusion_leaves_what_fits_the_cache():
    members, _ = partition_kernels(laid_out(softmax, (128, 256)), AVX2, most_threads=2)
    (groups,) = fuse_tiles([members], AVX2, serial=False)
    assert [(group.members, group.partition) for group in groups] == [([each], None) for each in members]


@pytest.mark.parametrize(
    ("serial", "most", "groups"), [(False, 9, [3, 1]), (False, 2, [2, 1, 1]), (True, 9, [1, 1, 1, 1])]
)
def test_barriers_follow_wavefronts_and_cut_long_ones(serial, most, groups):
    group = FusionGroup([by_hand("i->i", dense(64), dense(64), split="i")])
    costs = AVX2.costs._replace(max_superstep_groups=most)
    supersteps = place_barriers([[group] * 3, [group]], 1, costs, serial)
    assert [len(superstep.groups) for superstep in supersteps] == groups
    assert [superstep.guarded for superstep in supersteps] == [False] * (len(groups) - 1) + [True]


def test_dedup_gives_equal_layers_one_function():
    members = unsplit(lambda x, a, b, c, d: [x @ a @ b @ c @ d], *[(64, 64)] * 5)
    calls, distinct = deduplicate(members, AVX2)
    _, (second,), (third,), _ = calls.values()
    assert second.canonical == third.canonical
    assert second.pointers != third.pointers
    assert len(distinct) == 3  # the first reads, and the last writes, an array without padding


def test_dedup_compiles_a_shorter_last_partition_on_its_own():
    member = by_hand("ij->ij", dense(33, 64), dense(33, 64), split="i")
    calls, distinct = deduplicate([member], AVX2)
    assert [call.extents for call in calls[member.kernel]] == [(16,), (1,)]
    assert len(distinct) == 2


def test_loop_plan_makes_one_loop_of_contiguous_rows():
    nest = nest_of(lambda x: [x + 1], (8, 64))
    assert [(level.axis.extent, level.most, level.unit) for level in nest.levels] == [(512, 32, 8)]


def test_a_register_tile_takes_twelve_of_sixteen_registers():
    ((kernel, vector),) = laid_out(lambda a, b: [a @ b], (96, 96), (96, 96))
    rows, columns = kernel.free
    assert best_tile(kernel, vector, AVX2, (), {}).shape == {rows: 6, columns: 16}


def test_cache_blocking_packs_a_block_of_a_transposed_operand():
    nest = nest_of(lambda a, b: [a @ b.T], (256, 256), (512, 256))
    assert [(level.axis.extent, level.most) for level in nest.levels] == [(512, 128), (256, 6), (512, 16)]
    assert ([packer.depth for packer in nest.packers], nest.scratch_bytes) == ([1], 128 * 256 * 4)


def test_cache_blocking_reads_a_small_contiguous_operand_in_place():
    assert not nest_of(lambda a, b: [a @ b], (64, 64), (64, 64)).packers


def test_a_long_product_with_many_results_is_one_kernel_whose_memory_does_not_grow_with_the_sum():
    def scratch_bytes(length):
        (kernel,) = split_reductions(laid_out(lambda a, b: [a.T @ b], (length, 2048), (length, 2048)), AVX2)
        _, (canonical,) = deduplicate([partitioned(*kernel, (), AVX2)], AVX2)
        nest = plan_nest(canonical, AVX2)
        assert len(nest.packers) == 2
        return nest.scratch_bytes

    assert scratch_bytes(2048) == scratch_bytes(1 << 17) < 2048 * 2048 * 4 // 2


def test_memory_is_reused_once_a_superstep_has_ended():
    a, b, c, d = buffers = [dense(64) for _ in range(4)]
    members = [by_hand("i->i", *pair, split="i") for pair in ((a, b), (b, c), (c, d))]
    supersteps = place_barriers([[FusionGroup([member])] for member in members], None, AVX2.costs, False)
    calls, distinct = deduplicate(members, AVX2)
    arena = plan_arena(supersteps, {}, calls, {each: plan_nest(each, AVX2) for each in distinct}, checks=0)
    offsets = [arena.shared[buffer] for buffer in buffers]
    assert offsets[0] == offsets[2] != offsets[1] == offsets[3]


def test_each_partition_has_its_own_block_of_what_no_other_reads():
    kept, exchanged = dense(64, 64), dense(64, 64)
    kept.padded = exchanged.padded = True
    members = [
        by_hand("ij->ij", dense(64, 64), kept, split="i"),
        by_hand("ij->ij", kept, exchanged, split="i"),
        by_hand("ij->j", exchanged, dense(64), split="j"),
    ]
    assert list(localise(members, [], 2, AVX2)) == [kept]
    assert (kept.size, exchanged.size) == (32 * 64, 64 * 64)


def test_min_sum_lets_a_readers_preference_outweigh_a_writers_cost():
    buffer = dense(1)
    writer = [
        Candidate(by, cost, [Preference(buffer, [by], 100)]) for by, cost in (("rows", 10), ("columns", 11))
    ]
    reader = [Candidate("columns", 0, [Preference(buffer, ["columns"], 5)])]
    assert solve([writer, reader]) == (["columns", "columns"], {buffer: "columns"})
