"""Sums over the GPUs of MPI ranks, through NCCL. Unlike MPI's, its calls can be recorded in a CUDA graph."""

import ctypes
import os
import socket
from functools import cache
from typing import Any

from schuss.ir.arrays import DeviceError, cupy
from schuss.ir.primitives import DType

_TYPES, _SUM = {"int64": 4, "float32": 7, "float64": 8}, 0

# By their processes. None is destroyed, since NCCL would wait for ever for the graphs that hold its calls.
_communicators: dict[tuple[tuple[str, int], ...], int] = {}


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def communicator(comm: Any) -> int:
    """NCCL's for the ranks of an mpi4py communicator, which must all make this call."""
    processes = tuple(comm.allgather((socket.gethostname(), os.getpid())))
    if processes not in _communicators:
        _take_own_gpu([host for host, _ in processes], comm.rank)
        name, handle = _UniqueId(), ctypes.c_void_p()
        if comm.rank == 0:
            _check(_library().ncclGetUniqueId(ctypes.byref(name)))
        comm.Bcast(name.bytes)
        status = _library().ncclCommInitRank(ctypes.byref(handle), comm.size, name, comm.rank)
        _check(status, " Each rank needs a GPU of its own, which CUDA_VISIBLE_DEVICES can choose.")
        _communicators[processes] = handle.value or 0
    return _communicators[processes]


def all_reduce(handle: int, address: int, count: int, dtype: DType, stream: int) -> None:
    """In place."""
    data, own = ctypes.c_void_p(address), map(ctypes.c_void_p, (handle, stream))
    _check(_library().ncclAllReduce(data, data, ctypes.c_size_t(count), _TYPES[dtype.name], _SUM, *own))


def _take_own_gpu(hosts: list[str], rank: int) -> None:
    """The ranks of a machine take its GPUs in order, unless this one has chosen or used one already."""
    cuda = cupy().cuda
    if not (cuda.Device().id or cupy().get_default_memory_pool().total_bytes()):
        cuda.Device(hosts[:rank].count(hosts[rank]) % cuda.runtime.getDeviceCount()).use()


@cache
def _library() -> Any:
    from cuda import pathfinder

    try:
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("nccl").abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        raise DeviceError(
            "Ranks on GPUs need NCCL. Install it with `pip install nvidia-nccl-cu13`."
        ) from error
    library.ncclGetErrorString.restype = library.ncclGetLastError.restype = ctypes.c_char_p
    return library


def _check(status: int, advice: str = "") -> None:
    if status:
        reason = _library().ncclGetLastError(None) or _library().ncclGetErrorString(status)
        raise DeviceError(f"NCCL failed: {reason.decode().strip()}.{advice}")
