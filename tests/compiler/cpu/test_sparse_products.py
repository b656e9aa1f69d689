"""Products that skip a ReLU's zeros."""

import re
from dataclasses import replace

import numpy as np
import pytest
from cpu_targets import FIRST, SEEDS, targets
from kernel_builders import graph_of

import schuss
from schuss.compiler import Program
from schuss.compiler.cpu.runtime import settings
from schuss.nn import functional as F

FORMULAS = [
    "ik,kj->ij",
    "ki,kj->ij",
    "ik,jk->ij",
    "bki,bkj->bij",
    "kbi,bkj->ij",
    "ibk,jk->bij",
    "ki,bjk->bij",
]


def program_of(function, arrays, target=None, threads=1):
    settings.set_num_threads(threads)
    with settings.compiling_for(target or settings.current_target()):
        return Program(graph_of(lambda *xs: [function(*xs)], *(each.shape for each in arrays)))


@pytest.mark.parametrize("seed", range(FIRST // 13, SEEDS // 13))
@pytest.mark.usefixtures("threads_and_fusion_at_any_size")
def test_it_gives_the_whole_sum_with_the_same_bits_on_any_threads(seed, set_costs):
    set_costs(min_sparse_gain=0, density=0, sparse_tile_start=0, masked_vector=0, sparse_rows=11)
    random, formula = np.random.default_rng(seed), FORMULAS[seed % len(FORMULAS)]
    sizes = dict(zip("ijkb", random.integers((2, 33, 13, 2), (40, 130, 150, 4)).tolist(), strict=True))
    shapes = [[sizes[letter] for letter in operand] for operand in formula.split("->")[0].split(",")]
    a, b = arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    for array, number in (a, np.nan), (a, np.inf), (b, np.nan), (b, -np.inf):
        array.flat[random.integers(array.size)] = number
    target = replace(targets()[seed % 4], l1_bytes=[32 << 10, 4 << 10, 256][seed % 3])

    def product(a, b):
        return schuss.einsum(formula, a.relu(), b)

    alone, shared = (program_of(product, arrays, target, n)(a, b)[0] for n in (1, 2 + seed % 5))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(alone, np.einsum(formula, a.clip(0), b, dtype=float), rtol=0, atol=3e-5)
    np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize(("activation", "products"), [(F.relu, 3), (F.relu6, 3), (F.hardswish, 0)])
def test_only_the_zeros_of_a_relu_and_of_its_gradient_are_looked_for(activation, products):
    def gradients(x, v, w):
        loss = (activation(x @ v.requires_grad_()) @ w.requires_grad_()).square().sum()
        return schuss.cat([each.flatten() for each in schuss.autograd.grad(loss, [v, w])])

    arrays = np.random.default_rng(0).standard_normal((3, 128, 128), np.float32) / 8
    target = replace(settings.current_target(), costs=targets()[1].costs._replace(min_sparse_gain=0.5))
    program = program_of(gradients, arrays, target)
    np.testing.assert_allclose(program(*arrays)[0], gradients(*map(schuss.tensor, arrays)).numpy(), atol=1e-4)
    assert len(re.findall(r"mul\(e\d+, e\d+, \(", program.explain("sparse"))) == products
