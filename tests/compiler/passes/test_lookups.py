"""A product with the rows of a small table."""

import numpy as np
import pytest
from interpreter import interpret

import schuss
from schuss.compiler.passes.simplify import simplify
from schuss.core.tracing import Trace
from schuss.ir import primitives as p


@pytest.mark.parametrize(("shape", "is_rewritten"), [((6, 7), True), ((41,), True), ((2, 3), False)])
def test_no_product_runs_over_the_lookups_of_a_small_table(shape, is_rewritten):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(5, 32)), rng.normal(size=(32, 4)), rng.integers(4, size=shape)]
    arrays[0][4] = np.nan  # in a row that is never looked up
    with Trace() as trace:
        value, gradients = schuss.value_and_grad(lambda table, w, ids: (table[ids] @ w).sin().sum(), (0, 1))(
            *(trace.argument(x.shape, x.dtype) for x in arrays)
        )
        graph = trace.finish([value, *gradients])
    simplified = simplify(graph)
    operands = [arg for node in simplified.live() if node.op is p.CONTRACT for arg in node.args]
    assert len(operands) == 6 and all(shape[0] not in arg.shape for arg in operands) == is_rewritten
    for ours, plain in zip(interpret(simplified, arrays)[0], interpret(graph, arrays)[0], strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-10, atol=1e-12, equal_nan=False)
