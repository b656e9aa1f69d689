"""Eager operations that a routine of NumPy's or SciPy's computes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np

from schuss.core.arithmetic import floating
from schuss.core.base import TensorBase, raw_array, wrap
from schuss.core.dispatch import custom_gradient, placed, promote
from schuss.core.memory.buffers import TensorStorage
from schuss.core.modes import modes
from schuss.core.tracing import refusal
from schuss.ir.arrays import to_host
from schuss.ir.primitives import Array

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

P = ParamSpec("P")


def eagerly(routine: Callable[..., Any]) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """Outside a trace and on the host, `routine` of the arrays stands in for a formula of many passes.

    It records no gradient. It may return `NotImplemented`, which leaves the case to the formula.
    """

    def decorate(formula: Callable[P, Tensor]) -> Callable[P, Tensor]:
        @functools.wraps(formula)
        def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
            tensors = [x for x in args if isinstance(x, TensorBase)]
            if modes.trace is None and all(x.storage.device == "cpu" for x in tensors):
                arrays = [x.storage.array if isinstance(x, TensorBase) else x for x in args]
                if (result := modes.quietly(routine, *arrays, **kwargs)) is not NotImplemented:
                    return wrap(TensorStorage(np.asarray(result)))
            return formula(*args, **kwargs)

        return call

    return decorate


def real_function(
    routine: Callable[..., Any], rule: Callable[..., Any]
) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """A function of each element, with its routine and its gradient rule. The operands become floats."""

    def decorate(formula: Callable[P, Tensor]) -> Callable[P, Tensor]:
        function: Callable[..., Tensor] = custom_gradient(rule)(eagerly(routine)(formula))

        @functools.wraps(formula)
        def call(*operands: Any) -> Tensor:
            return function(*promote(*operands, floating=True) if operands[1:] else map(floating, operands))

        return call  # type: ignore[return-value]

    return decorate


def scipy_special(name: str) -> Callable[..., Any]:
    """That function of `scipy.special`, which is slow to import."""

    def routine(*arrays: Array) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(*arrays)

    return routine


def values_of(x: Tensor, action: str, advice: str = "Call it outside the compiled function.") -> Array:
    """The elements on the host, for an operation that has no form as a graph."""
    if modes.trace is not None:
        raise refusal(action, advice)
    return to_host(raw_array(x))


def beside(x: Tensor, values: Any) -> Tensor:
    """A new array as a tensor on the device of `x`."""
    return wrap(TensorStorage(placed(np.asarray(values), x.device)))
