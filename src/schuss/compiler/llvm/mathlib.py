"""Elementary functions of float32 and float64 values, as code that calls no library.

Results are within a few units in the last place, and special values follow NumPy. The code counts on
denormals being flushed to zero. It branches only for the huge arguments of `fmod`, `sin` and `cos`.
"""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from schuss.compiler.llvm.builder import Type, Value

LN2 = Fraction("0.6931471805599453094172321214581765680755")


def _half_pi(bits: int) -> Fraction:
    """By Euler's series, of which each term adds a bit."""
    total, term = 0, 1 << bits
    for k in range(1, bits):
        total, term = total + term, term * k // (2 * k + 1)
    return Fraction(total, 1 << bits)


HALF_PI = _half_pi(1250)  # enough to count the turns in the largest float
_MOST_SUBTRACTED = 2.0**46  # up to here, three floats hold enough of π
_DIGIT_BITS, _DIGITS = 24, 49


class Format(NamedTuple):
    """A floating-point format, and polynomials that reach its precision, lowest power first."""

    fraction_bits: int
    bias: int
    exp: Sequence[float]  # exp(r), for |r| <= ln(2) / 2
    expm1: Sequence[float]  # (exp(r) - 1 - r) / r², likewise
    tanh: Sequence[float]  # tanh(r) / r in r², for |r| <= ln(2) / 4
    atanh: Sequence[float]  # (atanh(s) - s) / s³ in s², for |s| <= 3 - 2√2
    sin: Sequence[float]  # sin(r) / r in r², for |r| <= π / 4
    cos: Sequence[float]  # cos(r) in r², likewise
    erf: Sequence[float]  # erf(x) / (x √(1 - erf(x)²)) - 1 in x², for |x| <= erf_limit
    erf_limit: float  # erf rounds to one from here on

    @property
    def rounder(self) -> float:
        """Adding this rounds a smaller number to an integer, which lands in the sum's lowest bits."""
        return float(3 << (self.fraction_bits - 1))


def _taylor(powers: range, sign: int = 1) -> list[float]:
    return [sign**term / math.factorial(power) for term, power in enumerate(powers)]


# The tables are minimax fits over the ranges above, weighted for the relative error of the final result.
# fmt: off
SINGLE = Format(
    fraction_bits=23,
    bias=127,
    exp=(1, 0.9999997, 0.4999915, 0.16667636, 0.04189793, 0.008290315),
    expm1=_taylor(range(2, 8)),
    tanh=(1, -0.33331272, 0.13110664),
    atanh=(0.33333388, 0.19988787, 0.14935464),
    sin=_taylor(range(1, 10, 2), sign=-1),
    cos=_taylor(range(0, 10, 2), sign=-1),
    erf=(
        0.12837921, 0.3422197, 0.08048027, 0.012589875, 0.0014601034, 9.338833e-05, 2.5110952e-05,
        -1.5911512e-06, 2.1870862e-07,
    ),
    erf_limit=4,
)
DOUBLE = Format(
    fraction_bits=52,
    bias=1023,
    exp=_taylor(range(14)),
    expm1=_taylor(range(2, 14)),
    tanh=(
        1, -0.3333333333333249, 0.1333333333278435, -0.053968252783035506, 0.021869370789886242,
        -0.008857311264308032, 0.003444868351395737,
    ),
    atanh=[1 / power for power in range(3, 23, 2)],
    sin=_taylor(range(1, 18, 2), sign=-1),
    cos=_taylor(range(0, 18, 2), sign=-1),
    erf=(
        0.12837916709551256, 0.34222209946883386, 0.08046170505356194, 0.012639935224831639,
        0.001398720380802135, 0.00013191216255617792, 1.215687806623615e-05, 7.193260180400477e-07,
        1.7192752462889527e-08, 6.4525920408479585e-09, 2.72009400724303e-10, -5.3205250650459686e-11,
        -2.3764186577522466e-11, 1.336547443404083e-11, -3.373271988832912e-12, 5.789560957985462e-13,
        -7.486188219730348e-14, 7.599692015143924e-15, -6.165001989384792e-16, 4.0200853595287686e-17,
        -2.1034542362692196e-18, 8.75982939322964e-20, -2.8606642740041653e-21, 7.154642487660251e-23,
        -1.320535728620416e-24, 1.6915810290070513e-26, -1.3404280164845704e-28, 4.939674669646113e-31,
    ),
    erf_limit=6,
)
# fmt: on
FORMATS = {32: SINGLE, 64: DOUBLE}


