"""The tests share one small problem and one model, so that they share compiled code."""

import subprocess
import sys
import textwrap
from functools import partial

import numpy as np
import pytest

import schuss
from schuss import nn
from schuss.nn import functional as F


@pytest.fixture
def problem():
    """Enough rows that each epoch's order is made from the one before."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((320, 4), dtype=np.float32)
    return x, (x @ rng.standard_normal((4, 3)) + rng.standard_normal((320, 3))).argmax(1)


@pytest.fixture
def network():
    """Makes a model that has random masks and running statistics, from a seed."""

    def make(seed=0):
        schuss.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3))

    return make


@pytest.fixture
def train():
    return partial(schuss.fit, loss=F.cross_entropy, progress=False)


@pytest.fixture
def bits():
    return lambda model: {name: each.numpy().tobytes() for name, each in model.state_dict().items()}


@pytest.fixture
def python():
    """Starts a script in a process of its own."""

    def start(script, *arguments, **options):
        command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)

    return start
