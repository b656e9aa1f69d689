"""The elementwise primitives and the reductions' steps, as LLVM instructions on scalars or vectors."""

import math
import operator
from collections.abc import Callable

from schuss.compiler.llvm import mathlib
from schuss.compiler.llvm.builder import I64, Type, Value
from schuss.compiler.passes.forms import BITS
from schuss.ir import primitives as p
from schuss.ir.primitives import Primitive


def _add(x: Value, y: Value) -> Value:
    return x | y if x.type.kind == "b" else x + y


def _extreme(beats: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    """NaN wins, as in NumPy. The first selection is one instruction, and a literal needs no second."""

    def pick(x: Value, y: Value) -> Value:
        if not x.name.startswith("%"):
            x, y = y, x
        best = beats(y, x).select(y, x)
        return y.is_nan().select(y, best) if x.type.kind == "f" else best

    return pick


def _floor_divide(x: Value, y: Value) -> Value:
    """No operand may trap: lanes past the end of a row hold anything."""
    if x.type.kind != "i":
        return y.equals(0).select(0, x // y.equals(0).select(1, y))
    risky = y.equals(0) | y.equals(-1)
    divisor = risky.select(1, y)
    quotient = x.binary("sdiv", divisor)
    rounded_up = ~(quotient * divisor).equals(x) & ((x ^ divisor) < 0)
    return risky.select(x * y, rounded_up.select(quotient - 1, quotient))


def _for_floats(intrinsic: str) -> Callable[[Value], Value]:
    return lambda x: x.intrinsic(intrinsic) if x.type.kind == "f" else x


def cast(x: Value, to: Type) -> Value:
    source = x.type
    if to.kind == "b":
        return x if source.kind == "b" else ~x.equals(0)
    if source.kind == "f" and to.kind == "f":
        return x if source.bits == to.bits else x.convert("fpext" if to.bits > source.bits else "fptrunc", to)
    if source.kind == "f":
        whole = x.convert("fptosi", to if to.kind == "i" else I64)
        frozen = x.function.emit(whole.type, f"freeze {whole}")  # out of range is any number, not poison
        return cast(frozen, to)
    if to.kind == "f":
        return x.convert("sitofp" if source.kind == "i" else "uitofp", to)
    if source.bits == to.bits:
        return Value(x.function, to.with_lanes(source.lanes), x.name)
    return x.convert("trunc" if to.bits < source.bits else "sext" if source.kind == "i" else "zext", to)


OPERATIONS: dict[Primitive, Callable[..., Value]] = {
    p.NEG: operator.neg,
    p.ABS: operator.abs,
    p.FLOOR: _for_floats("floor"),
    p.ROUND: _for_floats("rint"),
    p.SQRT: _for_floats("sqrt"),
    p.EXP: mathlib.exp,
    p.EXPM1: mathlib.expm1,
    p.LOG: mathlib.log,
    p.LOG1P: mathlib.log1p,
    p.TANH: mathlib.tanh,
    p.ERF: mathlib.erf,
    p.SIN: mathlib.sin,
    p.COS: mathlib.cos,
    p.ADD: _add,
    p.SUB: operator.sub,
    p.MUL: operator.mul,
    p.DIV: operator.truediv,
    p.FLOOR_DIV: _floor_divide,
    p.FMOD: mathlib.fmod,
    p.POW: mathlib.power,
    p.MAXIMUM: _extreme(operator.gt),
    p.MINIMUM: _extreme(operator.lt),
    p.LESS: operator.lt,
    p.LESS_EQUAL: operator.le,
    p.EQUAL: Value.equals,
    p.AND: operator.and_,
    p.OR: operator.or_,
    p.XOR: operator.xor,
    p.SHIFT_RIGHT: operator.rshift,
    p.WHERE: Value.select,
    BITS: lambda x: x.convert("bitcast", Type("i", x.type.bits)),
}

# How a reduction takes in one more term.
STEPS: dict[Primitive, Callable[[Value, Value], Value]] = {
    p.SUM: OPERATIONS[p.ADD],
    p.PROD: OPERATIONS[p.MUL],
    p.MAX: OPERATIONS[p.MAXIMUM],
    p.MIN: OPERATIONS[p.MINIMUM],
}


def identity(reduction: Primitive, type: Type) -> float:
    if reduction in (p.SUM, p.PROD):
        return int(reduction is p.PROD)
    if type.kind == "f":
        return -math.inf if reduction is p.MAX else math.inf
    least = -(1 << type.bits - 1) if type.kind == "i" else 0
    return least if reduction is p.MAX else least + (1 << type.bits) - 1