def exp(x: Value) -> Value:
    """Results below √2 times the smallest normal number are zero."""
    half_scale, r = _reduce_exp(x)
    return _polynomial(r, [2 * coefficient for coefficient in _format(x).exp]) * half_scale


def expm1(x: Value) -> Value:
    half_scale, r = _reduce_exp(x)
    result = 2 * half_scale.fma(_small_expm1(r), half_scale - 0.5)
    return _is_negligible(x).select(x, result)


def log(x: Value) -> Value:
    exponent, f = _reduce_log(x)
    return _with_log_limits(x, exponent.fma(float(LN2), _small_log1p(f)))


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = x - (rounded - 1)
    exponent, f = _reduce_log(rounded)
    result = exponent.fma(float(LN2), _small_log1p(f) + lost / rounded)
    return _is_negligible(x).select(x, _with_log_limits(rounded, result))


def tanh(x: Value) -> Value:
    """By the addition formula, from x = n ln(2) / 2 + r and tanh(n ln(2) / 2) = (2ⁿ - 1) / (2ⁿ + 1)."""
    format, step = _format(x), float(LN2 / 2)
    limit = (format.fraction_bits + 4) * step  # 2ⁿ ± 1 rounds to 2ⁿ, so the quotient is exactly one
    x = _clamp(x, -limit, limit)
    n, biased = _round_product(x, 1 / step, offset=format.bias)
    r = _cancelling(n, -step, x)  # tanh flattens faster than the error of the rounded step grows
    scale = _power_of_two(biased)
    rest = r * _polynomial(r * r, format.tanh)
    plus, minus = scale + 1, -(1 - scale)  # not `scale - 1`, which would lose the sign of a zero
    return plus.fma(rest, minus) / minus.fma(rest, plus)


def erf(x: Value) -> Value:
    """As v / √(1 + v²), which one polynomial v fits over the whole range and which cannot exceed one."""
    format = _format(x)
    x = _clamp(x, -format.erf_limit, format.erf_limit)
    series = _polynomial(x * x, format.erf)
    # For a tiny x, the bare product would be flushed to zero.
    v = x.fma(series, x) if x.function.module.fused_multiply_add else x * (series + 1)
    return v / v.fma(v, 1).intrinsic("sqrt")


def sin(x: Value) -> Value:
    return _is_negligible(x).select(x, _sine(x, quarter_turns=0))


def cos(x: Value) -> Value:
    return _sine(x, quarter_turns=1)


def power(x: Value, y: Value) -> Value:
    base = abs(x)
    if _format(x) is DOUBLE:
        size = _positive_power(base, y)
    else:  # float64 has the spare digits that a large exponent uses up
        size = _resize(exp(_resize(y, 64) * log(_resize(base, 64))), x.type.bits)
    whole = _is_whole(y)
    size = (y.equals(0) | x.equals(1) | (x.equals(-1) & whole)).select(1, size)
    odd = whole & ~_is_whole(y * 0.5)
    imaginary = (x < 0) & (x > -math.inf) & ~whole
    return imaginary.select(math.nan, odd.select(size.intrinsic("copysign", x), size))


def fmod(x: Value, y: Value) -> Value:
    """Exact, by long division. One step is enough for a quotient below 2²⁴."""
    divisor = _resize(abs(y), 64)
    with x.function.loop(-1, [_resize(abs(x), 64)]) as loop:
        (rest,) = loop.carried
        # A quotient may have more bits than any exponent, so the divisor is scaled up in two equal steps.
        rest_exponent, exponent = (_bits(each) >> DOUBLE.fraction_bits for each in (abs(rest), divisor))
        least = exponent + (_DIGIT_BITS - 1)
        half = (rest_exponent > least).select((rest_exponent - least) >> 1, 0)
        scale = _from_bits((half + DOUBLE.bias) << DOUBLE.fraction_bits)
        unit = divisor * scale * scale
        rest = _cancelling(-(rest / unit).intrinsic("floor"), unit, rest)
        loop.carried, loop.done = [rest], ~(abs(rest) >= divisor).any()
    rest = (rest < 0).select(rest + divisor, rest)  # the last quotient was rounded up
    return (abs(x) < abs(y)).select(x, _resize(rest, x.type.bits).intrinsic("copysign", x))


# Reductions to a small range, and the functions there


