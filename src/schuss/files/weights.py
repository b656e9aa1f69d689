"""Tensors and plain values in safetensors files, which hold numbers and text and never code."""

import json
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.files import trees
from schuss.files.atomic import StrPath, atomic_write
from schuss.ir.arrays import is_array
from schuss.ir.primitives import Array

File = StrPath | IO[bytes]
Location = str | Mapping[str, str] | Callable[[Tensor, str], Tensor | None] | None

FORMAT_VERSION = 2  # tensors by name are all that version 1 has, and they are still written as that
_KEY = "schuss"  # safetensors writes several keys in no fixed order, so everything goes under one
_PICKLES = (b"PK", b"\x80")  # how the files of `torch.save` start


class FileFormatError(ValueError):
    """A file is truncated, damaged, of another kind, or from a newer version of schuss."""


class _Source(NamedTuple):
    path: Path
    name: str  # for messages
    start: bytes

    @property
    def is_safetensors(self) -> bool:
        """Such a file starts with the length of its header in eight bytes, and then a brace."""
        return self.start.endswith(b"\0\0\0\0{")


def save(obj: Any, f: File, metadata: Any = None) -> None:
    """Write tensors, arrays, numbers and text, nested in any way, with any JSON value as `metadata`.

    `f` is a path, where a failure leaves the old file, or an open binary file.
    """
    import safetensors.numpy

    by_name = isinstance(obj, Mapping) and all(map(_is_named_array, obj, obj.values()))
    tree, arrays = trees.encode(obj, array_kind="tensor" if by_name else "array")
    header = json.dumps({"version": 1 if by_name else FORMAT_VERSION, "metadata": metadata, "tree": tree})
    contents = safetensors.numpy.save(arrays, {_KEY: header})
    if isinstance(f, str | os.PathLike):
        with atomic_write(f) as temporary:
            temporary.write_bytes(contents)
    else:
        f.write(contents)
        f.flush()


def load(
    f: File, map_location: Location = None, *, weights_only: bool | None = True, mmap: bool | None = None
) -> Any:
    """What `save` or `torch.save` wrote, or the tensors in any safetensors file.

    In a dictionary of nothing but arrays and tensors, all come back as tensors.
    Tensors are on the CPU unless `map_location` names a device, and half-precision ones become float32.
    No code in the file is run, whatever `weights_only` says.
    """
    place = _placing(map_location)
    with _local(f) as source:
        if source.start.startswith(_PICKLES) and not source.is_safetensors:
            return _from_pytorch(source, place)
        with _opened(source) as (file, header):
            arrays = {name: _array(source, file, name) for name in file.keys()}  # noqa: SIM118  (not a mapping)
    try:
        return trees.decode(header.get("tree", trees.of_tensors(arrays)), arrays, place)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise FileFormatError(f"{source.name} is damaged: its contents do not match its header.") from error


def load_metadata(path: File) -> Any:
    """The `metadata` that `save` was given. It is None for a file that another library wrote."""
    with _local(path) as source, _opened(source) as (_, header):
        return header["metadata"]


def _is_named_array(name: object, value: object) -> bool:
    return isinstance(name, str) and name != "__metadata__" and (isinstance(value, Tensor) or is_array(value))


def _placing(location: Location) -> trees.Place:
    if callable(location):
        return lambda tensor: tensor if (moved := location(tensor, "cpu")) is None else moved
    device = core.device(location.get("cpu") if isinstance(location, Mapping) else location)
    return lambda tensor: tensor.convert_(device=device)


@contextmanager
def _local(file: File) -> Iterator[_Source]:
    """safetensors maps a file into memory, so it needs one that has a path."""
    if isinstance(file, str | os.PathLike):
        with Path(file).open("rb") as raw:
            start = raw.read(9)
        yield _Source(Path(file), str(file), start)
        return
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "copy").open("wb") as copy:
            shutil.copyfileobj(file, copy)
        with _local(copy.name) as source:
            yield source._replace(name=str(getattr(file, "name", "The file")))


def _array(source: _Source, file: Any, name: str) -> Array:
    from ml_dtypes import bfloat16  # importing it also teaches safetensors the type

    kind = file.get_slice(name).get_dtype()
    if not kind.startswith(("BOOL", "I", "U", "BF16", "F16", "F32", "F64")):
        raise FileFormatError(f"{source.name} holds {name!r} in the type {kind}, which schuss cannot read.")
    array: Array = file.get_tensor(name)
    return array.astype(np.float32) if array.dtype == bfloat16 else array


@contextmanager
def _opened(source: _Source) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The open file, and schuss's part of its header."""
    import safetensors

    try:
        with safetensors.safe_open(source.path, "np") as file:
            yield file, _header(source.name, (file.metadata() or {}).get(_KEY))
    except safetensors.SafetensorError as error:
        raise FileFormatError(f"{source.name} {_diagnosis(source, error)}") from None


def _header(name: str, text: str | None) -> dict[str, Any]:
    if text is None:
        return {"metadata": None}
    try:
        header = json.loads(text)
        if header["version"] <= FORMAT_VERSION:
            return {**header, "metadata": header["metadata"]}
    except (ValueError, TypeError, KeyError, RecursionError):
        raise FileFormatError(f"{name} is damaged: its metadata cannot be read.") from None
    raise FileFormatError(
        f"{name} has format version {header['version']}, from a newer schuss; this one reads up to "
        f"version {FORMAT_VERSION}. Upgrade schuss."
    )


def _diagnosis(source: _Source, error: Exception) -> str:
    if len(source.start) < 9:
        return "is too short for a safetensors file. It may have been truncated."
    if source.is_safetensors:
        return f"is truncated or damaged ({error}). Copy or save it again."
    if source.start.startswith(_PICKLES):
        return "is not a safetensors file. It looks like a zip archive or a pickle, as torch.save writes."
    return "is not a safetensors file."


def _from_pytorch(source: _Source, place: trees.Place) -> Any:
    if not find_spec("torch"):
        raise FileFormatError(
            f"{source.name} looks like a file of torch.save, which takes PyTorch to open. Install torch, "
            "or write the weights with safetensors.torch.save_file."
        )
    from schuss.pytorch import pickles

    try:
        return pickles.load(source.path, place)
    except pickle.UnpicklingError as error:
        raise FileFormatError(
            f"{source.name} holds more than weights and plain values, and opening it could run code. "
            "In PyTorch, save the model's state_dict() with torch.save, and not the model."
        ) from error
    except Exception as error:  # a damaged pickle can raise any kind
        raise FileFormatError(f"{source.name} is damaged, or holds what schuss cannot ({error}).") from error
