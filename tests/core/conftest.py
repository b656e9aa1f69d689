import pytest
from interpreter import interpret

from schuss.core.jit import executor, pullback


class Interpreter:
    """A graph's NumPy meaning, with `Program`'s interface."""

    def __init__(self, graph, device):
        self.graph = graph

    def __call__(self, *arguments):
        graph, given = self.graph, iter(arguments)
        states = {node: storage.array for storage, node in graph.states.items()}
        inputs = [states[node] if node in states else next(given) for node in graph.inputs]
        outputs, after = interpret(graph, inputs)
        for node, old, new in zip(graph.inputs, inputs, after, strict=True):
            if node in graph.updates:
                old[...] = new
        return outputs

    def as_function(self):
        return lambda argument: self(argument)[0]


@pytest.fixture
def interpreted(monkeypatch):
    """For tests of what is traced, which would otherwise spend their time in LLVM."""
    monkeypatch.setattr(executor, "Program", Interpreter)
    monkeypatch.setattr(pullback, "Program", Interpreter)
