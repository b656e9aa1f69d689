"""The workloads in schuss. Modes: `fit`, `step` (a loop of one's own, compiled) and `eager`."""

from functools import partial

import numpy as np

import networks
import schuss
from workloads import Trainer, Workload


def prepare(workload: Workload, mode: str) -> Trainer:
    (x, y), model = workload.data(), networks.network(schuss, workload)
    optimizer, loss_of = networks.optimizer(schuss, workload, model), partial(networks.cross_entropy, schuss)

    def fit(epochs: int) -> float:
        settings = {"optimizer": optimizer, "epochs": epochs, "batch_size": workload.batch}
        return schuss.fit(model, x, y, loss=loss_of, progress=False, **settings).loss[-1]

    def step(xb: schuss.Tensor, yb: schuss.Tensor) -> schuss.Tensor:
        optimizer.zero_grad()
        loss = loss_of(model(xb), yb)
        loss.backward()
        optimizer.step()
        return loss

    run = schuss.compile(step) if mode == "step" else step

    def loop(epochs: int) -> float:
        for _ in range(epochs):
            order = np.random.permutation(len(x))
            for start in range(0, len(x), workload.batch):
                rows = order[start : start + workload.batch]
                loss = run(schuss.from_numpy(x[rows]), schuss.from_numpy(y[rows]))
        return loss.item()

    return {"fit": fit, "step": loop, "eager": loop}[mode]
