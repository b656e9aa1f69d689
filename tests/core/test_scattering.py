"""Gathers, scatters and writes to parts of a tensor, with their gradients, against PyTorch."""

import numpy as np
import onnxruntime
import pytest
import torch

import schuss
from schuss import nn
from schuss.core.tracing import Trace
from schuss.ir import primitives as p

RNG = np.random.default_rng(0)
X, SOURCE = RNG.standard_normal((5, 4, 3)), RNG.standard_normal((7, 4, 3))
ROWS, DISTINCT = np.array([4, 0, 0, 2, 4, 4, 1]), np.array([3, 0, 2])
ANYWHERE = RNG.integers(5, size=(7, 3, 2))


def by_rows(rows):
    return rows[:, None, None].expand(7, 4, 3)


def filled_in_a_loop(x, source, rows, anywhere):
    out = x * 2
    for t in range(1, 4):
        out[:, t] = (out[:, t - 1] + source[:5, t]).tanh()
        out[t, :, ::2] += source[t, :, :2]
    out.view(-1)[7:9] = source[0, 0, :2]
    out.transpose(0, 1)[1][2] = 5
    return out * out.sum()


def written_twice(x, source, rows, anywhere):
    out = x.clone()
    out[0] = source[0]
    both = out + out.clone()
    out[1] = source[1]
    return both + out


CASES = {
    "gather rows": lambda x, s, rows, _: x.gather(0, by_rows(rows)),
    "gather repeated rows": lambda x, s, rows, _: x.gather(0, rows.view(7, 1, 1).repeat(1, 4, 3)),
    "gather some columns": lambda x, s, rows, _: x.gather(0, by_rows(rows)[:, :2]),
    "gather in batches": lambda x, s, rows, anywhere: s.gather(1, anywhere[:, :, :1].expand(7, 3, 3) % 4),
    "gather by a reshaped index": lambda x, s, rows, _: x.gather(
        0, rows[:6, None].repeat(1, 2).view(1, 4, 3)
    ),
    "gather columns": lambda x, s, rows, _: x.gather(1, (rows % 4)[None, :, None].expand(5, 7, 3)),
    "scatter_add rows": lambda x, s, rows, _: x.scatter_add(0, by_rows(rows), s),
    "scatter_add anywhere": lambda x, s, rows, anywhere: x.scatter_add(0, anywhere, s.tanh()[:, :3, :2]),
    "scatter a value": lambda x, s, rows, _: x.scatter(0, by_rows(rows), value=2.0) + s[0],
    "index_add": lambda x, s, rows, _: x.index_add(0, rows, s, alpha=-2),
    "index_add_ columns": lambda x, s, rows, _: x.clone().index_add_(1, rows[:4] % 4, s[:5]),
    "index_copy": lambda x, s, rows, _: x.index_copy(0, rows[2:5], s[:3]),
    "index_fill": lambda x, s, rows, _: x.index_fill(2, rows[:2] % 3, 1.5) + s[0],
    "index_put": lambda x, s, rows, _: x.index_put((rows[2:5], rows[:3] % 4), s[:3, 0]),
    "index_put adding": lambda x, s, rows, _: x.index_put((rows, rows % 2), s[:, 0], accumulate=True),
    "filled in a loop": filled_in_a_loop,
    "written twice": written_twice,
}
for how in ("sum", "mean", "amax", "amin", "prod"):
    for own in (True, False):
        CASES[f"{how} of rows, include_self={own}"] = lambda x, s, rows, _, how=how, own=own: (
            x.scatter_reduce(0, by_rows(rows), s, how, include_self=own)
        )
    CASES[f"{how} with ties and zeros"] = lambda x, s, rows, anywhere, how=how: (
        x - x.detach() + x.detach().round()
    ).scatter_reduce(0, anywhere, (s - s.detach() + s.detach().round())[:, :3, :2], how)


def with_gradients(lib, case):
    def run(x, source, *indices):
        x, source = x.clone().requires_grad_(), source.clone().requires_grad_()
        result = case(x, source, *indices)
        return result, *lib.autograd.grad(result.sin().sum() + x.sum() + source.sum(), (x, source))

    return run


def agree(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a.detach().numpy(), b.detach().numpy(), rtol=1e-9, atol=1e-9, strict=True)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.usefixtures("interpreted")
def test_values_and_gradients_are_pytorchs(name, traced):
    arrays, run = (X, SOURCE, ROWS, ANYWHERE), with_gradients(schuss, CASES[name])
    ours = (schuss.compile(run) if traced else run)(*map(schuss.tensor, arrays))
    agree(ours, with_gradients(torch, CASES[name])(*map(torch.tensor, arrays)))


