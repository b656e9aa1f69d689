"""Optimisers, schedules and weight averaging."""

from schuss.optim import lr_scheduler
from schuss.optim.adaptive import Adam, AdamW, RMSprop
from schuss.optim.averaging import WeightAverage
from schuss.optim.descent import SGD, HeavyBall, Momentum
from schuss.optim.lbfgs import LBFGS
from schuss.optim.muon import Muon
from schuss.optim.optimizer import Optimizer

__all__ = [
    "LBFGS",
    "SGD",
    "Adam",
    "AdamW",
    "HeavyBall",
    "Momentum",
    "Muon",
    "Optimizer",
    "RMSprop",
    "WeightAverage",
    "lr_scheduler",
]
