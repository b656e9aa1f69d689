"""The workloads in PyTorch, tuned as an expert would: no DataLoader, a fused optimiser, channels last.

Modes: `eager` and `compile`.
"""

import os

import torch

import networks
from workloads import Trainer, Workload


def prepare(workload: Workload, mode: str) -> Trainer:
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.set_flush_denormal(True)
    x, y = map(torch.from_numpy, workload.data())
    model = networks.network(torch, workload)
    if x.ndim == 4:
        x = x.contiguous(memory_format=torch.channels_last)
        model = model.to(memory_format=torch.channels_last)
    optimizer = networks.optimizer(torch, workload, model, fused=True)

    def loss_of(xb: torch.Tensor, yb: torch.Tensor) -> torch.Tensor:
        return networks.cross_entropy(torch, model(xb), yb)

    if mode == "compile":
        loss_of = torch.compile(loss_of, dynamic=False)

    def train(epochs: int) -> float:
        for _ in range(epochs):
            for rows in torch.randperm(len(x)).split(workload.batch):
                optimizer.zero_grad()
                loss = loss_of(x[rows], y[rows])
                loss.backward()
                optimizer.step()
        return loss.item()

    return train
