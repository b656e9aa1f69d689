"""The `Tensor` class. Its operations are functions of the modules beside it."""

from __future__ import annotations

import copy
import math
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from schuss.core import (
    arithmetic,
    autograd,
    creation,
    dispatch,
    dtypes,
    indexing,
    products,
    shapes,
)
from schuss.core.autograd import hooks, joint
from schuss.core.base import DISCARDED, Operand, Size, TapeNode, TensorBase, grad_edge, wrap
from schuss.core.jit.versioned import clock
from schuss.core.memory import devices, inplace
from schuss.core.memory.buffers import TensorStorage, View, view_of
from schuss.core.memory.fast_paths import indexing_rows, shortcut, writing_rows
from schuss.core.memory.inplace import in_place
from schuss.core.modes import modes
from schuss.core.ops.methods import Methods
from schuss.core.tracing import is_traced, refusal
from schuss.ir import primitives as p
from schuss.ir.arrays import to_host
from schuss.ir.primitives import Array

__all__ = ["Tensor", "is_floating_point", "is_tensor"]

_COMPARABLE: Any = (TensorBase, np.ndarray, *dispatch.NUMBERS)


def _reflected(function: Callable[[Operand, Operand], Tensor]) -> Callable[[Tensor, Operand], Tensor]:
    return lambda x, y: function(y, x)


def _comparison(function: Callable[[Operand, Operand], Tensor]) -> Callable[[Tensor, object], Tensor]:
    """`x == None` is False rather than an error."""

    def method(x: Tensor, y: Any) -> Any:
        return function(x, y) if isinstance(y, _COMPARABLE) else NotImplemented

    return method


def _check_gradient(gradient: object, owner: TensorStorage) -> None:
    if not isinstance(gradient, Tensor):
        raise TypeError(f"A gradient is a tensor or None, not {type(gradient).__name__}.")
    if gradient.storage.shape != owner.shape or gradient.storage.dtype != owner.dtype:
        raise ValueError(
            f"A gradient of shape {gradient.shape} and type {gradient.dtype} does not fit a tensor of "
            f"shape {owner.shape} and type {owner.dtype}."
        )


def _is_length(data: object) -> bool:
    if isinstance(data, np.ndarray | np.generic):
        return not data.shape and data.dtype.kind in "iu"
    return isinstance(data, int)


def _duplicate(storage: TensorStorage, memo: dict[int, Any]) -> TensorStorage:
    """A deep copy, which shares elements with the other copies in `memo` as the originals do."""
    if id(storage) in memo:
        memo[id(storage)].shared = True
    elif isinstance(storage, View):
        memo[id(storage)] = view_of(_duplicate(storage.base, memo), storage.op, storage.attrs)
    else:
        memo[id(storage)] = TensorStorage(storage.array.copy())
    twin: TensorStorage = memo[id(storage)]
    return twin


