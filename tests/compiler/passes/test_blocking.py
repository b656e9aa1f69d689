"""Blocking keeps every result, and leaves no value of the size that it was to remove.

`FUZZ_SEEDS=2000 pytest tests/compiler/passes/test_blocking.py` runs more random graphs.
"""

import math
from itertools import chain

import numpy as np
import pytest
import torch
from cpu_targets import FIRST, SEEDS, compiled
from interpreter import interpret
from random_graphs import RandomGraph

import schuss
from schuss.compiler import Program
from schuss.compiler.cost_model import BlockingCosts
from schuss.compiler.lowering.materialize import materialized
from schuss.compiler.passes.blocking import block_regions, is_vast, recomputed
from schuss.compiler.passes.blocking.reassociate import reassociate
from schuss.compiler.passes.shorter_sums import shorten_sums
from schuss.compiler.passes.simplify import simplify
from schuss.core.tracing import Trace
from schuss.ir import primitives as p
from schuss.ir.loops import STEP

SMALL = BlockingCosts(min_region=2000, block=500, problems=2)
N = 148  # which no block of whole vectors divides


def sdpa(lib, *args, **options):
    return lib.nn.functional.scaled_dot_product_attention(*args, **options)


def by_hand(lib, q, k, v):
    scores = (q @ k.transpose(-1, -2) / 2).masked_fill(lib.ones(N, N).tril() == 0, -math.inf)
    return scores.softmax(-1) @ v


def merged_heads(lib, q, k, v):
    scores = lib.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2)).view(3, 2, N, N)
    return lib.bmm(scores.softmax(-1).view(6, N, N), v.flatten(0, 1))


def relative_bias(lib, q, k, v, table):
    distances = (lib.arange(N)[:, None] - lib.arange(N)).clamp(-4, 4) + 4
    return sdpa(lib, q, k, v, table[distances].permute(2, 0, 1))


def alibi(lib, q, k, v, slopes):
    return sdpa(lib, q, k, v, slopes * (lib.arange(N)[:, None] - lib.arange(N)).abs())


def labels(lib, *shape):
    return (lib.arange(math.prod(shape)) * 37 % 301).reshape(shape)


def next_token(lib, x, w, b):
    logits = lib.nn.functional.linear(x, w, b)[:, :-1].reshape(-1, 301)
    return lib.nn.functional.cross_entropy(logits, labels(lib, 4 * 24), ignore_index=37, label_smoothing=0.1)


def contrastive(lib, a, b):
    loss, logits = lib.nn.functional.cross_entropy, a @ b.T
    return loss(logits, lib.arange(N)) + loss(logits.T, lib.arange(N))


HEADS = [(3, 2, N, 3)] * 3
PROGRAMS = {
    "attention": (sdpa, HEADS),
    "one head": (sdpa, [(N, 3), (128, 3), (128, 2)]),
    "padding": (
        lambda lib, *qkv: sdpa(lib, *qkv, lib.arange(N) < lib.arange(1, 4).view(3, 1, 1, 1) * 40),
        HEADS,
    ),
    "by hand": (by_hand, HEADS),
    "merged heads": (merged_heads, HEADS),
    "causal": (lambda lib, *qkv: sdpa(lib, *qkv, is_causal=True), [(3, 2, 95, 3)] * 3),
    "alibi": (alibi, [*HEADS, (2, 1, 1)]),
    "relative bias": (relative_bias, [(6, 2, N, 3)] * 3 + [(9, 2)]),
    "picked by index": (
        lambda lib, x, w: (x @ w.T).log_softmax(-1).gather(1, labels(lib, 64, 1)),
        [(64, 3), (301, 3)],
    ),
    "vocabulary": (
        lambda lib, x, w: lib.nn.functional.cross_entropy(x @ w.T, labels(lib, 64)),
        [(64, 3), (301, 3)],
    ),
    "next token": (next_token, [(4, 25, 3), (301, 3), (301,)]),
    "logsumexp": (lambda lib, x, w: (x @ w.T).logsumexp(-1), [(64, 3), (301, 3)]),
    "contrastive": (contrastive, [(N, 3)] * 2),
    "kernel": (lambda lib, x, y, a: (-(x[:, None] - y).square().sum(-1)).exp() @ a, [(N, 3), (N, 3), (N, 2)]),
    "chamfer": (
        lambda lib, x, y: (d := (x[:, None] - y).abs().sum(-1)).amin(0) + d.amin(1),
        [(N, 3), (N, 3)],
    ),
}


