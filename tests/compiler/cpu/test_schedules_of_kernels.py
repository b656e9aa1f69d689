"""What the compiler makes of whole training steps. Speed rests on these, and no test here is timed."""

import re
from itertools import pairwise

import numpy as np
import pytest
import torch
from cpu_targets import TARGETS, loops_of_products
from random_graphs import guarded

import schuss
from schuss import nn
from schuss.compiler import Program
from schuss.compiler.cpu import pipeline
from schuss.compiler.cpu.target import host
from schuss.compiler.unit import CompileUnit
from schuss.ir import primitives as p
from schuss.ir.graph import Graph
from schuss.nn import functional as F


def mlp(*widths):
    return nn.Sequential(*[m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())][:-1])


class Bare(nn.Module):
    def __init__(self, *widths):
        super().__init__()
        self.weights = nn.ParameterList(nn.Parameter(schuss.randn(a, b)) for a, b in pairwise(widths))
        self.biases = nn.ParameterList(nn.Parameter(schuss.zeros(n)) for n in widths[1:])

    def forward(self, x):
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = (schuss.where(x > 0, x, 0) if number else x) @ weight + bias
        return x


def stages(graph, target=None, threads=2):
    texts = {}

    def observe(name, text):
        texts[name] = text() if name != "assembly" or target else ""

    return pipeline.compile_unit(CompileUnit(graph), target or host(), threads, observe), texts


def kernels(text):
    return re.findall(r"^for .*(?:\n    .*)*", text, re.MULTILINE)


def large_kernels(text):
    return [kernel for kernel in kernels(text) if re.match(r"for \w+<\d{2,}, \w+<\d{2,}", kernel)]


@pytest.mark.parametrize("build", [mlp, Bare])
def test_a_perceptron_is_three_products_a_layer_with_the_update_inside(build, training_step):
    _, texts = stages(training_step(build(20, 48, 40, 12), (32, 20)))
    large = large_kernels(texts["fuse"])
    products = [kernel for kernel in large if "reduce" in kernel]
    assert len(products) == 3 + 2 + 3  # the inputs need no gradient
    assert sum("sqrt" in kernel for kernel in products) == 3
    assert len(large) - len(products) <= 1  # the loss's gradient


def test_threads_trade_a_narrow_layers_gradient_and_keep_their_rows(training_step):
    _, texts = stages(training_step(mlp(30, 64, 64, 4), (512, 30)))
    assert re.search(r"for \w+<4, \w+<64, \w+<64 reduce \w+<128:", texts["schedule"])
    assert not re.search(r"\w+<64 reduce \w+<512:", texts["schedule"])


def test_frozen_layers_cost_no_backward_work(training_step):
    model = mlp(20, 48, 40, 12)
    model[:4].requires_grad_(False)
    _, texts = stages(training_step(model, (32, 20)))
    assert sum("reduce" in kernel for kernel in large_kernels(texts["fuse"])) == 3 + 1


def test_convolution_keeps_no_patch_matrix(training_step):
    layers = [nn.Conv2d(16, 16, 5, padding=2) for _ in range(2)]
    executable, _ = stages(training_step(nn.Sequential(*layers, nn.Flatten()), (8, 16, 24, 24)))
    image_bytes = 8 * 16 * 24 * 24 * 4
    assert executable.arena_bytes < 12 * image_bytes  # one patch matrix alone would be 25 times as large


@pytest.mark.parametrize("seed", range(24))
def test_the_input_gradient_of_any_convolution_agrees_with_pytorch(seed, traced):
    random = np.random.default_rng(seed)
    limits = (1, 6), (1, 4), (0, 4), (1, 3)
    taps, stride, padding, dilation = (tuple(random.integers(*ends, 2).tolist()) for ends in limits)
    options = {"stride": stride, "padding": padding, "dilation": dilation if seed % 4 == 0 else 1}
    x = torch.zeros(2, 3, *random.integers(13, 24, 2), requires_grad=True)
    weights = torch.tensor(random.integers(-4, 5, (5, 3, *taps))).float()
    y = torch.conv2d(x, weights, **options)
    slopes = torch.tensor(random.integers(-4, 5, y.shape)).float()
    y.backward(slopes)

    gradient = schuss.grad(lambda x, weights, slopes: (F.conv2d(x, weights, **options) * slopes).sum())
    arrays = [tensor.detach().numpy() for tensor in (x, weights, slopes)]
    np.testing.assert_array_equal(Program(traced(gradient, *arrays))(*arrays)[0], x.grad)


