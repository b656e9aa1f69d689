"""Products on tensor cores, against PyTorch on operands that it has rounded."""

import random

import numpy as np
import pytest
import torch

import schuss
from schuss.compiler import Program
from schuss.compiler.cuda.schedule import mapping_search
from schuss.compiler.cuda.schedule.estimate import Cost
from schuss.compiler.cuda.schedule.tensor_cores import TensorCoreMapping
from schuss.core.tracing import Trace
from schuss.ir.arrays import to_host

pytestmark = pytest.mark.usefixtures("gpu")

CASES = {
    "product": (lambda t, a, b: a @ b, (37, 50), (50, 21)),
    "transposed": (lambda t, a, b: (a.T @ b.T).relu(), (67, 16), (40, 67)),
    "batched": (lambda t, a, b: a @ b.mT, (3, 18, 24), (3, 33, 24)),
    "gathered": (lambda t, a, b: a[t.arange(20) * 7 % 11] @ b, (11, 32), (32, 17)),
    "convolution": (lambda t, a, b: t.nn.functional.conv2d(a, b, padding=1), (2, 3, 5, 7), (17, 3, 3, 3)),
}


def on_gpu(function, *tensors):
    with Trace() as trace:
        result = function(schuss, *(trace.argument(tuple(x.shape), schuss.float32) for x in tensors))
        program = Program(trace.finish([result]), "cuda", "bfloat16")
    return to_host(program(*(x.numpy() for x in tensors))[0])


@pytest.fixture
def always(monkeypatch, costs):
    """Tensor cores take all that they may, with a mapping that the seed draws."""

    def install(seed):
        def cost(mapping):
            draw = random.Random(hash((seed, mapping.threads, mapping.tiles))).random()
            return Cost(
                0, (1 + 3 * draw) / mapping.blocks * (1 if type(mapping) is TensorCoreMapping else 1e3)
            )

        monkeypatch.setattr(mapping_search, "cost", cost)
        costs(tensor_core_instruction=20 + seed)  # which also keeps earlier searches from being reused

    return install


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CASES)
def test_factors_are_rounded_and_sums_are_not(always, name, seed):
    always(seed)
    function, *shapes = CASES[name]
    a, b = (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for shape in shapes)
    a.view(-1)[-1] = torch.inf  # the threads past the end of an axis load it again
    expected = function(torch, a.bfloat16().double(), b.bfloat16().double())
    np.testing.assert_allclose(on_gpu(function, a, b), expected, atol=2e-5)


@pytest.mark.parametrize("function", [lambda t, a, b: (a * b).sum(1), lambda t, a, b: a @ b[:15].T])
def test_narrow_products_stay_float32(always, function):
    always(0)
    a, b = torch.randn(2, 40, 64, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(on_gpu(function, a, b), function(torch, a.double(), b.double()), atol=2e-5)
