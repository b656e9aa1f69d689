"""The network for tables, and how it is trained."""

import math
from itertools import pairwise

from schuss import nn, optim
from schuss.ir.primitives import Array
from schuss.nn import functional as F
from schuss.tabular.targets import Task
from schuss.train import History, fit

HIDDEN = (128, 128)
_DROPOUT = 0.1
_MAX_EPOCHS, _PATIENCE = 300, 20


def network(widths: list[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(_DROPOUT)]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1]))


def train_network(
    model: nn.Module, task: Task, x: Array, y: Array, validation: tuple[Array, Array], progress: bool
) -> History:
    """Leaves the model with the weights of its best epoch on `validation`."""
    return fit(
        model,
        x,
        y,
        loss=F.cross_entropy if task is Task.CLASSIFICATION else F.mse_loss,
        optimizer=optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01),
        epochs=_MAX_EPOCHS,
        batch_size=min(256, 16 * math.ceil(len(x) / 512)),  # small tables need their steps too
        validation=validation,
        patience=_PATIENCE,
        progress=progress,
    )
