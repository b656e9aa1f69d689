"""Tensors of PyTorch's that stand for schuss's own, and have no memory."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from schuss.compiler.loopir.view_indexing import dense_strides
from schuss.core import Tensor, dtypes, sparse_coo_tensor, tracing
from schuss.core.dispatch import ensure_tensor
from schuss.core.jit import pytree
from schuss.core.jit.pytree import Record
from schuss.ir.graph import ancestors
from schuss.ir.primitives import Array, DType
from schuss.ir.sizes import mapped as with_sizes
from schuss.ir.sizes import pin
from schuss.pytorch.sizes import their_size

_OURS: dict[Any, DType] = {getattr(torch, dtype.name): dtype for dtype in dtypes.SUPPORTED}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}


class Proxy(torch.Tensor):  # type: ignore[misc]
    """`interception` runs each operation on one as schuss's operation on its `value`."""

    value: Tensor
    is_uniform = False  # whether it is a fresh draw from [0, 1)

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, value: Tensor) -> "Proxy":
        shape, dtype = tuple(map(their_size, value.shape)), _THEIRS[value.dtype]
        proxy: Proxy = cls._make_wrapper_subclass(
            cls, shape, dense_strides(shape), 0, dtype=dtype, dispatch_sizes_strides_policy="strides"
        )
        proxy.value = value
        return proxy

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """One that a module has kept, as in `self.last_attention`, acts as its values afterwards."""
        args, kwargs = mapped(lambda x: to_torch(x.value) if type(x) is Proxy else x, (args, kwargs or {}))
        return op(*args, **kwargs)

    def become(self, other: "Proxy") -> "Proxy":
        """Take its value and its shape, as `unsqueeze_` needs."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self.data, self.value = other, other.value
        return self

    def numpy(self, *, force: bool = False) -> Any:
        return (
            torch.Tensor.numpy(self) if torch._C._len_torch_dispatch_stack() else self.value.numpy(force=True)
        )

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __deepcopy__(self, memo: object) -> Any:
        return to_torch(self.value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return to_torch(self.value).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"Proxy({self.value!r})"


def our_dtype(dtype: Any) -> DType:
    if dtype not in _OURS:
        raise TypeError(f'schuss has no {dtype}. Call `model.float()`; `fit` takes precision="bfloat16".')
    return _OURS[dtype]


def array_of(tensor: Any) -> Array:
    """The memory of a real tensor, or a copy of it from a GPU."""
    our_dtype(tensor.dtype)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        array: Array = tensor.numpy(force=True)
    return array


def is_dense(tensor: Any) -> bool:
    """Whether it is a real tensor with memory of the usual kind."""
    return type(tensor) is not Proxy and tensor.layout == torch.strided


def tensor_of(tensor: Any) -> Tensor:
    """On the memory of a real tensor, or a copy of a sparse one."""
    if is_dense(tensor):
        return ensure_tensor(array_of(tensor))
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), tracing.suspended():
        entries = tensor.to_sparse_coo().coalesce()
        return sparse_coo_tensor(array_of(entries.indices()), array_of(entries.values()), tuple(tensor.shape))


def to_torch(tensor: Tensor) -> Any:
    return torch.tensor(tensor.numpy(force=True))


def known_values(tensor: Tensor, literals: Mapping[Any, Any]) -> Array | None:
    """In a trace, only those that follow from constants, as a causal mask or a count of positions does."""
    if (trace := tracing.active()) is None:
        return tensor.numpy(force=True)
    node, graph = trace.read(tensor.storage), trace.graph
    values = {own: storage.array for storage, own in graph.states.items() if storage in literals}
    for each in ancestors(graph.nodes, [node]):
        if each not in values:
            if each.op.run is NotImplemented:
                return None
            attrs = {name: with_sizes(pin, value) for name, value in each.attrs.items()}
            values[each] = np.asarray(each.op.run(*map(values.__getitem__, each.args), **attrs))
    return values[node]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = pytree.flatten(tree)
    return pytree.unflatten(structure, map(function, leaves))


def proxied(tree: Any) -> Any:
    return mapped(lambda leaf: Proxy(leaf) if isinstance(leaf, Tensor) else their_size(leaf), tree)


def plain(output: Any) -> Any:
    """A result in containers that schuss knows. A record loses its other objects, such as caches."""
    if isinstance(output, Mapping) and type(output) is not dict:
        return Record((key, plain(value)) for key, value in output.items() if _is_data(value))
    if dataclasses.is_dataclass(output):
        return plain(Record(vars(output)))
    if isinstance(output, dict):
        return {key: plain(value) for key, value in output.items()}
    if isinstance(output, tuple | list):
        return getattr(output, "_make", list if isinstance(output, list) else tuple)(map(plain, output))
    return output


def _is_data(value: object) -> bool:
    kinds = torch.Tensor, Mapping, tuple, list, int, float, str, type(None)
    return isinstance(value, kinds) or dataclasses.is_dataclass(value)
