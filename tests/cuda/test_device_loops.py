"""`scan`, `vmap` and packed sequences on the GPU, held against the CPU."""

import numpy as np
import pytest

import schuss
from schuss import nn
from schuss.compiler import Program
from schuss.core.tracing import Trace
from schuss.ir.arrays import to_host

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


@pytest.mark.parametrize("mixes_rows", [False, True])
def test_strips_run_a_whole_loop_in_one_launch_only_if_they_need_nothing_of_each_other(mixes_rows):
    def last_state(xs, w):
        def step(h, x):
            return ((h.flip(0) if mixes_rows else h) @ w + x).tanh(), None

        return schuss.scan(step, xs[0], xs, reverse=True)[0]

    xs, w = schuss.randn(5, 64, 32), schuss.randn(32, 32) / 6
    with Trace() as trace:
        result = last_state(*(trace.argument(each.shape, each.dtype) for each in (xs, w)))
        program = Program(trace.finish([result]), "cuda")
    assert ("64 strips, step after step" in program.explain()) != mixes_rows
    got = to_host(program(xs.numpy(), w.numpy())[0])
    np.testing.assert_allclose(got, last_state(xs, w).numpy(), atol=1e-5)
