"""Full-batch, stochastic and on-line descent on two spirals, each at the rate that it finds for itself."""

import time

import numpy as np
from matplotlib import pyplot as plt
from showing import show

import schuss
from schuss import nn, optim
from schuss.nn import functional as F

rng = np.random.default_rng(0)
y, turn = rng.integers(2, size=4000), rng.uniform(0.5, 8, 4000)
angle = turn + np.pi * y
x = (np.stack([np.cos(angle), np.sin(angle)], 1) * turn[:, None] + rng.normal(0, 0.5, (4000, 2))) / 4


def train(batch_size, epochs):
    """The validation loss after each epoch, and the seconds that it took to get there."""
    schuss.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))
    start, seconds = time.perf_counter(), []
    history = schuss.fit(
        model,
        x,
        y,
        loss=F.cross_entropy,
        optimizer=optim.SGD(model.parameters(), "auto"),
        epochs=epochs,
        batch_size=batch_size,
        validation=0.2,
        callbacks=lambda history: seconds.append(time.perf_counter() - start),
        progress=False,
    )
    return history.val_loss, seconds


figure, (by_epoch, by_time) = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
for name, size, epochs in [("full batch", None, 1500), ("batches of 32", 32, 30), ("on-line", 1, 30)]:
    train(size, 1)  # compiles, so that the times below are those of training
    loss, seconds = train(size, epochs)
    by_epoch.loglog(range(1, epochs + 1), loss, label=name)
    by_time.loglog(seconds, loss)
    print(f"{name:14} validation loss {loss[-1]:.3f} after {epochs} epochs and {seconds[-1]:.2f} s")
by_epoch.set(xlabel="epoch", ylabel="validation loss")
by_time.set(xlabel="seconds")
by_epoch.legend()
show(figure)
