"""Elementwise operations. Operands broadcast, and their types are promoted as in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from schuss.core import dtypes
from schuss.core.base import Operand
from schuss.core.dispatch import (
    NUMBERS,
    apply,
    as_type,
    cast,
    clone,
    custom_gradient,
    ensure_tensor,
    insist,
    promote,
)
from schuss.ir import primitives as p
from schuss.ir.primitives import Primitive

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

__all__ = [
    "abs", "add", "addcdiv", "addcmul", "bitwise_and", "bitwise_left_shift", "bitwise_not", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "ceil", "clamp", "cos", "cosh", "div", "eq", "erf", "exp", "expm1",
    "floor", "floor_divide", "fmod", "ge", "gt", "isclose", "isfinite", "isinf", "isnan", "le", "lerp", "log",
    "log1p", "log2", "log10", "logical_and", "logical_not", "logical_or", "lt", "masked_fill", "maximum",
    "minimum", "mul", "nan_to_num", "ne", "neg", "pow", "reciprocal", "remainder", "round", "rsqrt", "sign",
    "sin", "sinh", "sqrt", "square", "sub", "tan", "tanh", "trunc",
]  # fmt: skip

_LARGEST_MULTIPLIED_POWER = 8


def floating(x: Operand) -> Tensor:
    x = ensure_tensor(x)
    return x if x.dtype.kind == "f" else cast(x, dtypes.float32)


def _numeric(name: str, *operands: Operand) -> Sequence[Tensor]:
    tensors = promote(*operands)
    if tensors[0].storage.dtype.kind == "b":
        raise TypeError(
            f"`{name}` is not defined for booleans. Use `~`, `^`, `&` and `|`, or `.float()` first."
        )
    return tensors


def _bitwise(op: Primitive, x: Operand, y: Operand) -> Tensor:
    x, y = promote(x, y)
    if x.dtype.kind == "f":
        raise TypeError(f"Bitwise `{op}` takes integers or booleans, not {x.dtype}.")
    return apply(op, x, y)


def add(x: Operand, y: Operand, *, alpha: Operand = 1) -> Tensor:
    """x + alpha·y"""
    x, y = promote(x, _scaled(y, alpha, x))
    return apply(p.OR if x.storage.dtype.kind == "b" else p.ADD, x, y)


def sub(x: Operand, y: Operand, *, alpha: Operand = 1) -> Tensor:
    """x − alpha·y"""
    return apply(p.SUB, *_numeric("sub", x, _scaled(y, alpha, x)))


def _scaled(x: Operand, factor: Operand, partner: Operand) -> Operand:
    """In the type of its sum with `partner`, so that it does not overflow a narrower one."""
    return x if type(factor) is int and factor == 1 else mul(promote(x, partner)[0], factor)


def mul(x: Operand, y: Operand) -> Tensor:
    x, y = promote(x, y)
    return apply(p.AND if x.storage.dtype.kind == "b" else p.MUL, x, y)


def div(x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return apply(p.DIV, *promote(x, y, floating=True))
    if rounding_mode == "floor":
        return floor_divide(x, y)
    if rounding_mode != "trunc":
        raise ValueError(f"`rounding_mode` is None, 'floor' or 'trunc', not {rounding_mode!r}.")
    rest = fmod(x, y)
    return trunc(div(x, y)) if rest.dtype.kind == "f" else floor_divide(sub(x, rest), y)


def floor_divide(x: Operand, y: Operand) -> Tensor:
    divisor = y
    x, y = _numeric("floor_divide", x, y)
    if x.dtype.kind != "f":
        if not isinstance(divisor, NUMBERS) or divisor == 0:
            insist(y != 0, "An integer tensor was divided by zero.")
        return apply(p.FLOOR_DIV, x, y)
    rest, is_short = _truncated_remainder(x, y)
    return round(where(y == 0, x, x - rest) / y) - cast(is_short, x.dtype)


def remainder(x: Operand, y: Operand) -> Tensor:
    """Has the sign of `y`, like Python's `%`."""
    divisor = y
    x, y = _numeric("remainder", x, y)
    if x.dtype.kind != "f":
        return x - floor_divide(x, divisor) * y
    rest, is_short = _truncated_remainder(x, y)
    return where(is_short, rest + y, rest)


