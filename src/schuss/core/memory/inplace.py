"""Writes to tensors. A write to a view is a write to what it views, eagerly, traced and for autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from schuss.core import dtypes
from schuss.core.arithmetic import where
from schuss.core.base import Operand, TensorBase, origin, wrap
from schuss.core.dispatch import apply, as_type, clone, lift, move
from schuss.core.memory.buffers import Cell, Mirror, View
from schuss.core.memory.selections import pass_on_write
from schuss.core.modes import modes
from schuss.core.shapes import expand, inverse, permute, view
from schuss.core.tracing import is_traced
from schuss.ir import primitives as p
from schuss.ir.arrays import assign, beside

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

P = ParamSpec("P")


def copy_(x: Tensor, source: Operand) -> Tensor:
    """Overwrite `x` with `source`, broadcast to its shape and converted to its type."""
    cell = x.storage
    value = as_type(source, cell.dtype)
    if value.storage.shape != cell.shape:
        value = expand(value, cell.shape)
    if cell.root is not None or cell.borrowed:
        _check_writable(cell)
    if modes.grad and (origin(x) is not None or origin(value) is not None):
        _write_with_history(x, value)
    else:
        _write(cell, value)
    if modes.trace is not None:
        pass_on_write(modes.trace, cell.root or cell)
    return x


def _write_with_history(x: Tensor, value: Tensor) -> None:
    whole, value = x, clone(move(value, x.storage.device))
    while whole._viewed is not None and not whole._trainable:
        assert isinstance(whole.storage, View)
        value = _embedded(whole._viewed, whole.storage, value)
        whole = whole._viewed
    if whole._trainable:
        raise RuntimeError(
            "A leaf tensor that requires a gradient cannot be changed in place while gradients are "
            "recorded. Do it under `with schuss.no_grad():`."
        )
    _write(whole.storage, value)
    if whole._record is not None and value._record is not None:
        value._record.retained, whole._record.retained = whole._record.retained, None
    whole._record = value._record


def put_(x: Tensor, indices: Sequence[Tensor], value: Tensor) -> bool:
    """`x[indices] = value` without touching the other elements, if it is eager and has no gradient."""
    cell = x.storage
    if (
        modes.trace is not None
        or type(cell) is Mirror
        or (modes.grad and (x.requires_grad or value.requires_grad))
    ):
        return False
    _check_writable(cell)
    values, *places = (beside(each.storage.array, cell.array) for each in (value, *indices))
    p.put(cell.array, tuple(places), values)
    (cell.root or cell).writes += 1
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


def _check_writable(cell: Cell) -> None:
    if isinstance(cell, View) and any(step.op in (p.BROADCAST, p.UNFOLD) for step in cell.chain()):
        raise RuntimeError("An expanded or unfolded tensor repeats its elements. Write to a `clone()` of it.")
    root = cell.root or cell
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
        for block in (expand(lift(True), value.shape), value)
    )
    return where(inside, placed, base)


def _write(cell: Cell, value: Tensor) -> None:
    trace = modes.trace
    while isinstance(cell, View) and (trace is not None or type(cell) is Mirror):
        value = _embedded(wrap(cell.base), cell, value)
        cell = cell.base
    if trace is None:
        assign(cell.array, value.storage.array)
    else:
        trace.write(cell, trace.read(value.storage))
    (cell.root or cell).writes += 1


def replace_storage(x: Tensor, cell: Cell) -> None:
    """Make `x` stand for other elements."""
    if modes.trace is not None and is_traced(cell) and not is_traced(x.storage):
        modes.trace.rebind(x, cell)
    else:
        x.storage = cell
    x._viewed = None