class Tensor(Methods):
    """An array of numbers that can remember how it was computed. The interface is PyTorch's.

    `Tensor(data)` shares the storage of a tensor, and makes float32 of an array or a list.
    `Tensor(2, 3)` and `Tensor(x.shape)` are zeros of that shape. With `requires_grad`, it is a leaf.
    """

    __array_priority__ = 1000  # so that `array * tensor` is a tensor

    def __init__(self, data: Any = (), *sizes: int, requires_grad: bool | None = None) -> None:
        if sizes or isinstance(data, Size) or _is_length(data):
            data = creation.zeros(data, *sizes)
        elif not isinstance(data, Tensor):
            data = creation.as_tensor(data, dtypes.float32)
        if requires_grad is None and data.requires_grad:
            vars(self).update(vars(dispatch.apply(p.RESHAPE, data, shape=data.shape)))
        else:
            self.storage = data.detach().storage
            self.requires_grad = bool(requires_grad)

    # Autograd

    @property
    def requires_grad(self) -> bool:
        return grad_edge(self) is not None

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        if required == self.requires_grad:
            return
        if not self.is_leaf:
            raise RuntimeError(
                "Only a leaf can stop requiring a gradient. Use `detach()` on a computed tensor."
            )
        if not self.is_floating_point():
            raise TypeError(f"Only a tensor of floats can require a gradient, not one of {self.dtype}.")
        self._trainable = bool(required)
        clock.ticks += 1

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def grad_fn(self) -> TapeNode | None:
        """The tape node of the operation that made this tensor, if it requires a gradient."""
        source = grad_edge(self)
        return source if isinstance(source, TapeNode) else None

    @property
    def is_leaf(self) -> bool:
        return self.grad_fn is None

    @property
    def grad(self) -> Tensor | None:
        if modes.trace is not None:
            return modes.trace.grad_of(self)
        if self._grad is DISCARDED:
            raise RuntimeError(
                "A compiled step reset this gradient, used it for its update and never stored it. To look "
                "at it, return `.grad` from the step. To start a new one, call `zero_grad()` first."
            )
        gradient: Tensor | None = self._grad
        return gradient

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            _check_gradient(gradient, self.storage)
            gradient = dispatch.move(gradient, self.storage.device)
        if modes.trace is None:
            self._grad = gradient
        else:
            modes.trace.grads[self] = gradient

    def retain_grad(self) -> None:
        """Have `backward` fill `.grad` of this tensor although it is not a leaf."""
        if not self.requires_grad:
            raise RuntimeError("This tensor does not require a gradient, so there is none to retain.")
        if self.grad_fn is not None:
            joint.require_whole_gradient(self.grad_fn)
            self.grad_fn.retained = weakref.ref(self)

    backward = autograd.backward
    detach = dispatch.detach
    register_hook = hooks.register_hook
    register_post_accumulate_grad_hook = hooks.register_post_accumulate_grad_hook

    # Storage and type

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        storage = dispatch.ensure_tensor(value).detach().storage
        if self._trainable and storage.dtype.kind != "f":
            raise TypeError(f"A tensor that requires a gradient cannot hold {storage.dtype}.")
        if storage is not self.storage:
            inplace.replace_storage(self, storage)
            clock.ticks += 1

    def convert_(self, *args: Any, **kwargs: Any) -> Self:
        """`to`, in place, for a leaf and its gradient."""
        if (converted := wrap(self.storage).to(*args, **kwargs)).storage is not self.storage:
            self.data = converted
        if isinstance(self._grad, Tensor):
            self._grad = self._grad.to(self)
        return self

    def to(self, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        """This tensor on a device, in a type, or both, or with those of another tensor."""
        if flags := [each for each in args if type(each) is bool]:  # `non_blocking` and `copy`, by position
            args, copy = args[: -len(flags)], copy or flags[1:] == [True]
        device, dtype = devices.destination(*args, **kwargs)
        result = dispatch.move(
            dispatch.cast(self, creation.dtype_or(dtype, self.dtype)), device or self.device
        )
        return dispatch.clone(self) if copy and result is self else result

    type_as = to

    def type(self, dtype: DTypeLike | None = None, non_blocking: bool = False) -> Any:
        """PyTorch's name for this kind of tensor, such as "torch.FloatTensor". Given one, converts to it."""
        if dtype is None:
            return dtypes.type_name(self.device, self.dtype)
        return self.to(*dtypes.NAMED_TYPES.get(str(dtype), (dtype,)))

    def cpu(self) -> Tensor:
        return self.to("cpu")

    def cuda(self, device: int | str | None = None, non_blocking: bool = False) -> Tensor:
        return self.to("cuda" if device is None else device)

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.device == "cuda"

    def is_floating_point(self) -> bool:
        return self.dtype.kind == "f"

    def element_size(self) -> int:
        return self.dtype.itemsize

    def data_ptr(self) -> int:
        """The address of the first element. A compiled step may move a parameter."""
        array: Any = self.storage.array
        return int(array.data.ptr if self.is_cuda else array.ctypes.data)

    itemsize = property(element_size)

    @property
    def nbytes(self) -> int:
        return self.numel() * self.dtype.itemsize

    # Values, which traced code cannot see

    def _values(self, action: str, advice: str = "Return the tensor, and read it after the call.") -> Array:
        if modes.trace is not None:
            raise refusal(action, advice)
        return to_host(self.storage.array)

    def _single(self, action: str, *advice: str) -> Any:
        if self.numel() != 1:
            raise ValueError(f"{action} needs one element, but the shape is {self.shape}.")
        return self._values(action, *advice).item()

    def numpy(self, *, force: bool = False) -> Array:
        """The elements, in memory that is shared with this tensor. With `force`, a GPU's are copied."""
        if self.is_cuda and not force and modes.trace is None:
            raise TypeError("NumPy cannot share the memory of a tensor on the GPU. Call `.cpu()` first.")
        return self.detach()._values("Turning a tensor into a NumPy array").view()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def tolist(self) -> Any:
        return self._values("`tolist()`").tolist()

    def item(self) -> Any:
        return self._single("`item()`")

    def __bool__(self) -> bool:
        advice = "Choose with `where(condition, a, b)`, or branch outside the compiled function."
        return bool(self._single("Branching on a tensor's value", advice))

    def __float__(self) -> float:
        return float(self._single("Turning a tensor into a float"))

    def __int__(self) -> int:
        return int(self._single("Turning a tensor into an integer"))

    def __index__(self) -> int:
        advice = "For a slice that moves, index with `start + arange(length)`."
        return operator.index(self._single("Using a tensor as a Python index", advice))

    def __format__(self, spec: str) -> str:
        if spec or (not self.shape and modes.trace is None):
            return format(self._single("Formatting a tensor's value"), spec)
        return repr(self)

    def __repr__(self) -> str:
        if modes.trace is not None or is_traced(self.storage):
            return f"tensor(<traced>, shape={self.shape}, dtype={self.dtype})"
        parts = [np.array2string(self._values("Printing"), precision=4, separator=", ", prefix="tensor(")]
        if self.is_cuda:
            parts.append("device='cuda'")
        if self.dtype not in (dtypes.float32, dtypes.int64, dtypes.boolean):
            parts.append(f"dtype={self.dtype}")
        if self.requires_grad:
            parts.append("requires_grad=True" if self.is_leaf else f"grad_fn={self.grad_fn}")
        return f"tensor({', '.join(parts)})"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has the values, but neither history nor gradient. It opens on the CPU."""
        values = self._values("Pickling a tensor")
        return {**self._extras(), "storage": values, "_trainable": self.requires_grad}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, storage=creation.tensor(state["storage"]).storage)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A leaf on the same device. As in PyTorch, only a parameter leaves its gradient and views behind."""
        if modes.trace is not None:
            raise refusal("Deep-copying a tensor", "Use `clone()`.")
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self._extras(), memo), _trainable=self.requires_grad)
        if type(self) is Tensor:
            twin.storage = _duplicate(self.storage, memo)
            twin._grad = copy.deepcopy(self._grad, memo) if isinstance(self._grad, Tensor) else None
        else:
            twin.storage = TensorStorage(self.storage.array.copy())
        return twin

    # Shape

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.storage.shape[shapes.axis_of(self, dim)]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return math.prod(self.storage.shape)

    ndimension, nelement = dim, numel

    def __len__(self) -> int:
        if not self.storage.shape:
            raise TypeError("A tensor without dimensions has no length, and cannot be iterated over.")
        return self.storage.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __reversed__(self) -> Tensor:
        return self.flip(0)

    def __contains__(self, value: Operand) -> bool:
        return bool((self == value).any())

    @property
    def T(self) -> Tensor:
        return self.t()

    @property
    def mT(self) -> Tensor:
        return self.transpose(-2, -1)

    def view_as(self, other: Tensor) -> Tensor:
        return self.view(other.shape)

    def reshape_as(self, other: Tensor) -> Tensor:
        return self.reshape(other.shape)

    def expand_as(self, other: Tensor) -> Tensor:
        return self.expand(other.shape)

    is_contiguous = shapes.is_contiguous

    # Operators

    __getitem__ = indexing_rows(indexing.getitem)
    __setitem__ = writing_rows(indexing.setitem)
    __abs__ = arithmetic.abs
    __neg__ = arithmetic.neg
    __pos__ = dispatch.clone
    __invert__ = arithmetic.bitwise_not
    __rshift__ = arithmetic.bitwise_right_shift
    __lshift__ = arithmetic.bitwise_left_shift
    __lt__ = arithmetic.lt
    __le__ = arithmetic.le
    __gt__ = arithmetic.gt
    __ge__ = arithmetic.ge
    __eq__ = _comparison(arithmetic.eq)  # type: ignore[assignment]
    __ne__ = _comparison(arithmetic.ne)  # type: ignore[assignment]
    __hash__ = object.__hash__
    __add__ = shortcut(p.ADD, arithmetic.add)
    __sub__ = shortcut(p.SUB, arithmetic.sub)
    __mul__ = shortcut(p.MUL, arithmetic.mul)
    __truediv__ = shortcut(p.DIV, arithmetic.div)
    __floordiv__ = arithmetic.floor_divide
    __mod__ = arithmetic.remainder
    __pow__ = arithmetic.pow
    __matmul__ = products.matmul
    __and__ = arithmetic.bitwise_and
    __or__ = arithmetic.bitwise_or
    __xor__ = arithmetic.bitwise_xor
    __radd__ = _reflected(arithmetic.add)
    __rsub__ = _reflected(arithmetic.sub)
    __rmul__ = _reflected(arithmetic.mul)
    __rtruediv__ = _reflected(arithmetic.div)
    __rfloordiv__ = _reflected(arithmetic.floor_divide)
    __rmod__ = _reflected(arithmetic.remainder)
    __rpow__ = _reflected(arithmetic.pow)
    __rmatmul__ = _reflected(products.matmul)
    __rand__ = _reflected(arithmetic.bitwise_and)
    __ror__ = _reflected(arithmetic.bitwise_or)
    __rxor__ = _reflected(arithmetic.bitwise_xor)
    __rlshift__ = _reflected(arithmetic.bitwise_left_shift)
    __rrshift__ = _reflected(arithmetic.bitwise_right_shift)
    __iadd__ = shortcut(p.ADD, in_place(arithmetic.add), in_place=True)
    __isub__ = shortcut(p.SUB, in_place(arithmetic.sub), in_place=True)
    __imul__ = shortcut(p.MUL, in_place(arithmetic.mul), in_place=True)
    __itruediv__ = shortcut(p.DIV, in_place(arithmetic.div), in_place=True)
    __ilshift__ = in_place(arithmetic.bitwise_left_shift)
    __irshift__ = in_place(arithmetic.bitwise_right_shift)
    __ifloordiv__ = in_place(arithmetic.floor_divide)
    __imod__ = in_place(arithmetic.remainder)
    __ipow__ = in_place(arithmetic.pow)
    __iand__ = in_place(arithmetic.bitwise_and)
    __ior__ = in_place(arithmetic.bitwise_or)
    __ixor__ = in_place(arithmetic.bitwise_xor)


TensorBase.public = Tensor


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def is_floating_point(x: Tensor) -> bool:
    return x.is_floating_point()