def test_writes_have_second_derivatives():
    schuss.check_grads(lambda x, s: filled_in_a_loop(x, s, None, None), [*map(schuss.tensor, (X, SOURCE))])


def test_a_gradient_that_was_passed_in_is_not_changed():
    x, gradient = schuss.ones(3, 2, requires_grad=True), schuss.ones(3, 2)
    out = x * 1
    out[0], out[1] = x[2], x[2]
    out.backward(gradient)
    assert gradient.tolist() == [[1, 1]] * 3
    assert x.grad.tolist() == [[0, 0], [0, 0], [3, 3]]


def test_filling_a_tensor_eagerly_makes_no_copy_of_it_for_each_row(monkeypatch):
    sizes, make = [], schuss.core.memory.buffers.TensorStorage.__init__
    monkeypatch.setattr(
        "schuss.core.memory.buffers.TensorStorage.__init__",
        lambda self, x: (sizes.append(x.size), make(self, x))[1],
    )
    h, out = schuss.ones(3, requires_grad=True), schuss.zeros(3, 200)
    for t in range(1, 200):
        out[:, t] = out[:, t - 1] / 2 + h
    out.sum().backward()
    assert sizes.count(600) < 5
    np.testing.assert_allclose(h.grad.numpy(), 2 * 199 - 2)


@pytest.mark.parametrize("how", ["sum", "mean", "amax", "amin", "prod"])
@pytest.mark.parametrize("own", [True, False])
def test_integers_reduce_as_in_pytorch(how, own):
    x, source = RNG.integers(-5, 5, 5), RNG.integers(-5, 5, 7)
    agree(
        *(
            [lib.tensor(x).scatter_reduce(0, lib.tensor(ROWS), lib.tensor(source), how, include_self=own)]
            for lib in (schuss, torch)
        )
    )


def test_adding_a_few_rows_in_place_counts_each_repeat():
    table = schuss.zeros(100, 2)
    table.index_add_(0, schuss.tensor([7, 7, -1]), schuss.ones(3, 2), alpha=2)
    assert (table[7].tolist(), table[99].tolist(), table.sum().item()) == ([4, 4], [2, 2], 12)


def test_a_large_eager_scatter_adds_as_numpy_does():
    rows, values = RNG.integers(50, size=(2, 600)), RNG.standard_normal((600, 40), np.float32)
    expected = np.zeros((50, 50, 40), np.float32)
    np.add.at(expected, tuple(rows), values)
    np.testing.assert_array_equal(p.SCATTER.run(values, *rows, shape=expected.shape, add=True), expected)


def test_an_expanded_index_is_traced_as_a_row_index():
    with Trace() as trace:
        rows = trace.argument((7,), schuss.int64)
        graph = trace.finish([schuss.tensor(X).scatter_add(0, by_rows(rows), schuss.tensor(SOURCE))])
    (scatter,) = (node for node in graph.live() if node.op is p.SCATTER)
    assert [index.shape for index in scatter.args[1:]] == [(7,)]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, s, rows: x.index_add(0, rows, s[:6]), ValueError, r"\(7, 4, 3\).*\(6, 4, 3\)"),
        (lambda x, s, rows: x.index_add_(0, rows + 1, s), IndexError, "Index 5"),
        (lambda x, s, rows: x.scatter_add(0, by_rows(rows), s[:1]), ValueError, "source"),
        (lambda x, s, rows: x.scatter_reduce(0, by_rows(rows), s, "max"), ValueError, "amax"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(call, error, words):
    x = schuss.tensor(X)
    with pytest.raises(error, match=words):
        call(x, schuss.tensor(SOURCE), schuss.tensor(ROWS))
    np.testing.assert_array_equal(x.numpy(), X)


def pooled(x, how):
    rows = (x[:, 0] > 0).long() + (x[:, 1] > 0)
    return schuss.ones(4, 3, dtype=x.dtype).index_reduce(0, rows, x, how)


@pytest.mark.parametrize("how", ["amax", "amin", "prod"])
def test_a_reducing_scatter_maps_over_a_batch(how):
    x = schuss.tensor(X)
    agree(schuss.vmap(pooled, (0, None))(x, how), [pooled(each, how) for each in x])


@pytest.mark.parametrize("how", ["amax", "amin", "prod"])
def test_a_reducing_scatter_exports_to_onnx(how, tmp_path):
    class Pooling(nn.Module):
        def forward(self, x):
            return x + pooled(x, how).sum(0)

    x = SOURCE[:, 0].astype(np.float32)
    schuss.export_onnx(Pooling(), x[:3], tmp_path / "pooling.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "pooling.onnx")
    (result,) = session.run(None, {session.get_inputs()[0].name: x})
    np.testing.assert_allclose(result, Pooling()(schuss.tensor(x)).numpy(), rtol=1e-5)
