"""Each shared pass on its own, mostly on the example that opens its module."""

import re
from itertools import pairwise, permutations

import numpy as np
import pytest
from kernel_builders import extents, graph_of, kernels_of, text_after

import schuss
from schuss.compiler.loopir.dependences import AccessLog, Dependence
from schuss.compiler.loopir.kernel import Access, Axis, Buffer, Index, Kernel, Store, load
from schuss.compiler.lowering.coalesce import coalesce
from schuss.compiler.lowering.materialize import materialized
from schuss.compiler.lowering.memory_plan import first_fit
from schuss.compiler.lowering.split_k import Chunking, split_reduction
from schuss.nn import functional as F

FLOAT = np.dtype(np.float32)


def loops_after(name, function, *shapes):
    return re.findall(r"^for .*(?=:)", text_after(name, function, *shapes), re.MULTILINE)


def copy(target, source, axes, strides):
    index = Index.sum(zip(map(Index.of, axes), strides, strict=True))
    written, read = (Access(buffer, (index,), flat=True) for buffer in (target, source))
    return Kernel(tuple(axes), (), (Store(written, load(read)),))


def test_a_costly_value_with_two_readers_is_materialised_and_a_cheap_one_is_not():
    def function(x):
        a = x + 1
        b = a.exp()
        return [a * b / b.sum()]

    stored = materialized(graph_of(function, (100,)))
    assert sorted(node.op.name for node in stored) == ["exp", "input", "sum"]


def test_a_gelu_keeps_its_slope_and_not_the_steps_to_it():
    def function(x, w, v):
        y = F.gelu(x @ w.requires_grad_(), "tanh") @ v
        return list(schuss.autograd.grad(y, w, y))

    forward, *_ = kernels_of(function, (256, 16), (16, 256), (256, 16))
    assert len(forward.stores) == 2  # with its result


def test_a_softmaxs_gradient_takes_its_sum_over_attentions_result():
    def function(q, k, v):
        y = (q.requires_grad_() @ k).softmax(-1) @ v
        return list(schuss.autograd.grad(y, q, y))

    loops = loops_after("fuse", function, (40, 8), (8, 50), (50, 12))
    assert loops[-3:] == ["for <40 reduce <12", "for <40, <50 reduce <12", "for <40, <8 reduce <50"]


def test_lowering_makes_no_kernel_for_a_view_and_fusion_joins_an_epilogue():
    def function(x):
        return [x.T.exp().sum(1).sqrt()]

    assert loops_after("lower", function, (5, 7)) == ["for <7 reduce <5", "for <7"]
    assert loops_after("fuse", function, (5, 7)) == ["for <7 reduce <5"]


def test_an_update_waits_for_the_readers_of_the_old_value_and_needs_no_copy():
    w = schuss.ones(4, 4)

    def function(g):
        total = w.sum()
        w.sub_(g)
        return [total]

    assert [kernel.updates for kernel in kernels_of(function, (4, 4))] == [False, True]


@pytest.mark.parametrize(("length", "parts"), [(250, [([4], [250])]), (300, [([3], [300]), ([], [100])])])
def test_split_k_reduces_whole_chunks_then_the_rest_then_their_results(length, parts):
    (kernel,) = kernels_of(lambda x: [x.sum()], (1000,))
    split = split_reduction(kernel, Chunking([], kernel.reduced[0], length, []))
    assert extents(part for part, _ in split.parts) == parts
    assert extents([split.total]) == [([], [4])]


def test_loops_coalesce_only_where_every_index_runs_on():
    x, y, (i, j) = Buffer((32,), FLOAT), Buffer((32,), FLOAT), (Axis(4), Axis(6))
    dense, padded, swapped = (
        copy(y, x, [i, j], [6, 1]),
        copy(y, x, [i, j], [8, 1]),
        copy(y, x, [j, i], [1, 6]),
    )
    kernel, vector = coalesce(dense, pairwise, vector=j)
    assert (kernel.free, vector.extent) == ((vector,), 24)
    assert coalesce(padded, pairwise)[0] is padded
    assert coalesce(dense, pairwise, kept=[i])[0] is dense
    assert coalesce(swapped, pairwise)[0] is swapped
    assert extents([coalesce(swapped, lambda axes: permutations(axes, 2))[0]]) == [([24], [])]


def test_the_log_finds_each_kind_of_dependence():
    a, b, c = (Buffer((4,), FLOAT) for _ in range(3))
    log, found = AccessLog(list), set()
    for number, (target, source) in enumerate([(b, a), (c, b), (b, a)]):
        kernel = copy(target, source, [Axis(4)], [1])
        found |= {(first, kind, number) for kind, _, uses in log.dependences(kernel) for first in uses}
        for _, uses in log.entries(kernel):
            uses.append(number)
    assert found == {(0, Dependence.RAW, 1), (1, Dependence.WAR, 2), (0, Dependence.WAW, 2)}


def test_buffers_that_are_never_live_together_share_memory():
    a, b, c = (Buffer((16,), FLOAT) for _ in range(3))
    assert first_fit([[a], [a, b], [b, c]], 0, lambda _: 64) == ({a: 0, b: 64, c: 0}, 128)
