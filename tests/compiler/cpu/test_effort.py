"""LLVM's effort on a kernel, and the submodule that it falls in, change no result."""

import re

import numpy as np
import pytest
from cpu_targets import FIRST, SEEDS, compiled
from random_graphs import RandomGraph

from schuss.compiler import Program

NEVER_INLINED = {"max_inlined_cycles": 0}
FULL = {"unoptimised_share": -1, "low_effort_share": -1}
LOW = {"unoptimised_share": -1, "low_effort_share": np.inf}
NONE = {"unoptimised_share": np.inf, "max_optimised_calls": 0, "streamed_submodule": 3000}


@pytest.mark.parametrize("seed", range(FIRST // 20, SEEDS // 20))
def test_the_bits_of_a_random_graph(seed, set_costs, threads_and_fusion_at_any_size):
    def run(costs):
        set_costs(**NEVER_INLINED, **costs)
        case = RandomGraph(seed, operations=16, specials=False, fractions=True)
        return [array.tobytes() for array in compiled(case, seed, 2)(*case.arguments) + case.contents()]

    assert run(FULL) == run(LOW) == run(NONE)


def test_the_bits_of_mathematical_functions(set_costs, traced):
    x = np.random.default_rng(0).normal(size=(3, 37)).astype(np.float32) * np.float32([[0.1], [3], [1e6]])

    def run(costs):
        set_costs(**NEVER_INLINED, **costs)
        graph = traced(lambda x: x.tanh() * x.erf() + x.sin() + x.abs() ** x.cos() + x.round() % 3, x)
        return Program(graph)(x)[0].tobytes()

    assert run(FULL) == run(NONE)


def test_only_what_takes_no_time_goes_unoptimised(traced):
    x = np.empty((256, 256), np.float32)
    text = Program(traced(lambda x: (x @ x)[:, :, None] * x[0, :2].sqrt().sum(), x)).explain("llvm")
    functions = re.split("^define", text, flags=re.M)
    (product,), (root,) = ([each for each in functions[1:] if name in each] for name in ("fmuladd", "sqrt"))
    assert "optnone" in root
    assert "optnone" not in product
    assert "freeze" not in product
