"""Elementwise arithmetic rounds after each operation, as NumPy's does, so what cancels there cancels here."""

import numpy as np
import pytest

import schuss

# `b` is a copy of `a`, and `square` is the stored `a * a`.
FORMULAS = {
    "squares": lambda a, b, square, c: (a * a - b * b) ** 0.5,
    "products": lambda a, b, square, c: a * c - c * b,
    "stored": lambda a, b, square, c: a * a - square,
    "negated": lambda a, b, square, c: -square + a * b,
    "variance": lambda a, b, square, c: (a * a + b * b) / 2 - ((a + b) / 2) ** 2,
    "distances": lambda a, b, square, c: (a * a)[:, None] - 2 * a[:, None] * b + b * b,
    "steps": lambda a, b, square, c: (a * c + square) // 1e-6,
    "interpolation": lambda a, b, square, c: 0.9 * a + 0.1 * c,
}


@pytest.fixture(params=[np.float32, np.float64])
def arrays(request):
    a, c = np.random.default_rng(0).standard_normal((2, 50), request.param)
    return a, a.copy(), a * a, c


def test_formulas_have_numpys_bits(arrays):
    def each(*arguments):
        return {name: formula(*arguments) for name, formula in FORMULAS.items()}

    compiled = schuss.compile(each)(*map(schuss.from_numpy, arrays))
    for name, expected in each(*arrays).items():
        np.testing.assert_array_equal(compiled[name].numpy(), expected, name)


def test_a_sum_takes_rounded_terms(arrays):
    a, *_, c = arrays
    vectors, normals = (schuss.from_numpy(np.stack(pair)) for pair in ((a, c), (c, -a)))
    assert not schuss.compile(lambda x, y: (x * y).sum(0))(vectors, normals).numpy().any()
