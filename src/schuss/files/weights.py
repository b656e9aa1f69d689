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
from schuss.ir.arrays import to_host
from schuss.ir.primitives import Array

FORMAT_VERSION = 1
_KEY = "schuss"  # safetensors writes several keys in no fixed order, so everything goes under one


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
    with _opened(path) as (file, _):
        return {name: _tensor(path, file, name) for name in file.keys()}  # noqa: SIM118  (not a mapping)


def load_metadata(path: StrPath) -> Any:
    """The `metadata` that `save` was given. It is None for a file that another library wrote."""
    with _opened(path) as (_, metadata):
        return metadata


def _contiguous(name: str, value: Tensor | Array) -> Array:
    if not isinstance(name, str) or name == "__metadata__":
        raise ValueError(f"Cannot save under the name {name!r}: names are strings other than '__metadata__'.")
    array = np.asarray(value.numpy(force=True) if isinstance(value, Tensor) else to_host(value), order="C")
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"Cannot save {name!r}: it is a {type(value).__name__} that does not hold plain numbers. "
            "Pass other values as metadata."
        )
    return array


def _tensor(path: StrPath, file: Any, name: str) -> Tensor:
    from ml_dtypes import bfloat16  # importing it also teaches safetensors the type

    kind = file.get_slice(name).get_dtype()
    if not kind.startswith(("BOOL", "I", "U", "BF16", "F16", "F32", "F64")):
        raise FileFormatError(f"{path} holds {name!r} in the type {kind}, which schuss cannot read.")
    array = file.get_tensor(name)
    return core.as_tensor(array.astype(np.float32) if array.dtype == bfloat16 else array)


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
    except (ValueError, TypeError, KeyError, RecursionError):
        raise FileFormatError(f"{path} is damaged: its metadata cannot be read.") from None
    raise FileFormatError(
        f"{path} has format version {header['version']}, from a newer schuss; this one reads up to "
        f"version {FORMAT_VERSION}. Upgrade schuss."
    )


def _diagnosis(start: bytes, error: Exception) -> str:
    """A safetensors file starts with the length of its header in eight bytes, and then a brace."""
    if len(start) < 9:
        return "is too short for a safetensors file. It may have been truncated."
    if start.endswith(b"\0\0\0\0{"):
        return f"is truncated or damaged ({error}). Copy or save it again."
    if start.startswith((b"PK", b"\x80")):
        return (
            "is not a safetensors file. It looks like a zip archive or a pickle, as torch.save writes: "
            "save it with safetensors.torch.save_file instead."
        )
    return "is not a safetensors file."
