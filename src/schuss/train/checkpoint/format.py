"""Nested plain values and arrays as one safetensors file: the arrays by their paths, the rest as JSON."""

import json
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from schuss.core import dtypes
from schuss.ir.primitives import Array
from schuss.train.data.examples import chunks, readable

FORMAT, FORMAT_VERSION = "checkpoint", 2


def write(path: Path, tree: Any) -> None:
    from schuss.files import save, trees  # here, so that a run without a checkpoint starts sooner

    encoded, arrays = trees.encode(tree)
    header = {"format": FORMAT, "version": FORMAT_VERSION, "checksum": _file_checksum(encoded, arrays)}
    save(arrays, path, {**header, "tree": encoded})


def read(path: Path) -> Any:
    from schuss.files import FileFormatError, load, load_metadata, trees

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
    return trees.decode(header["tree"], arrays)


def checksum(arrays: Iterable[Array], start: int = 0) -> int:
    """The same wherever the arrays lie, and however they are laid out."""
    for array in arrays:
        start = zlib.crc32(f"{dtypes.holding(array.dtype).str}{array.shape}".encode(), start)
        for _, chunk in chunks(np.atleast_1d(array)):
            start = zlib.crc32(readable(chunk).data, start)
    return start


def _file_checksum(encoded: Any, arrays: Mapping[str, Array]) -> int:
    return checksum((arrays[name] for name in sorted(arrays)), zlib.crc32(json.dumps(encoded).encode()))
