"""Sizes that change, on the GPU."""

import numpy as np
import pytest

import schuss


@pytest.mark.usefixtures("gpu")
def test_each_length_has_its_own_result():
    weight = schuss.randn(3, 3)

    def summary(x):
        hidden = (x @ weight.to(x.device)).softmax(0).flip(0)
        return hidden.T @ x / x.shape[0], hidden

    compiled = schuss.compile(summary)
    for length in (5, 9, 7, 20):
        x = schuss.randn(length, 3)
        for ours, theirs in zip(compiled(x.cuda()), summary(x), strict=True):
            assert ours.is_cuda
            np.testing.assert_allclose(ours.cpu().numpy(), theirs.numpy(), atol=1e-5)
    assert compiled.traces == 2
