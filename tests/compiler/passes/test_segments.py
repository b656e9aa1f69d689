import numpy as np
import pytest

import schuss
from schuss.compiler.cpu import pipeline
from schuss.compiler.cpu.runtime import settings
from schuss.compiler.unit import CompileUnit

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("width", [(), (8,)])
def test_a_million_terms_in_one_place_keep_their_digits(width):
    add = schuss.compile(
        lambda rows: schuss.zeros(3, *width).index_add(0, rows, schuss.full((10**6, *width), 0.1))
    )
    total = add(np.ones(10**6, np.int64)).numpy()
    np.testing.assert_allclose(total[1], 1e5, rtol=1e-5)
    assert not total[::2].any()


def passing(h, weights, source, target):
    """The gradients of weighted message passing."""

    def total(h, weights):
        sent = h[source] * weights[:, None]
        return schuss.zeros_like(h).scatter_add(0, target[:, None].expand_as(sent), sent).tanh().sum()

    return schuss.cat([g.flatten() for g in schuss.grad(total, argnums=(0, 1))(h, weights)])


def edges(nodes, count, width):
    ends = (nodes * RNG.random((2, count)) ** 3).astype(np.int64)  # some nodes have hundreds, and some none
    return RNG.standard_normal((nodes, width), np.float32), RNG.standard_normal(count, np.float32) / 20, *ends


def test_no_array_of_edges_by_features_is_stored(traced):
    graph = traced(passing, *edges(500, 40_000, 32))
    executable = pipeline.compile_unit(CompileUnit(graph), settings.current_target(), 1)
    assert executable.arena_bytes < 40_000 * 32 * 4 / 2


def test_threads_share_the_rows_and_change_no_bit(threads):
    arrays, results = edges(3001, 20_000, 21), []
    for count in (1, 3):
        threads(count)
        results.append(schuss.compile(passing)(*arrays).numpy())
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], passing(*map(schuss.tensor, arrays)).numpy(), atol=1e-4)
