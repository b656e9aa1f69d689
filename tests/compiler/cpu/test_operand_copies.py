"""Weights that are prepared once for a series of runs, and inputs that are copied into other layouts."""

import re
from dataclasses import replace

import numpy as np
import pytest
from cpu_targets import FIRST, SEEDS, targets
from interpreter import interpret
from random_graphs import RandomGraph
from random_loops import RandomLoops

import schuss
from schuss import nn
from schuss.compiler import Program
from schuss.compiler.cpu.runtime import settings
from schuss.compiler.series import Series


@pytest.mark.parametrize("seed", range(FIRST // 5, SEEDS // 5))
@pytest.mark.usefixtures("threads_and_fusion_at_any_size")
def test_a_series_agrees_with_numpy_and_the_next_sees_new_state(seed):
    case = (RandomGraph if seed % 3 else RandomLoops)(seed, operations=12)
    case.graph.updates = dict(list(case.graph.updates.items())[: seed % 2])
    settings.set_num_threads(1 + seed % 3)
    with settings.compiling_for(replace(targets()[seed % 4], l1_bytes=64)):  # small weights go into panels
        program = Program(case.graph, in_series=True)

    def shuffle(arrays):
        for array in arrays:
            array[...] = np.flip(array).copy()

    for _ in range(2):
        with Series():
            for _ in range(2):
                outputs, state = interpret(case.graph, case.contents())
                for ours, theirs in zip(
                    program(*case.arguments) + case.contents(), outputs + state, strict=True
                ):
                    np.testing.assert_array_equal(ours, theirs, strict=True)
                shuffle(array for array in case.arguments if array.dtype.kind == "f")
        shuffle(state.array for state in case.graph.states if state.array.dtype.kind == "f")


@pytest.mark.parametrize("columns", [192, 131])
def test_a_product_reads_panels_and_packs_nothing(columns, traced):
    layer, x = nn.Linear(300, columns), np.random.default_rng(0).normal(size=(200, 300)).astype(np.float32)
    program = Program(traced(layer, x), in_series=True)
    np.testing.assert_allclose(program(x)[0], layer(schuss.tensor(x)).numpy(force=True), atol=1e-5)
    assert set(re.findall(r"(\d+) bytes packed", program.explain("loop_plan"))) == {"0"}


def test_programs_of_one_code_that_take_turns_keep_their_own_weights(traced):
    layers, x = [nn.Linear(40, 24), nn.Linear(40, 24)], np.ones((32, 40), np.float32)
    programs = [Program(traced(layer, x), in_series=True) for layer in layers]
    with Series():
        for turn in (0, 0, 1, 1, 0):
            expected = layers[turn](schuss.tensor(x)).numpy(force=True)
            np.testing.assert_allclose(programs[turn](x)[0], expected, atol=1e-5)


@pytest.mark.parametrize(("shape", "kernels"), [((64, 1, 9, 9), 3), ((1, 1, 12, 260), 2)])
def test_an_input_is_copied_only_if_the_convolution_wants_another_layout(shape, kernels, traced):
    layer, x = nn.Conv2d(1, 6, 5), np.random.default_rng(0).normal(size=shape).astype(np.float32)
    program = Program(traced(lambda x: layer(x).amax((2, 3)), x))
    np.testing.assert_allclose(
        program(x)[0], layer(schuss.tensor(x)).amax((2, 3)).numpy(force=True), atol=1e-5
    )
    assert program.explain("layout").count("# vector") == kernels
