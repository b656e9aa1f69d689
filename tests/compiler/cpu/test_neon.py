"""A slice of the compiler's tests, on AArch64 code under qemu.

`EMULATE_NEON=1 pytest tests/compiler/cpu/test_random_graphs.py tests/compiler/llvm/test_mathlib.py` runs all.
"""

import numpy as np
import pytest

import schuss
from schuss import nn
from schuss.nn import functional as F

pytestmark = pytest.mark.usefixtures("on_neon")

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
