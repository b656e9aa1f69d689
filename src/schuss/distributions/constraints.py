"""The sets in which parameters and values must lie."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from schuss import core
from schuss.core import Tensor
from schuss.core.base import Operand
from schuss.core.ops.linalg.solving import cholesky_ex


class Constraint:
    is_discrete = False
    event_dim = 0  # the number of last axes that make up one value

    def check(self, value: Tensor) -> Tensor:
        """Whether each value lies in the set."""
        raise NotImplementedError


@dataclass(eq=False, repr=False)
class interval(Constraint):
    lower_bound: Operand
    upper_bound: Operand
    brackets: str = "[]"
    is_discrete: bool = False

    def check(self, value: Tensor) -> Tensor:
        inside = (core.ge if self.brackets[0] == "[" else core.gt)(value, self.lower_bound)
        if self.upper_bound is not math.inf:
            inside = inside & (core.le if self.brackets[1] == "]" else core.lt)(value, self.upper_bound)
        return inside & (value == value.floor()) if self.is_discrete and value.is_floating_point() else inside

    def __repr__(self) -> str:
        low, high = (
            "its bound" if isinstance(x, Tensor) else x for x in (self.lower_bound, self.upper_bound)
        )
        kind, opening, closing = "whole numbers" if self.is_discrete else "numbers", *self.brackets
        return f"{kind} in {opening}{low}, {high}{closing}"


@dataclass(eq=False, repr=False)
class independent(Constraint):
    """Holds of an event if it holds of each of its parts."""

    base_constraint: Constraint
    reinterpreted_batch_ndims: int

    def __post_init__(self) -> None:
        self.is_discrete = self.base_constraint.is_discrete
        self.event_dim = self.base_constraint.event_dim + self.reinterpreted_batch_ndims

    def check(self, value: Tensor) -> Tensor:
        parts, axes = self.base_constraint.check(value), self.reinterpreted_batch_ndims
        return parts.all(tuple(range(-axes, 0))) if axes else parts

    def __repr__(self) -> str:
        return repr(self.base_constraint)


@dataclass(eq=False, repr=False)
class _Described(Constraint):
    description: str
    test: Callable[[Tensor], Tensor]
    event_dim: int = 0
    is_discrete: bool = False

    def check(self, value: Tensor) -> Tensor:
        return self.test(value)

    def __repr__(self) -> str:
        return self.description


def half_open_interval(lower_bound: Operand, upper_bound: Operand) -> Constraint:
    return interval(lower_bound, upper_bound, "[)")


def integer_interval(lower_bound: Operand, upper_bound: Operand) -> Constraint:
    return interval(lower_bound, upper_bound, is_discrete=True)


def greater_than(lower_bound: Operand) -> Constraint:
    return interval(lower_bound, math.inf, "(]")


def greater_than_eq(lower_bound: Operand) -> Constraint:
    return interval(lower_bound, math.inf)


def less_than(upper_bound: Operand) -> Constraint:
    return interval(-math.inf, upper_bound, "[)")


def multinomial(upper_bound: int) -> Constraint:
    def test(counts: Tensor) -> Tensor:
        return (counts >= 0).all(-1) & (counts.sum(-1) <= upper_bound)

    return _Described(f"counts with a sum of at most {upper_bound}", test, 1, is_discrete=True)


def dependent_property(function: Any = None, **_: Any) -> Any:
    """A `property`, for a support that depends on the parameters."""
    return property if function is None else property(function)


def _is_simplex(value: Tensor) -> Tensor:
    return (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() < 1e-6)


def _is_one_hot(value: Tensor) -> Tensor:
    return boolean.check(value).all(-1) & (value.sum(-1) == 1)


def _is_lower_cholesky(value: Tensor) -> Tensor:
    return (value == value.tril()).all((-2, -1)) & (value.diagonal(0, -2, -1) > 0).all(-1)


def _is_positive_definite(value: Tensor) -> Tensor:
    is_symmetric = core.isclose(value, value.mT, atol=1e-6).all((-2, -1))
    return is_symmetric & (cholesky_ex(value).info == 0)


real, positive, nonnegative = greater_than_eq(-math.inf), greater_than(0), greater_than_eq(0)
real_vector, unit_interval = independent(real, 1), interval(0, 1)
boolean = integer_interval(0, 1)
nonnegative_integer, positive_integer = integer_interval(0, math.inf), integer_interval(1, math.inf)
simplex = _Described("vectors of probabilities that sum to 1", _is_simplex, 1)
one_hot = _Described("one-hot vectors", _is_one_hot, 1, is_discrete=True)
lower_cholesky = _Described("lower triangular matrices with a positive diagonal", _is_lower_cholesky, 2)
positive_definite = _Described("symmetric positive definite matrices", _is_positive_definite, 2)
