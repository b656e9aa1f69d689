"""A graph, ready to run."""

import numpy as np

from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import Array


class Program:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._nodes = graph, graph.live()

    def __call__(self, *arguments: Array, repeat: int = 1) -> list[Array]:
        """Run the graph `repeat` times, and return the last run's outputs as new arrays.

        `arguments` are the inputs that are not states, in order: aligned, C-contiguous and of the declared
        shapes and types. An updated input shares memory with no other. A run in which a check fails raises
        `IndexError` and updates nothing.
        """
        graph, given = self._graph, iter(arguments)
        held = {node: storage.array for storage, node in graph.states.items()}
        inputs = {node: held[node] if node in held else next(given) for node in graph.inputs}
        for _ in range(repeat):
            values: dict[Node, Array] = dict(inputs)
            with np.errstate(all="ignore"):
                for node in self._nodes:
                    if node.op is not p.INPUT:
                        values[node] = np.asarray(node.op.run(*(values[a] for a in node.args), **node.attrs))
            outputs = [values[node].copy() for node in graph.outputs]
            for old, new in [(old, values[new].copy()) for old, new in graph.updates.items()]:
                inputs[old][...] = new
        return outputs
