import numpy as np
import pytest

import schuss
from schuss.compiler import settings
from schuss.core import tracing
from schuss.nn import functional as F


@pytest.fixture
def threads(monkeypatch):
    """`set_num_threads`, for this test alone."""
    monkeypatch.setattr(settings, "_threads", None)
    return schuss.set_num_threads


@pytest.fixture
def traced():
    """The graph of a function of arrays."""

    def trace(function, *arrays):
        with tracing.Trace() as trace:
            result = function(*(trace.argument(array.shape, array.dtype) for array in arrays))
            return trace.finish([] if result is None else [result])

    return trace


@pytest.fixture
def training_step(traced):
    """The graph of one step of Adam on a classifier."""

    def trace(model, shape, dtype=np.float32):
        optimizer = schuss.optim.Adam(model.parameters())

        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

        return traced(step, np.empty(shape, dtype), np.empty(shape[0], np.int64))

    return trace
