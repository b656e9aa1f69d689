import numpy as np
import pytest

from schuss.core.jit import executor
from schuss.ir import primitives as p


class Interpreter:
    """A graph's NumPy meaning, with `Program`'s interface."""

    def __init__(self, graph, device):
        self.graph = graph

    def __call__(self, *arguments):
        graph, given = self.graph, iter(arguments)
        values = {node: storage.array for storage, node in graph.states.items()}
        values |= {node: next(given) for node in graph.inputs if node not in values}
        with np.errstate(all="ignore"):
            for node in graph.live():
                if node.op is not p.INPUT:
                    values[node] = np.array(node.op.run(*(values[arg] for arg in node.args), **node.attrs))
                assert (values[node].shape, values[node].dtype) == (node.shape, node.dtype)
        results = [values[node].copy() for node in graph.results()]
        for old, new in zip(graph.updates, results[len(graph.outputs) :], strict=True):
            values[old][...] = new
        return results[: len(graph.outputs)]


@pytest.fixture
def interpreted(monkeypatch):
    """For tests of what is traced, which would otherwise spend their time in LLVM."""
    monkeypatch.setattr(executor, "Program", Interpreter)
