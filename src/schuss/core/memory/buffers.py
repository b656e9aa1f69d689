"""Where a tensor's elements are: in an array, in a view of another storage, or in a traced graph."""

from typing import Any

import numpy as np

from schuss.ir import primitives as p
from schuss.ir.arrays import on_cuda
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import Array, DType, Primitive, Shape
from schuss.ir.storage import Storage


class TraceError(RuntimeError):
    """Traced code did something that a compiled program could not repeat."""


class TensorStorage(Storage):
    """A storage that counts the writes to it. Tensors that `detach` relates share one."""

    root: "TensorStorage | None" = None  # the storage that owns the elements, if this is a view
    device = "cpu"
    padded, _lease = False, None
    writes = 0
    borrowed = False  # whether the array came from the user, and so may overlap another storage's
    updated = False  # whether a program may write to it, which `writes` does not always count
    histories = 0  # how often a write outside any trace has given it another history
    fresh = False  # whether it is a gradient that only the backward pass holds, which `.grad` may take
    shared = False  # whether a second tensor or an array may stand for the same elements

    def __init__(self, array: Array) -> None:
        self.array = array
        self.shape: Shape = array.shape
        self.dtype: DType = array.dtype
        if type(array) is not np.ndarray and on_cuda(array):
            self.device = "cuda"

    @property
    def version(self) -> int:
        return (self.root or self).writes


class Pinned(Storage):
    """Stands for a storage in a program that is to write to it where it lies, and not move it."""

    movable = False

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    def __getattr__(self, name: str) -> Any:
        return getattr(self._storage, name)


class View(TensorStorage):
    """What a view primitive shows of `base`, as a NumPy view of its array."""

    root: TensorStorage

    def __init__(self, base: TensorStorage, op: Primitive, attrs: dict[str, Any], array: Array) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.root, self.base, self.device = base.root or base, base, base.device
        self.op, self.attrs = op, attrs

    def chain(self) -> list["View"]:
        """The views that lead from the root to this one."""
        views = [self]
        while isinstance(base := views[-1].base, View):
            views.append(base)
        return views[::-1]


class LazyView(View):
    """A view that NumPy cannot give, since it is traced or the strides forbid it. It is made when read.

    So whether two tensors share their elements never depends on how the compiler laid them out.
    """

    def __init__(self, base: TensorStorage, op: Primitive, attrs: dict[str, Any]) -> None:
        self.root, self.base, self.op, self.attrs = base.root or base, base, op, attrs
        self.shape, self.dtype = op.infer(base, **attrs)
        self.device = base.device
        self._made: tuple[int, Array] | None = None

    @property
    def array(self) -> Array:  # type: ignore[override]
        if self._made is None or self._made[0] != self.root.writes or self.root.updated:
            self._made = self.root.writes, self.op.run(self.base.array, **self.attrs)
        return self._made[1]


def view_of(base: TensorStorage, op: Primitive, attrs: dict[str, Any]) -> View:
    (base.root or base).shared = True
    if type(base) is LazyView:
        return LazyView(base, op, attrs)
    source = base.array
    array = op.run(source, **attrs)
    if op is p.RESHAPE and not source.flags.c_contiguous and not np.may_share_memory(array, source):
        lazy = LazyView(base, op, attrs)
        lazy._made = base.version, array
        return lazy
    return View(base, op, attrs, array)


class Tracer(TensorStorage):
    """A graph node's value, with no array until the graph has run. `device` is where it would be eagerly."""

    def __init__(self, graph: Graph, node: Node, device: str) -> None:
        self.graph, self.node, self.device = graph, node, device
        self.shape, self.dtype = node.shape, node.dtype

    @property
    def array(self) -> Array:  # type: ignore[override]
        raise TraceError(
            "This tensor was made while a step was traced, and has no value outside that step. "
            "Return it from the step, or copy it into a tensor that already exists, with `copy_`."
        )

    def fill(self, array: Array) -> None:
        """Become an ordinary storage."""
        del self.graph, self.node
        self.__class__ = TensorStorage  # type: ignore[assignment]
        TensorStorage.__init__(self, array)


class Overwritten(TensorStorage):
    """Stands for a saved value that has since been changed. Only a rule that reads it fails."""

    def __init__(self, saved: TensorStorage, operation: str) -> None:
        self.shape, self.dtype, self.device = saved.shape, saved.dtype, saved.device
        self.operation = operation

    @property
    def array(self) -> Array:  # type: ignore[override]
        raise self.error()

    def error(self) -> RuntimeError:
        return RuntimeError(
            f"The gradient of `{self.operation}` needs a tensor of shape {self.shape} that has since been "
            "changed in place. Write `x = x + y` for `x += y`, or change a `clone()`."
        )
