"""The formulas that compiled code uses, against SciPy over each function's whole range."""

import numpy as np
import pytest
import scipy.special as sp

import schuss
from schuss import special

EDGES = [0.0, -0.0, 1, -1, 2, -2, 0.5, np.inf, -np.inf, np.nan]
POSITIVE = np.concatenate([np.geomspace(1e-30, 1e30, 121), np.linspace(0.013, 30, 400)])
REAL = np.concatenate([POSITIVE, -POSITIVE, EDGES])
UNIT = np.concatenate([np.geomspace(1e-30, 1, 200), 1 - np.geomspace(1e-15, 1, 200), EDGES])
MODERATE = REAL[np.abs(REAL) < 1e6]

# Ours, the reference, the points, and the size of result below which errors are absolute.
FUNCTIONS = {
    "atan": (schuss.atan, np.arctan, REAL, 0),
    "atan2": (lambda x: schuss.atan2(x[:, None], x), lambda x: np.arctan2(x[:, None], x), REAL[::-17], 0),
    "atan2 edges": (lambda x: schuss.atan2(x[:, None], x), lambda x: np.arctan2(x[:, None], x), EDGES, 0),
    "hypot": (lambda x: schuss.hypot(x[:, None], x), lambda x: np.hypot(x[:, None], x), [*EDGES, 1e30], 0),
    "asin": (schuss.asin, np.arcsin, [*UNIT, *-UNIT], 0),
    "acos": (schuss.acos, np.arccos, [*UNIT, *-UNIT], 0),
    "atanh": (schuss.atanh, np.arctanh, [*UNIT, *-UNIT], 0),
    "asinh": (schuss.asinh, np.arcsinh, REAL, 0),
    "acosh": (schuss.acosh, np.arccosh, REAL + 1, 0),
    "lgamma": (schuss.lgamma, lambda x: np.where(np.isinf(x), np.inf, sp.gammaln(x)), REAL, 1),
    "digamma": (schuss.digamma, sp.digamma, REAL, 1),
    "trigamma": (lambda x: schuss.polygamma(1, x), lambda x: sp.polygamma(1, x), MODERATE[MODERATE > 0], 0),
    "polygamma": (lambda x: schuss.polygamma(2, x), lambda x: sp.polygamma(2, x), np.arange(-9.3, 9, 0.7), 1),
    "erfc": (schuss.erfc, sp.erfc, REAL, 0),
    "erfcx": (special.erfcx, sp.erfcx, REAL, 0),
    "erfinv": (schuss.erfinv, sp.erfinv, [*UNIT, *-UNIT], 0),
    "ndtri": (special.ndtri, sp.ndtri, [*UNIT, 1e-100, 1e-300], 0),
    "log_ndtr": (special.log_ndtr, sp.log_ndtr, REAL, 0),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-12)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_compiled_formula_is_accurate_everywhere(name, dtype, tolerance):
    function, reference, points, floor = FUNCTIONS[name]
    x = np.array(points, dtype)
    with np.errstate(all="ignore"):
        expected = reference(x.astype(np.float64)).astype(dtype)
    found = schuss.compile(function)(schuss.tensor(x)).numpy()
    absolute = max(floor * tolerance, np.finfo(dtype).tiny)
    np.testing.assert_allclose(found, expected, tolerance, absolute, strict=True)


@pytest.mark.parametrize("name", ["atan", "asin", "atanh", "lgamma", "erfinv", "erfc", "sinc", "logit"])
def test_higher_derivatives(name):
    assert schuss.check_grads(getattr(schuss, name), [np.array([0.1, 0.5, 0.8])], order=3)
