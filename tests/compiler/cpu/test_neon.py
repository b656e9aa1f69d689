"""A slice of the compiler's tests, on AArch64 code under qemu.

`EMULATE_NEON=1 pytest tests/compiler/cpu/test_random_graphs.py tests/compiler/test_mathlib.py` runs all.
"""

import numpy as np
import pytest
import test_mathlib as mathlib

import schuss
from schuss import nn
from schuss.nn import functional as F

pytestmark = [pytest.mark.usefixtures("on_neon"), mathlib.pytestmark]

MODELS = {
    "convolutions": lambda: nn.Sequential(
        *(nn.Conv2d(3, 9, 3, padding=1, bias=False), nn.BatchNorm2d(9), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(9, 6, 3), nn.Tanh(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(24, 5)),
    ),
    "attention": lambda: nn.Sequential(
        *(nn.Flatten(1, 2), nn.TransformerEncoderLayer(8, 2, 20, activation="gelu", batch_first=True)),
        *(nn.Flatten(), nn.Linear(192, 5)),
    ),
}


@mathlib.each_function
def test_elementary_functions(op, monkeypatch):
    monkeypatch.setattr(mathlib, "COUNT", 4099)
    reference, interval, ulps = mathlib.FUNCTIONS[op]
    x = np.r_[np.random.default_rng(0).uniform(*interval, 4096), np.inf, -np.inf, np.nan]
    for dtype in (np.float32, np.float64):
        mathlib.assert_accurate(op, reference, ulps, x.astype(dtype))


@pytest.mark.parametrize("name", MODELS)
def test_training_agrees_with_eager(name):
    def trained(wrap):
        schuss.manual_seed(0)
        model, x, y = MODELS[name](), schuss.randn(7, 3, 8, 8), schuss.arange(7) % 5
        optimizer = schuss.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

        for _ in range(3):
            step(x, y)
        return np.concatenate([each.numpy() for each in model.state_dict().values()], axis=None)

    np.testing.assert_allclose(trained(schuss.compile), trained(lambda step: step), rtol=1e-4, atol=1e-5)
