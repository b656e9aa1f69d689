"""Derivatives of functions. They nest to any order, and compile like any other tensor code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from schuss.core import autograd, dtypes
from schuss.core.arithmetic import floating
from schuss.core.base import TapeNode, grad_edge, wrap
from schuss.core.creation import arange, as_tensor, tensor, zeros, zeros_like
from schuss.core.dispatch import COPY, clone, detach
from schuss.core.jit import pytree
from schuss.core.modes import GradMode, enable_grad, modes
from schuss.core.shapes import stack, view

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

Function = Callable[..., Any]


class _Evaluation:
    """One call of a function, recorded so that it can be differentiated in some of its arguments."""

    def __init__(self, f: Function, argnums: int | Sequence[int], args: Sequence[Any], kwargs: Any) -> None:
        places = [argnums] if isinstance(argnums, int) else list(argnums)
        if not all(-len(args) <= place < len(args) for place in places):
            raise TypeError(f"`argnums` is {argnums}, but the call has {len(args)} positional arguments.")
        chosen = tuple(args[place] for place in places)
        leaves, self.structure = pytree.flatten(chosen[0] if isinstance(argnums, int) else chosen)
        self.variables = [_variable(leaf) for leaf in leaves]
        tree = pytree.unflatten(self.structure, self.variables)
        arguments = list(args)
        for place, argument in zip(places, [tree] if isinstance(argnums, int) else tree, strict=True):
            arguments[place] = argument
        before, modes.differentiating = modes.differentiating, True
        try:
            with enable_grad():
                self.result = f(*arguments, **kwargs)
        finally:
            modes.differentiating = before

    def is_nested(self, output: Tensor) -> bool:
        """Whether `output` also depends on something that an enclosing derivative may be taken in."""
        own = [x._grad_fn.serial for x in self.variables if x._grad_fn is not None]
        tape = autograd.tape_of([output], since=min(own, default=0))
        sources = {grad_edge(output), *(parent for node in tape for parent in node.parents)}
        return modes.grad and bool(sources - {None, *tape})

    def pull_back(self, output: Tensor, seed: Tensor | None, nested: bool) -> list[Tensor]:
        found: Sequence[Tensor | None] = [None] * len(self.variables)
        if output.requires_grad:
            found = autograd.grad(output, self.variables, seed, True, nested, allow_unused=True)
        return [zeros_like(x) if g is None else g for x, g in zip(self.variables, found, strict=True)]


def _variable(value: Any) -> Tensor:
    """A copy with a tape node of its own, so that nested derivatives in one tensor stay apart."""
    x = floating(as_tensor(value))
    storage = clone(detach(x)).storage
    return wrap(storage, TapeNode(COPY, {}, [x.storage], [grad_edge(x) if modes.grad else None], storage))


def value_and_grad(f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """The function that gives the scalar `f(...)` and its gradient in the arguments at `argnums`.

    An argument is a tensor, an array, a number, or tuples, lists and dictionaries of them, and its gradient
    has the same structure. With `has_aux`, `f` returns a pair, of which the first is differentiated.
    """

    @functools.wraps(f, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = _Evaluation(f, argnums, args, kwargs)
        value = as_tensor(call.result[0] if has_aux else call.result)
        if value.numel() != 1:
            raise ValueError(
                f"A gradient needs a scalar, but the result has shape {value.shape}. Use `jacobian`."
            )
        nested = call.is_nested(value)
        gradient = pytree.unflatten(call.structure, call.pull_back(value, None, nested))
        value = value if nested else detach(value)
        return ((value, call.result[1]) if has_aux else value), gradient

    return evaluate


def grad(f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Like `value_and_grad`, but gives only the gradient, or with `has_aux` the pair (gradient, aux)."""
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient


def jacobian(f: Function, inputs: Any = None, *, argnums: int | Sequence[int] = 0) -> Any:
    """The derivative of each element of `f`'s result, in the shape `result.shape + argument.shape`.

    `jacobian(f)` is a function, like `grad(f)`. `jacobian(f, x)` is its value at `x`, where a tuple stands
    for several arguments. It costs one backward pass for each element of the result.
    """
    if isinstance(inputs, tuple):
        return jacobian(f, argnums=range(len(inputs)))(*inputs)

    def derivative(*args: Any, **kwargs: Any) -> Any:
        call = _Evaluation(f, argnums, args, kwargs)
        output = as_tensor(call.result)
        nested, numbers = call.is_nested(output), view(arange(output.numel()), output.shape)
        rows = [call.pull_back(output, numbers == number, nested) for number in range(output.numel())]
        blocks = [
            view(
                stack(row[index] for row in rows) if rows else zeros(0, dtype=x.dtype), output.shape + x.shape
            )
            for index, x in enumerate(call.variables)
        ]
        return pytree.unflatten(call.structure, blocks)

    return derivative if inputs is None else derivative(inputs)


def _inner(a: Any, b: Any) -> Tensor:
    """The inner product of two structures of tensors."""
    left, right = ([as_tensor(leaf) for leaf in pytree.flatten(tree)[0]] for tree in (a, b))
    shapes = [[x.shape for x in side] for side in (left, right)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"A direction of shapes {shapes[1]} does not match a point of shapes {shapes[0]}.")
    return stack((x * y).sum() for x, y in zip(left, right, strict=True)).sum()


def hvp(f: Function, x: Any, v: Any) -> Any:
    """The Hessian of the scalar `f` at `x`, times `v`. Both have the structure of `f`'s one argument."""
    return grad(lambda point: _inner(grad(f)(point), v))(x)


def check_grads(
    f: Function, args: Any, order: int = 2, *, eps: float = 1e-6, tolerance: float = 1e-5
) -> bool:
    """Hold the derivatives of `f(*args)` up to `order` against central differences, in float64.

    Each float argument is moved along a random direction. Returns True, or raises `AssertionError`.
    """
    leaves, structure = pytree.flatten(tuple(args) if isinstance(args, tuple | list) else (args,))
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
    weights = [np.asarray(rng.standard_normal(as_tensor(leaf).shape)) for leaf in pytree.flatten(f(point))[0]]
    return lambda floats: _inner(f(floats), weights)
