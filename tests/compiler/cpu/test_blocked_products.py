"""Products that are blocked and packed in every way, which tiny caches bring about at small sizes."""

import numpy as np
import pytest
from cpu_targets import FIRST, SEEDS, targets
from kernel_builders import graph_of

import schuss
from schuss.compiler import Program
from schuss.compiler.cpu.runtime import settings

FORMULAS = ["ik,kj->ij", "ki,kj->ij", "ik,jk->ij", "ki,jk->ij", "bki,bkj->bij", "kbi,bkj->ij", "bki,jk->bij"]


def product(formula, arrays, target, threads):
    settings.set_num_threads(threads)
    graph = graph_of(lambda a, b: [schuss.einsum(formula, a, b).relu()], *(each.shape for each in arrays))
    with settings.compiling_for(target):
        return Program(graph)(*arrays)[0]


@pytest.mark.parametrize("seed", range(FIRST // 6, SEEDS // 6))
@pytest.mark.usefixtures("threads_and_fusion_at_any_size")
def test_a_blocked_product_is_right_and_has_the_same_bits_on_any_threads(seed, set_costs):
    set_costs(max_chunk=8, summed_columns=48, max_row_block_bytes=2048, min_row_block_tiles=2)
    random, formula = np.random.default_rng(seed), FORMULAS[seed % len(FORMULAS)]
    sizes = dict(zip("ijkb", random.integers((2, 2, 13, 2), (70, 150, 40, 4)).tolist(), strict=True))
    shapes = [[sizes[letter] for letter in operand] for operand in formula.split("->")[0].split(",")]
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    alone, shared = (product(formula, arrays, targets()[seed % 4], threads) for threads in (1, 2 + seed % 5))
    np.testing.assert_allclose(alone, np.einsum(formula, *arrays, dtype=float).clip(0), rtol=0, atol=2e-5)
    np.testing.assert_array_equal(alone, shared)


def test_a_long_product_keeps_its_rounding_errors_small():
    a, b = np.random.default_rng(0).random((2, 512, 8192), np.float32)
    exact = a[:16].astype(float) @ b.T
    ours = schuss.compile(lambda a, b: a @ b.T)(schuss.from_numpy(a), schuss.from_numpy(b)).numpy()
    assert np.abs(ours[:16] - exact).mean() < 1.2e-7 * exact.mean()  # one running sum has 8e-7
