"""What each rank runs for `test_fit_on_ranks.py` to do a script's training on a GPU, real or simulated."""

import functools
import os
import runpy
import sys

import pytest
import simulated_grid
import standin_cupy
import standin_nccl
from mpi4py import MPI

import schuss
from schuss.compiler.cuda import pipeline
from schuss.compiler.cuda.runtime import driver
from schuss.core.distributed.collectives import Ranks
from schuss.ir import arrays

try:
    gpus = arrays.cupy().cuda.runtime.getDeviceCount()
except arrays.DeviceError:
    monkeypatch = pytest.MonkeyPatch()
    standin_cupy.install(monkeypatch)
    standin_nccl.install(monkeypatch)
    monkeypatch.setattr(driver, "shared_driver", functools.cache(simulated_grid.SimulatedDriver))
    monkeypatch.setattr(pipeline, "assemble", simulated_grid.assemble)
else:
    if gpus < MPI.COMM_WORLD.size:  # NCCL lets ranks share a GPU only if it takes them for different machines
        os.environ.update(NCCL_HOSTID=f"rank {MPI.COMM_WORLD.rank}", NCCL_NET="Socket")
    os.environ.update(NCCL_SOCKET_IFNAME="lo")

schuss.fit = functools.partial(schuss.fit, device="cuda")
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")

# An eager sum on one rank meets a compiled one on the others.
rank, summed = MPI.COMM_WORLD.rank, Ranks.of(MPI.COMM_WORLD, "cuda").sum
(total,) = (schuss.compile(summed) if rank else summed)([schuss.arange(3).cuda() + rank])
assert total.tolist() == [1, 3, 5]
