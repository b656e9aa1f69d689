"""The gamma and error functions, and their kin. The formulas work in float64, whatever the type."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from schuss.core.arithmetic import erf, exp, floating, isinf, log, log1p, sqrt, where
from schuss.core.base import Operand
from schuss.core.dispatch import cast, custom_gradient, promote
from schuss.core.dtypes import float32, float64
from schuss.core.jit.warmup import accelerated
from schuss.core.ops.elementwise import copysign, polynomial, times_logarithm, xlogy
from schuss.core.ops.routines import real_function, scipy_special
from schuss.ir.primitives import Array, DType

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = ["digamma", "erfc", "erfinv", "lgamma", "mvlgamma", "polygamma"]

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_ASYMPTOTIC = 10  # from here on, series in those numbers are right to the last bit
_TAIL, _LEVELS = 2.5, {float32: 5, float64: 16}  # likewise for the continued fraction of erfc
_ROOT_PI, _ROOT_2 = math.sqrt(math.pi), math.sqrt(2)


def _angle(x: Tensor) -> Tensor:
    """πx, less a multiple of π. It is exactly 0 at the poles of Γ."""
    return (x - x.round()) * math.pi


@real_function(scipy_special("gammaln"), lambda g, y, x: g * polygamma(0, x))
def _lgamma(given: Tensor, /) -> Tensor:
    """Stirling's series, reached by Γ(x + 1) = xΓ(x), and from below 0 by Euler's reflection."""
    x = cast(given, float64)
    z = where(x < 0, 1 - x, x)
    is_small = z < _ASYMPTOTIC
    rising = where(is_small, math.prod((z + k for k in range(1, _ASYMPTOTIC)), start=z), 1)
    z = where(is_small, z + _ASYMPTOTIC, z)
    series = polynomial(1 / (z * z), [b / (k * (k - 1)) for k, b in _BERNOULLI.items()]) / z
    value = (z - 0.5) * log(z) - z + math.log(2 * math.pi) / 2 + series - log(rising)
    value = where(x < 0, log(math.pi / abs(_angle(x).sin())) - value, value)
    return cast(where((x == 1) | (x == 2), 0, value), given.dtype)


@accelerated
def lgamma(x: Tensor) -> Tensor:
    """log |Γ(x)|"""
    return where(isinf(x), math.inf, _lgamma(x))


def _psi(x: Array) -> Any:
    """SciPy's is twenty times slower around the negative roots."""
    return NotImplemented if (x < 0).any() else scipy_special("digamma")(x)


@accelerated
@real_function(_psi, lambda g, y, x: g * polygamma(1, x))
def digamma(x: Tensor, /) -> Tensor:
    """The derivative of `lgamma`."""
    return _polygamma(x, 0)


@accelerated
def polygamma(n: int, x: Tensor) -> Tensor:
    """The `n`th derivative of `digamma`."""
    if n < 0:
        raise ValueError(f"The order of `polygamma` is at least 0, not {n}.")
    return _polygamma(floating(x), n) if n else digamma(x)


@custom_gradient(lambda g, y, x, n: g * polygamma(n + 1, x))
def _polygamma(given: Tensor, n: int) -> Tensor:
    """The derivatives of each step of `lgamma`."""
    x, factorial, shift = cast(given, float64), math.factorial, _ASYMPTOTIC + 2 * n
    near = where(x < 0, 1 - x, x)
    far = near + shift
    weights = [b * factorial(k + n - 1) / factorial(k) for k, b in _BERNOULLI.items()]
    series = (factorial(n) / 2 + polynomial(1 / (far * far), weights) / far) / far ** (n + 1)
    value = series + (float(factorial(n - 1)) / far**n if n else -log(far))
    for k in range(shift):
        value = value + float(factorial(n)) / (near + k if k else near) ** (n + 1)  # −0.0 keeps its sign
    reflected = -value - math.pi ** (n + 1) * polynomial(1 / _angle(x).tan(), _cotangent_derivative(n))
    at_poles = (-1) ** (n + 1) * math.inf if n else math.nan
    reflected = where(_angle(x) == 0, at_poles, reflected)
    return cast(where(x < 0, reflected, value if n % 2 else -value), given.dtype)


def _cotangent_derivative(n: int) -> list[float]:
    """The `n`th, as a polynomial in the cotangent."""
    from numpy.polynomial import Polynomial

    result = Polynomial([0, 1])
    for _ in range(n):
        result = result.deriv() * Polynomial([-1, 0, -1])
    return [float(coefficient) for coefficient in result.coef]