def with_gradients(lib, function, tensors):
    result = function(lib, *(x.requires_grad_() for x in tensors))
    (
        result @ lib.ones(result.shape[-1], dtype=result.dtype) if result.ndim else result
    ).sin().sum().backward()
    return [result, *(x.grad for x in tensors)]


def graph_of(function, arrays):
    with Trace() as trace:
        return trace.finish(function([trace.argument(a.shape, a.dtype) for a in arrays]))


def blocked_graph(graph, costs=SMALL):
    return block_regions(shorten_sums(simplify(graph)), costs)


def largest(graph):
    return max(math.prod(node.shape) for node in materialized(simplify(graph)))


def loops(graph):
    return sum(node.op is STEP for node in graph.live())


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_agree_with_pytorch_in_far_less_memory(name):
    function, shapes = PROGRAMS[name]
    arrays = [np.random.default_rng(n).standard_normal(shape) for n, shape in enumerate(shapes)]
    graph = graph_of(lambda tensors: with_gradients(schuss, function, tensors), arrays)
    blocked = blocked_graph(graph)
    assert largest(blocked) <= largest(graph) / 5
    expected = with_gradients(torch, function, [torch.tensor(a) for a in arrays])
    for ours, theirs in zip(interpret(blocked, arrays)[0], expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-10)


def test_dropout_draws_the_same_mask_in_both_sweeps():
    arrays = [np.random.default_rng(0).standard_normal(shape) for shape in HEADS]
    graph = graph_of(lambda qkv: with_gradients(schuss, lambda *a: sdpa(*a, dropout_p=0.3), qkv), arrays)
    blocked, inputs = blocked_graph(graph), [*arrays, *(state.array for state in graph.states)]
    assert largest(blocked) <= largest(graph) / 5
    for ours, whole in zip(interpret(blocked, inputs)[0], interpret(graph, inputs)[0], strict=True):
        np.testing.assert_allclose(ours, whole, atol=1e-10)


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan, 1e300])
@pytest.mark.parametrize("columns", [slice(None), slice(0, 100), slice(200, 201)])
def test_an_online_softmax_keeps_infinities_and_nan(special, columns):
    def totals(tensors):
        x, w, b = tensors
        logits = x @ w.T + b
        shifted = (logits - logits.amax(1, keepdim=True)).exp().sum(1)
        return [logits.logsumexp(1), shifted, logits.sum(0)]

    arrays = [np.random.default_rng(0).standard_normal(shape) for shape in [(20, 3), (301, 3), 301]]
    arrays[2][columns] = special
    graph = graph_of(totals, arrays)
    blocked = blocked_graph(graph)
    assert loops(blocked) == 1
    for ours, whole in zip(interpret(blocked, arrays)[0], interpret(graph, arrays)[0], strict=True):
        np.testing.assert_allclose(ours, whole)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_a_softmax_is_reduced_twice_and_its_gradient_never(dropout):
    def attend(*qkv):
        return sdpa(*qkv, dropout_p=dropout)

    graph = simplify(graph_of(lambda qkv: with_gradients(schuss, attend, qkv), list(map(np.empty, HEADS))))
    nodes = reassociate(shorten_sums(graph), lambda node: node.shape[-2:] == (N, N)).live()
    readers = [node for node in nodes if node.args and node.args[0].shape[-2:] == (N, N)]
    assert [node.op for node in readers if node.op in (p.MAX, p.SUM)] == [p.MAX, p.SUM]
    product = next(node for node in readers if node.op is p.CONTRACT)
    assert product.args[0].op is (p.WHERE if dropout else p.EXP)


def test_sweeps_that_would_wait_for_each_other():
    def crossed(tensors):
        a, b = ((x @ x.T).exp() for x in tensors)
        return [(a * b.sum(1, keepdim=True).flip(0)).sum(1), (b * a.sum(1, keepdim=True).flip(0)).sum(1)]

    arrays = [np.random.default_rng(n).standard_normal((N, 2)) for n in range(2)]
    graph = graph_of(crossed, arrays)
    blocked = blocked_graph(graph)
    assert loops(blocked)
    np.testing.assert_allclose(interpret(blocked, arrays)[0], interpret(graph, arrays)[0])


def test_a_region_within_a_loop():
    def repeated(tensors):
        return [schuss.scan(lambda x, _: (sdpa(schuss, x, x, x), None), tensors[0], length=3)[0]]

    arrays = [np.random.default_rng(0).standard_normal((N, 3))]
    graph = graph_of(repeated, arrays)
    blocked = blocked_graph(graph)
    assert largest(blocked) <= largest(graph) / 5
    np.testing.assert_allclose(interpret(blocked, arrays)[0], interpret(graph, arrays)[0])