def fmod(x: Operand, y: Operand) -> Tensor:
    """The remainder that has the sign of `x`."""
    divisor = y
    x, y = _numeric("fmod", x, y)
    if x.dtype.kind == "f":
        return apply(p.FMOD, x, y)
    rest = remainder(x, divisor)
    return where((rest != 0) & ((x < 0) ^ (y < 0)), rest - y, rest)


def _truncated_remainder(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Exact, unlike any that starts from `x / y`; and where flooring takes one step more."""
    rest = apply(p.FMOD, x, y)
    return rest, where(y < 0, rest > 0, rest < 0)


def pow(x: Operand, exponent: Operand) -> Tensor:
    if not isinstance(exponent, NUMBERS):
        x, exponent = promote(x, exponent)
        return apply(p.POW, x, exponent) if x.dtype.kind == "f" else _whole_power(x, exponent)
    x, power = _numeric("pow", x, exponent)
    if x.dtype.kind != "f":
        if exponent < 0:
            raise ValueError("An integer tensor has no negative powers. Call `.float()` first.")
        return _multiplied(x, int(exponent))
    size = math.fabs(exponent)
    if size == 0.5 or (size.is_integer() and size <= _LARGEST_MULTIPLIED_POWER):
        result = sqrt(x) if size == 0.5 else _multiplied(x, int(size))
        return reciprocal(result) if exponent < 0 else result
    return apply(p.POW, x, power)


def _whole_power(x: Tensor, exponent: Tensor) -> Tensor:
    """By squaring. A power past 63 fits an integer only for 0 and ±1, where its parity is all that counts."""
    exponent = cast(exponent, dtypes.int64)
    insist((exponent < 64) | (abs(x) <= 1), "A power of an integer is too large for 64 bits.")
    bits = where((exponent >= 0) & (exponent < 64), exponent, 62 + (exponent & 1))
    result, factor = as_type(1, x.dtype), x
    for bit in range(6):
        result, factor = where((bits & (1 << bit)) == 0, result, result * factor), factor * factor
    return where((exponent < 0) & (abs(x) != 1), False, result)


def _multiplied(x: Tensor, power: int) -> Tensor:
    if power < 2:
        return clone(x) if power else where(False, x, 1)
    even = square(x if power < 4 else _multiplied(x, power // 2))
    return even * x if power % 2 else even


@custom_gradient(lambda g, y, x: (g + g) * x)
def square(x: Tensor) -> Tensor:
    return mul(x, x) if ensure_tensor(x).dtype.kind != "b" else as_type(x, dtypes.int64)


def neg(x: Operand) -> Tensor:
    return apply(p.NEG, *_numeric("neg", x))


def abs(x: Operand) -> Tensor:
    x = ensure_tensor(x)
    return apply(p.ABS, x) if x.dtype.kind in "fi" else clone(x)


@custom_gradient(lambda g, y, x: g * 0)
def sign(x: Tensor) -> Tensor:
    if (x := ensure_tensor(x)).dtype.kind == "b":
        return clone(x)
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def floor(x: Operand) -> Tensor:
    x = ensure_tensor(x)
    return apply(p.FLOOR, x) if x.dtype.kind == "f" else clone(x)


def ceil(x: Operand) -> Tensor:
    return neg(floor(neg(x)))


def trunc(x: Operand) -> Tensor:
    x = ensure_tensor(x)
    return where(x < 0, ceil(x), floor(x)) if x.dtype.kind == "f" else clone(x)


def round(x: Operand, *, decimals: int = 0) -> Tensor:
    """Halves go to the even neighbour."""
    x = ensure_tensor(x)
    if decimals < 0:
        return cast(round(x / 10.0**-decimals) * 10.0**-decimals, x.dtype)
    if x.dtype.kind != "f":
        return clone(x)
    return round(x * 10.0**decimals) / 10.0**decimals if decimals else apply(p.ROUND, x)


def reciprocal(x: Operand) -> Tensor:
    return div(1, x)


def sqrt(x: Operand) -> Tensor:
    return apply(p.SQRT, floating(x))


def rsqrt(x: Operand) -> Tensor:
    return reciprocal(sqrt(x))


def exp(x: Operand) -> Tensor:
    return apply(p.EXP, floating(x))


def expm1(x: Operand) -> Tensor:
    return apply(p.EXPM1, floating(x))


def log(x: Operand) -> Tensor:
    return apply(p.LOG, floating(x))


def log1p(x: Operand) -> Tensor:
    return apply(p.LOG1P, floating(x))


def log2(x: Operand) -> Tensor:
    return _logarithm(floating(x), 2)


def log10(x: Operand) -> Tensor:
    return _logarithm(floating(x), 10)


@custom_gradient(lambda g, y, x, base: g / (x * math.log(base)))
def _logarithm(x: Tensor, base: int) -> Tensor:
    """Whole at the powers of `base`, since programs take its floor."""
    quotient = log(cast(x, dtypes.float64)) / math.log(base)
    nearest = round(quotient)
    return cast(where(abs(quotient - nearest) < abs(nearest) * 2**-51, nearest, quotient), x.dtype)


def sin(x: Operand) -> Tensor:
    return apply(p.SIN, floating(x))


def cos(x: Operand) -> Tensor:
    return apply(p.COS, floating(x))


def tan(x: Operand) -> Tensor:
    return sin(x) / cos(x)


def sinh(x: Operand) -> Tensor:
    x = floating(x)
    return (expm1(x) - expm1(neg(x))) * 0.5


def cosh(x: Operand) -> Tensor:
    x = floating(x)
    return (exp(x) + exp(neg(x))) * 0.5


def tanh(x: Operand) -> Tensor:
    return apply(p.TANH, floating(x))


def erf(x: Operand) -> Tensor:
    return apply(p.ERF, floating(x))


def maximum(x: Operand, y: Operand) -> Tensor:
    return apply(p.MAXIMUM, *promote(x, y))


def minimum(x: Operand, y: Operand) -> Tensor:
    return apply(p.MINIMUM, *promote(x, y))


def clamp(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if min is None and max is None:
        raise ValueError("`clamp` needs `min`, `max` or both.")
    x = ensure_tensor(x)
    if min is not None:
        x = _at_least(*promote(x, min))
    return x if max is None else _at_most(*promote(x, max))


# Unlike `maximum` and `minimum`, these give a value that lies on the bound its whole gradient.
@custom_gradient(lambda g, y, x, low: (lambda: where(x >= low, g, 0), lambda: where(x < low, g, 0)))
def _at_least(x: Tensor, low: Tensor) -> Tensor:
    return maximum(x, low)


@custom_gradient(lambda g, y, x, high: (lambda: where(x <= high, g, 0), lambda: where(x > high, g, 0)))
def _at_most(x: Tensor, high: Tensor) -> Tensor:
    return minimum(x, high)


def lerp(start: Tensor, end: Operand, weight: Operand) -> Tensor:
    return start + sub(end, start) * weight


def addcmul(x: Tensor, a: Operand, b: Operand, *, value: Operand = 1) -> Tensor:
    x, a, b = promote(x, a, b)
    return add(x, mul(a, b), alpha=value)


def addcdiv(x: Tensor, a: Operand, b: Operand, *, value: Operand = 1) -> Tensor:
    x, a, b = promote(x, a, b)
    return add(x, div(a, b), alpha=value)


def where(condition: Operand, x: Operand, y: Operand) -> Tensor:
    condition = ensure_tensor(condition)
    if condition.dtype.kind != "b":
        raise TypeError(f"A condition must be boolean, not {condition.dtype}. Compare it, or call `.bool()`.")
    return apply(p.WHERE, condition, *promote(x, y))


def masked_fill(x: Tensor, mask: Operand, value: Operand) -> Tensor:
    return where(mask, as_type(value, x.dtype), x)


def nan_to_num(
    x: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if x.dtype.kind != "f":
        return clone(x)
    largest = dtypes.largest(x.dtype)
    x = where(isnan(x), nan, x)
    x = where(x == math.inf, largest if posinf is None else posinf, x)
    return where(x == -math.inf, -largest if neginf is None else neginf, x)


def lt(x: Operand, y: Operand) -> Tensor:
    return apply(p.LESS, *promote(x, y))


def le(x: Operand, y: Operand) -> Tensor:
    return apply(p.LESS_EQUAL, *promote(x, y))


def gt(x: Operand, y: Operand) -> Tensor:
    return lt(y, x)


def ge(x: Operand, y: Operand) -> Tensor:
    return le(y, x)


def eq(x: Operand, y: Operand) -> Tensor:
    return apply(p.EQUAL, *promote(x, y))


def ne(x: Operand, y: Operand) -> Tensor:
    return bitwise_not(eq(x, y))


def isnan(x: Operand) -> Tensor:
    return ne(x, x)


def isinf(x: Operand) -> Tensor:
    return abs(x) == math.inf


def isfinite(x: Operand) -> Tensor:
    return abs(x) < math.inf


def isclose(
    x: Operand, y: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    x, y = promote(x, y, floating=True)
    close = (x == y) | (isfinite(y) & (abs(x - y) <= atol + rtol * abs(y)))
    return close | (isnan(x) & isnan(y)) if equal_nan else close


def bitwise_and(x: Operand, y: Operand) -> Tensor:
    return _bitwise(p.AND, x, y)


def bitwise_or(x: Operand, y: Operand) -> Tensor:
    return _bitwise(p.OR, x, y)


def bitwise_xor(x: Operand, y: Operand) -> Tensor:
    return _bitwise(p.XOR, x, y)


def bitwise_not(x: Operand) -> Tensor:
    x = ensure_tensor(x)
    ones = {"b": True, "u": 256**x.dtype.itemsize - 1}.get(x.dtype.kind, -1)
    return bitwise_xor(x, ones)


def _shift_operands(x: Operand, bits: Operand) -> Sequence[Tensor]:
    given = bits
    x, bits = promote(x, bits)
    if x.dtype.kind not in "iu":
        raise TypeError(f"Only integers can be shifted, not {x.dtype}.")
    width = 8 * x.dtype.itemsize
    if not isinstance(given, NUMBERS):
        insist((bits >= 0) & (bits < width), f"A shift of {x.dtype} is by 0 to {width - 1} bits.")
    elif not 0 <= given < width:
        raise ValueError(f"A tensor of type {x.dtype} cannot be shifted by {given} bits.")
    return x, bits


def bitwise_right_shift(x: Operand, bits: Operand) -> Tensor:
    return apply(p.SHIFT_RIGHT, *_shift_operands(x, bits))


def bitwise_left_shift(x: Operand, bits: Operand) -> Tensor:
    x, bits = _shift_operands(x, bits)
    return x * pow(2, bits)


def truth(x: Operand) -> Tensor:
    return cast(ensure_tensor(x), dtypes.boolean)


def logical_and(x: Operand, y: Operand) -> Tensor:
    return truth(x) & truth(y)


def logical_or(x: Operand, y: Operand) -> Tensor:
    return truth(x) | truth(y)


def logical_not(x: Operand) -> Tensor:
    return ~truth(x)
