"""The quick ways through eager operations and `predict` give what the general ones give."""

import operator

import numpy as np
import pytest

import schuss
from schuss import nn

RANDOM = np.random.default_rng(0)
OTHERS = {
    "float": 0.1,
    "huge float": 1e300,
    "tensor": schuss.tensor(RANDOM.standard_normal(5), schuss.float32),
    "wider scalar": schuss.tensor(0.1, schuss.float64),
    "wider tensor": schuss.tensor(RANDOM.standard_normal(5)),
    "whole scalar": schuss.tensor(2**24 + 1),
}


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "iadd", "isub", "imul", "itruediv"])
def test_arithmetic_has_the_same_bits_with_and_without_gradients(name, other):
    x = schuss.tensor(RANDOM.standard_normal((3, 5)), schuss.float32)
    expected = getattr(operator, name)(x.clone(), OTHERS[other])
    with schuss.no_grad():
        got = getattr(operator, name)(x.clone(), OTHERS[other])
    assert got.dtype == expected.dtype and got.numpy().tobytes() == expected.numpy().tobytes()


def test_a_quick_write_is_noticed_and_refused_like_any_other():
    x, frozen = schuss.ones(3, requires_grad=True), np.ones(3, np.float32)
    y, frozen.flags.writeable = x * x, False
    with schuss.no_grad():
        x.mul_(2.0)
        with pytest.raises(ValueError, match=r"\(3,\) and \(2,\)"):
            x.add_(schuss.ones(2))
        with pytest.raises(RuntimeError, match="read-only"):
            schuss.from_numpy(frozen).add_(1.0)
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint8, np.bool_])
@pytest.mark.parametrize("shapes", [[(80, 90), ()], [(), (90,)], [(2, 1, 1), (90, 80)]])
def test_where_keeps_every_bit_under_a_large_mask(shapes, dtype):
    values = np.array([0, -0.0, 1, 3] + [np.nan, -np.inf] * (np.dtype(dtype).kind == "f")).astype(dtype)
    mask = RANDOM.random((80, 90)) < 0.5
    a, b = (np.asarray(RANDOM.choice(values, shape)) for shape in shapes)
    b = b.T
    got, expected = schuss.where(mask, a, b).numpy(), np.where(mask, a, b)
    assert (got.shape, got.dtype, got.tobytes()) == (expected.shape, expected.dtype, expected.tobytes())


def test_a_lone_row_follows_every_change_of_the_model_and_of_its_form():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * scale[0]

    def check(x):
        answers = [schuss.predict(model, x) for _ in range(3)]  # the last makes no tensor
        expected = (x @ model.weight.numpy().T + model.bias.numpy()) * scale[0]
        np.testing.assert_allclose(answers, [expected] * 3, rtol=1e-4, atol=1e-6)
        assert not np.shares_memory(*answers[1:])

    model, scale, x = Scaled(4, 2), [1.0], RANDOM.standard_normal((1, 8), np.float32)
    check(x[:, :4])
    check(x[:, ::2])
    scale[0] = 2.0
    check(x[:, :4])
    model.weight.data.mul_(3.0)
    check(x[:, :4])
    model.bias = nn.Parameter(schuss.ones(2))
    check(x[:, :4])
    with pytest.raises(schuss.TraceError):
        schuss.compile(lambda: schuss.predict(model, np.ones((1, 4), np.float32)))()


@pytest.mark.parametrize("key", [0, 3, slice(1, 3), slice(-3, 9), schuss.tensor([[3, -1], [0, 0]])], ids=str)
def test_quick_rows_are_numpys_and_views_stay_views(key):
    array = RANDOM.standard_normal((4, 2))
    x, is_view = schuss.tensor(array), not isinstance(key, schuss.Tensor)
    rows, where = x[key], key if is_view else key.numpy()
    assert rows.tolist() == array[where].tolist()
    leaf = schuss.ones(4, 2, dtype=x.dtype, requires_grad=True)
    x.mul_(leaf * 2)
    assert rows.tolist() == (array[where] * (1 + is_view)).tolist()
    if is_view:
        rows.sum().backward()
        assert leaf.grad[key].tolist() == (2 * array[key]).tolist()


def test_quick_indexing_and_stacking_leave_the_odd_cases_to_the_general_way():
    x = schuss.arange(6).view(3, 2)
    x[1], x[-1] = x[2] * 2, x[2].float()
    assert schuss.stack([x[2], x[1]]).tolist() == [[4, 5], [8, 10]]
    assert schuss.stack([x[2], x[0] / 2]).dtype == schuss.float32
    with pytest.raises(ValueError, match="cannot be stacked"):
        schuss.stack([x, x[0]])
    with pytest.raises(IndexError, match="Index 3 is out of range"):
        x[schuss.tensor([3])]