def test_a_strided_convolution_writes_each_gradient_once_and_in_whole_vectors(training_step):
    layers = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 32, 3, stride=2, padding=1)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    _, texts = stages(training_step(model, (32, 3, 32, 32)), TARGETS["avx512"])
    assert "= fold" not in texts["simplify"]
    inner = [body for body in loops_of_products(texts["assembly"]) if body.count("vfmadd") >= 16]
    assert inner
    assert not any("vinsertps" in body for body in inner)


def test_small_images_in_a_large_batch_keep_their_channels_innermost(training_step):
    layers = [m for n in (3, 16, 16) for m in (nn.Conv2d(n, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    _, texts = stages(training_step(model, (64, 3, 16, 16)), TARGETS["avx512"])
    kernels = re.findall(r"# vector (\w+);.*\nfor (\w+)<64, \w+<\d+, \w+<", texts["layout"])
    assert sum(vector == batch for vector, batch in kernels) < len(kernels) / 4


def test_prefetching_rows_reads_no_index_past_the_last():
    table = np.random.default_rng(0).standard_normal((30_000, 20), np.float32)
    rows = guarded(np.arange(1024) * 29)
    graph = Graph()
    graph.outputs = [graph.apply(p.GATHER, *(graph.argument(x.shape, x.dtype) for x in (table, rows)))]
    program = Program(graph)
    assert "prefetch" in program.explain("llvm")
    np.testing.assert_array_equal(program(table, rows)[0], table[rows])


def test_identical_layers_share_their_code(training_step):
    shallow, deep = (stages(training_step(mlp(*[48] * n), (32, 48)))[1]["llvm"] for n in (8, 24))
    assert deep.count("fmuladd") <= 1.25 * shallow.count("fmuladd")


def test_temporaries_share_memory(traced):
    model = mlp(*[64] * 30)
    executable, _ = stages(traced(model, np.empty((256, 64), np.float32)), threads=1)
    assert executable.arena_bytes < 4 * 256 * 64 * 4


def test_attention_scores_exist_only_a_strip_at_a_time(traced):
    q = np.empty((24, 4, 128, 16), np.float32)  # too few for the blocking pass
    executable, texts = stages(traced(F.scaled_dot_product_attention, q, q, q))
    assert "# fused" in texts["schedule"]
    assert executable.arena_bytes < 24 * 4 * 128 * 128 * 4 / 4


def test_a_short_step_takes_one_thread_and_a_long_one_all(training_step):
    assert stages(training_step(mlp(16, 32, 3), (1, 16)), threads=4)[0].threads == 1
    assert stages(training_step(mlp(128, 128, 3), (128, 128)), threads=4)[0].threads == 4


@pytest.mark.parametrize(("name", "register"), [("avx512", "zmm"), ("avx2", "ymm"), ("macos", ".4s")])
def test_products_use_whole_vectors_and_keep_their_sums_in_registers(name, register, traced):
    x = np.empty((96, 192), np.float32)
    assembly = stages(traced(lambda a, b: a @ b.T, x, x), TARGETS[name])[1]["assembly"]
    inner = loops_of_products(assembly)
    assert inner
    assert all(register in body and not re.search(r"%rsp|\[sp", body) for body in inner)


def test_every_pass_can_be_printed(traced):
    program = Program(traced(lambda x: x.exp().sum(), np.empty(100, np.float32)))
    names = "trace simplify winograd lower fuse bf16_packing layout split_k partition wavefronts tile_fusion"
    for after in (*names.split(), "input_copies", "setup", "schedule", "dedup", "loop_plan"):
        assert "exp" in program.explain(after)
    assert "bytes shared" in program.explain("memory")
    assert "void @run" in program.explain("llvm")
    with pytest.raises(ValueError, match="no pass 'parse'"):
        program.explain("parse")


def test_an_embeddings_gradient_is_scattered_outside_the_product_before_it(traced):
    model = nn.Sequential(nn.Embedding(100, 5), nn.Flatten(), nn.Linear(185, 27))

    def gradient(codes):
        return schuss.autograd.grad(model(codes).square().sum(), model[0].weight)[0]

    _, texts = stages(traced(gradient, np.empty((38, 37), np.int64)))
    (scatter,) = (kernel for kernel in kernels(texts["fuse"]) if "+=" in kernel)
    assert "reduce" not in scatter
