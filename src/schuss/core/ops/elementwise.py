"""Inverse trigonometry, and the other functions of each element that are short formulas."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from schuss.core import arithmetic, dtypes
from schuss.core.activations import sigmoid
from schuss.core.arithmetic import (
    clamp,
    exp,
    floating,
    isinf,
    isnan,
    log,
    log1p,
    maximum,
    minimum,
    sqrt,
    where,
)
from schuss.core.base import Operand
from schuss.core.dispatch import as_type, cast, clone, custom_gradient, ensure_tensor, promote
from schuss.core.ops.routines import real_function

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = [
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "clamp_max", "clamp_min", "copysign",
    "deg2rad", "exp2", "fill", "float_power", "fmax", "fmin", "frac", "heaviside", "hypot", "isneginf",
    "isposinf", "ldexp", "logaddexp", "logaddexp2", "logical_xor", "logit", "positive", "rad2deg", "rsub",
    "signbit", "sinc", "xlogy",
]  # fmt: skip

_LN2 = math.log(2)
_HUGE = 2.0**28  # from here on, x² + 1 rounds to x²


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    total = as_type(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def signbit(x: Tensor) -> Tensor:
    """Whether it is negative, as −0.0 is."""
    x = ensure_tensor(x).detach()
    return (x < 0) | (1 / x < 0) if x.dtype.kind == "f" else x < 0


@real_function(np.copysign, lambda g, y, x, other: (g * where(x == 0, 0, y / x), lambda: g * 0))
def copysign(x: Tensor, other: Tensor, /) -> Tensor:
    return where(signbit(other), -abs(x), abs(x))


def _atan2_rule(g: Tensor, angle: Tensor, y: Tensor, x: Tensor) -> Any:
    squared = x * x + y * y
    scaled = where(squared == 0, 0, g / squared)
    return lambda: scaled * x, lambda: -scaled * y


@real_function(np.arctan2, _atan2_rule)
def atan2(y: Tensor, x: Tensor, /) -> Tensor:
    """The angle of the point (x, y). Symmetries bring it within π/8, where Taylor's series is short."""
    low, high = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    slope = where(high == 0, 0, where(low == high, 1, low / high))
    is_steep = slope > math.tan(math.pi / 8)
    t = where(is_steep, (slope - 1) / (slope + 1), slope)
    terms = 9 if x.dtype == dtypes.float32 else 20
    angle = t * polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(terms)])
    angle = where(is_steep, angle + math.pi / 4, angle)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return copysign(where(signbit(x), math.pi - angle, angle), y)


@real_function(np.arctan, lambda g, y, x: g / (1 + x * x))
def atan(x: Tensor, /) -> Tensor:
    return atan2(x, as_type(1, x.dtype))


def _other_side(x: Tensor) -> Tensor:
    """√(1 − x²), without cancellation."""
    return sqrt((1 - x) * (1 + x))


@real_function(np.arcsin, lambda g, y, x: g / _other_side(x))
def asin(x: Tensor, /) -> Tensor:
    return atan2(x, _other_side(x))


@real_function(np.arccos, lambda g, y, x: -g / _other_side(x))
def acos(x: Tensor, /) -> Tensor:
    return atan2(_other_side(x), x)


@real_function(np.arcsinh, lambda g, y, x: g / sqrt(x * x + 1))
def asinh(x: Tensor, /) -> Tensor:
    size = abs(x)
    return copysign(where(size > _HUGE, log(size) + _LN2, log1p(size + x * x / (1 + sqrt(1 + x * x)))), x)


