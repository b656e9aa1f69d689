"""Methods that change their tensor, other than by storing a function's result in it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec

from schuss.core.base import Operand, grad_edge, wrap
from schuss.core.creation import arange, shape_of, zeros
from schuss.core.jit.versioned import clock
from schuss.core.memory.inplace import copy_
from schuss.core.modes import modes
from schuss.core.shapes import Dims, flatten, view
from schuss.core.tracing import is_traced, refusal

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

P = ParamSpec("P")


def zero_(x: Tensor) -> Tensor:
    return copy_(x, 0)


def fill_diagonal_(x: Tensor, fill_value: Operand) -> Tensor:
    if x.ndim < 2:
        raise ValueError(f"A diagonal needs at least two dimensions, but the shape is {x.shape}.")
    x[(arange(min(x.shape)),) * x.ndim] = fill_value
    return x


def detach_(x: Tensor) -> Tensor:
    """Drop the history of this tensor, which becomes a leaf."""
    x._grad_fn = x._viewed = None
    return x.requires_grad_(False)


def _former(x: Tensor, action: str) -> Tensor:
    """Another tensor with the elements and the history of `x`, which is about to get another shape."""
    if modes.trace is not None and not is_traced(x.storage):
        raise refusal(f"{action} of a tensor from outside", "Use the form without `_`, which gives a view.")
    if x._trainable and modes.grad:
        raise RuntimeError(f"A leaf tensor that requires a gradient cannot take {action}.")
    former = wrap(x.storage, None if grad_edge(x) is None else x._grad_fn)
    former._viewed, former._viewed_version = x._viewed, x._viewed_version
    return former


def _become(x: Tensor, other: Tensor) -> Tensor:
    x.storage, x._grad_fn = other.storage, other._grad_fn
    x._viewed, x._viewed_version = other._viewed, other._viewed_version
    clock.ticks += x._trainable
    return x


def reshaping(view: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The method that turns its tensor into that view of it."""

    def method(x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        return _become(x, view(_former(x, f"`{view.__name__}_`"), *args, **kwargs))

    method.__doc__ = f"`{view.__name__}`, in place."
    return method


def resize_(x: Tensor, *sizes: Dims) -> Tensor:
    """Take this shape, keeping the first elements. Any further ones are zeros."""
    if (shape := shape_of(*sizes)) == x.shape:
        return x
    if x.requires_grad:
        raise RuntimeError("A tensor that requires a gradient cannot be resized. Use `reshape`.")
    elements = flatten(_former(x, "`resize_`"))
    if (count := math.prod(shape)) > len(elements):
        longer = zeros(count, dtype=x.dtype, device=x.device)
        longer[: len(elements)] = elements
        elements = longer
    return _become(x, view(elements[:count], shape))


def resize_as_(x: Tensor, other: Tensor) -> Tensor:
    return resize_(x, other.shape)
