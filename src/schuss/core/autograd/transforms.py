"""Derivatives of functions. They nest to any order, and compile like any other tensor code."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from schuss.core.arithmetic import floating
from schuss.core.autograd import engine
from schuss.core.base import TapeNode, grad_edge, wrap
from schuss.core.creation import arange, as_tensor, zeros_like
from schuss.core.dispatch import COPY, clone, detach
from schuss.core.jit import pytree
from schuss.core.loops.vmap import vmap
from schuss.core.memory.buffers import TraceError
from schuss.core.modes import GradMode, enable_grad, modes
from schuss.core.shapes import movedim, stack, view

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

Function = Callable[..., Any]

_EAGER_ELEMENTS = 1 << 20  # in the widest value of a batch of backward passes


class _Evaluation:
    """One call of a function, recorded so that it can be differentiated in some of its arguments."""

    def __init__(self, f: Function, argnums: int | Sequence[int], args: Sequence[Any], kwargs: Any) -> None:
        places = [argnums] if isinstance(argnums, int) else list(argnums)
        if not all(-len(args) <= place < len(args) for place in places):
            raise TypeError(f"`argnums` is {argnums}, but the call has {len(args)} positional arguments.")
        chosen = tuple(args[place] for place in places)
        leaves, self.structure = pytree.flatten_whole(chosen[0] if isinstance(argnums, int) else chosen)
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

    def tape(self, outputs: Sequence[Tensor]) -> list[TapeNode]:
        own = [x._grad_fn.serial for x in self.variables if x._grad_fn is not None]
        return engine.tape_of(outputs, since=min(own, default=0))

    def is_nested(self, outputs: Sequence[Tensor]) -> bool:
        """Whether `outputs` also depend on something that an enclosing derivative may be taken in."""
        tape = self.tape(outputs)
        sources = {*map(grad_edge, outputs), *(parent for node in tape for parent in node.parents)}
        return modes.grad and bool(sources - {None, *tape})

    def pull_back(self, outputs: Sequence[Tensor], seeds: Sequence[Any], nested: bool) -> list[Tensor]:
        found: Sequence[Tensor | None] = [None] * len(self.variables)
        if pairs := [pair for pair in zip(outputs, seeds, strict=True) if pair[0].requires_grad]:
            outputs, seeds = zip(*pairs, strict=True)
            found = engine.grad(outputs, self.variables, seeds, True, nested, allow_unused=True)
        return [zeros_like(x) if g is None else g for x, g in zip(self.variables, found, strict=True)]

    def outputs(self, has_aux: bool) -> tuple[list[Tensor], pytree.Structure]:
        leaves, structure = pytree.flatten_whole(self.result[0] if has_aux else self.result)
        return list(map(as_tensor, leaves)), structure

    def jacobians(self, output: Tensor, chunk_size: int | None = None) -> list[Tensor]:
        """One for each variable, from a batch of backward passes."""
        nested, count = self.is_nested([output]), output.numel()
        numbers = view(arange(count), output.shape)

        def row(number: Tensor) -> list[Tensor]:
            return self.pull_back([output], [numbers == number], nested)

        if chunk_size is None and modes.trace is None:
            widest = max(
                (math.prod(node.saved[0].shape) for node in self.tape([output]) if node.saved), default=0
            )
            chunk_size = max(_EAGER_ELEMENTS // max(widest, 1), 1)
        try:
            blocks = vmap(row, randomness="different", chunk_size=chunk_size)(arange(count))
        except TraceError:  # a gradient rule that looks at values, as one in NumPy does
            if modes.trace is not None:
                raise
            blocks = map(stack, zip(*map(row, arange(count)), strict=True))
        return [view(block, output.shape + x.shape) for block, x in zip(blocks, self.variables, strict=True)]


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
        nested = call.is_nested([value])
        gradient = pytree.unflatten(call.structure, call.pull_back([value], [None], nested))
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


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> Any:
    """`f(*primals)`, and the function that multiplies a value of its structure by the Jacobian.

    That gives one gradient for each of `primals`. With `has_aux`, the second result of `f` comes third.
    """
    call = _Evaluation(f, range(len(primals)), primals, {})
    outputs, structure = call.outputs(has_aux)
    nested = call.is_nested(outputs)

    def pull_back(cotangents: Any) -> Any:
        seeds = _matching(cotangents, outputs)
        records = modes.grad and (nested or any(seed.requires_grad for seed in seeds))
        return pytree.unflatten(call.structure, call.pull_back(outputs, seeds, records))

    value = pytree.unflatten(structure, outputs if nested else map(detach, outputs))
    return (value, pull_back, call.result[1]) if has_aux else (value, pull_back)


def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any], *, has_aux: bool = False) -> Any:
    """`f(*primals)`, and its Jacobian times `tangents`. A backward pass is linear, and this is its own."""
    value, pull_back, *aux = vjp(f, *primals, has_aux=has_aux)
    return value, vjp(pull_back, _zeros_like(value))[1](tuple(tangents))[0], *aux


def _zeros_like(tree: Any) -> Any:
    leaves, structure = pytree.flatten_whole(tree)
    return pytree.unflatten(structure, map(zeros_like, leaves))


def jacrev(
    f: Function, argnums: int | Sequence[int] = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """The function that gives each result's derivative in each argument, as `result.shape + argument.shape`.

    It has the structure of the results, and within that of the arguments. It costs one backward pass for each
    element of the results, of which `chunk_size` run at once.
    """

    @functools.wraps(f, updated=())
    def derivative(*args: Any, **kwargs: Any) -> Any:
        call = _Evaluation(f, argnums, args, kwargs)
        outputs, structure = call.outputs(has_aux)
        rows = [pytree.unflatten(call.structure, call.jacobians(y, chunk_size)) for y in outputs]
        return (
            (pytree.unflatten(structure, rows), call.result[1])
            if has_aux
            else pytree.unflatten(structure, rows)
        )

    return derivative


def jacfwd(f: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """`jacrev`, at the cost of one pass for each element of the arguments instead."""

    @functools.wraps(f, updated=())
    def derivative(*args: Any, **kwargs: Any) -> Any:
        call = _Evaluation(f, argnums, args, kwargs)
        outputs, structure = call.outputs(has_aux)
        nested = call.is_nested(outputs)
        linear = _Evaluation(
            lambda seeds: call.pull_back(outputs, seeds, True), 0, [_zeros_like(outputs)], {}
        )
        with GradMode(nested):
            columns = [
                [
                    movedim(block, range(g.ndim), range(block.ndim - g.ndim, block.ndim))
                    for block in linear.jacobians(g)
                ]
                for g in linear.result
            ]
        rows = [pytree.unflatten(call.structure, row) for row in zip(*columns, strict=True)]
        return (
            (pytree.unflatten(structure, rows), call.result[1])
            if has_aux
            else pytree.unflatten(structure, rows)
        )

    return derivative


def jacobian(f: Function, inputs: Any = None, *, argnums: int | Sequence[int] = 0) -> Any:
    """`jacobian(f)` is `jacrev(f)`. `jacobian(f, x)` is its value at `x`, or at a tuple of arguments."""
    if isinstance(inputs, tuple):
        return jacrev(f, range(len(inputs)))(*inputs)
    return jacrev(f, argnums) if inputs is None else jacrev(f, argnums)(inputs)


def hessian(f: Function, argnums: int | Sequence[int] = 0) -> Function:
    """The function that gives the second derivatives of `f`: the Jacobian of its Jacobian."""
    return jacrev(jacrev(f, argnums), argnums)


def _matching(direction: Any, point: Sequence[Tensor]) -> list[Tensor]:
    leaves = list(map(as_tensor, pytree.flatten_whole(direction)[0]))
    shapes = [[x.shape for x in side] for side in (leaves, point)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"A direction of shapes {shapes[0]} does not match a point of shapes {shapes[1]}.")
    return leaves


def inner(a: Any, b: Any) -> Tensor:
    """The inner product of two structures of tensors."""
    left = list(map(as_tensor, pytree.flatten_whole(a)[0]))
    return stack((x * y).sum() for x, y in zip(left, _matching(b, left), strict=True)).sum()


def hvp(f: Function, x: Any, v: Any) -> Any:
    """The Hessian of the scalar `f` at `x`, times `v`. Both have the structure of `f`'s one argument."""
    return grad(lambda point: inner(grad(f)(point), v))(x)
