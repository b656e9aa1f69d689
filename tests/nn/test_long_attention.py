"""Causal attention runs in blocks of queries once the sequence is long."""

import numpy as np
import pytest
import torch

import schuss
from schuss.core.tracing import Trace
from schuss.ir import primitives as p
from schuss.nn import functional as F


@pytest.mark.parametrize(("queries", "keys"), [(97, 97), (130, 70), (100, 150)])
@pytest.mark.parametrize("mask_shape", [None, (2, 1, 1, -1), (-1,)])
def test_values_and_gradients_agree_with_pytorch(queries, keys, mask_shape, assert_close):
    random = np.random.default_rng(0)
    arrays = [random.standard_normal((2, 3, length, 5)) for length in (queries, keys, keys)]
    visible, mask = np.tri(queries, keys, dtype=bool), None
    if mask_shape:
        mask = random.random([keys if length == -1 else length for length in mask_shape]) < 0.7
        visible = visible & mask

    def results(lib, *masks, **options):
        inputs = [lib.tensor(array, requires_grad=True) for array in arrays]
        output = lib.nn.functional.scaled_dot_product_attention(*inputs, *masks, **options)
        return output, *lib.autograd.grad(output.sin().sum(), inputs)

    expected = results(torch, torch.tensor(visible))
    assert_close(results(schuss, mask, is_causal=True), expected)
    if mask_shape is None:
        assert_close(schuss.compile(lambda: results(schuss, is_causal=True))(), expected)


def test_the_weights_are_whole_and_agree_with_pytorch(assert_close):
    ours, theirs = (lib.nn.MultiheadAttention(6, 2).double() for lib in (schuss, torch))
    ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
    x, future = np.random.default_rng(0).standard_normal((110, 2, 6)), ~np.tri(110, dtype=bool)
    expected = theirs(*[torch.tensor(x)] * 3, attn_mask=torch.tensor(future))
    assert_close(ours(*[schuss.tensor(x)] * 3, is_causal=True), expected)


def test_most_of_the_hidden_half_is_never_computed():
    with Trace() as trace:
        x = trace.argument((1, 1024, 8), schuss.float32)
        graph = trace.finish([F.scaled_dot_product_attention(x, x, x, is_causal=True)])
    assert sum(np.prod(node.shape) for node in graph.live() if node.op is p.EXP) < 0.6 * 1024**2
