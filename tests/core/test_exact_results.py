"""Operations whose results programs floor, compare or index with, so that close is not enough."""

import numpy as np
import pytest
import torch

import schuss

each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(params=[lambda function: function, schuss.compile], ids=["eager", "compiled"])
def run(request):
    return lambda function, *arrays: request.param(function)(*map(schuss.tensor, arrays)).numpy()


@each_float
@pytest.mark.parametrize("function", [lambda x, y: x % y, lambda x, y: x // y], ids=["%", "//"])
def test_division_with_a_remainder(function, dtype, run):
    values = np.array([0, 1e-9, 0.1, 0.3, 1, 3, 2 * np.pi, 14 * np.pi, 1e4, np.inf, np.nan], dtype)
    x, y = np.meshgrid(np.r_[values, -values], np.r_[values[:1], values[2:], -values[2:]])
    np.testing.assert_array_equal(run(function, x, y), function(torch.tensor(x), torch.tensor(y)))


@each_float
def test_logarithms_are_whole_at_powers_of_their_base_and_only_there(dtype, run):
    for function, base, powers in (
        (schuss.log2, 2.0, np.arange(-120, 120)),
        (schuss.log10, 10.0, np.arange(11)),
    ):
        np.testing.assert_array_equal(run(function, (base**powers).astype(dtype)), powers)
    powers = np.arange(1, 21)
    np.testing.assert_array_equal(np.floor(run(schuss.log2, (2.0**powers - 1).astype(dtype))), powers - 1)


def test_powers_of_integers_keep_every_digit(run):
    x = np.array([3, -7, 2, 2, 0, 0, 0, -1, -1, -1, 1, 5])
    exponents = np.array([39, 21, 62, -1, 0, 64, -2, -3, 101, 128, -9, 0])
    np.testing.assert_array_equal(run(schuss.pow, x, exponents), torch.tensor(x) ** torch.tensor(exponents))