def _reduce_exp(x: Value) -> tuple[Value, Value]:
    """Split x into n ln(2) + r, and return 2ⁿ⁻¹ and r. The largest finite results have no finite 2ⁿ."""
    bias = _format(x).bias
    x = _clamp(x, (1 - bias) * float(LN2), (bias + 1.25) * float(LN2))
    n, biased = _round_product(x, float(1 / LN2), offset=bias - 1)
    return _power_of_two(biased), _subtract_multiple(x, n, _parts(LN2, x, count=2))


def _small_expm1(r: Value) -> Value:
    return (r * r).fma(_polynomial(r, _format(r).expm1), r)


def _reduce_log(x: Value) -> tuple[Value, Value]:
    """Split a positive x into 2ⁿ (1 + f), with 1 + f between 1/√2 and √2, and return n and f."""
    format = _format(x)
    one, lowest = _bits(x.like(1)), _bits(x.like(math.sqrt(0.5)))
    carried = _bits(x) + (one - lowest)  # the exponent now steps at √2, not at 2
    f = _from_bits((carried & ((1 << format.fraction_bits) - 1)) + lowest) - 1
    biased = _from_bits(carried >> format.fraction_bits | _bits(x.like(format.rounder)))
    return biased - (format.rounder + format.bias), f


def _small_log1p(f: Value) -> Value:
    """This is 2 atanh(s) for s = f / (2 + f). Its first term is written f - s f, which hides s's rounding."""
    s = f / (f + 2)
    square = s * s
    series = _polynomial(square, [-2 * coefficient for coefficient in _format(f).atanh])
    return (-s).fma(square.fma(series, f), f)


def _with_log_limits(x: Value, logarithm: Value) -> Value:
    logarithm = (x < math.inf).select(logarithm, x)
    return x.equals(0).select(-math.inf, (x < 0).select(math.nan, logarithm))


def _sine(x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns π / 2). Only float64 can count the turns in a large x."""
    format, wide = _format(x), _resize(x, 64)
    n, turns = _round_product(wide, float(1 / HALF_PI), offset=quarter_turns)
    r = _subtract_multiple(wide, n, _parts(HALF_PI, wide, count=3))
    huge = abs(x) > _MOST_SUBTRACTED
    with x.function.rarely(huge.any(), [r, turns]) as reduced:
        n, fraction = _quarter_turns(wide)
        _, turns = _round_product(n, 1, offset=quarter_turns)
        reduced[:] = map(huge.select, (fraction * float(HALF_PI), turns), reduced)
    r, turns = _resize(reduced[0], x.type.bits), reduced[1]
    square = r * r
    sine, cosine = r * _polynomial(square, format.sin), _polynomial(square, format.cos)
    quadrant = _resize(_bits(turns), x.type.bits)
    result = (quadrant & 1).equals(0).select(sine, cosine)
    return (quadrant & 2).equals(0).select(result, -result)


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction: x / (π / 2) modulo 4, as a whole number and the rest.

    Half of x's bits times one digit of 2 / π is exact, and so is dropping the whole turns from that.
    """
    digits = x.function.table("two_over_pi", x.type.with_lanes(1), _digits(1 / HALF_PI))
    with x.function.loop(_DIGITS, [*_halves(x), x.like(0), x.like(0)]) as loop:
        *halves, high, low = loop.carried
        halves = [half * 0.5**_DIGIT_BITS for half in halves]
        digit = digits.offset(loop.index * 8).load(x.type.with_lanes(1)).splat(x.type.lanes)
        for half in halves:
            term = half * digit
            term -= 4 * (term * 0.25).intrinsic("rint")
            total = high + term
            taken = total - high
            high, low = total, low + ((high - (total - taken)) + (term - taken))
        loop.carried = [*halves, high, low]
    *_, high, low = loop.carried
    whole = high.intrinsic("rint")
    return whole, high - whole + low


def _positive_power(x: Value, y: Value) -> Value:
    """exp(y log(x)). The exponent's error grows with it, so it is carried in two floats, high and low."""
    high, low = _precise_log(x)
    exponent = y * _with_log_limits(x, high)
    exponent_low = y.fma(low, _cancelling(y, high, -exponent))
    half_scale, r = _reduce_exp(exponent)
    r = (abs(exponent) < _format(x).bias).select(r + exponent_low, r)  # out of range, the low part is noise
    return _small_expm1(r).fma(2, 2) * half_scale


