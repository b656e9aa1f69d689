"""The primitive through which the ranks of an MPI job, each running a graph of its own, add up arrays.

One use of it is one `MPI_Allreduce`. The message is the operands' elements in C order, whatever their layout
in memory, and then one more: the number of ranks whose step has failed a check.
"""

import ctypes
import math
import platform
from typing import Any

import numpy as np

from schuss.ir.primitives import INT64, Array, OpKind, Primitive, Shaped, Spec

DTYPES = (np.dtype(np.float32), np.dtype(np.float64), INT64)
MOST_ELEMENTS = 2**31 - 2  # MPI counts them in a C int
FAILED_ELSEWHERE = "An index was out of range on another rank, whose own error says which."

# The words of `handles`. MPI's name for each of `DTYPES` follows the last.
ALLREDUCE, COMMUNICATOR, OPERATION, IN_PLACE, FIRST_TYPE = range(5)

_ON_WINDOWS = {"Microsoft MPI": "msmpi.dll", "Intel MPI": "impi.dll"}


def handles(comm: Any) -> Array:
    """What native code needs to sum over an mpi4py communicator.

    They differ from run to run, so they are data. MPICH's are ints and Open MPI's are pointers: every 64-bit
    calling convention passes either as the low bits of one word.
    """
    from mpi4py import MPI

    allreduce = ctypes.cast(_library(MPI).MPI_Allreduce, ctypes.c_void_p).value
    types = [MPI.Datatype.fromcode(dtype.char).handle for dtype in DTYPES]
    words = [allreduce, comm.handle, MPI.SUM.handle, int(MPI.IN_PLACE) % 2**64, *types]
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

    message = np.concatenate([*parts, np.zeros(1, parts[0].dtype)], axis=None)
    comm = MPI.Comm.fromhandle(int(handles.view(np.uint64)[COMMUNICATOR]))
    comm.Allreduce(MPI.IN_PLACE, message)
    if message[-1]:
        raise IndexError(FAILED_ELSEWHERE)
    return message[:-1]


def _joined(handles: Shaped, *parts: Shaped) -> Spec:
    return (sum(math.prod(part.shape) for part in parts),), parts[0].dtype


# The operands after `handles`, of one type and none of them empty, laid end to end and summed over the ranks.
# The other ranks wait for each use, so a graph keeps them all, even equal or unread ones, and in their order.
ALL_REDUCE = Primitive("all_reduce", OpKind.REDUCTION, _all_reduce, _joined)