@real_function(np.arccosh, lambda g, y, x: g / sqrt((x - 1) * (x + 1)))
def acosh(x: Tensor, /) -> Tensor:
    return where(x > _HUGE, log(x) + _LN2, log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


@real_function(np.arctanh, lambda g, y, x: g / ((1 - x) * (1 + x)))
def atanh(x: Tensor, /) -> Tensor:
    return (log1p(x) - log1p(-x)) * 0.5


@real_function(np.hypot, lambda g, y, a, b: (lambda: g * (a / y), lambda: g * (b / y)))
def hypot(a: Tensor, b: Tensor, /) -> Tensor:
    """√(a² + b²), without overflow."""
    low, high = minimum(abs(a), abs(b)), maximum(abs(a), abs(b))
    return where(isinf(a) | isinf(b), math.inf, high * sqrt(1 + where(high == 0, 0, low / high) ** 2))


def sinc(x: Tensor) -> Tensor:
    """sin(πx) / πx"""
    angle = floating(x) * math.pi
    return where(angle == 0, 1 - angle * angle / 6, angle.sin() / where(angle == 0, 1, angle))


def deg2rad(x: Tensor) -> Tensor:
    return floating(x) * (math.pi / 180)


def rad2deg(x: Tensor) -> Tensor:
    return floating(x) * (180 / math.pi)


def exp2(x: Tensor) -> Tensor:
    return 2 ** floating(x)


def ldexp(x: Tensor, other: Tensor) -> Tensor:
    """x·2^other"""
    x, other = promote(x, other, floating=True)
    return x * exp2(other)


def float_power(x: Operand, exponent: Operand) -> Tensor:
    return as_type(x, dtypes.float64) ** as_type(exponent, dtypes.float64)


@custom_gradient(lambda g, y, a, b: (lambda: g * _share(a, b), lambda: g * _share(b, a)))
def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    return maximum(a, b) + log1p(exp(-abs(_gap(a, b))))


def _gap(a: Tensor, b: Tensor) -> Tensor:
    """a − b, which is 0 between equal infinities."""
    return where((a == b) & isinf(a), 0, a - b)


def _share(a: Tensor, b: Tensor) -> Tensor:
    return sigmoid(_gap(a, b))


def logaddexp(x: Tensor, other: Tensor) -> Tensor:
    """log(eˣ + e^other), without overflow."""
    return _logaddexp(*promote(x, other, floating=True))


def logaddexp2(x: Tensor, other: Tensor) -> Tensor:
    return logaddexp(x * _LN2, other * _LN2) / _LN2


def logit(x: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`, of `x` clamped to [eps, 1 − eps]."""
    x = floating(x)
    if eps is not None:
        x = where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return _logit(x)


@custom_gradient(lambda g, y, x: where((x < 0) | (x > 1), math.nan, g / (x * (1 - x))))
def _logit(x: Tensor) -> Tensor:
    return log(x / (1 - x))


def xlogy(x: Operand, other: Operand) -> Tensor:
    """x·log(other), and 0 where `x` is."""
    x, other = promote(x, other, floating=True)
    return times_logarithm(x, other, 0)


def _times_logarithm_rule(g: Tensor, result: Tensor, x: Tensor, y: Tensor, shift: int) -> Any:
    return (
        lambda: where((x == 0) & (y <= -shift), 0, times_logarithm(g, y, shift)),
        lambda: g * x / (y + shift),
    )


@custom_gradient(_times_logarithm_rule)
def times_logarithm(x: Tensor, y: Tensor, shift: int) -> Tensor:
    """x·log(y + shift), for a shift of 0 or 1."""
    return where((x == 0) & ~isnan(y), 0, x * (log1p(y) if shift else log(y)))


def frac(x: Tensor) -> Tensor:
    return x - arithmetic.trunc(x)


def clamp_min(x: Tensor, min: Operand) -> Tensor:
    return clamp(x, min=min)


def clamp_max(x: Tensor, max: Operand) -> Tensor:
    return clamp(x, max=max)


def fmax(x: Tensor, other: Tensor) -> Tensor:
    """`maximum`, in which NaN loses."""
    return where((x >= other) | isnan(other), x, other)


def fmin(x: Tensor, other: Tensor) -> Tensor:
    """`minimum`, in which NaN loses."""
    return where((x <= other) | isnan(other), x, other)


def heaviside(x: Tensor, values: Tensor) -> Tensor:
    return where(x == 0, values, cast(x > 0, x.dtype))


def isposinf(x: Tensor) -> Tensor:
    return x == math.inf


def isneginf(x: Tensor) -> Tensor:
    return x == -math.inf


def logical_xor(x: Operand, other: Operand) -> Tensor:
    return arithmetic.truth(x) ^ arithmetic.truth(other)


def rsub(x: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    return arithmetic.sub(other, x, alpha=alpha)


def positive(x: Tensor) -> Tensor:
    return x


def fill(x: Tensor, value: Operand) -> Tensor:
    return clone(x).copy_(value)
