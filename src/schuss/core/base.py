"""A tensor's state, and the tape node of the operation that made it. `tensors.py` adds the methods."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from schuss.core.memory.buffers import Overwritten, TensorStorage, View
from schuss.core.modes import modes
from schuss.ir.primitives import Array, DType, Primitive, Shape

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

Number: TypeAlias = "bool | int | float"
Operand: TypeAlias = "Tensor | Number | Array"
GradEdge: TypeAlias = "TapeNode | Tensor"  # where a gradient goes: on through a node, or into a leaf

# The `.grad` of a parameter whose gradient a compiled step used without storing it.
DISCARDED = object()

_new = object.__new__
_serials = itertools.count()


class Device(str):
    """A device's name, such as "cpu" or "cuda:0". Naming one does not need it to be there."""

    def __new__(cls, type: str | int = "cpu", index: int | None = None) -> Device:
        name = f"cuda:{type}" if isinstance(type, int) else str(type or "cpu")
        if name.partition(":")[0] not in ("cpu", "cuda", "mps", "xpu", "meta"):
            raise ValueError(f"The devices are 'cpu' and 'cuda', not {type!r}.")
        return super().__new__(cls, name if index is None else f"{name}:{index}")

    @property
    def type(self) -> str:
        return self.partition(":")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return int(number) if (number := self.partition(":")[2]) else None


DEVICES = {name: Device(name) for name in ("cpu", "cuda")}


class Size(tuple[int, ...]):
    """A shape. `Tensor(size)` has that shape, where a plain tuple would be its data.

    Parts and sums of shapes are shapes. `storage.shape` is a plain tuple, and quicker to take apart.
    """

    __slots__ = ()

    @classmethod
    def _make(cls, lengths: Iterable[int]) -> Size:
        """As in a named tuple, so that compiled functions take and return it like one."""
        return cls(lengths)

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, key: Any) -> Any:
        part = tuple.__getitem__(self, key)
        return Size(part) if type(key) is slice else part

    def __add__(self, other: tuple[Any, ...]) -> Any:
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: tuple[Any, ...]) -> Any:
        return Size((*other, *self)) if isinstance(other, tuple) else NotImplemented


class TensorBase:
    public: ClassVar[type[Tensor]]  # set by `tensors.py`, which imports the operations that need it

    storage: TensorStorage
    is_sparse = False  # see ops/sparse.py
    _trainable: bool = False  # whether this is a leaf that requires a gradient
    _grad_fn: TapeNode | None = None
    _grad: Any = None
    _viewed: Tensor | None = None  # the tensor that this one is a view of, for autograd
    _viewed_version: int = 0
    _hooks: tuple[Any, ...] = ()  # see autograd/hooks.py

    @property
    def shape(self) -> Shape:
        return Size(self.storage.shape)

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def device(self) -> Device:
        return DEVICES[self.storage.device]

    @property
    def ndim(self) -> int:
        return len(self.storage.shape)

    def _extras(self) -> dict[str, Any]:
        """The attributes that the user has put on this tensor."""
        return {name: value for name, value in vars(self).items() if name not in TensorBase.__annotations__}


def wrap(storage: TensorStorage, node: TapeNode | None = None) -> Tensor:
    tensor = _new(TensorBase.public)
    tensor.storage = storage
    if node is not None:
        tensor._grad_fn = node
    return tensor


def raw_array(x: Tensor) -> Array:
    """The array behind `x`, on its device. Writes to it are not counted, and keeping it pins its layout."""
    return x.storage.array


def grad_edge(x: Tensor) -> GradEdge | None:
    """Where the gradient of `x` goes, if it requires one."""
    if x._trainable:
        return x
    node = x._grad_fn
    if x._viewed is not None and (x._viewed_version != x.storage.version or (node and node.error)):
        # A view has no history but that of the viewed tensor, which a write may have changed.
        view, parent = x.storage, grad_edge(x._viewed)
        assert isinstance(view, View)
        x._grad_fn = None if parent is None else TapeNode(view.op, view.attrs, [view.base], [parent], view)
        x._viewed_version = view.version
    return x._grad_fn


class CustomOp:
    """A function with a gradient rule of its own."""

    def __init__(self, name: str, rule: Callable[..., Any]) -> None:
        self.name, self.rule = name, rule


class TapeNode:
    """One operation on the autograd tape: `op` made `output` from `inputs` and `attrs`."""

    __slots__ = (
        "_hooks",
        "attrs",
        "error",
        "op",
        "origin",
        "parents",
        "retained",
        "saved",
        "serial",
        "versions",
    )

    def __init__(
        self,
        op: Primitive | CustomOp,
        attrs: dict[str, Any],
        operands: Sequence[Any],
        parents: Sequence[GradEdge | None],
        result: TensorStorage,
    ) -> None:
        """`operands` are storages, but for a custom operation's arguments that are not tensors."""
        self.op, self.attrs, self.parents = op, attrs, parents
        self.serial = next(_serials)  # later than every parent's
        self.saved = [result, *operands]
        self.versions = [(c.root or c).writes if isinstance(c, TensorStorage) else None for c in self.saved]
        self.retained: weakref.ref[Tensor] | None = None
        self.error: str | None = None
        self._hooks: tuple[Any, ...] = ()
        if modes.trace is not None:
            modes.trace.tape.append(self)
            self.origin = modes.trace.graph.origin

    @property
    def output(self) -> Tensor:
        output: Tensor = self.values()[0]
        return output

    @property
    def inputs(self) -> list[Any]:
        return self.values()[1:]

    def values(self) -> list[Any]:
        """The output and then the inputs, each with the history that it had at the time."""
        if self.error:
            raise RuntimeError(self.error)
        values = []
        for storage, version, source in zip(self.saved, self.versions, (self, *self.parents), strict=True):
            if version is None:
                values.append(storage)
            elif (storage.root or storage).writes != version:
                values.append(wrap(Overwritten(storage, self.op.name)))
            elif source is None or isinstance(source, TapeNode):
                values.append(wrap(storage, source))
            else:
                values.append(source if source.storage is storage else wrap(storage))
        return values

    def release(self, reason: str) -> None:
        """Free the saved values. A backward pass that comes here later fails with `reason`."""
        self.error, self.saved, self.parents, self.attrs = reason, [], (), {}

    def __repr__(self) -> str:
        return f"<{self.op.name}>"


class ErrorNode(TapeNode):
    """The `grad_fn` of a tensor whose tape was not kept. A backward pass that reaches it fails."""

    op, parents, retained = CustomOp("compiled", NotImplemented), (), None

    def __init__(self, reason: str) -> None:
        self.serial, self.error, self._hooks = next(_serials), reason, ()
