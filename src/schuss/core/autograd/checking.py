"""Derivatives, held against finite differences."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from schuss.core import dtypes
from schuss.core.autograd.transforms import Function, grad, inner
from schuss.core.creation import as_tensor, tensor
from schuss.core.jit import pytree
from schuss.core.modes import GradMode

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor


def check_grads(
    f: Function, args: Any, order: int = 2, *, eps: float = 1e-6, tolerance: float = 1e-5
) -> bool:
    """Hold the derivatives of `f(*args)` up to `order` against central differences, in float64.

    Each float argument is moved along a random direction. Returns True, or raises `AssertionError`.
    """
    leaves, structure = pytree.flatten_whole(tuple(args) if isinstance(args, tuple | list) else (args,))
    places = [place for place, leaf in enumerate(leaves) if _is_float(leaf)]
    if not places:
        raise ValueError("`check_grads` needs at least one argument of a float type.")
    point = [tensor(leaves[place], dtypes.float64) for place in places]

    def of_floats(floats: list[Tensor]) -> Any:
        moved = dict(zip(places, floats, strict=True))
        return f(*pytree.unflatten(structure, [moved.get(place, leaf) for place, leaf in enumerate(leaves)]))

    function: Function = of_floats
    rng = np.random.default_rng(0)
    for degree in range(1, order + 1):
        with GradMode(False):
            scalar = _projected(function, point, rng)
            function = grad(scalar)
            for index, gradient in enumerate(function(point)):
                direction = rng.standard_normal(gradient.shape)
                ahead, behind = (
                    scalar([x + step * direction if x is point[index] else x for x in point]).item()
                    for step in (eps, -eps)
                )
                claimed, measured = (gradient * direction).sum().item(), (ahead - behind) / (2 * eps)
                rounding = 4 * np.finfo(np.float64).eps * max(abs(ahead), 1) / eps
                if not abs(claimed - measured) <= tolerance * abs(measured) + 10 * rounding:
                    raise AssertionError(
                        f"The derivative of order {degree} in argument {places[index]} is {claimed:.9g} "
                        f"along a random direction, but finite differences give {measured:.9g}."
                    )
    return True


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or (hasattr(leaf, "dtype") and leaf.dtype.kind == "f")


def _projected(f: Function, point: list[Tensor], rng: np.random.Generator) -> Function:
    """A fixed random combination of everything that `f` returns."""
    weights = [
        np.asarray(rng.standard_normal(as_tensor(leaf).shape)) for leaf in pytree.flatten_whole(f(point))[0]
    ]
    return lambda floats: inner(f(floats), weights)


def _check_as_pytorch(
    order: int,
    func: Function,
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """`check_grads` in those of `inputs` that require a gradient. Rounding sets its own `atol`."""
    args = dict(enumerate(inputs if isinstance(inputs, tuple | list) else (inputs,)))
    moved = {place: x for place, x in args.items() if getattr(x, "requires_grad", False)}
    try:
        return check_grads(lambda new: func(*(args | new).values()), [moved], order, eps=eps, tolerance=rtol)
    except AssertionError:
        if raise_exception:
            raise
        return False


gradcheck = functools.partial(_check_as_pytorch, 1)
gradgradcheck = functools.partial(_check_as_pytorch, 2)
