"""Computing only what a slice or a gather reads."""

import numpy as np
import pytest
from interpreter import interpret
from random_graphs import RandomGraph

import schuss
from schuss import nn
from schuss.compiler.passes import narrow as module
from schuss.compiler.passes.builders import permuted, sliced
from schuss.compiler.passes.narrow import narrow
from schuss.core.tracing import Trace
from schuss.ir import primitives as p
from schuss.nn import functional as F

LENGTH = 13


def traced(function, *arrays):
    with Trace() as trace:
        return trace.finish(list(function(*(trace.argument(x.shape, x.dtype) for x in arrays))))


def long_products(graph):
    return sum(node.op is p.CONTRACT and LENGTH in node.shape[:-1] for node in graph.live())


def block(x, w):
    scores = (x @ w) @ x.mT
    gate, value = (F.layer_norm(scores.softmax(-1) @ x, (6,)) @ w).chunk(2, -1)
    return schuss.cat([gate.sigmoid() * value, gate], -1) @ w


@pytest.mark.parametrize(
    ("select", "is_narrowed"),
    [
        (lambda y, at: [y[:, -1]], True),
        (lambda y, at: [y[1:, 2:9:4, 1:]], True),
        (lambda y, at: [y[:, at.argsort()[:2]]], True),
        (lambda y, at: [y[:, at[0]]], True),
        (lambda y, at: [y[:, -1], y[:, 0]], False),
        (lambda y, at: [y[:, -1], y], False),
        (lambda y, at: [y[:, y[0, :, 0].argmax()]], False),
        (lambda y, at: [y.cumsum(1)[:, -1]], False),
        (lambda y, at: [y.softmax(1)[:, -1]], False),
    ],
)
def test_products_shrink_to_the_positions_that_are_read(select, is_narrowed):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(2, LENGTH, 6)), rng.normal(size=(6, 6)), np.array([7, 0, 3])]
    graph = traced(lambda x, w, at: select(block(x, w), at), *arrays)
    narrowed = narrow(graph)
    assert long_products(narrowed) == (0 if is_narrowed else 5)
    for ours, plain in zip(interpret(narrowed, arrays)[0], interpret(graph, arrays)[0], strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-10, strict=True)


def test_random_graphs_keep_their_results(monkeypatch):
    monkeypatch.setattr(module, "_LEAST_GAIN", 1)
    changed = 0
    for seed in range(200):
        case, rng = RandomGraph(seed, operations=10), np.random.default_rng(seed)
        graph = case.graph
        for x in graph.outputs[:]:
            graph.outputs.remove(x)
            if x.shape and 0 not in x.shape:
                axis = int(rng.integers(len(x.shape)))
                if seed % 2:
                    graph.outputs.append(sliced(graph, x, {axis: range(x.shape[axis] - 1, -1, -3)}))
                else:
                    x = permuted(graph, x, (axis, *(n for n in range(len(x.shape)) if n != axis)))
                    graph.outputs.append(graph.apply(p.GATHER, x, graph.constant(x.shape[0] - 1, p.INT64)))
        narrowed = narrow(graph)
        changed += narrowed is not graph
        np.testing.assert_equal(interpret(narrowed, case.contents()), interpret(graph, case.contents()))
    assert changed > 10


def test_an_index_is_checked_even_where_its_row_is_not_read():
    table, layer = nn.Embedding(5, 4), nn.Linear(4, 3)
    last = schuss.compile(lambda ids: layer(table(ids))[-1])
    with schuss.no_grad():
        for length in 9, 10, 11:  # exact, then padded
            ids = schuss.randint(5, (length,))
            np.testing.assert_allclose(last(ids).numpy(), layer(table(ids))[-1].numpy(), 1e-5, 1e-6)
        with pytest.raises(IndexError):
            last(schuss.tensor([7] + [0] * 11))
