import numpy as np
import pytest

import schuss
from schuss import nn

X = np.random.default_rng(0).normal(size=(32, 12)).astype(np.float32)


def network(nn=nn):
    schuss.manual_seed(0)
    return nn.Sequential(nn.Sequential(nn.Linear(12, 20), nn.Tanh()), nn.Linear(20, 3))


def products(profile):
    """Each product's layer and phase, and its arithmetic in one run."""
    sizes = 2 * 32 * 12 * 20, 2 * 32 * 20 * 3
    return sorted(
        (k.layer, k.phase, k.flops // k.runs)
        for k in profile.kernels
        if k.flops in [n * k.runs for n in sizes]
    )


def test_fit_is_profiled_by_layer_and_phase_and_keeps_its_bits():
    def trained():
        optimizer = schuss.optim.SGD((model := network()).parameters(), 0.1)
        schuss.fit(
            model, X, X[:, :3], loss=nn.MSELoss(), optimizer=optimizer, epochs=5, batch_size=32, seed=0
        )
        return model[1].weight.numpy(force=True)

    plain = trained()
    with schuss.profile() as profile:
        np.testing.assert_array_equal(trained(), plain)
    first, second = 2 * 32 * 12 * 20, 2 * 32 * 20 * 3
    assert products(profile) == [
        ("0.0", "backward", first),
        ("0.0", "forward", first),
        ("1", "backward", second),
        ("1", "backward", second),
        ("1", "forward", second),
    ]
    assert {kernel.runs for kernel in profile.layers["0.0", "Linear"]} == {5}
    assert "0.0 (Linear)" in str(profile) and "update" in str(profile)


def test_code_that_was_compiled_before_is_timed_only_within_the_block():
    weight = schuss.ones(12, 20)
    function = schuss.compile(lambda x: schuss.scan(lambda c, row: (c, row @ weight), x[0], x)[1].sum())
    function(X)
    with schuss.profile() as profile:
        function(X), function(X)
        with pytest.raises(RuntimeError, match="already on"), schuss.profile():
            pass
    function(X)
    with schuss.profile() as idle:
        pass
    line = f"test_profile.py:{function.__wrapped__.__code__.co_firstlineno}"
    assert {kernel.layer for kernel in profile.kernels} == {line}
    assert max(kernel.flops for kernel in profile.kernels) == 2 * (2 * 32 * 12 * 20)
    assert "No compiled code" in str(idle)


def test_the_layers_of_pytorchs_module_have_their_own_paths():
    model = network(pytest.importorskip("torch").nn)
    schuss.predict(model, X)
    with schuss.profile() as profile:
        schuss.predict(model, X)
    assert [(layer, phase) for layer, phase, _ in products(profile)] == [("0.0", "forward"), ("1", "forward")]
