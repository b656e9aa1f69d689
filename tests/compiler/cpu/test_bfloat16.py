"""Products in bfloat16. Where the processor lacks the two instructions, ordinary ones stand in for them."""

import dataclasses
import re

import numpy as np
import pytest
import torch
from cpu_targets import SEEDS, loops_of_products, targets
from interpreter import interpret
from random_graphs import RandomGraph, guarded

import schuss
from schuss import nn
from schuss.compiler import Program
from schuss.compiler.cpu import pipeline
from schuss.compiler.cpu.codegen import bfloat16
from schuss.compiler.cpu.runtime import settings
from schuss.compiler.cpu.target import Target, host
from schuss.compiler.llvm.builder import Type
from schuss.compiler.unit import CompileUnit
from schuss.ir import primitives as p
from schuss.ir.graph import Graph
from schuss.ir.storage import Storage
from schuss.nn import functional as F

WORDS, FLOATS = Type("u", 32), Type("f", 32)
ZEN = Target.describe("x86_64-unknown-linux-gnu", "znver5", "+avx512vl,+avx512bf16,+sse4a")
GRAVITON = Target.describe("aarch64-unknown-linux-gnu", "neoverse-v1", "+neon,+bf16")


def spelled_out_rounding(x):
    """VCVTNEPS2BF16, as Intel's manual gives it."""
    bits = x.convert("bitcast", WORDS)
    nearest = bits + ((bits >> 16) & 1) + 0x7FFF
    normal = (bits & 0x7F800000).equals(0).select(bits & (1 << 31), nearest)
    return (x.is_nan().select(bits | 1 << 22, normal) >> 16).convert("trunc", Type("u", 16))


def spelled_out_dot(total, x, y, x86):
    """VDPBF16PS: the high halves first. Programs already treat denormals as zero."""
    for half in (lambda words: words & 0xFFFF0000, lambda words: words << 16):
        total = half(x).convert("bitcast", FLOATS).fma(half(y).convert("bitcast", FLOATS), total)
    return total


@pytest.fixture
def in_bfloat16(monkeypatch, set_costs, threads_and_fusion_at_any_size):
    """Compiles a graph for one of the fuzzer's targets, with every product paired, however small."""
    set_costs(bf16_start=0, bf16_element=0, bf16_min_sum=0)
    monkeypatch.setattr(Target, "fast_bfloat16", True)
    if "+avx512bf16" not in host().features:
        monkeypatch.setattr(bfloat16, "_rounded", spelled_out_rounding)
        monkeypatch.setattr(bfloat16, "_dot_instruction", spelled_out_dot)

    def compiled(graph, seed=0, threads=2):
        target = dataclasses.replace(targets()[seed % 4], cpu=host().cpu, features=host().features)
        settings.set_num_threads(threads)
        with settings.compiling_for(target):
            return Program(graph, precision="bfloat16")

    return compiled


def rounded(array):
    return torch.tensor(array).bfloat16().double()


class RandomProducts(RandomGraph):
    """Its products' operands are small whole numbers, which bfloat16 holds exactly."""

    make_product = make_another_product = RandomGraph.make_contraction
    make_another_convolution = RandomGraph.make_transposed_convolution

    def make_product_of_a_view(self, x):
        view = self.pick([self.make_windows, self.make_slice, self.make_reshape, self.make_join])(
            self.tamed(x)
        )
        if view is None or not any(length > 2 for length in view.shape):
            return None
        labels = tuple(range(len(view.shape)))
        summed = tuple(label for label in labels if self.chance(0.5))
        other = self.input((*(view.shape[label] for label in summed), self.pick([3, 16, 21])), finite=True)
        out = (*(label for label in labels if label not in summed), 9)
        exact = view if view.op.kind is p.OpKind.VIEW else self.tamed(view)
        return self.tamed(self.apply(p.CONTRACT, exact, other, left=labels, right=(*summed, 9), out=out))


