"""The two places for an array: the host, where it is NumPy's, and the GPU, where it is CuPy's."""

import functools
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]  # CuPy's arrays have the same interface, and pass under this name too

_LEAST_CAPABILITY = 75
_NO_DEVICE = 100  # cudaErrorNoDevice


class DeviceError(RuntimeError):
    """The GPU was asked for, and cannot be used."""


def cupy() -> Any:
    """The CuPy package, which is imported only when a GPU is first asked for."""
    try:
        package = sys.modules.get("cupy") or importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(
            f"The GPU needs CuPy, which could not be imported: {error}\n"
            'Install it with `pip install "schuss[cuda]"`, or use device="cpu".'
        ) from error
    _require_device(package)
    return package


@functools.cache
def _require_device(package: Any) -> None:
    runtime = package.cuda.runtime
    try:
        if runtime.getDeviceCount():
            return _require_capability(int(package.cuda.Device().compute_capability))
    except runtime.CUDARuntimeError as error:
        if error.status != _NO_DEVICE:
            raise DeviceError(
                f"NVIDIA's driver is missing, too old for this CuPy, or not working: {error}\n"
                'Check it with `nvidia-smi`, or use device="cpu".'
            ) from error
    raise DeviceError(
        'NVIDIA\'s driver finds no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use device="cpu".'
    )


def _require_capability(capability: int) -> None:
    if capability < _LEAST_CAPABILITY:
        raise DeviceError(
            f"This GPU has compute capability {capability / 10}. CUDA 13 needs {_LEAST_CAPABILITY / 10}, "
            'which came with Turing. Choose another with CUDA_VISIBLE_DEVICES, or use device="cpu".'
        )


def on_cuda(array: object) -> bool:
    package = sys.modules.get("cupy")
    return package is not None and isinstance(array, package.ndarray)


def is_array(value: object) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) or on_cuda(value)


def library(array: Array) -> Any:
    """NumPy or CuPy, whichever holds `array`."""
    return cupy() if on_cuda(array) else np


def to_cuda(array: Array) -> Array:
    """`array` if it is on the GPU, and otherwise a dense copy there."""
    if on_cuda(array):
        return array
    with explaining_memory():
        result: Any = cupy().empty(array.shape, array.dtype)
    result.set(np.asarray(array))  # CuPy's `asarray` would keep a pinned copy of the same size on the host
    return result  # type: ignore[no-any-return]


def to_host(array: Any) -> Array:
    """`array` if it is on the host, and otherwise a dense copy there."""
    result: Array = array.get() if on_cuda(array) else array
    return result


def beside(array: Array, other: Array) -> Array:
    """`array`, or a copy of it, where `other` is."""
    return to_cuda(array) if on_cuda(other) else to_host(array)


def overlap(array: Array, other: Array) -> bool:
    if on_cuda(array) != on_cuda(other):
        return False
    return bool(np.may_share_memory(array, other) and np.shares_memory(array, other))


def assign(target: Array, source: Array) -> None:
    """`target[...] = source`, wherever each is."""
    if on_cuda(target) and on_cuda(source) and np.may_share_memory(target, source):
        source = source.copy()  # unlike NumPy, CuPy may read what it has just overwritten
    target[...] = beside(source, target)


@contextmanager
def explaining_memory() -> Iterator[None]:
    """Says what to do if the GPU's memory runs out within the block."""
    try:
        yield
    except cupy().cuda.memory.OutOfMemoryError as error:
        raise MemoryError(
            f'The GPU is full. {error}\nUse smaller batches or a smaller model, or device="cpu".'
        ) from None
