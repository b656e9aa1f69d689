"""The rounding error of an eager reduction must not grow with its length, whatever the layout."""

import numpy as np
import pytest
import torch

import schuss

ROWS = 200_003

CASES = """
x.mean(0)
x.std(0)
x.T.sum(1)
x[3:].view(-1, 2, 2).sum((0, 2))
x[3:].view(100, -1, 2).mean((0, 1))
x[:, :1].expand(-1, 3).sum(0)
x[:1].expand(len(x), 2).sum()
x.norm(dim=0)
x.softmax(0)[0]
x.cumsum(0)[-1]
x.T @ x[:, 0]
x.T @ x
x.new_zeros(1, 2).scatter_add(0, lib.zeros(x.shape, dtype=lib.long), x)
lib.autograd.grad((w * x).sum(), w)[0]
lib.autograd.grad((w[lib.zeros(len(x), dtype=lib.long)] * x).sum(), w)[0]
(1 + (x > 100.5).to(x.dtype) * 2**-20).prod(0)
"""


@pytest.mark.parametrize("case", CASES.strip().split("\n"))
def test_float32_stays_near_float64(case):
    array = np.random.default_rng(0).random((ROWS, 2), np.float32) + 100

    def run(lib, dtype):
        w = lib.ones(1, 2, dtype=dtype, requires_grad=True)
        return eval(case, {"lib": lib, "x": lib.tensor(array).to(dtype), "w": w}).numpy()

    np.testing.assert_allclose(run(schuss, schuss.float32), run(torch, torch.float64), rtol=3e-6)


def test_a_million_hundreds():
    x = schuss.full((1_000_000, 2), 100.0)
    assert (x.mean(0).tolist(), x.std(0).tolist()) == ([100, 100], [0, 0])
