"""A stand-in for NCCL's library, which sums the simulated GPUs' memory through MPI."""

import ctypes
import sys

from mpi4py import MPI
from simulated_grid import memory_at

from schuss.ir import nccl

_TYPES = {4: "i8", 7: "f4", 8: "f8"}  # ncclInt64, ncclFloat32 and ncclFloat64
_comm = MPI.COMM_WORLD.Dup()


def install(monkeypatch):
    monkeypatch.setattr(nccl, "_library", lambda: sys.modules[__name__])


def ncclGetUniqueId(name):
    ctypes.memset(name, 7, 128)


def ncclCommInitRank(handle, size, name, rank):
    assert (size, rank, bytes(name)) == (_comm.size, _comm.rank, bytes([7] * 128))
    ctypes.cast(handle, ctypes.POINTER(ctypes.c_void_p))[0] = _comm.handle


def ncclAllReduce(source, target, count, type, operation, handle, stream):
    assert (source.value, operation, handle.value) == (target.value, 0, _comm.handle)
    _comm.Allreduce(MPI.IN_PLACE, memory_at(target.value, (count.value,), _TYPES[type]))
