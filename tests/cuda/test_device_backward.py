"""A compiled model on the GPU, with `backward()` outside it."""

import copy

import numpy as np
import pytest

import schuss
from schuss import nn

pytestmark = pytest.mark.usefixtures("gpu")


def test_each_gradient_is_that_of_the_cpu_and_lies_with_its_tensor():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    twin, x = copy.deepcopy(model).cuda(), schuss.randn(5, 3, requires_grad=True)
    compiled = schuss.compile(lambda x: twin(x.cuda()))
    expected = schuss.autograd.grad(model(x).square().sum(), [x, *model.parameters()])
    found = schuss.autograd.grad(compiled(x).square().sum(), [x, *twin.parameters()])
    assert [each.device for each in found] == ["cpu", *["cuda"] * 4]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.cpu(), theirs, rtol=1e-4, atol=1e-5)
