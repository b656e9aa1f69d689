"""Causal attention in blocks of queries, grouped queries, and added keys."""

import numpy as np
import pytest
import torch

import schuss
from schuss.core.tracing import Trace
from schuss.ir import primitives as p
from schuss.nn import attention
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


@pytest.mark.parametrize("heads", [(6, 2, 2), (6, 1, 3)])
def test_grouped_queries_agree_with_pytorch(heads, assert_close):
    arrays = [np.random.default_rng(n).standard_normal((2, count, 7, 4)) for n, count in enumerate(heads)]

    def results(lib):
        inputs = [lib.tensor(array, requires_grad=True) for array in arrays]
        output = lib.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
        return output, *lib.autograd.grad(output.sin().sum(), inputs)

    assert_close(results(schuss), results(torch))
    with pytest.raises(ValueError, match="must divide"):
        F.scaled_dot_product_attention(*map(schuss.ones, [(3, 2, 2), (2, 2, 2), (2, 2, 2)]), enable_gqa=True)


@pytest.mark.parametrize("added", [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("need_weights", [False, True])
def test_added_keys_agree_with_pytorch(added, batch, need_weights, assert_close):
    ours, theirs = (
        lib.nn.MultiheadAttention(6, 2, 0, True, *added, 4, 5).double() for lib in (schuss, torch)
    )
    ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
    arrays = [np.random.default_rng(width).standard_normal((7, *batch, width)) for width in (6, 4, 5)]
    padding, future = np.arange(7) == np.full((*batch, 1), 3), ~np.tri(7, dtype=bool)

    def results(lib, layer, padding):
        masks = None if padding is None else lib.tensor(padding), need_weights, lib.tensor(future)
        return layer(*map(lib.tensor, arrays), *masks, is_causal=True)[: 1 + need_weights]

    for each in (padding, None):
        assert_close(results(schuss, ours, each), results(torch, theirs, each))


def test_causal_blocks_at_changing_lengths(assert_close, monkeypatch):
    monkeypatch.setattr(attention, "_SHORTEST_SYMBOLIC_BLOCK", 8)
    step = schuss.compile(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True))
    for length in (17, 18, 19, 20, 31, 21):
        x = np.random.default_rng(length).standard_normal((length, 2))
        expected = torch.nn.functional.scaled_dot_product_attention(*[torch.tensor(x)] * 3, is_causal=True)
        assert_close(step(schuss.tensor(x)), expected)
