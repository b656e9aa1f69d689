"""Sorts, running sums and searches against PyTorch: eager, as each back end writes them out, and in ONNX."""

import numpy as np
import onnxruntime
import pytest
import torch
from interpreter import interpret

import schuss
from schuss.compiler import Program
from schuss.compiler.cpu.runtime import settings
from schuss.compiler.passes.simplify import simplify
from schuss.compiler.passes.sorting import expand_sorts
from schuss.compiler.passes.sorting.long_sorts import bitonic_sort, radix_sort
from schuss.core.tracing import Trace


def awkward(shape, dtype, seed=0):
    """Many ties, and the type's extremes."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if dtype.kind == "f":
        info = np.finfo(dtype)
        rare = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, info.max, info.min, info.smallest_subnormal]
    else:
        rare = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    usual = (random.standard_normal(shape) * 8).round(1).clip(0 if dtype.kind == "u" else -99).astype(dtype)
    return np.where(random.random(shape) < 0.1, random.choice(np.array(rare, dtype), shape), usual)


def eagerly(function, x):
    return [each.numpy() for each in function(schuss.tensor(x))]


def graph_of(function, x):
    with Trace() as trace:
        return trace.finish(function(trace.argument(x.shape, x.dtype)))


def written_out(long_sort):
    return lambda function, x: interpret(expand_sorts(simplify(graph_of(function, x)), long_sort), [x])[0]


def compiled(function, x):
    return Program(graph_of(function, x))(x)


def check_order(run, x, dim, k):
    def function(x):
        return [*x.sort(dim), x.argsort(dim, True), *x.topk(k, dim), *x.topk(k, dim, False, True)]

    up, down = (torch.tensor(x).sort(dim=dim, descending=each, stable=True) for each in (False, True))
    expected = [*up, down.indices, *(each.narrow(dim, 0, k) for each in (*down, *up))]
    for ours, theirs in zip(run(function, x), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs.numpy(), strict=True)


@pytest.mark.parametrize("run", [eagerly, written_out(radix_sort), written_out(bitonic_sort)])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "i4", "u1", "?"])
def test_order_is_stable_and_nan_is_largest(run, dtype):
    for shape, dim, k in [((1,), 0, 1), ((3, 0), 1, 0), ((9, 2, 3), 0, 4), ((2, 70), 1, 1), ((257,), 0, 3)]:
        check_order(run, awkward(shape, dtype), dim, k)


@pytest.mark.parametrize(
    ("shape", "dtype", "k"), [((2, 4100), "f4", 1), ((300,), "i8", 250), ((40, 9), "f8", 2)]
)
def test_compiled_order(shape, dtype, k):
    check_order(compiled, awkward(shape, dtype), -1, k)


def test_threads_share_the_rows(monkeypatch):
    monkeypatch.setattr(settings, "_threads", 2)
    x = awkward((2, 50_000), "i4")
    assert (compiled(lambda x: [x.argsort()], x)[0] == x.argsort(kind="stable")).all()


def test_equal_keys_need_no_pass():
    assert compiled(lambda x: [x.argsort()], np.full(300, 7))[0].tolist() == list(range(300))


def test_a_permutation_in_a_given_type():
    order = schuss.randperm(256, dtype=schuss.uint8)
    assert order.dtype == schuss.uint8 and sorted(order.tolist()) == list(range(256))
    with pytest.raises(ValueError, match="do not all fit uint8"):
        schuss.randperm(257, dtype=schuss.uint8)


def test_a_single_number_and_a_bad_k():
    x = schuss.tensor(2.0)
    assert [each.tolist() for each in (*x.sort(), *x.topk(1), x.argsort(), x.cumsum(0))] == [2, 0, 2, 0, 0, 2]
    with pytest.raises(ValueError, match="k is 4, but dimension -1 of shape"):
        schuss.ones(3).topk(4)


@pytest.mark.parametrize("run", [eagerly, written_out(radix_sort), compiled])
@pytest.mark.parametrize(("shape", "dtype"), [((3, 1001), "f4"), ((5, 40), "i4")])
def test_long_running_sums_are_pytorchs_to_the_last_bit(run, shape, dtype):
    x = (np.random.default_rng(0).random(shape) * 100).astype(dtype)
    if dtype == "f4":
        x[1, 500], x[2, 77] = np.inf, np.nan
    down, across = run(lambda x: [x.cumsum(0), x.cumsum(1)], x)
    np.testing.assert_allclose(down, torch.tensor(x).cumsum(0).numpy(), rtol=1e-6, strict=True)
    np.testing.assert_array_equal(across, torch.tensor(x).cumsum(1).numpy(), strict=True)


def test_gradients():
    x = schuss.tensor(np.random.default_rng(0).standard_normal((4, 5)))
    schuss.check_grads(lambda x: x.cumsum(0).sin() * x.sort(0).values + x.topk(1).values, x)


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("shapes", [((0,), (3,)), ((1,), (9,)), ((16,), (4, 30)), ((2, 3, 37), (2, 3, 20))])
def test_searches_agree_with_pytorch(shapes, right):
    edges, values = awkward(shapes[0], "f4", 1), awkward(shapes[1], "f8", 2)
    values.flat[: edges.size : 2] = edges.flat[: values.size : 2]

    def results(lib):
        given, wanted = lib.tensor(edges), lib.tensor(values)
        yield lib.searchsorted(given.sort().values, wanted, right=right)
        yield lib.searchsorted(given, wanted, side="right", sorter=given.argsort(stable=True), out_int32=True)
        yield lib.bucketize(1.5, lib.arange(4), right=right)

    for ours, theirs in zip(results(schuss), results(torch), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


def test_bad_searches_are_refused():
    with pytest.raises(ValueError, match="differ from them only in the last"):
        schuss.searchsorted(schuss.ones(2, 3), schuss.ones(3, 3))
    with pytest.raises(ValueError, match="agrees with `right`"):
        schuss.searchsorted(schuss.ones(3), 1, side="left", right=True)


def test_mapped_and_at_changing_lengths():
    def function(x):
        return x.sort().values.cumsum(-1), x.topk(2).indices

    step = schuss.compile(schuss.vmap(function))
    for length in range(20, 26):
        x = np.random.default_rng(length).standard_normal((3, length))
        for ours, theirs in zip(step(schuss.tensor(x)), function(torch.tensor(x)), strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy())


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
def test_onnx(dtype, tmp_path):
    class Order(schuss.nn.Module):
        def __init__(self):
            super().__init__()
            self.one = schuss.nn.Parameter(schuss.ones((), dtype=dtype.replace("i", "f")))

        def forward(self, x):
            return schuss.cat([x.argsort(), x.topk(5).indices, ((x > 0) * self.one).cumsum(1).long()], 1)

    x, path = awkward((3, 90), dtype), tmp_path / "order.onnx"
    schuss.export_onnx(Order(), schuss.tensor(x[:2]), path)
    session = onnxruntime.InferenceSession(path)
    (ours,) = session.run(None, {session.get_inputs()[0].name: x})
    np.testing.assert_array_equal(ours, Order()(schuss.tensor(x)).numpy())
