"""`interpolate` against PyTorch, at sizes and factors where the rounding of positions matters."""

import numpy as np
import pytest
import torch

import schuss

FACTORS = [0.3, 0.7, 0.9, 1, 1.05, 1.1, 1.2, 1.25, 1.4, 1.5, 2, 2.1, 2.2, 3, 3.3, 41]
MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("axes", MODES)
def test_random_sizes_and_factors(axes, dtype):
    rng = np.random.default_rng(axes)
    for _ in range(150):
        lengths = [rng.integers(4, 60), *rng.integers(4, 7, axes - 1)]
        x = rng.random((1, 1, *rng.permutation(lengths))).astype(dtype)
        factors = [float(rng.choice(FACTORS[: -1 if axis else None])) for axis in range(axes)]
        sizes = rng.integers(1, 150 // axes, axes).tolist()
        options = [{"scale_factor": factors}, {"size": sizes}][rng.integers(2)]
        if rng.random() < 0.4:
            options |= {"mode": MODES[axes], "align_corners": bool(rng.integers(2))}
        ours, theirs = (lib.nn.functional.interpolate(lib.tensor(x), **options) for lib in (schuss, torch))
        np.testing.assert_allclose(ours, theirs.numpy(), atol=2e-5, err_msg=f"{x.shape} {options}")


@pytest.mark.parametrize("wrapper", [lambda f: f, schuss.compile], ids=["eager", "compiled"])
def test_three_rows_by_a_factor_that_adds_none(wrapper):
    resized = wrapper(lambda x: schuss.nn.functional.interpolate(x, scale_factor=1.25))
    assert resized(schuss.arange(3.0).view(1, 1, 3, 1)).flatten().tolist() == [0, 1, 2]