def mvlgamma(x: Tensor, p: int) -> Tensor:
    """The logarithm of the multivariate gamma function in `p` dimensions."""
    if p < 1:
        raise ValueError(f"`mvlgamma` has at least 1 dimension, not {p}.")
    terms = [lgamma(floating(x) - k / 2) for k in range(p)]
    return sum(terms[1:], terms[0]) + p * (p - 1) / 4 * math.log(math.pi)


def _scaled_tail(x: Tensor, precision: DType) -> Tensor:
    """exp(x²)·erfc(x) for a large `x`, by the even part of Laplace's continued fraction."""
    twice_square = 2 * x * x
    denominator = twice_square + (4 * _LEVELS[precision] + 1)
    for k in range(_LEVELS[precision], 0, -1):
        denominator = twice_square + (4 * k - 3) - 2 * k * (2 * k - 1) / denominator
    return where(x > 1e8, 1 / x, 2 * x / denominator) / _ROOT_PI


@accelerated
@real_function(scipy_special("erfc"), lambda g, y, x: g * exp(-x * x) * (-2 / _ROOT_PI))
def erfc(given: Tensor, /) -> Tensor:
    """1 − erf(x), without cancellation."""
    x = cast(given, float64)
    return cast(where(x > _TAIL, exp(-x * x) * _scaled_tail(x, given.dtype), 1 - erf(x)), given.dtype)


@real_function(scipy_special("erfcx"), lambda g, y, x: g * (2 * x * y - 2 / _ROOT_PI))
def erfcx(given: Tensor, /) -> Tensor:
    """exp(x²)·erfc(x)"""
    x = cast(given, float64)
    return cast(where(x > _TAIL, _scaled_tail(x, given.dtype), exp(x * x) * (1 - erf(x))), given.dtype)


def _inverse_error(inside: Tensor, outside: Tensor, precision: DType, steps: int) -> Tensor:
    """The y ≥ 0 with erf(y) = inside and erfc(y) = outside: Winitzki's estimate, then Halley's method."""
    a, logarithm = 0.147, log(outside * (1 + inside))
    b = 2 / (math.pi * a) + logarithm / 2
    y = sqrt(b * b - logarithm / a) - b
    y = sqrt(where(y < 0, 0, y))
    for _ in range(steps):
        growth = exp(y * y)
        gap = where(y > _TAIL, outside * growth - _scaled_tail(y, precision), (erf(y) - inside) * growth)
        newton = gap * (_ROOT_PI / 2)
        y = y - newton / (1 + y * newton)
    return where(outside == 0, math.inf, y)


@accelerated
@real_function(scipy_special("erfinv"), lambda g, y, x: g * exp(y * y) * (_ROOT_PI / 2))
def erfinv(x: Tensor, /) -> Tensor:
    size, steps = abs(cast(x, float64)), 1 if x.dtype == float32 else 3
    return copysign(cast(_inverse_error(size, 1 - size, x.dtype, steps), x.dtype), x)


def ndtr(x: Tensor) -> Tensor:
    """The standard normal distribution function."""
    return erfc(floating(x) / -_ROOT_2) * 0.5


@real_function(scipy_special("ndtri"), lambda g, y, x: g * exp(y * y / 2) * (_ROOT_2 * _ROOT_PI))
def ndtri(x: Tensor, /) -> Tensor:
    """The inverse of `ndtr`."""
    twice, steps = 2 * cast(x, float64), 2 if x.dtype == float32 else 4
    y = _inverse_error(abs(twice - 1), where(twice < 1, twice, 2 - twice), x.dtype, steps)
    return cast(copysign(y * _ROOT_2, twice - 1), x.dtype)


@real_function(scipy_special("log_ndtr"), lambda g, y, x: g * (_ROOT_2 / _ROOT_PI) / erfcx(x / -_ROOT_2))
def log_ndtr(x: Tensor, /) -> Tensor:
    """The logarithm of `ndtr`, without underflow."""
    t = cast(x, float64) / _ROOT_2
    scaled = erfcx(abs(t)) / 2
    return cast(where(t < 0, log(scaled) - t * t, log1p(-scaled * exp(-t * t))), x.dtype)


def xlog1py(x: Operand, other: Operand) -> Tensor:
    """x·log(1 + other), and 0 where `x` is."""
    x, other = promote(x, other, floating=True)
    return times_logarithm(x, other, 1)


@real_function(scipy_special("entr"), lambda g, y, x: -g * x.log() - g)
def entr(x: Tensor, /) -> Tensor:
    """−x·log(x)"""
    return where(x < 0, -math.inf, -xlogy(x, x))
