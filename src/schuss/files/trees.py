"""Nested values as JSON and named arrays, which is what a safetensors file can hold.

    {"epoch": 3, "state": {0: tensor}}

becomes the array "state/0" and

    {"dict": [["epoch", 3], ["state", {"dict": [[0, {"tensor": "state/0"}]]}]]}

Whatever JSON has no form for is an object whose one key names its kind. Reading builds only those kinds.
"""

import argparse
import collections
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np

from schuss import core, nn
from schuss.core import Tensor
from schuss.core.base import Device, Size
from schuss.ir.arrays import is_array, to_host
from schuss.ir.primitives import Array

Place = Callable[[Tensor], Tensor]  # moves a tensor to its device

_MAPPINGS: dict[str, Any] = {"counter": collections.Counter, "ordered": collections.OrderedDict, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"size": Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_RECORDS: dict[str, Any] = {"arguments": argparse.Namespace, "namespace": SimpleNamespace}
_TEXTS: dict[str, Callable[[str], Any]] = {
    "bytes": bytes.fromhex,
    "device": Device,
    "dtype": np.dtype,
    "path": Path,
}
_TENSORS: dict[str, Callable[[Array], Tensor]] = {
    "tensor": core.as_tensor,
    "leaf": lambda array: core.as_tensor(array).requires_grad_(),
    "parameter": nn.Parameter,
    "frozen parameter": lambda array: nn.Parameter(array, requires_grad=False),
}


def encode(tree: Any, array_kind: str = "array") -> tuple[Any, dict[str, Array]]:
    """The JSON value, and the arrays that it names. `array_kind` is what NumPy's arrays come back as."""
    encoder = _Encoder(array_kind)
    return encoder.encoded(tree, ""), encoder.arrays


def of_tensors(names: Iterable[str]) -> Any:
    """The JSON value of a dictionary that has a tensor under each name."""
    return {"dict": [[name, {"tensor": name}] for name in names]}


class _Encoder:
    def __init__(self, array_kind: str) -> None:
        self.array_kind = array_kind
        self.arrays: dict[str, Array] = {}

    def encoded(self, tree: Any, path: str) -> Any:
        def child(key: object, value: Any) -> Any:
            return self.encoded(value, f"{path}/{key}" if path else str(key))

        def kind_among(kinds: Mapping[str, type]) -> str | None:
            return next((kind for kind, made in kinds.items() if isinstance(tree, made)), None)

        match tree:
            case nn.Parameter():
                return {"parameter" if tree.requires_grad else "frozen parameter": self._stored(tree, path)}
            case Tensor():
                return {"leaf" if tree.requires_grad else "tensor": self._stored(tree, path)}
            case Device():
                return {"device": str(tree)}
            case np.bool_() | np.integer() | np.floating():
                return {"scalar": [tree.dtype.name, tree.item()]}
            case None | int() | float() | str():
                return tree
            case _ if is_array(tree):
                return {self.array_kind: self._stored(tree, path)}
            case list():
                return [child(*item) for item in enumerate(tree)]
            case Mapping():
                pairs = [[child(key, key), child(key, value)] for key, value in tree.items()]
                return {kind_among(_MAPPINGS) or "dict": pairs}
            case collections.deque():
                return {"deque": [self.encoded(list(tree), path), tree.maxlen]}
            case _ if kind := kind_among(_COLLECTIONS):
                return {kind: self.encoded(list(tree), path)}
            case _ if kind := kind_among(_RECORDS):
                return {kind: self.encoded(vars(tree), path)}
            case bytes():
                return {"bytes": tree.hex()}
            case np.dtype():
                return {"dtype": str(tree)}
            case PurePath():
                return {"path": str(tree)}
        raise _refusal(tree, path)

    def _stored(self, value: Tensor | Array, name: str) -> str:
        array = value.numpy(force=True) if isinstance(value, Tensor) else to_host(value)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"Cannot save {name!r}: it is an array of {array.dtype}. Save its `tolist()`.")
        while name in self.arrays or name == "__metadata__":  # as when two keys are 1 and "1"
            name += "'"
        self.arrays[name] = np.asarray(array, order="C")
        return name


def _refusal(value: object, path: str) -> TypeError:
    cure = "Save its numbers, text and tensors, in dictionaries and lists."
    if hasattr(value, "state_dict"):
        cure = "Save its `state_dict()`. To restore it, make the object and call its `load_state_dict`."
    return TypeError(
        f"Cannot save {f'{path!r}, which is ' if path else ''}a {value.__class__.__name__}: "
        f"the file holds no code. {cure}"
    )


def decode(tree: Any, arrays: Mapping[str, Array], place: Place = lambda tensor: tensor) -> Any:
    if isinstance(tree, list):
        return [decode(item, arrays, place) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "array":
        return arrays[content]
    if kind in _TENSORS:
        return place(_TENSORS[kind](arrays[content]))
    if kind in _TEXTS:
        return _TEXTS[kind](content)
    content = decode(content, arrays, place)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(content))
    if kind in _RECORDS:
        return _RECORDS[kind](**content)
    if kind == "scalar":
        return np.dtype(content[0]).type(content[1])
    return collections.deque(*content) if kind == "deque" else _COLLECTIONS[kind](content)
