"""What a program on the GPU promises, beyond its values."""

import numpy as np
import pytest

import schuss
from schuss.compiler import Program
from schuss.compiler.cuda.runtime import driver
from schuss.compiler.unit import UNBOUNDED
from schuss.core.tracing import Trace
from schuss.ir.arrays import to_cuda, to_host

pytestmark = pytest.mark.usefixtures("gpu")


def on_gpu(function, *arrays, precision="float32"):
    with Trace() as trace:
        result = function(*(trace.argument(array.shape, array.dtype) for array in arrays))
        return Program(trace.finish([] if result is None else [result]), "cuda", precision)


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("repeat", [1, 63, 64, 65, 1100])
@pytest.mark.parametrize("in_one_launch", [False, True])
def test_any_number_of_steps_runs_on_state_from_either_side(costs, repeat, in_one_launch):
    costs(launch=1e5 if in_one_launch else -1)
    here, there = schuss.zeros(3), schuss.zeros(3).cuda()

    def step():
        here.add_(1)
        there.add_(here)

    program = on_gpu(step)
    program(repeat=repeat)
    assert ("step after step" in program.explain()) == in_one_launch
    assert here.tolist() == [repeat] * 3
    assert there.tolist() == [repeat * (repeat + 1) / 2] * 3


def test_a_failed_check_keeps_the_state_of_the_step_before():
    position, total, table = schuss.zeros((), dtype=schuss.int64), schuss.zeros(300).cuda(), noise(5, 300)

    def step(rows):
        total.add_(rows[position])
        position.add_(1)

    run = on_gpu(step, table)
    with pytest.raises(IndexError, match="5"):
        run(table, repeat=100)
    assert position.item() == 5
    np.testing.assert_allclose(total.cpu().numpy(), table.sum(0), rtol=1e-6, atol=1e-6)
    position.zero_()
    run(table)
    assert position.item() == 1


def test_each_output_is_a_new_array_and_each_argument_is_read_afresh():
    first, second = noise(7), noise(7, 1)[:, 0]
    run = on_gpu(lambda x: x * 2, first)
    results = [run(array)[0] for array in (first, to_cuda(second), to_cuda(first), second)]
    np.testing.assert_array_equal(list(map(to_host, results)), np.array([first, second, first, second]) * 2)


def test_state_that_is_not_dense_is_updated_where_it_lies():
    whole = to_cuda(np.zeros((4, 6), np.float32))
    part = schuss.from_numpy(whole[1:, 1::2])
    on_gpu(lambda: part.add_(1).sum())(repeat=3)
    expected = np.zeros((4, 6))
    expected[1:, 1::2] = 3
    np.testing.assert_array_equal(to_host(whole), expected)


def test_ctrl_c_leaves_both_sides_at_the_same_step(monkeypatch):
    here, there = schuss.zeros(()), schuss.zeros(()).cuda()
    run = on_gpu(lambda: here.add_(1) + there.add_(1))
    device, left = driver.shared_driver(), iter(range(2))

    def interrupted(graph, launch=device.run):
        if next(left, None) is None:
            raise KeyboardInterrupt
        launch(graph)

    monkeypatch.setattr(device, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(repeat=10_000)
    assert 0 < here.item() == there.item() < 10_000


def test_an_embeddings_gradient_has_the_same_bits_every_time():
    tokens, weights = np.random.default_rng(0).integers(7, size=4096), noise(4096, 16)
    table = schuss.zeros(7, 16).cuda()
    run = on_gpu(lambda rows, g: schuss.grad(lambda t: (t[rows] * g).sum())(table), tokens, weights)
    exact = np.array([weights[tokens == row].sum(0, np.float64) for row in range(7)], np.float32)
    for _ in range(3):
        np.testing.assert_array_equal(to_host(run(tokens, weights)[0]), exact)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("formula", ["ik,kj->ij", "ki,kj->ij", "ik,jk->ij", "ki,jk->ji", "bik,bkj->bij"])
def test_cublas_takes_products_in_every_layout(costs, formula, dtype):
    costs(min_cublas_products=1)
    lengths = {"b": 3, "i": 130, "j": 141, "k": 37}
    a, b = (noise(*map(lengths.get, labels), dtype=dtype) for labels in formula.split("->")[0].split(","))
    run = on_gpu(lambda a, b: schuss.einsum(formula, a, b).relu(), a, b)
    assert "cuBLAS" in run.explain("schedule")
    tolerance = 200 * np.finfo(dtype).eps  # far below what TF32 would lose
    expected = np.einsum(formula, a, b, dtype=np.float64).clip(0)
    np.testing.assert_allclose(to_host(run(a, b)[0]), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["exp", "log", "log1p", "expm1", "tanh", "sin", "cos", "sqrt"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_elementary_functions_agree_with_numpy(name, dtype):
    x = np.concatenate([np.linspace(-30, 30, 1001), [0, np.inf, -np.inf, np.nan, 1e-20, -1e30]]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.float64))
    (result,) = on_gpu(getattr(schuss, name), x)(x)
    np.testing.assert_allclose(to_host(result), expected, rtol=8 * np.finfo(dtype).eps)


def test_remainders_of_huge_quotients_are_exact():
    x, y = noise(2, 300, dtype=np.float64) * [np.logspace(0, 200, 300), np.logspace(0, -200, 300)]
    np.testing.assert_array_equal(to_host(on_gpu(lambda x, y: x % y, x, y)(x, y)[0]), x % y)


def test_a_step_on_the_cpu_refuses_state_on_the_gpu():
    there = schuss.ones(3).cuda()
    with Trace() as trace:
        graph = trace.finish([there + 1])
    with pytest.raises(ValueError, match="tensor on the GPU"):
        Program(graph, "cpu")


def test_a_failed_check_also_stops_a_product_from_cublas(costs):
    costs(min_cublas_products=1)
    state, a, rows = schuss.zeros(128, 128).cuda(), noise(128, 9), np.array([500])

    def step(a, rows):
        state.copy_(a @ a.T)
        return a[rows]

    with pytest.raises(IndexError):
        on_gpu(step, a, rows)(a, rows)
    assert not state.any()


def test_one_program_gathers_from_arrays_of_any_length_and_place():
    with Trace() as trace:
        rows = trace.argument((UNBOUNDED, 3), np.float32)
        run = Program(trace.finish([schuss.core.take_rows(rows, schuss.arange(1, 3))]), "cuda")
    x = noise(9, 3)
    for data in (x, x[2:], x[:5], to_cuda(x), to_cuda(x)[1:], to_cuda(x)[1:6]):  # two are unaligned
        np.testing.assert_array_equal(to_host(run(data)[0]), to_host(data)[1:3])
