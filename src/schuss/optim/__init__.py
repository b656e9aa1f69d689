"""Optimisers, schedules and weight averaging."""

from typing import TYPE_CHECKING

from schuss import namespaces
from schuss.optim import lr_scheduler
from schuss.optim.adaptive import Adam, AdamW, RMSprop
from schuss.optim.averaging import WeightAverage
from schuss.optim.descent import SGD, HeavyBall, Momentum
from schuss.optim.lazy import Adagrad, SparseAdam
from schuss.optim.lbfgs import LBFGS
from schuss.optim.muon import Muon
from schuss.optim.optimizer import Optimizer
from schuss.optim.variants import Adadelta, Adamax, NAdam, RAdam

__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "HeavyBall",
    "Momentum",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "SparseAdam",
    "WeightAverage",
    "lr_scheduler",
]

if not TYPE_CHECKING:
    __getattr__ = namespaces.fallback(__name__)
