"""The one place where a primitive is applied to tensors: run at once on arrays, or added to a trace."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np

from schuss.core import dtypes
from schuss.core.base import CustomOp, Operand, Record, TensorBase, origin, wrap
from schuss.core.cells import Cell, Mirror, view_of
from schuss.core.modes import modes, no_grad
from schuss.ir import primitives as p
from schuss.ir.devices import explaining_memory, is_array, on_cuda, to_cuda, to_host
from schuss.ir.primitives import Array, DType, Kind, Primitive, Shape

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

P = ParamSpec("P")

NUMBERS = (float, int, np.floating, np.integer, np.bool_)

# A graph's values never change, so there a copy is the node itself.
COPY = Primitive("copy", Kind.ELEMENTWISE, lambda x: x.copy(), lambda x: (x.shape, x.dtype))

_VIEW = Kind.VIEW
_array_of = operator.attrgetter("storage.array")
_device_of = operator.attrgetter("storage.device")


def apply(op: Primitive, *operands: Tensor, **attrs: Any) -> Tensor:
    """Apply a primitive to valid operands, and record it if the result requires a gradient."""
    trace = modes.trace
    cell: Cell
    try:
        if op.kind is _VIEW:
            base = operands[0].storage
            cell = view_of(base, op, attrs) if trace is None else Mirror(base, op, attrs)
        elif trace is not None:
            nodes = [trace.read(x.storage) for x in operands]
            node = nodes[0] if op is COPY else trace.graph.apply(op, *nodes, **attrs)
            cell = trace.cell(node, "cuda" if "cuda" in map(_device_of, operands) else "cpu")
        elif "cuda" in map(_device_of, operands):
            with explaining_memory():
                cell = Cell(modes.quietly(op.run, *map(to_cuda, map(_array_of, operands)), **attrs))
        else:
            if len(operands) == 2 and not attrs:  # most calls, and unpacking costs as much as the arithmetic
                values = modes.quietly(op.run, operands[0].storage.array, operands[1].storage.array)
            else:
                values = modes.quietly(op.run, *map(_array_of, operands), **attrs)
            cell = Cell(values if type(values) is np.ndarray else np.asarray(values))
    except ValueError:
        if op.kind is Kind.ELEMENTWISE:  # checked only now, since shapes nearly always fit
            common_shape(*(x.shape for x in operands))
        raise
    result = wrap(cell)
    if modes.grad and cell.dtype.kind == "f":
        parents = list(map(origin, operands))
        for parent in parents:
            if parent is not None:
                result._record = Record(op, attrs, [x.storage for x in operands], parents, cell)
                break
        if cell.root is not None:
            result._viewed, result._viewed_version = operands[0], cell.root.writes
    return result


def custom_gradient(rule: Callable[..., Any]) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """Give a function of tensors a gradient rule of its own.

        @custom_gradient(lambda g, y, x: g * sigmoid(x))
        def softplus(x):
            return maximum(x, 0) + log1p(exp(-abs(x)))

    `rule(g, output, *args, **kwargs)` gets the output's gradient, the output, and the call's arguments.
    It returns the first argument's gradient, or a tuple with one for each of the leading positional
    arguments. An entry may be None, or a function of no arguments that is called only if that gradient is
    wanted. Broadcasting is undone for it. A rule is tensor code, so it compiles, and has derivatives itself.

    Gradients flow only to tensors that are passed by position.
    """

    def decorate(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
        op = CustomOp(function.__name__.lstrip("_"), rule)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Tensor:
            if not modes.grad:
                return function(*args, **kwargs)
            for name, value in kwargs.items():
                if isinstance(value, TensorBase.public) and origin(value) is not None:
                    raise TypeError(f"`{op.name}` gives no gradient to a keyword: pass `{name}` by position.")
            with no_grad():
                result = function(*args, **kwargs)
            if not isinstance(result, TensorBase):
                raise TypeError(f"`{op.name}` must return one tensor, not {type(result).__name__}.")
            parents = [origin(x) if isinstance(x, TensorBase.public) else None for x in args]
            if result.dtype.kind != "f" or all(parent is None for parent in parents):
                return result
            operands = [x.storage if isinstance(x, TensorBase) else x for x in args]
            cell = result.storage
            if any((x.root or x) is (cell.root or cell) for x in operands if isinstance(x, Cell)):
                cell = clone(wrap(cell)).storage  # or a write to the result would bypass the input's history
            return wrap(cell, Record(op, kwargs, operands, parents, cell))

        return call

    return decorate


def clone(x: Tensor) -> Tensor:
    """A copy with memory of its own, through which gradients flow."""
    return apply(COPY, x)


def detach(x: Tensor) -> Tensor:
    """The same elements, without their history."""
    if modes.trace is None:
        x.storage.shared = True
    return wrap(x.storage)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.storage.dtype == dtype else apply(p.CAST, x, dtype=dtype)


def move(x: Tensor, device: str) -> Tensor:
    return x if x.storage.device == device else _moved(x, device)


@custom_gradient(lambda g, y, x, device: g)  # the backward pass brings each gradient to its tensor's device
def _moved(x: Tensor, device: str) -> Tensor:
    if (trace := modes.trace) is not None:
        return wrap(trace.cell(trace.read(x.storage), device))
    return wrap(Cell(placed(x.storage.array, device)))


def placed(array: Array, device: str) -> Array:
    return to_cuda(array) if device == "cuda" else to_host(array)


def constant(value: Any, dtype: DType) -> Tensor:
    if modes.trace is None:
        return wrap(Cell(modes.quietly(np.array, value, dtype)))
    return wrap(modes.trace.cell(modes.quietly(modes.trace.graph.constant, value, dtype)))


def from_numpy(array: Array) -> Tensor:
    """A tensor that shares the array's memory. A CuPy array gives a tensor on the GPU."""
    if not is_array(array):
        raise TypeError(f"`from_numpy` takes a NumPy array, not {type(array).__name__}. Use `tensor`.")
    if not is_shareable(array):
        raise TypeError(
            f"A tensor cannot share the memory of {'an' if _is_aligned(array) else 'an unaligned'} array "
            f"of type {array.dtype}. Use `tensor`, which converts a copy."
        )
    cell = Cell(np.asarray(array) if isinstance(array, np.ndarray) else array)
    cell.borrowed = cell.shared = True
    return wrap(cell if modes.trace is None else modes.trace.borrow(cell))


