"""The compiled elementary functions, against NumPy and SciPy in higher precision."""

import platform

import numpy as np
import pytest
from scipy import special

import schuss
from schuss.compiler import Program
from schuss.compiler.cpu.runtime import settings
from schuss.compiler.cpu.target import Target
from schuss.ir import primitives as p
from schuss.ir.graph import Graph

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the references overflow on purpose

COUNT = 1 << 17  # every call has this length, so each function compiles once per type

# The reference, the interval that is swept densely, and the allowed error in units of the last place.
FUNCTIONS = {
    p.EXP: (np.exp, (-20, 20), 3),
    p.EXPM1: (np.expm1, (-3, 3), 3),
    p.LOG: (np.log, (0, 4), 3),
    p.LOG1P: (np.log1p, (-1, 3), 3),
    p.TANH: (np.tanh, (-20, 20), 3),
    p.ERF: (lambda x: special.erf(x.astype(np.float64)), (-7, 7), 5),  # includes SciPy's own error
    p.SIN: (np.sin, (-100, 100), 3),
    p.COS: (np.cos, (-100, 100), 3),
}
each_function = pytest.mark.parametrize("op", FUNCTIONS, ids=str)


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def run(op, *arrays):
    graph = Graph()
    graph.outputs = [graph.apply(op, *(graph.argument((COUNT,), array.dtype) for array in arrays))]
    return Program(graph)(*(np.resize(array, COUNT) for array in arrays))[0][: len(arrays[0])]


def sizes(rng, low, high):
    """Both signs, spread evenly over the orders of magnitude."""
    return rng.choice([-1, 1], COUNT) * np.exp(rng.uniform(np.log(float(low)), np.log(float(high)), COUNT))


def assert_accurate(op, reference, ulps, *arrays):
    actual, exact = run(op, *arrays), reference(*(array.astype(np.longdouble) for array in arrays))
    expected = exact.astype(actual.dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    flushed = (actual == 0) & (abs(expected) < 1.5 * np.finfo(actual.dtype).tiny)
    errors = abs(actual - exact) / np.spacing(abs(expected))
    assert errors[finite & ~flushed].max() <= ulps


def assert_identical(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@each_function
def test_accuracy(op, dtype, rng):
    reference, interval, ulps = FUNCTIONS[op]
    info = np.finfo(dtype)
    for x in rng.uniform(*interval, COUNT), sizes(rng, 1e-3, 1e3), sizes(rng, info.tiny, info.max):
        assert_accurate(op, reference, ulps, x.astype(dtype))


@each_function
def test_special_values(op, dtype):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan], dtype)
    assert_identical(run(op, x), FUNCTIONS[op][0](x).astype(dtype))


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        (p.EXP, [-1e30, -800, -1e-20, 1e-20, 800, 1e30], [0, 0, 1, 1, np.inf, np.inf]),
        (p.EXPM1, [-800, -40, 1e-20, 800], [-1, -1, 1e-20, np.inf]),
        (p.LOG, [1, -1e-30, -1], [0, np.nan, np.nan]),
        (p.LOG1P, [-1, -1.001, 1e-20], [-np.inf, np.nan, 1e-20]),
        (p.TANH, [-1e30, -20, 20, 1e30], [-1, -1, 1, 1]),
        (p.ERF, [-1e30, -6, 6, 1e30], [-1, -1, 1, 1]),
    ],
    ids=str,
)
def test_exact_values(op, x, expected, dtype):
    assert_identical(run(op, np.array(x, dtype)), np.array(expected, dtype))


@pytest.mark.parametrize("op", [p.EXP, p.EXPM1], ids=str)
def test_overflow_starts_at_the_right_float(op, dtype):
    edge = np.log(np.finfo(dtype).max)
    reference, _, ulps = FUNCTIONS[op]
    assert_accurate(op, reference, ulps, edge + np.spacing(edge) * np.arange(-50, 50, dtype=dtype))


