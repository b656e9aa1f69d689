"""`scan`, `vmap` and packed sequences on the GPU, held against the CPU."""

import numpy as np
import pytest

import schuss
from schuss import nn

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("wrapper", [lambda f: f, schuss.compile], ids=["eager", "compiled"])
def test_a_mapped_recurrence_and_its_gradient_stay_on_the_gpu(wrapper):
    layer, x, lengths = nn.GRU(3, 4), schuss.randn(2, 5, 3, 3), schuss.tensor([5, 1, 3])

    def results(x):
        outputs = schuss.vmap(lambda batch: layer(batch, lengths=lengths)[0])(x)
        return outputs, *schuss.autograd.grad(outputs.sin().sum(), layer.weight_hh_l0)

    expected = results(x)
    layer.cuda()
    for got, truth in zip(wrapper(results)(x.cuda()), expected, strict=True):
        assert got.device == "cuda"
        np.testing.assert_allclose(got.numpy(force=True), truth.numpy(), rtol=2e-4, atol=2e-5)