def is_shareable(array: Array) -> bool:
    return array.dtype in dtypes.SUPPORTED and _is_aligned(array)


def _is_aligned(array: Array) -> bool:
    return on_cuda(array) or array.flags.aligned


def lift(x: Any) -> Tensor:
    """`x` as a tensor to read from: no copy is made that can be avoided."""
    if isinstance(x, TensorBase.public):
        return x
    if isinstance(x, NUMBERS):
        return constant(x, dtypes.of_number(x))
    if is_array(x):
        return from_numpy(x if is_shareable(x) else x.astype(dtypes.holding(x.dtype)))
    raise TypeError(f"Expected a tensor, a NumPy array or a number, but got {type(x).__name__}.")


def as_type(value: Operand, dtype: DType) -> Tensor:
    if isinstance(value, TensorBase):
        return cast(value, dtype)
    return constant(value, dtype) if isinstance(value, NUMBERS) else cast(lift(value), dtype)


def unify(*operands: Any, floating: bool = False) -> Sequence[Tensor]:
    """The operands as tensors of their common type, which is a float type if `floating`."""
    if len(operands) == 2:  # the usual cases, quickly
        x, y = operands
        if isinstance(x, TensorBase.public) and ((dtype := x.storage.dtype).kind == "f" or not floating):
            if isinstance(y, TensorBase.public):
                if y.storage.dtype == dtype:
                    return operands
                if dtype.kind == "f" and x.storage.shape and not y.storage.shape:
                    return x, cast(y, dtype)
            elif _adopts(y, dtype):
                return x, constant(y, dtype)
        elif (
            isinstance(y, TensorBase.public) and (dtype := y.storage.dtype).kind == "f" and _adopts(x, dtype)
        ):
            return constant(x, dtype), y
    items: list[Any] = [x if isinstance(x, NUMBERS) else lift(x) for x in operands]
    says = [
        (x.dtype, 1 + bool(x.shape)) if isinstance(x, TensorBase) else (dtypes.of_number(x), 0) for x in items
    ]
    dtype = dtypes.promoted(frozenset(says))
    if floating and dtype.kind != "f":
        dtype = dtypes.float32
    return [cast(x, dtype) if isinstance(x, TensorBase.public) else constant(x, dtype) for x in items]


def _adopts(number: object, dtype: DType) -> bool:
    """Whether a Python number takes the type of the tensor that it meets."""
    return (type(number) is float and dtype.kind == "f") or (type(number) is int and dtype.kind != "b")


def common_shape(*shapes: Shape) -> Shape:
    """The shape that these broadcast to."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape == result or not shape:
            continue
        extra = len(shape) - len(result)
        pairs = list(zip((1,) * extra + result, (1,) * -extra + shape, strict=True))
        if any(a != b and a != 1 and b != 1 for a, b in pairs):
            raise ValueError(
                f"Shapes {' and '.join(map(str, shapes))} cannot be broadcast together."
            ) from None
        result = tuple(b if a == 1 else a for a, b in pairs)
    return result
