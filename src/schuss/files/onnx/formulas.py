"""Elementwise primitives that ONNX or its runtimes lack, in operators that keep their accuracy."""

import math

import numpy as np

from schuss.files.onnx.draft import Draft
from schuss.ir.primitives import DType

_ERF_NODES = 32
_ERF_SATURATES = 6.0  # from here on it is 1 in float64


def _within(draft: Draft, dtype: DType, x: str, bound: float, inside: str, outside: str) -> str:
    is_inside = draft.add("Less", draft.add("Abs", x), draft.constant(bound, dtype))
    return draft.add("Where", is_inside, inside, outside)


def expm1(draft: Draft, dtype: DType, x: str) -> str:
    """Near 0 it is `2t / (1 − t)`, with `t = tanh(x / 2)`."""
    one = draft.constant(1, dtype)
    t = draft.add("Tanh", draft.add("Mul", x, draft.constant(0.5, dtype)))
    near = draft.add("Div", draft.add("Add", t, t), draft.add("Sub", one, t))
    return _within(draft, dtype, x, 0.5, near, draft.add("Sub", draft.add("Exp", x), one))


def log1p(draft: Draft, dtype: DType, x: str) -> str:
    """Near 0, what `1 + x` lost to rounding is put back, to first order."""
    one = draft.constant(1, dtype)
    rounded = draft.add("Add", x, one)
    lost, plain = draft.add("Sub", x, draft.add("Sub", rounded, one)), draft.add("Log", rounded)
    return _within(draft, dtype, x, 0.5, draft.add("Add", plain, draft.add("Div", lost, rounded)), plain)


def erf(draft: Draft, dtype: DType, x: str) -> str:
    """Runtimes have it only in float32. Gauss–Legendre quadrature of its integral gives float64's digits."""
    if dtype == np.float32:
        return draft.add("Erf", x)
    nodes, weights = np.polynomial.legendre.leggauss(_ERF_NODES)
    last = draft.constant([-1])
    squares = draft.add("Unsqueeze", draft.add("Mul", x, x), last)
    heights = draft.add("Exp", draft.add("Mul", squares, draft.constant(-(((nodes + 1) / 2) ** 2), dtype)))
    areas = draft.add("Mul", heights, draft.constant(weights / math.sqrt(math.pi), dtype))
    integral = draft.add("Mul", x, draft.add("ReduceSum", areas, last, keepdims=0))
    return _within(draft, dtype, x, _ERF_SATURATES, integral, draft.add("Sign", x))


def fmod(draft: Draft, dtype: DType, x: str, y: str) -> str:
    return draft.add("Mod", x, y, fmod=1)


def floor_divide(draft: Draft, dtype: DType, x: str, y: str) -> str:
    """ONNX's quotient is rounded towards zero, and its remainder is Python's. They disagree by one step."""
    quotient = draft.add("Div", x, y)
    rest = draft.add("Sub", x, draft.add("Mul", quotient, y))
    is_floor = draft.add("Equal", rest, draft.add("Mod", x, y))
    return draft.add("Sub", quotient, draft.cast(draft.add("Not", is_floor), dtype))


def with_nans_of(draft: Draft, witness: str, x: str) -> str:
    """A runtime's maximum of many elements may pass over a NaN. A sum of their sizes does not."""
    return draft.add("Where", draft.add("Equal", witness, witness), x, witness)
