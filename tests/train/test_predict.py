"""`predict` on more rows than one chunk holds."""

import numpy as np
import pytest

import schuss
from schuss import nn
from schuss.compiler.cpu.target import host


def test_weights_are_prepared_once_a_call_and_never_stale():
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    x = np.random.default_rng(0).normal(size=(11, 2, 180, 180)).astype(np.float32)
    unseen = [model[0].weight.detach().numpy(), model[1].running_var.numpy()]
    with schuss.profile() as profile:
        for array in unseen:
            schuss.predict(model, x)
            array *= 2
        found = schuss.predict(model, x)
    np.testing.assert_allclose(found[-2:], model(schuss.tensor(x[-2:])).numpy(force=True), atol=1e-5)
    runs = {kernel.flops > 10_000 * kernel.runs: kernel.runs for kernel in profile.kernels if kernel.flops}
    assert runs == {True: 3 * 3, False: 3}  # three chunks a call


@pytest.mark.parametrize("rows", [64, 9000])
def test_bfloat16_rounds_the_operands_and_leaves_float32_as_it_was(rows):
    layer, x = nn.Linear(64, 64), np.random.default_rng(0).normal(size=(rows, 64)).astype(np.float32)
    exact = [schuss.predict(layer, x) for _ in range(2)][-1]
    found = schuss.predict(layer, x, precision="bfloat16")

    def rounded(array):
        bits = array.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)

    weight, bias = (each.numpy(force=True) for each in layer.parameters())
    expected = rounded(x) @ rounded(weight).T + bias if host().fast_bfloat16 else exact
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_array_equal(schuss.predict(layer, x), exact)
    with pytest.raises(ValueError, match="precision"):
        schuss.predict(layer, x, precision="float16")
