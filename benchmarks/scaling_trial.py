"""One measurement for scaling.py, which may start it as several ranks. The first prints JSON."""

import json
import math
import os
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np

import networks
from workloads import WORKLOADS, parse

SAMPLE_SECONDS = 1.5

Figures = dict[object, float]


def with_schuss(name: str) -> Figures:
    from mpi4py import MPI

    import schuss

    workload, ends = parse(name), []
    model = networks.network(schuss, workload)
    schuss.fit(
        model,
        *workload.data(),
        loss=lambda logits, labels: networks.cross_entropy(schuss, logits, labels),
        optimizer=networks.optimizer(schuss, workload, model),
        batch_size=workload.batch,
        epochs=10**6,
        callbacks=lambda history: long_enough(ends),
        progress=False,
        comm=MPI.COMM_WORLD,
    )
    return step_time(ends, workload.steps)


def with_ddp(name: str, folder: str) -> Figures:
    """Tuned as in with_torch.py. Its batch norm sees only one rank's rows, which spares it messages."""
    import torch
    from mpi4py import MPI

    comm, workload, ends = MPI.COMM_WORLD, parse(name), []
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = Path(folder, str(comm.bcast(os.getpid()))).as_uri()
    torch.distributed.init_process_group("gloo", meeting, rank=comm.rank, world_size=comm.size)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    x, y = map(torch.from_numpy, workload.data())
    model = networks.network(torch, workload)
    if x.ndim == 4:
        x = x.contiguous(memory_format=torch.channels_last)
        model = model.to(memory_format=torch.channels_last)
    model = torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, forward_sync_buffers=False, static_graph=True
    )
    optimizer = networks.optimizer(torch, workload, model, fused=True)
    done = False
    while not done:
        for batch in torch.randperm(len(x)).split(workload.batch):
            rows = batch.tensor_split(comm.size)[comm.rank]
            optimizer.zero_grad()
            networks.cross_entropy(torch, model(x[rows]), y[rows]).backward()
            optimizer.step()
        done = comm.bcast(long_enough(ends))
    torch.distributed.destroy_process_group()
    return step_time(ends, workload.steps)


def long_enough(ends: list[float]) -> bool:
    """Notes the end of an epoch. The first, in which the step is compiled, does not count."""
    ends.append(time.perf_counter())
    return len(ends) > 3 and ends[-1] - ends[0] > SAMPLE_SECONDS


def step_time(ends: list[float], steps: int) -> Figures:
    return {"step_ms": statistics.median(np.diff(ends)) / steps * 1e3}


def from_file(folder: str, cap: str | None = None) -> Figures:
    """One whole call of `fit`, checks included. The cap is on memory that no file backs."""
    if cap:
        resource.setrlimit(resource.RLIMIT_DATA, (int(cap), int(cap)))
    import schuss

    workload = WORKLOADS["digits"]
    x, y = (np.load(Path(folder, f"{name}.npy"), mmap_mode=cap and "r") for name in "xy")
    model = networks.network(schuss, workload)
    options = {"loss": schuss.nn.functional.cross_entropy, "batch_size": workload.batch, "progress": False}
    options |= {"optimizer": networks.optimizer(schuss, workload, model), "epochs": 1}
    few = 2 * workload.batch + len(x) % workload.batch
    schuss.fit(model, x[:few], y[:few], **options)
    if not cap and x.dtype != np.float32:  # so that only the mapped run pays for converting
        x = x.astype(np.float32)
    began = time.perf_counter()
    schuss.fit(model, x, y, **options)
    return {"step_ms": (time.perf_counter() - began) / math.ceil(len(x) / workload.batch) * 1e3}


def sums() -> Figures:
    """Microseconds for an all-reduce, by its bytes."""
    from mpi4py import MPI

    def seconds(message: np.ndarray) -> float:
        began = time.perf_counter()
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, message)
        return time.perf_counter() - began

    messages = [np.zeros(size // 4, np.float32) for size in (256, 100_000, 1_000_000, 8_400_000)]
    return {each.nbytes: statistics.median(map(seconds, [each] * 200)) * 1e6 for each in messages}


if __name__ == "__main__":
    trials = {"schuss": with_schuss, "ddp": with_ddp, "mapped": from_file, "loaded": from_file, "sums": sums}
    figures = trials[sys.argv[1]](*sys.argv[2:])
    if os.environ.get("PMI_RANK", "0") == "0":
        print(json.dumps(figures))