def test_what_others_should_not_store():
    graph = graph_of(
        lambda x: [(x[0] @ x[0].T).exp().sum(0) * (x[1] + 1).sum(0)], [np.empty((N, 2)), np.empty((N, N))]
    )
    product, exponential, given = (
        next(n for n in graph.live() if n.op is op) for op in (p.CONTRACT, p.EXP, p.ADD)
    )
    assert is_vast(product, SMALL) and is_vast(exponential, SMALL) and not is_vast(given, SMALL)
    assert recomputed(graph, SMALL) == {product, exponential}


def sinkhorn(lib, x, y):
    kernel, v = (x @ y.T).exp(), lib.ones(N, dtype=x.dtype)
    for _ in range(10):
        v = 1 / ((1 / (kernel @ v)) @ kernel)
    return v


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda lib, x, a, b: (x @ a).relu() @ b, [(400, 8), (8, 32), (32, 8)]),
        (lambda lib, x, a, b: (x @ a).relu() @ b, [(400, 2), (2, 32), (32, 32)]),
        (sinkhorn, [(N, 8)] * 2),
    ],
    ids=["little growth", "a large result", "many uses in turn"],
)
def test_what_would_not_pay_is_left_alone(function, shapes):
    graph = graph_of(lambda tensors: [function(schuss, *tensors)], list(map(np.empty, shapes)))
    assert loops(blocked_graph(graph)) == 0


class RandomRegions(RandomGraph):
    """Outer products, and the usual random operations on them, reduced at the end."""

    def __init__(self, seed):
        super().__init__(seed, operations=(8, 12, 20)[seed % 3])
        whole = self.graph.outputs[: seed % 5 == 0]
        reduced = [self.make_reduction(x) for x in [*self.graph.outputs, *self.nodes[-3:]]]
        self.graph.outputs = whole + [
            self.apply(p.SUM, self.tamed(x), axes=tuple(range(self.rng.integers(2), len(x.shape))))
            for x in reduced
        ]

    def input(self, shape, values=None, finite=False):
        if self.nodes and (values is not None or finite or len(shape) < 2 or self.chance(0.6)):
            return super().input(shape, values, finite)
        if not self.nodes:
            shape = (
                *[self.pick([2, 4, 5])] * self.pick([0, 1, 2]),
                self.pick([6, 17, 24]),
                self.pick([8, 33]),
            )
        *batch, rows, columns = range(len(shape))
        a, b = (RandomGraph.input(self, (*shape[:-2], n, 1)) for n in shape[-2:])
        labels = {"left": (*batch, rows, 9), "right": (*batch, columns, 9), "out": (*batch, rows, columns)}
        self.nodes[-2:] = [self.apply(p.CONTRACT, a, b, **labels)]
        return self.nodes[-1]


def eagerly_blocking(seed):
    return BlockingCosts(8, (4, 30, 100)[seed // 3 % 3], 1 + seed % 2, 1.5, math.inf, max_traffic=20)


def test_random_graphs_keep_their_results():
    changed = 0
    for seed in range(FIRST, SEEDS):
        case = RandomRegions(seed)
        blocked = blocked_graph(case.graph, eagerly_blocking(seed))
        changed += loops(blocked) > 0
        ours, theirs = (chain(*interpret(graph, case.contents())) for graph in (blocked, case.graph))
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(a, b, strict=True, err_msg=f"seed {seed}")
    assert changed > (SEEDS - FIRST) / 3


@pytest.mark.parametrize("seed", range(FIRST // 12, SEEDS // 12))
def test_compiled_random_graphs_keep_their_results(seed, set_costs, threads_and_fusion_at_any_size):
    set_costs(blocking=eagerly_blocking(seed))
    case = RandomRegions(seed)
    outputs, state = interpret(case.graph, case.contents())
    results = compiled(case, seed, threads=1 + seed % 3)(*case.arguments)
    for ours, theirs in zip(results + case.contents(), outputs + state, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("name", ["attention", "vocabulary"])
def test_the_number_of_threads_changes_no_bit(name, set_costs, threads_and_fusion_at_any_size):
    set_costs(blocking=SMALL._replace(block=2000))
    function, shapes = PROGRAMS[name]
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    graph = graph_of(lambda tensors: with_gradients(schuss, function, tensors), arrays)

    def results(threads):
        schuss.set_num_threads(threads)
        return Program(graph)(*arrays)

    assert "step" in Program(graph).explain("blocking")
    for one, three, whole in zip(results(1), results(3), interpret(graph, arrays)[0], strict=True):
        assert one.tobytes() == three.tobytes()
        np.testing.assert_allclose(one, whole, atol=1e-4)
