"""Named tensors in safetensors files, which hold numbers and text and never code."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.files.atomic import StrPath, atomic_write
from schuss.ir.primitives import Array

FORMAT_VERSION = 1
_KEY = "schuss"  # safetensors writes several keys in no fixed order, so everything goes under one

# Types that files hold and tensors do not, each with a type that holds all its values.
_WIDER = {
    "float16": "float32",
    "bfloat16": "float32",
    "int8": "int32",
    "int16": "int32",
    "uint16": "int32",
}


class FileFormatError(ValueError):
    """A file is truncated, damaged, of another kind, or from a newer version of schuss."""


def save(tensors: Mapping[str, Tensor | Array], path: StrPath, metadata: Any = None) -> None:
    """Write tensors or arrays by name, with any JSON value as `metadata`. A failure leaves the old file."""
    import safetensors.numpy

    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"save takes a mapping from names to tensors, not a {type(tensors).__name__}. "
            "For a model, pass model.state_dict()."
        )
    arrays = {name: _contiguous(name, value) for name, value in tensors.items()}
    header = json.dumps({"version": FORMAT_VERSION, "metadata": metadata})
    with atomic_write(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, {_KEY: header}))


def load(path: StrPath) -> dict[str, Tensor]:
    """The tensors in any safetensors file. Half-precision numbers become float32."""
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)

    with _opened(path) as (file, _):
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (not a mapping)
    return {
        name: core.from_numpy(array.astype(_WIDER.get(array.dtype.name, array.dtype), copy=False))
        for name, array in arrays.items()
    }


def load_metadata(path: StrPath) -> Any:
    """The `metadata` that `save` was given. It is None for a file that another library wrote."""
    with _opened(path) as (_, metadata):
        return metadata


def _contiguous(name: str, value: Tensor | Array) -> Array:
    if not isinstance(name, str) or name == "__metadata__":
        raise ValueError(f"Cannot save under the name {name!r}: names are strings other than '__metadata__'.")
    array = np.asarray(value.detach().numpy() if isinstance(value, Tensor) else value, order="C")
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"Cannot save {name!r}: it is a {type(value).__name__} that does not hold plain numbers. "
            "Pass other values as metadata."
        )
    return array


@contextmanager
def _opened(path: StrPath) -> Iterator[tuple[Any, Any]]:
    """The open file and its metadata."""
    import safetensors

    with Path(path).open("rb") as raw:
        start = raw.read(9)
    try:
        with safetensors.safe_open(path, "np") as file:
            yield file, _unwrapped(path, (file.metadata() or {}).get(_KEY))
    except safetensors.SafetensorError as error:
        raise FileFormatError(f"{path} {_diagnosis(start, error)}") from None


def _unwrapped(path: StrPath, text: str | None) -> Any:
    if text is None:
        return None
    try:
        header = json.loads(text)
        if header["version"] <= FORMAT_VERSION:
            return header["metadata"]
    except (ValueError, TypeError, KeyError):
        raise FileFormatError(f"{path} is damaged: its metadata cannot be read.") from None
    raise FileFormatError(
        f"{path} has format version {header['version']}, from a newer schuss; this one reads up to "
        f"version {FORMAT_VERSION}. Upgrade schuss."
    )


def _diagnosis(start: bytes, error: Exception) -> str:
    """A safetensors file starts with the length of its header in eight bytes, and then a brace."""
    if not start:
        return "is empty. It may have been truncated while it was written or copied."
    if start[4:] == b"\0\0\0\0{" or start[4:] == bytes(len(start[4:])) != b"":
        return f"is truncated or damaged ({error}). Copy or save it again."
    if start.startswith((b"PK", b"\x80")):
        return (
            "is not a safetensors file. It looks like a zip archive or a pickle, as torch.save writes: "
            "save it with safetensors.torch.save_file instead."
        )
    return "is not a safetensors file."