@pytest.mark.parametrize("seed", range(SEEDS // 4))
def test_random_products_agree_with_numpy(seed, in_bfloat16):
    case = RandomProducts(seed, operations=10, dtypes=["f4"])
    program = in_bfloat16(case.graph, seed, threads=[1, 2, 3][seed % 3])
    outputs, state = interpret(case.graph, case.contents())
    results = program(*case.arguments)
    for ours, theirs in zip(results + case.contents(), outputs + state, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_operands_are_rounded_as_pytorch_rounds_them(in_bfloat16, traced):
    bits = np.random.default_rng(0).integers(1 << 26, 0x7F000000, size=4000, dtype=np.uint32)
    bits[:2000] = bits[:2000] & 0xFFFF0000 | 0x8000  # ties
    bits[::3] |= 1 << 31
    bits[-4:] = 0x7F800000, 0x7F7FFFFF, 0x7F800001, 0xFFFFFFFF  # infinite, nearly so, and two NaN
    x = np.zeros((len(bits), 5), np.float32)
    x[np.arange(len(bits)), np.arange(len(bits)) % 5] = bits.view(np.float32)
    ones = np.ones((5, 2), np.float32)
    (ours,) = in_bfloat16(traced(schuss.matmul, x, ones))(x, ones)
    np.testing.assert_array_equal(ours[:, 0], rounded(bits.view(np.float32)))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("name", "shape", "weights", "options"),
    [
        ("linear", (37, 131), (45, 131), {}),
        ("linear", (1601, 6), (4, 6), {}),
        ("conv2d", (5, 7, 9, 20), (18, 7, 3, 3), {"padding": 1}),
        ("conv2d", (4, 16, 11, 9), (12, 8, 3, 3), {"stride": 2, "groups": 2}),
    ],
)
def test_all_three_products_of_a_layer_agree_with_pytorch(name, shape, weights, options, seed, in_bfloat16):
    random = np.random.default_rng(seed)
    x, w = (guarded(random.standard_normal(size, np.float32)) for size in (shape, weights))
    operands = [rounded(array).requires_grad_() for array in (x, w)]
    y = getattr(torch.nn.functional, name)(*operands, **options)
    dy = guarded(random.standard_normal(y.shape, np.float32))
    expected = y.detach(), *torch.autograd.grad(y, operands, rounded(dy))

    with schuss.core.tracing.Trace() as trace:
        ours, theirs, slopes = (trace.argument(array.shape, array.dtype) for array in (x, w, dy))

        def layer(x, w):
            return getattr(F, name)(x, w, **options)

        gradients = schuss.grad(lambda x, w: (layer(x, w) * slopes).sum(), argnums=(0, 1))(ours, theirs)
        graph = trace.finish([layer(ours, theirs), *gradients])
    for result, reference in zip(in_bfloat16(graph, seed)(x, w, dy), expected, strict=True):
        np.testing.assert_allclose(result, reference, rtol=0, atol=2e-6 * float(reference.abs().max()))


@pytest.mark.parametrize("seed", range(4))
def test_what_lies_beside_an_operand_never_enters_a_pair(seed, in_bfloat16):
    memory = np.full((2, 24, 40), np.nan, np.float32)
    operands = memory[:, 1:20, 2:35]
    operands[...] = np.random.default_rng(seed).integers(-9, 9, operands.shape)
    graph = Graph()
    a, b = (graph.state(Storage(operand)) for operand in operands)
    graph.outputs = [
        graph.apply(p.CONTRACT, a, b, left=(0, 1), right=right, out=out)
        for right, out in (((2, 1), (0, 2)), ((0, 2), (1, 2)))
    ]
    by_rows, by_columns = in_bfloat16(graph, seed)()
    np.testing.assert_array_equal(by_rows, operands[0] @ operands[1].T)
    np.testing.assert_array_equal(by_columns, operands[0].T @ operands[1])


def test_a_product_after_an_update_reads_the_new_values(in_bfloat16):
    graph, storage = Graph(), Storage(np.ones((8, 8), np.float32))
    old = graph.state(storage)
    new = graph.updates[old] = graph.apply(p.ADD, old, old)
    graph.outputs = [graph.apply(p.CONTRACT, w, w, left=(0, 1), right=(2, 1), out=(0, 2)) for w in (old, new)]
    assert [result.mean() for result in in_bfloat16(graph)()] == [8, 32]


def test_the_number_of_threads_does_not_change_the_bits(in_bfloat16, traced):
    a, b = np.random.default_rng(0).standard_normal((2, 70, 2001), np.float32)
    graph = traced(lambda a, b: (a @ b.T) @ a, a, b)
    assert len({in_bfloat16(graph, threads=n)(a, b)[0].tobytes() for n in (1, 2, 5)}) == 1


@pytest.mark.usefixtures("in_bfloat16")
def test_fit_follows_float32_closely_but_not_exactly():
    def losses(precision):
        schuss.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(21, 30), nn.Tanh(), nn.Linear(30, 3)), schuss.randn(96, 21)
        options = {"epochs": 5, "batch_size": 32, "precision": precision, "progress": False}
        return schuss.fit(model, x, x[:, :3].argmax(1), loss=F.cross_entropy, **options).loss

    exact, mixed = losses("float32"), losses("bfloat16")
    assert mixed != exact
    np.testing.assert_allclose(mixed, exact, rtol=1e-3)


@pytest.mark.usefixtures("on_neon")
def test_arms_own_instructions_agree_with_pytorch(traced):
    a, b = np.random.default_rng(0).standard_normal((2, 70, 131), np.float32)
    with settings.compiling_for(GRAVITON):
        (ours,) = Program(traced(F.linear, a, b), precision="bfloat16")(a, b)
    np.testing.assert_allclose(ours, rounded(a) @ rounded(b).T, rtol=0, atol=1e-4)


def after(stage, graph, target, precision="bfloat16"):
    texts = {}

    def observe(name, text):
        texts[name] = text() if name == stage else ""

    pipeline.compile_unit(CompileUnit(graph, precision), target, 2, observe)
    return texts[stage]


@pytest.mark.parametrize(("target", "instruction"), [(ZEN, "vdpbf16ps"), (GRAVITON, "bfdot")])
def test_the_real_instruction_runs_from_registers_and_calls_nothing(target, instruction, training_step):
    model = nn.Sequential(nn.Linear(99, 128), nn.ReLU(), nn.Linear(128, 64))
    assembly = after("assembly", training_step(model, (96, 99)), target)
    inner = [body for body in loops_of_products(assembly) if instruction in body]
    assert len(inner) >= 5
    assert not any(re.search(r"%rsp|\[sp|perm|shuf|zip", body) for body in inner)
    assert "__" not in assembly  # such as `__truncsfbf2`


@pytest.mark.parametrize(
    ("rows", "length", "columns", "dtype", "paired"),
    [
        (64, 64, 64, "f4", True),
        (16, 16, 16, "f4", False),
        (512, 512, 8, "f4", False),
        (512, 8, 512, "f4", False),
        (64, 64, 64, "f8", False),
    ],
)
def test_only_large_float32_products_are_paired(rows, length, columns, dtype, paired, traced):
    graph = traced(schuss.matmul, np.empty((rows, length), dtype), np.empty((length, columns), dtype))
    assert ("dot(" in after("schedule", graph, ZEN)) == paired


@pytest.mark.parametrize(
    ("triple", "cpu", "features"),
    [
        (ZEN.triple, "znver3", "+avx2,-avx512bf16,+sse4a"),
        (ZEN.triple, "sapphirerapids", "+avx512vl,+avx512bf16,-sse4a"),
        ("arm64-apple-darwin", "apple-m4", "+neon,+bf16"),
    ],
)
def test_a_processor_that_would_not_gain_runs_the_float32_code(triple, cpu, features, traced):
    x, target = np.empty((64, 64), np.float32), Target.describe(triple, cpu, features)
    graph = traced(schuss.matmul, x, x)
    assert after("llvm", graph, target) == after("llvm", graph, target, "float32")


def test_float32_is_never_rounded(traced):
    x = np.empty((64, 64), np.float32)
    assert "bfloat" not in after("llvm", traced(schuss.matmul, x, x), ZEN, "float32")
