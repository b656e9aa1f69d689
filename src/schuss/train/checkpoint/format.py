"""Nested plain values and arrays as one safetensors file: the arrays by their paths, the rest as JSON."""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from schuss import core
from schuss.core import Tensor, dtypes
from schuss.ir.arrays import is_array, to_host
from schuss.ir.primitives import Array
from schuss.train.data.examples import chunks, readable

FORMAT, FORMAT_VERSION = "checkpoint", 2


def write(path: Path, tree: Any) -> None:
    from schuss import files  # here, so that a run without a checkpoint starts sooner

    arrays: dict[str, Array] = {}
    encoded = _encoded(tree, "", arrays)
    header = {"format": FORMAT, "version": FORMAT_VERSION, "checksum": _file_checksum(encoded, arrays)}
    files.save(arrays, path, {**header, "tree": encoded})


def read(path: Path) -> Any:
    from schuss.files import FileFormatError, load, load_metadata

    header = load_metadata(path)
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise FileFormatError(f"{path} holds tensors, but is not a checkpoint. Choose another path.")
    if header.get("version") not in range(1, FORMAT_VERSION + 1):
        raise FileFormatError(
            f"{path} is a checkpoint of version {header.get('version')}, from a newer schuss; this one reads "
            f"up to version {FORMAT_VERSION}. Upgrade schuss."
        )
    arrays = {name: tensor.numpy() for name, tensor in load(path).items()}
    if header.get("checksum") != _file_checksum(header.get("tree"), arrays):
        raise FileFormatError(f"{path} is damaged: it does not match its checksum. Delete it to start again.")
    return _decoded(header["tree"], arrays)


def checksum(arrays: Iterable[Array], start: int = 0) -> int:
    """The same wherever the arrays lie, and however they are laid out."""
    for array in arrays:
        start = zlib.crc32(f"{dtypes.holding(array.dtype).str}{array.shape}".encode(), start)
        for _, chunk in chunks(np.atleast_1d(array)):
            start = zlib.crc32(readable(chunk).data, start)
    return start


def _file_checksum(encoded: Any, arrays: Mapping[str, Array]) -> int:
    return checksum((arrays[name] for name in sorted(arrays)), zlib.crc32(json.dumps(encoded).encode()))


def _encoded(tree: Any, path: str, arrays: dict[str, Array]) -> Any:
    """Whatever JSON has no form for becomes an object whose one key names its kind."""

    def child(key: object, value: Any) -> Any:
        return _encoded(value, f"{path}/{key}" if path else str(key), arrays)

    match tree:
        case _ if isinstance(tree, Tensor) or is_array(tree):
            arrays[path] = np.asarray(
                tree.numpy(force=True) if isinstance(tree, Tensor) else to_host(tree), order="C"
            )
            return {"tensor" if isinstance(tree, Tensor) else "array": path}
        case dict():
            return {"dict": [[key, child(key, value)] for key, value in tree.items()]}
        case list() | tuple():
            items = [child(*item) for item in enumerate(tree)]
            return items if isinstance(tree, list) else {"tuple": items}
        case np.generic():
            return tree.item()
        case None | int() | float() | str():
            return tree
    raise TypeError(f"A checkpoint holds numbers, text and tensors, but {path} is a {type(tree).__name__}.")


def _decoded(tree: Any, arrays: Mapping[str, Array]) -> Any:
    match tree:
        case {"array": path}:
            return arrays[path]
        case {"tensor": path}:
            return core.as_tensor(arrays[path])
        case {"dict": items}:
            return {key: _decoded(value, arrays) for key, value in items}
        case {"tuple": items}:
            return tuple(_decoded(items, arrays))
        case list():
            return [_decoded(item, arrays) for item in tree]
    return tree
