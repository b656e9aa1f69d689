"""NumPy's result for any graph: the reference for every back end."""

import numpy as np

from schuss.ir import primitives as p


def interpret(graph, inputs):
    """The outputs, and the inputs' contents afterwards."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    with np.errstate(all="ignore"):
        for node in graph.live():
            if node.op is not p.INPUT:
                values[node] = np.asarray(node.op.run(*(values[arg] for arg in node.args), **node.attrs))
                assert (values[node].shape, values[node].dtype) == (node.shape, node.dtype)
    after = [values[graph.updates.get(node, node)].copy() for node in graph.inputs]
    return [values[node].copy() for node in graph.outputs], after