def _precise_log(x: Value) -> tuple[Value, Value]:
    """log(x) = n ln(2) + 2 atanh(s), and what its rounding loses."""
    n, f = _reduce_log(x)
    s = f / (f + 2)
    remainder = _cancelling(-s, f, s.fma(-2, f))
    low = remainder / (1 + s)  # the quotient's error, remainder / (2 + f), times the slope 2 / (1 - s²)
    square = s * s
    tail = 2 * s * square * _polynomial(square, _format(x).atanh)
    ln2, ln2_low = _parts(LN2, x, count=2)
    high = n * ln2
    low += n.fma(ln2_low, _cancelling(n, ln2, -high))
    for term in (2 * s, tail):
        total = high + term
        high, low = total, low + (term - (total - high))
    return high, low


# Arithmetic


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule in x² over pairs of terms, which halves the chain of dependent instructions."""
    terms = [x.like(coefficient) for coefficient in coefficients]
    if len(terms) > 3:
        pairs = [x.fma(terms[k + 1], terms[k]) for k in range(0, len(terms) - 1, 2)]
        x, terms = x * x, pairs + terms[2 * len(pairs) :]
    result = terms.pop()
    for term in reversed(terms):
        result = result.fma(x, term)
    return result


def _cancelling(x: Value, factor: Value | float, addend: Value) -> Value:
    """`x * factor + addend`, where the two nearly cancel, so that the product must not be rounded.

    Without a fused multiply-add, Dekker's product finds what the rounding added.
    """
    if x.function.module.fused_multiply_add:
        return x.fma(factor, addend)
    excess = product = x * factor
    for left, right in itertools.product(_halves(x), _halves(x.like(factor))):
        excess -= left * right
    return (product + addend) - excess


def _halves(x: Value) -> tuple[Value, Value]:
    """The upper half of x's significant bits, and the rest."""
    high = _from_bits(_bits(x) & -(2 << _format(x).fraction_bits // 2))
    return high, x - high


def _clamp(x: Value, low: float, high: float) -> Value:
    """Keeps NaN. In this form each bound is one instruction on x86."""
    x = (x > high).select(high, x)
    return (x < low).select(low, x)


def _round_product(x: Value, factor: float, offset: int) -> tuple[Value, Value]:
    """The whole number n nearest to `x * factor`, and a float whose lowest bits hold `n + offset`."""
    rounder = _format(x).rounder + offset
    shifted = x.fma(factor, rounder)
    return shifted - rounder, shifted


def _subtract_multiple(x: Value, n: Value, parts: Sequence[float]) -> Value:
    for part in parts:
        x = _cancelling(n, -part, x)
    return x


def _parts(constant: Fraction, like: Value, count: int) -> list[float]:
    """Floats of the type of `like`, each of which holds what those before it miss of `constant`."""
    parts = []
    for _ in range(count):
        unit = Fraction(math.ulp(constant)) * 2 ** (DOUBLE.fraction_bits - _format(like).fraction_bits)
        part = round(constant / unit) * unit
        parts.append(float(part))
        constant -= part
    return parts


@cache
def _digits(fraction: Fraction) -> list[int]:
    base = 1 << _DIGIT_BITS
    return [
        fraction.numerator * base**place // fraction.denominator % base for place in range(1, _DIGITS + 1)
    ]


def _is_negligible(x: Value) -> Value:
    """Whether x² vanishes beside x."""
    return abs(x) < 0.5 ** (_format(x).fraction_bits + 2)


def _is_whole(x: Value) -> Value:
    """Infinities count as whole."""
    size, all_whole = abs(x), 1 << _format(x).fraction_bits
    return (size >= all_whole) | (size + all_whole - all_whole).equals(size)


# Representation


def _format(x: Value) -> Format:
    return FORMATS[x.type.bits]


def _bits(x: Value) -> Value:
    return x.convert("bitcast", Type("u", x.type.bits))


def _from_bits(bits: Value) -> Value:
    return bits.convert("bitcast", Type("f", bits.type.bits))


def _power_of_two(biased: Value) -> Value:
    """The float whose exponent field is the lowest bits of `biased`."""
    return _from_bits(_bits(biased) << _format(biased).fraction_bits)


def _resize(x: Value, bits: int) -> Value:
    """Widens or narrows a float, or narrows an integer."""
    if bits == x.type.bits:
        return x
    narrow = "fptrunc" if x.type.kind == "f" else "trunc"
    return x.convert("fpext" if bits > x.type.bits else narrow, Type(x.type.kind, bits))
