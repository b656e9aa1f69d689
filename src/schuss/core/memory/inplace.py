"""Writes to tensors. A write to a view is a write to what it views, eagerly, traced and for autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from schuss.core import dtypes
from schuss.core.arithmetic import where
from schuss.core.base import CustomOp, Operand, TapeNode, TensorBase, grad_edge, wrap
from schuss.core.dispatch import apply, as_type, clone, ensure_tensor, move
from schuss.core.jit.versioned import clock
from schuss.core.memory.buffers import LazyView, TensorStorage, View
from schuss.core.memory.selections import pass_on_write
from schuss.core.modes import modes
from schuss.core.shapes import expand, inverse, permute, view
from schuss.core.tracing import is_traced
from schuss.ir import primitives as p
from schuss.ir.arrays import assign, beside
from schuss.ir.primitives import Primitive

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

P = ParamSpec("P")


def copy_(x: Tensor, source: Operand) -> Tensor:
    """Overwrite `x` with `source`, broadcast to its shape and converted to its type."""
    storage = x.storage
    value = as_type(source, storage.dtype)
    if value.storage.shape != storage.shape:
        value = expand(value, storage.shape)
    if storage.root is not None or storage.borrowed:
        check_writable(storage)
    if modes.grad and (grad_edge(x) is not None or grad_edge(value) is not None):
        _write_with_history(x, value)
    else:
        _write(storage, value)
    if modes.trace is not None:
        pass_on_write(modes.trace, storage.root or storage)
    return x


def _write_with_history(x: Tensor, value: Tensor) -> None:
    whole, views, value = x, list[View](), clone(move(value, x.storage.device))
    while whole._viewed is not None and not whole._trainable:
        assert isinstance(whole.storage, View)
        views.insert(0, whole.storage)
        whole = whole._viewed
    if whole._trainable:
        raise RuntimeError(
            "A leaf tensor that requires a gradient cannot be changed in place while gradients are "
            "recorded. Do it under `with schuss.no_grad():`."
        )
    node, parents = value._grad_fn, [grad_edge(whole), grad_edge(value)]
    _write(x.storage, value)
    if views:
        path = [(view.op, view.attrs) for view in views]
        node = TapeNode(WRITE, {"path": path}, [whole.storage, x.storage], parents, whole.storage)
    if whole._grad_fn is not None and node is not None:
        node.retained, whole._grad_fn.retained = whole._grad_fn.retained, None
    whole._grad_fn = node
    if modes.trace is None:  # compiled functions that have captured it must lead its gradient elsewhere now
        whole.storage.histories += 1
        clock.ticks += 1


def _write_gradient(g: Tensor, *_: Tensor, path: list[tuple[Primitive, dict[str, Any]]]) -> Any:
    part = g
    for op, attrs in path:
        part = apply(op, part, **attrs)
    of_value = clone(part)
    copy_(part, 0)
    return g, of_value


# A write to a part of a tensor. So that it costs only that part, its rule changes the gradient that it gets.
WRITE = CustomOp("write", _write_gradient)


def put_(x: Tensor, indices: Sequence[Tensor], value: Tensor, add: bool = False) -> bool:
    """`x[indices] = value` without touching the other elements, if it is eager and has no gradient.

    With `add` it adds them, if they are few beside `x`.
    """
    storage = x.storage
    if (
        modes.trace is not None
        or type(storage) is LazyView
        or (modes.grad and (x.requires_grad or value.requires_grad))
        or (add and 2 * value.numel() >= x.numel())
    ):
        return False
    check_writable(storage)
    values, *places = (beside(each.storage.array, storage.array) for each in (value, *indices))
    if add:
        places, numbers = p.distinct(places, storage.shape)
        old = storage.array[*places]
        values = modes.quietly(lambda: old + p.SCATTER.run(values, numbers, shape=old.shape, add=True))
    p.put(storage.array, tuple(places), values)
    (storage.root or storage).writes += 1
    return True


def in_place(function: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The method that stores the result of `function` in its first operand."""

    def method(x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        operands: Any = (x, *args)
        if modes.grad and any(y.requires_grad for y in operands if isinstance(y, TensorBase.public)):
            before = clone(x)  # for the gradient rule
            operands = [before if y is x else y for y in operands]
        result = function(*operands, **kwargs)
        if dtypes.category(result.storage.dtype) > dtypes.category(x.storage.dtype):
            raise TypeError(
                f"A result of type {result.dtype} cannot be stored in a tensor of type {x.dtype}."
            )
        return copy_(x, result)

    method.__doc__ = f"`{function.__name__}`, in place."
    return method


def check_writable(storage: TensorStorage) -> None:
    if isinstance(storage, View) and any(step.op in (p.BROADCAST, p.UNFOLD) for step in storage.chain()):
        raise RuntimeError("An expanded or unfolded tensor repeats its elements. Write to a `clone()` of it.")
    root = storage.root or storage
    if root.borrowed and root.device == "cpu" and not root.array.flags.writeable:
        raise RuntimeError("This tensor shares the memory of a read-only array. Write to a `clone()` of it.")


def _embedded(base: Tensor, part: View, value: Tensor) -> Tensor:
    """`base`, with `value` in place of what the view shows."""
    if part.op is p.RESHAPE:
        return view(value, base.shape)
    if part.op is p.PERMUTE:
        return permute(value, inverse(part.attrs["order"]))
    inside, placed = (
        apply(p.PLACE, block, regions=(part.attrs["region"],), shape=base.shape)
        for block in (expand(ensure_tensor(True), value.shape), value)
    )
    return where(inside, placed, base)


def _write(storage: TensorStorage, value: Tensor) -> None:
    trace = modes.trace
    while isinstance(storage, View) and (trace is not None or type(storage) is LazyView):
        value = _embedded(wrap(storage.base), storage, value)
        storage = storage.base
    if trace is None:
        assign(storage.array, value.storage.array)
    else:
        trace.write(storage, trace.read(value.storage))
    (storage.root or storage).writes += 1


def replace_storage(x: Tensor, storage: TensorStorage) -> None:
    """Make `x` stand for other elements."""
    if modes.trace is not None and is_traced(storage) and not is_traced(x.storage):
        modes.trace.rebind(x, storage)
    else:
        x.storage = storage
    x._viewed = None
