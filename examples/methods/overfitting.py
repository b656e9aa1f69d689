"""A large network on 150 noisy rows, whose 40 columns come from 3 hidden factors, and five cures."""

from itertools import pairwise

import numpy as np
from matplotlib import pyplot as plt
from showing import show

import schuss
from schuss import nn, optim
from schuss.nn import functional as F

rng = np.random.default_rng(0)
factors = rng.standard_normal((5000, 3))
x = np.tanh(factors @ rng.standard_normal((3, 40))) + rng.normal(0, 0.7, (5000, 40))
y = (factors[:, 0] * factors[:, 1] + factors[:, 2] + rng.normal(0, 0.5, 5000) > 0).astype(int)
labelled, held_out, unlabelled = slice(150), slice(150, 2000), slice(2000, None)


def mlp(*widths, dropout=0.0):
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU(), nn.Dropout(dropout))]
    return nn.Sequential(*layers[:-2])


def train(model, weight_decay=0.0, **options):
    return schuss.fit(
        model,
        x[labelled],
        y[labelled],
        loss=F.cross_entropy,
        optimizer=optim.Adam(model.parameters(), weight_decay=weight_decay),
        epochs=150,
        batch_size=30,
        validation=(x[held_out], y[held_out]),
        progress=False,
        **options,
    )


def pretrained_encoder():
    """Half of an autoencoder, which learns without labels to pass 40 columns through 3 numbers."""
    encoder = mlp(40, 32, 3)
    autoencoder = nn.Sequential(encoder, mlp(3, 32, 40))
    schuss.fit(autoencoder, x[unlabelled], x[unlabelled], loss=F.mse_loss, epochs=40, progress=False)
    return encoder.requires_grad_(False)


schuss.manual_seed(0)
runs = {
    "no cure": train(mlp(40, 128, 128, 2)),
    "early stopping": train(mlp(40, 128, 128, 2), patience=5),
    "weight decay": train(mlp(40, 128, 128, 2), weight_decay=0.07),
    "dropout": train(mlp(40, 128, 128, 2, dropout=0.85)),
    "noisy inputs": train(
        mlp(40, 128, 128, 2), transform=lambda batch: batch + 1.5 * schuss.randn_like(batch)
    ),
    "bottleneck autoencoder": train(nn.Sequential(pretrained_encoder(), mlp(3, 16, 2))),
}

figure, grid = plt.subplots(2, 3, figsize=(9, 4.8), sharex=True, sharey=True, layout="constrained")
for axes, (name, history) in zip(grid.flat, runs.items(), strict=True):
    final = history.val_loss[history.best_epoch if history.stop_reason == "patience" else -1]
    axes.plot(history.loss, label="training")
    axes.plot(history.val_loss, label="validation")
    axes.set(title=f"{name}: {final:.2f}", ylim=(0, 1.5))
    print(f"{name:23} validation loss {final:.3f}")
grid[0, 1].legend()
figure.supxlabel("epoch")
figure.supylabel("loss")
show(figure)