@pytest.mark.parametrize("op", [p.SIN, p.COS], ids=str)
def test_sines_keep_their_precision_near_zeros(op, dtype, rng):
    reference, _, ulps = FUNCTIONS[op]
    assert_accurate(op, reference, ulps, (np.rint(sizes(rng, 1, 1e18)) * (np.pi / 2)).astype(dtype))


@pytest.mark.parametrize("op", [p.TANH, p.ERF, p.SIN, p.COS], ids=str)
def test_bounded_functions_stay_within_one(op, dtype, rng):
    for x in sizes(rng, 1, 25), sizes(rng, 1, np.finfo(dtype).max):
        assert abs(run(op, x.astype(dtype))).max() <= 1


def test_remainders_are_exact(dtype, rng):
    info = np.finfo(dtype)
    for low, high in (1e-2, 1e4), (info.tiny / info.eps**2, info.max):
        x, y = (sizes(rng, low, high).astype(dtype) for _ in range(2))
        near_multiples = np.nextafter(y * np.rint(sizes(rng, 1, 1e3)).astype(dtype), x)
        for dividends in x, near_multiples:
            assert_identical(run(p.FMOD, dividends, y), np.fmod(dividends, y))
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.array([0, -0.0, 3, -6, np.inf, np.nan], dtype)] * 2))
    assert_identical(run(p.FMOD, x, y), np.fmod(x, y))


def test_power_accuracy(dtype, rng):
    info = np.finfo(dtype)
    for x in abs(sizes(rng, info.tiny, info.max)), rng.uniform(0.5, 2, COUNT), 1 + sizes(rng, 1e-6, 0.1):
        # In float64 the error grows with the logarithm of the result.
        for reach, ulps in (10, 2), (1.1 * np.log(info.max), 1 if dtype == np.float32 else 32):
            y = rng.uniform(-reach, reach, COUNT) / np.log(x)
            assert_accurate(p.POW, np.power, ulps, x.astype(dtype), y.astype(dtype))


def test_whole_powers_of_small_integers_are_exact(dtype):
    x, y = np.mgrid[-12:13, 0:7].reshape(2, -1)
    np.testing.assert_array_equal(run(p.POW, x.astype(dtype), y.astype(dtype)), x**y)


def test_power_special_values(dtype):
    last_odd = 2 / np.finfo(dtype).eps - 1
    bases = np.array([0, 1 / 16, 1, 4, np.inf, np.nan], dtype)
    exponents = np.array([0, 0.5, 1, 1.5, 2, 3, last_odd, last_odd + 1, 1e30, np.inf, np.nan], dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(np.r_[bases, -bases], np.r_[exponents, -exponents]))
    assert_identical(run(p.POW, x, y), np.power(x, y))


@pytest.mark.skipif((platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs x86 Linux")
def test_elementary_functions_need_no_fused_multiply_add(dtype, rng, monkeypatch):
    monkeypatch.setitem(globals(), "COUNT", 4096)
    tenths = np.arange(4096, dtype=dtype) / 10
    with settings.compiling_for(Target.describe("x86_64-unknown-linux-gnu", "x86-64-v2", "+sse4.2")):
        for op in FUNCTIONS:
            test_accuracy(op, dtype, rng)
            test_special_values(op, dtype)
        test_sines_keep_their_precision_near_zeros(p.SIN, dtype, rng)
        test_remainders_are_exact(dtype, rng)
        test_power_accuracy(dtype, rng)
        test_power_special_values(dtype)
        remainders = schuss.compile(lambda x: x % 0.1)(schuss.from_numpy(tenths))
    np.testing.assert_array_equal(remainders.numpy(), tenths % dtype.type(0.1))


@each_function
def test_elementary_functions_on_neon(op, on_neon, monkeypatch):
    monkeypatch.setitem(globals(), "COUNT", 4099)
    reference, interval, ulps = FUNCTIONS[op]
    x = np.r_[np.random.default_rng(0).uniform(*interval, 4096), np.inf, -np.inf, np.nan]
    for dtype in (np.float32, np.float64):
        assert_accurate(op, reference, ulps, x.astype(dtype))
