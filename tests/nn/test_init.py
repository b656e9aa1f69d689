import numpy as np
import pytest
import torch

import schuss
from schuss import nn
from schuss.nn import init

LINEAR = [
    init.lecun_uniform_,
    init.lecun_normal_,
    init.glorot_uniform_,
    init.glorot_normal_,
    init.orthogonal_,
]


@pytest.mark.parametrize("fill", [*LINEAR, init.he_uniform_, init.he_normal_])
def test_variance_stays_within_a_factor_of_ten_through_twenty_layers(fill):
    x = schuss.randn(32, 512)
    for _ in range(20):
        x = x @ fill(schuss.zeros(512, 512)).T
        x = x if fill in LINEAR else x.relu()
        assert 0.1 < x.var() < 10


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 5**0.5}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("uniform_", {"a": -1, "b": 3}),
        ("normal_", {"mean": 1, "std": 2}),
        ("trunc_normal_", {"mean": 1, "std": 2, "a": 0}),
    ],
)
def test_distributions_agree_with_pytorch(name, options):
    torch.manual_seed(0)
    ours = getattr(init, name)(nn.Parameter(schuss.zeros(200, 20, 3, 3)), **options).detach().numpy()
    theirs = getattr(torch.nn.init, name)(torch.zeros(200, 20, 3, 3), **options).numpy()
    levels = [0.05, 0.3, 0.7, 0.95]
    np.testing.assert_allclose(
        np.quantile(ours, levels), np.quantile(theirs, levels), atol=0.06 * theirs.std()
    )


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (4, 2, 3)])
def test_orthogonal_weights_have_equal_singular_values(shape):
    weight = init.orthogonal_(schuss.zeros(shape), gain=2).numpy().reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(weight, compute_uv=False), 2, rtol=1e-5)


def test_layers_start_with_glorot_weights_and_zero_biases():
    for layer, fans in ((nn.Linear(300, 100), 400), (nn.Conv2d(30, 70, 3), 900)):
        assert layer.weight.var().item() == pytest.approx(2 / fans, rel=0.03) and not layer.bias.any()


def test_a_bias_has_no_fans():
    with pytest.raises(ValueError, match="zeros_"):
        init.he_normal_(schuss.zeros(3))


def test_dirac_and_sparse_weights():
    ours, theirs = (lib.nn.init.dirac_(lib.ones(6, 2, 3, 4), groups=2) for lib in (schuss, torch))
    assert ours.tolist() == theirs.tolist()
    assert (nn.init.sparse_(schuss.ones(10, 3), 0.25) == 0).sum(0).tolist() == [3, 3, 3]
