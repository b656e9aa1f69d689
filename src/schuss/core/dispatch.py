"""The one place where a primitive is applied to tensors: run at once on arrays, or added to a trace."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np

from schuss.core import dtypes
from schuss.core.base import CustomOp, GradEdge, Operand, TapeNode, TensorBase, grad_edge, wrap
from schuss.core.memory.buffers import LazyView, TensorStorage, view_of
from schuss.core.modes import modes
from schuss.ir import primitives as p
from schuss.ir.arrays import explaining_memory, is_array, on_cuda, to_cuda, to_host
from schuss.ir.primitives import Array, DType, OpKind, Primitive, Shape

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

P = ParamSpec("P")

NUMBERS = (float, int, np.floating, np.integer, np.bool_)

# A graph's values never change, so there a copy is the node itself.
COPY = Primitive("copy", OpKind.ELEMENTWISE, lambda x: x.copy(), lambda x: (x.shape, x.dtype))

primitives_run = [0]  # a count, by which operations know how much Python they cost

_VIEW = OpKind.VIEW
_NEED_NO_VALUES = frozenset((COPY, p.CAST, p.RESHAPE, p.PERMUTE, p.SLICE, p.BROADCAST))
_array_of = operator.attrgetter("array")


class _LastingNode(TapeNode):
    """Copies, casts or views a leaf. It is never freed, so the result serves every backward pass."""

    __slots__ = ()

    def release(self, reason: str) -> None:
        pass


def _is_lasting(edge: GradEdge | None) -> bool:
    return type(edge) is _LastingNode or not isinstance(edge, TapeNode)


def apply(op: Primitive, *operands: Tensor, **attrs: Any) -> Tensor:
    """Apply a primitive to valid operands, and record it if the result requires a gradient."""
    trace, storages, device, has_history = modes.trace, [], "cpu", False
    primitives_run[0] += 1
    for x in operands:
        storages.append(x.storage)
        if x._trainable or x._grad_fn is not None or x._viewed is not None:
            has_history = True
        if x.storage.device != "cpu":
            device = "cuda"
    storage: TensorStorage
    try:
        if op.kind is _VIEW:
            storage = view_of(storages[0], op, attrs) if trace is None else LazyView(storages[0], op, attrs)
        elif trace is not None:
            nodes = map(trace.read, storages)
            node = next(nodes) if op is COPY else trace.graph.apply(op, *nodes, **attrs)
            storage = trace.tracer(node, device)
        elif device == "cpu":
            if len(storages) == 2 and not attrs:  # most calls, and unpacking costs as much as the arithmetic
                values = modes.quietly(op.run, storages[0].array, storages[1].array)
            elif len(storages) == 1:
                values = modes.quietly(op.run, storages[0].array, **attrs)
            else:
                values = modes.quietly(op.run, *map(_array_of, storages), **attrs)
            storage = TensorStorage(values if type(values) is np.ndarray else np.asarray(values))
        else:
            with explaining_memory():
                storage = TensorStorage(op.run(*map(to_cuda, map(_array_of, storages)), **attrs))
    except ValueError:
        if op.kind is OpKind.ELEMENTWISE:  # checked only now, since shapes nearly always fit
            common_shape(*[each.shape for each in storages])
        raise
    result = wrap(storage)
    if (has_history or storage.root is not None) and modes.grad and storage.dtype.kind == "f":
        parents = list(map(grad_edge, operands)) if has_history else ()
        for parent in parents:
            if parent is not None:
                lasts = op in _NEED_NO_VALUES and trace is None and _is_lasting(parent)
                result._grad_fn = (_LastingNode if lasts else TapeNode)(op, attrs, storages, parents, storage)
                break
        if storage.root is not None:
            result._viewed, result._viewed_version = operands[0], storage.root.writes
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
                if isinstance(value, TensorBase.public) and grad_edge(value) is not None:
                    raise TypeError(f"`{op.name}` gives no gradient to a keyword: pass `{name}` by position.")
            modes.grad = False
            try:
                result = function(*args, **kwargs)
            finally:
                modes.grad = True
            if not isinstance(result, TensorBase):
                raise TypeError(f"`{op.name}` must return one tensor, not {type(result).__name__}.")
            return _recorded(result, op, args, kwargs)

        return call

    return decorate


def _recorded(result: Tensor, op: CustomOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    storage, operands, parents, is_input = result.storage, [], [], False
    for x in args:
        if isinstance(x, TensorBase.public):
            operands.append(x.storage)
            parents.append(grad_edge(x))
            is_input |= (x.storage.root or x.storage) is (storage.root or storage)
        else:
            operands.append(x)
            parents.append(None)
    if storage.dtype.kind != "f" or all(parent is None for parent in parents):
        return result
    if is_input:  # a write to the result would bypass the input's history
        storage = clone(wrap(storage)).storage
    lasts = op.name == "moved" and modes.trace is None and _is_lasting(parents[0])
    return wrap(storage, (_LastingNode if lasts else TapeNode)(op, kwargs, operands, parents, storage))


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


def insist(condition: Tensor, message: str) -> None:
    """Raise `IndexError` unless `condition` holds everywhere, in compiled code too."""
    apply(p.CHECK, cast(condition, dtypes.int64), low=1, high=2, message=message)


def move(x: Tensor, device: str) -> Tensor:
    return x if x.storage.device == device else _moved(x, device)


@custom_gradient(lambda g, y, x, device: g)  # the backward pass brings each gradient to its tensor's device
def _moved(x: Tensor, device: str) -> Tensor:
    if (trace := modes.trace) is not None:
        return wrap(trace.tracer(trace.read(x.storage), device))
    return wrap(TensorStorage(placed(x.storage.array, device)))


def placed(array: Array, device: str) -> Array:
    return to_cuda(array) if device == "cuda" else to_host(array)


def constant(value: Any, dtype: DType) -> Tensor:
    if modes.trace is None:
        return wrap(TensorStorage(modes.quietly(np.array, value, dtype)))
    return wrap(modes.trace.tracer(modes.quietly(modes.trace.graph.constant, value, dtype)))


def from_numpy(array: Array) -> Tensor:
    """A tensor that shares the array's memory. A CuPy array gives a tensor on the GPU."""
    if type(array) is not np.ndarray or array.dtype not in dtypes.SUPPORTED or not array.flags.aligned:
        array = _unusual(array)
    storage = TensorStorage(array)
    storage.borrowed = storage.shared = True
    return wrap(storage if modes.trace is None else modes.trace.borrow(storage))


