"""Programs for the GPU against NumPy. `FUZZ_SEEDS=2000` runs more of them."""

import os
import random

import numpy as np
import pytest
from interpreter import interpret
from random_graphs import RandomGraph
from random_loops import RandomLoops
from random_rows import RandomRows, RandomRowsInLoops, rewrite_at_any_size

from schuss.compiler import Program
from schuss.compiler.cuda.schedule import estimate, mapping_search
from schuss.ir.arrays import to_cuda, to_host

SEEDS = int(os.environ.get("FUZZ_SEEDS", "40"))


@pytest.fixture
def whims(monkeypatch, costs):
    """Random costs and low thresholds bring every mapping, chain, chunk and library call to small arrays."""

    def cost(mapping):
        draw = random.Random(hash((mapping.threads, mapping.tiles))).random
        return estimate.Cost(0, (1 + draw()) * 100 / mapping.blocks**0.8)

    def install():
        monkeypatch.setattr(mapping_search, "cost", cost)
        costs(launch=1e5, max_strip_loss=3e5, min_chunk=2, min_split_time=-2000, split_launch=-500)
        costs(min_cublas_products=100, min_cublas_side=2)

    return install


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_gpu_agrees_with_numpy_over_several_steps(gpu, whims, seed, draw=RandomGraph):
    if seed % 3:
        whims()
    case = draw(seed, operations=(8, 10, 12, 20)[seed // 10 % 4])
    graph, contents = case.graph, case.contents()
    arguments = [to_cuda(array) if seed % 2 else array for array in case.arguments]
    for storage in list(graph.states)[seed % 2 :: 1 + seed % 4 // 2]:
        storage.array = to_cuda(storage.array.copy())
    program = Program(graph, "cuda")
    for repeat in (1, 2):
        for _ in range(repeat):
            outputs, contents = interpret(graph, contents)
        results = program(*arguments, repeat=repeat)
        results += [storage.array for storage in graph.states]
        expected = outputs + [contents[node.attrs["slot"]] for node in graph.states.values()]
        for ours, theirs in zip(results, expected, strict=True):
            np.testing.assert_array_equal(to_host(ours), theirs, strict=True)


@pytest.mark.parametrize("seed", range(SEEDS // 4))
def test_loops_agree_with_numpy(gpu, whims, seed):
    test_the_gpu_agrees_with_numpy_over_several_steps(gpu, whims, seed, RandomLoops)


@pytest.mark.parametrize("seed", range(SEEDS // 4))
def test_writes_to_rows_agree_with_numpy(gpu, whims, seed, monkeypatch):
    rewrite_at_any_size(monkeypatch)
    draw = RandomRows if seed % 4 else RandomRowsInLoops
    test_the_gpu_agrees_with_numpy_over_several_steps(gpu, whims, seed, draw)
