"""Most tests share one small problem and one model, so that they share compiled code."""

from functools import partial

import numpy as np
import pytest

import schuss
from schuss import nn
from schuss.nn import functional as F


@pytest.fixture
def data():
    """100 rows, so that batches of 32 leave a short one."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((100, 4), dtype=np.float32)
    return x, (x @ rng.standard_normal((4, 3))).argmax(1)


@pytest.fixture
def mlp():
    """Makes the same model each time, with any further layers after the first."""

    def make(*middle):
        schuss.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))

    return make


@pytest.fixture
def fit():
    return partial(schuss.fit, loss=F.cross_entropy, progress=False)


@pytest.fixture
def weights():
    """A copy of a model's whole state, as one vector."""
    return lambda model: np.concatenate([each.numpy().ravel() for each in model.state_dict().values()])
