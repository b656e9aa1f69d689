"""The primitive through which the ranks of an MPI job, each running a graph of its own, add up arrays.

One use of it is one call of MPI's all-reduce, or on GPUs of NCCL's. The message is the operands' elements in
C order, whatever their layout in memory, and then one more: the number of ranks that have failed a check.
"""

import ctypes
import math
import platform
from typing import Any

import numpy as np

from schuss.ir import nccl
from schuss.ir.arrays import beside, cupy, library, to_cuda, to_host
from schuss.ir.primitives import INT64, Array, OpKind, Primitive, Shaped, Spec

DTYPES = (np.dtype(np.float32), np.dtype(np.float64), INT64)
MOST_ELEMENTS = 2**31 - 2  # MPI counts them in a C int
FAILED_ELSEWHERE = "An index was out of range on another rank, whose own error says which."

# The words of `handles`. MPI's name for each of `DTYPES` follows the last.
ALLREDUCE, COMMUNICATOR, OPERATION, IN_PLACE, NCCL_COMMUNICATOR, FIRST_TYPE = range(6)

_ON_WINDOWS = {"Microsoft MPI": "msmpi.dll", "Intel MPI": "impi.dll"}


def handles(comm: Any, device: str = "cpu") -> Array:
    """What native code needs to sum over an mpi4py communicator.

    They differ from run to run, so they are data. MPICH's are ints and Open MPI's are pointers: every 64-bit
    calling convention passes either as the low bits of one word.
    """
    from mpi4py import MPI

    allreduce = ctypes.cast(_library(MPI).MPI_Allreduce, ctypes.c_void_p).value
    types = [MPI.Datatype.fromcode(dtype.char).handle for dtype in DTYPES]
    on_gpus = nccl.communicator(comm) if device == "cuda" else 0
    words = [allreduce, comm.handle, MPI.SUM.handle, int(MPI.IN_PLACE) % 2**64, on_gpus, *types]
    return np.array(words, np.uint64).view(INT64)


def _library(mpi: Any) -> ctypes.CDLL:
    """Windows looks for a function in one library alone. Other systems also search those that it needs."""
    if platform.system() != "Windows":
        return ctypes.CDLL(mpi.__file__)
    vendor, _ = mpi.get_vendor()
    if vendor not in _ON_WINDOWS:
        raise RuntimeError(f"On Windows, ranks need {' or '.join(_ON_WINDOWS)}, and mpi4py uses {vendor}.")
    return ctypes.CDLL(_ON_WINDOWS[vendor])  # mpi4py has loaded it, so its name is enough


def _all_reduce(handles: Array, *parts: Array) -> Array:
    from mpi4py import MPI

    words, xp = to_host(handles).view(np.uint64).tolist(), library(parts[0])
    message = xp.concatenate([*parts, xp.zeros(1, parts[0].dtype)], axis=None)
    if on_gpus := words[
        NCCL_COMMUNICATOR
    ]:  # wherever the parts are, as another rank may be in a compiled step
        message, stream = to_cuda(message), cupy().cuda.get_current_stream()
        nccl.all_reduce(on_gpus, message.data.ptr, message.size, message.dtype, stream.ptr)  # type: ignore[attr-defined]
    else:
        MPI.Comm.fromhandle(words[COMMUNICATOR]).Allreduce(MPI.IN_PLACE, message)
    if message[-1]:
        raise IndexError(FAILED_ELSEWHERE)
    return beside(message[:-1], parts[0])


def _joined(handles: Shaped, *parts: Shaped) -> Spec:
    return (sum(math.prod(part.shape) for part in parts),), parts[0].dtype


# The operands after `handles`, of one type and none of them empty, laid end to end and summed over the ranks.
# The other ranks wait for each use, so a graph keeps them all, even equal or unread ones, and in their order.
ALL_REDUCE = Primitive("all_reduce", OpKind.REDUCTION, _all_reduce, _joined)
