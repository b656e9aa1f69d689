"""`schuss.profile` on the GPU."""

import numpy as np
import pytest

import schuss
from schuss import nn
from schuss.compiler.cuda.runtime import driver

pytestmark = pytest.mark.usefixtures("gpu")

X = np.random.default_rng(0).standard_normal((16, 6), np.float32)


def test_fit_is_profiled_by_layer_and_keeps_its_bits():
    def trained():
        schuss.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3))
        optimizer = schuss.optim.SGD(model.parameters(), 0.1)
        schuss.fit(
            model, X, X[:, :3], loss=nn.MSELoss(), optimizer=optimizer, epochs=5, seed=0, device="cuda"
        )
        return model[0].weight.numpy(force=True)

    with schuss.profile() as profile:
        timed = trained()
    np.testing.assert_array_equal(timed, trained())
    for layer, weights, phases in (
        ("0", 30, ["backward", "forward"]),
        ("2", 15, ["backward"] * 2 + ["forward"]),
    ):
        products = [k for k in profile.layers[layer, "Linear"] if k.flops == 5 * 2 * 16 * weights]
        assert sorted(k.phase for k in products) == phases and {k.runs for k in products} == {5}


def test_only_the_steps_that_a_loop_takes_within_the_block_are_counted():
    weight = schuss.randn(6, 6).cuda()
    function = schuss.compile(lambda x: schuss.scan(lambda h, row: (h @ weight + row, row), x[0], x)[0])
    rows = [schuss.tensor(X[:length]).cuda() for length in (16, 13, 11)]
    expected = [function(x).tolist() for x in rows]
    with schuss.profile() as profile:
        assert [function(x).tolist() for x in rows[1:]] == expected[1:]
    function(rows[0])
    assert sum(k.flops for k in profile.kernels if k.loops == "6 over 6") == (13 + 11) * 2 * 6 * 6


def test_the_time_is_that_of_the_launches_without_the_clocks_own():
    if isinstance(driver.shared_driver(), driver.Driver):
        pytest.skip("Only the simulated clock is exact.")
    function, x = schuss.compile(lambda x: x.tanh()), schuss.ones(3).cuda()
    with schuss.profile() as profile:
        function(x), function(x)
    assert profile.seconds == pytest.approx(2e-6)
