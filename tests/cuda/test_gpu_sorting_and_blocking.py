"""The graph rewrites that write loops, on the GPU back end."""

import numpy as np
import torch

import schuss
from schuss.compiler import Program
from schuss.compiler.cost_model import BlockingCosts
from schuss.core.tracing import Trace
from schuss.ir.arrays import to_host


def program_of(function, x):
    with Trace() as trace:
        return Program(trace.finish(function(schuss, trace.argument(x.shape, x.dtype))), "cuda")


def test_sorts_and_running_sums_agree_with_pytorch(gpu):
    def results(lib, x):
        return [x.argsort(descending=True, stable=True), x[:, :70].topk(2).values, x.cumsum(1)]

    x = np.random.default_rng(0).integers(-9, 9, (2, 200)).astype(np.float32)
    x[1, 150] = np.nan
    expected = results(torch, torch.tensor(x))
    for got in (program_of(results, x)(x), [each.cpu() for each in results(schuss, schuss.tensor(x).cuda())]):
        for ours, theirs in zip(got, expected, strict=True):
            np.testing.assert_array_equal(to_host(ours), theirs.numpy())


def test_blocked_attention_agrees_with_pytorch(costs):
    def results(lib, x):
        y = lib.nn.functional.scaled_dot_product_attention(x.requires_grad_(), x, x)
        return [y, *lib.autograd.grad(y.sin().sum(), x)]

    costs(blocking=BlockingCosts(min_region=1000, block=800, problems=1))
    x = np.random.default_rng(0).standard_normal((50, 2))
    program = program_of(results, x)
    assert "step" in program.explain("blocking")
    for ours, theirs in zip(program(x), results(torch, torch.tensor(x)), strict=True):
        np.testing.assert_allclose(to_host(ours), theirs.detach(), atol=1e-10)
