"""Compiled programs against NumPy, on every vector width and with odd numbers of threads.

`FUZZ_SEEDS=20000 pytest tests/compiler/cpu/test_random_graphs.py` runs more, and `FUZZ_FIRST` skips some.
"""

import numpy as np
import pytest
from cpu_targets import FIRST, SEEDS, compiled, targets
from interpreter import interpret
from random_graphs import RandomGraph
from random_loops import RandomLoops
from random_rows import RandomRows, RandomRowsInLoops, rewrite_at_any_size

import schuss
from schuss.compiler.cpu.executable import CpuExecutable
from schuss.compiler.cpu.runtime import settings, workspace
from schuss.compiler.cpu.runtime.thread_tuner import ThreadTuner
from schuss.core.dispatch import apply

RARE = {"a fold inside a joined array": 21724, "booleans reduced before a long epilogue": 24225}

pytestmark = pytest.mark.usefixtures("threads_and_fusion_at_any_size")


@pytest.mark.parametrize("seed", range(FIRST, SEEDS))
def test_compiled_agrees_with_numpy_over_several_steps(seed, draw=RandomGraph):
    case = draw(seed, operations=(8, 8, 12, 24, 10)[seed // 20 % 5])
    program = compiled(case, seed, threads=[1, 2, 3, 1, 6][seed % 5])
    for _ in range(3):
        outputs, state = interpret(case.graph, case.contents())
        results = program(*case.arguments)
        for ours, theirs in zip(results + case.contents(), outputs + state, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("seed", range(FIRST // 3, SEEDS // 3))
def test_loops_agree_with_numpy(seed):
    test_compiled_agrees_with_numpy_over_several_steps(seed, RandomLoops)


@pytest.mark.parametrize("seed", range(FIRST // 3, SEEDS // 3))
def test_writes_to_rows_agree_with_numpy(seed, set_costs, monkeypatch):
    rewrite_at_any_size(monkeypatch)
    set_costs(min_segment_width=2, min_segment_elements=1, max_plain_terms=1 + seed % 7)
    test_compiled_agrees_with_numpy_over_several_steps(seed, RandomRows if seed % 3 else RandomRowsInLoops)


@pytest.mark.parametrize("seed", range(FIRST // 10, SEEDS // 10))
def test_a_program_assumes_nothing_of_what_another_left_in_the_workspace(seed, monkeypatch):
    monkeypatch.setattr(workspace, "LEAST_SHARED_BYTES", 0)
    shared, other = workspace.Workspace.shared(), CpuExecutable(b"", 8 << 20, 1, [], [], [])
    with shared.lent(other) as (arena, _):
        arena[:] = 0xFF
    test_compiled_agrees_with_numpy_over_several_steps(seed)


@pytest.mark.parametrize("seed", range(0, 80, 9))
@pytest.mark.usefixtures("on_neon")
def test_neon_agrees_with_numpy(seed):
    test_compiled_agrees_with_numpy_over_several_steps(seed)


@pytest.mark.parametrize("seed", RARE.values(), ids=RARE)
def test_rare_graphs(seed):
    test_compiled_agrees_with_numpy_over_several_steps(seed)


@pytest.mark.parametrize("seed", range(FIRST // 10, SEEDS // 10))
def test_the_number_of_threads_does_not_change_the_bits(seed, monkeypatch):
    def run(threads, team):
        monkeypatch.setattr(ThreadTuner, "run", lambda self, steps, run_steps: run_steps(steps, team))
        draw = (RandomLoops, RandomGraph, RandomGraph, RandomRows)[seed % 4]
        case = draw(seed, operations=20, dtypes=["f4", "f8"], specials=False, fractions=True)
        results = compiled(case, seed, threads)(*case.arguments, repeat=2)
        return [array.tobytes() for array in results + case.contents()]

    assert run(1, 1) == run(2, 2) == run(5, 3) == run(16, 1)


@pytest.mark.parametrize("seed", range(FIRST // 4, SEEDS // 4))
def test_compiled_gradients_agree_with_eager(seed):
    case = RandomGraph(seed, operations=10, dtypes=["f4", "f8"], specials=False)
    graph, inputs = case.graph, case.contents()

    def gradients(*tensors):
        def total(*floats):
            given = iter(floats)
            values = {
                n: next(given) if n.dtype.kind == "f" else x
                for n, x in zip(graph.inputs, tensors, strict=True)
            }
            for node in graph.live():
                if node not in values:
                    values[node] = apply(node.op, *(values[arg] for arg in node.args), **node.attrs)
            return sum((values[node] * values[node]).sum() for node in graph.outputs)

        floats = [x for x in tensors if x.dtype.kind == "f"]
        return schuss.grad(total, argnums=tuple(range(len(floats))))(*floats)

    tensors = list(map(schuss.from_numpy, inputs))
    settings.set_num_threads(1 + seed % 3)
    with settings.compiling_for(targets()[seed % 4]):
        results = schuss.compile(gradients)(*tensors)
    for ours, theirs in zip(results, gradients(*tensors), strict=True):
        scale = np.abs(theirs.numpy()).max(initial=1)  # ties share a gradient, so these are not whole numbers
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=0, atol=1e-4 * scale)


@pytest.mark.parametrize("name", ["amin", "amax"])
def test_equal_rows_give_the_same_one_of_their_two_zeros(name):
    x = np.tile(np.array([0.0, -0.0], np.float32), (32, 32))
    extremes = schuss.compile(lambda x: getattr(x, name)(1))(schuss.from_numpy(x))
    assert len(set(np.signbit(extremes.numpy()))) == 1
