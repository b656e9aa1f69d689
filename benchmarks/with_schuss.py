"""The workloads in schuss. Modes: `fit`, `predict`, and `step`, a compiled step in a loop of one's own."""

from functools import partial

import numpy as np

import networks
import schuss
from schuss.compiler.cpu.runtime.settings import compiling_for
from schuss.compiler.cpu.target import Target, host
from workloads import Trainer, Workload, predictor


def prepare(workload: Workload, mode: str, isa: str = "", **placement: str) -> Trainer:
    """`placement` is the `device` and the `precision` for `fit`. `isa="avx2"` holds it to those vectors."""
    model = networks.network(schuss, workload)
    if mode == "predict":
        return predictor(workload, partial(schuss.predict, model))
    x, y = workload.data()
    optimizer = networks.optimizer(schuss, workload, model)
    loss_of = networks.loss(schuss, workload)
    target = Target.describe(host().triple, "haswell", "+avx2,+fma") if isa == "avx2" else host()

    def fit(epochs: int) -> float:
        settings = {"optimizer": optimizer, "epochs": epochs, "batch_size": workload.batch}
        with compiling_for(target):
            return schuss.fit(model, x, y, loss=loss_of, progress=False, **settings, **placement).loss[-1]

    def step(xb: schuss.Tensor, yb: schuss.Tensor) -> schuss.Tensor:
        optimizer.zero_grad()
        loss = loss_of(model(xb), yb)
        loss.backward()
        optimizer.step()
        return loss

    run = schuss.compile(step)

    def loop(epochs: int) -> float:
        for _ in range(epochs):
            order = np.random.permutation(len(x))
            for start in range(0, len(x), workload.batch):
                rows = order[start : start + workload.batch]
                loss = run(schuss.from_numpy(x.take(rows, 0)), schuss.from_numpy(y.take(rows, 0)))
        return loss.item()

    return {"fit": fit, "step": loop}[mode]
