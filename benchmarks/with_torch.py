"""The workloads in PyTorch, tuned as an expert would: no DataLoader, a fused optimiser, channels last.

Modes: `eager`, `compile`, and on a GPU `graph`, which captures whole steps in CUDA graphs. After any of them,
`-nchw` keeps the channels first.
"""

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial

import torch
from torch import Tensor

import networks
from workloads import Trainer, Workload

GPU_BATCHES_AT_ONCE = 20  # they share one gather and one launch of a graph

torch.set_flush_denormal(True)
torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False
torch.backends.cuda.matmul.allow_tf32 = False


def prepare(workload: Workload, mode: str, device: str = "cpu", precision: str = "float32") -> Trainer:
    torch.set_num_threads(len(os.sched_getaffinity(0)) if device == "cpu" else 1)
    x, y = (torch.from_numpy(array).to(device) for array in workload.data())
    model = networks.network(torch, workload).to(device)
    mode, _, channels_first = mode.partition("-")
    if channels_last := x.ndim == 4 and not channels_first:
        x = x.permute(0, 2, 3, 1).contiguous()
        model = model.to(memory_format=torch.channels_last)
    options = {"foreach" if workload.optimizer == "RMSprop" else "fused": True}
    if mode == "graph" and workload.optimizer != "SGD":
        options["capturable"] = True
    optimizer, criterion = (
        networks.optimizer(torch, workload, model, **options),
        networks.loss(torch, workload),
    )
    mixed = partial(torch.autocast, device, torch.bfloat16) if precision == "bfloat16" else nullcontext

    def loss_of(xb: Tensor, yb: Tensor) -> Tensor:
        with mixed():
            return criterion(model(xb.permute(0, 3, 1, 2) if channels_last else xb), yb)

    if mode == "compile":
        torch.compiler.reset()  # or earlier workloads would use up this function's compilations
        loss_of = torch.compile(loss_of, dynamic=False)

    def step(xb: Tensor, yb: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = loss_of(xb, yb)
        loss.backward()
        optimizer.step()
        return loss

    def one_step(rows: Tensor) -> Tensor:
        return step(x.index_select(0, rows), y.index_select(0, rows))

    def several_steps(rows: Tensor) -> Tensor:
        batches = [array.index_select(0, rows).split(workload.batch) for array in (x, y)]
        return [step(xb, yb).detach() for xb, yb in zip(*batches, strict=True)][-1]

    run, at_once = (one_step, 1) if device == "cpu" else (several_steps, GPU_BATCHES_AT_ONCE)
    if mode == "graph":
        run = graphed(run)

    def train(epochs: int) -> float:
        for _ in range(epochs):
            for rows in torch.randperm(len(x), device=device).split(at_once * workload.batch):
                loss = run(rows)
        return loss.item()

    return train


def graphed(run: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`run` as one CUDA graph for each number of rows."""
    stream = torch.cuda.Stream()

    @cache
    def capture(count: int) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        graph, rows = torch.cuda.CUDAGraph(), torch.arange(count, device="cuda")
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # makes the optimiser's state, and lets cuDNN choose its kernels
            run(rows)
        with torch.cuda.graph(graph, stream=stream):  # it first waits for the device
            loss = run(rows)
        return graph, rows, loss

    def replay(rows: Tensor) -> Tensor:
        graph, captured_rows, loss = capture(len(rows))
        captured_rows.copy_(rows)
        graph.replay()
        return loss

    return replay