def _unusual(array: object) -> Array:
    if not is_array(array):
        raise TypeError(f"`from_numpy` takes a NumPy array, not {type(array).__name__}. Use `tensor`.")
    if not is_shareable(array):
        raise TypeError(
            f"A tensor cannot share the memory of {'an' if _is_aligned(array) else 'an unaligned'} array "
            f"of type {array.dtype}. Use `tensor`, which converts a copy."
        )
    return array if on_cuda(array) else np.asarray(array)


def is_shareable(array: Array) -> bool:
    return array.dtype in dtypes.SUPPORTED and _is_aligned(array)


def _is_aligned(array: Array) -> bool:
    return on_cuda(array) or array.flags.aligned


def ensure_tensor(x: Any) -> Tensor:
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
    return constant(value, dtype) if isinstance(value, NUMBERS) else cast(ensure_tensor(value), dtype)


def promote(*operands: Any, floating: bool = False) -> Sequence[Tensor]:
    """The operands as tensors of their common type, which is a float type if `floating`."""
    if len(operands) == 2:  # the usual cases, quickly
        x, y = operands
        tensor = x if isinstance(x, TensorBase) else y
        if isinstance(tensor, TensorBase) and ((dtype := tensor.storage.dtype).kind == "f" or not floating):
            other = y if tensor is x else x
            if isinstance(other, TensorBase) and other.storage.dtype == dtype:
                return operands
            if (number := _adopted(other, dtype, tensor.storage.shape)) is not None:
                return (operands[0], number) if tensor is x else (number, operands[1])
    elif not floating and _are_alike(operands):
        return operands
    items: list[Any] = [x if isinstance(x, NUMBERS) else ensure_tensor(x) for x in operands]
    ranked = [
        (x.dtype, 1 + bool(x.shape)) if isinstance(x, TensorBase) else (dtypes.of_number(x), 0) for x in items
    ]
    dtype = dtypes.promoted(frozenset(ranked))
    if floating and dtype.kind != "f":
        dtype = dtypes.float32
    return [cast(x, dtype) if isinstance(x, TensorBase.public) else constant(x, dtype) for x in items]


def _are_alike(operands: Sequence[Any]) -> bool:
    types = {x.storage.dtype if isinstance(x, TensorBase) else None for x in operands}
    return len(types) == 1 and None not in types


def _adopted(number: Any, dtype: DType, shape: Shape) -> Tensor | None:
    """A Python number or a scalar tensor, in the type of the tensor that it meets, if it takes that type."""
    if isinstance(number, TensorBase.public):
        yields = shape and not number.storage.shape and dtype.kind == "f"
        return apply(p.CAST, number, dtype=dtype) if yields else None
    if type(number) is int and dtype.kind != "b":
        return _whole_number(number, dtype) if modes.trace is None else constant(number, dtype)
    return constant(number, dtype) if type(number) is float and dtype.kind == "f" else None


_whole_number = functools.lru_cache(maxsize=64)(constant)  # shared, since operands are only read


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
