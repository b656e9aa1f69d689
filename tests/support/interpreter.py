"""NumPy's result for any graph: the reference for every back end."""

import numpy as np

from schuss.compiler import Program
from schuss.compiler.unit import UNBOUNDED
from schuss.ir import primitives as p
from schuss.ir.loops import STACK
from schuss.ir.nesting import Loop, nested


class Interpreted(Program):
    """A back end for tests that are not about native code. Compiling would take a hundred times as long."""

    def _prepare(self):
        pass

    def __call__(self, *arguments, repeat=1):
        given, graph, states = iter(arguments), self._unit.graph, self._unit.storages
        inputs = [states[n].array if n in states else next(given) for n in range(len(graph.inputs))]
        for node, x in zip(graph.inputs, inputs, strict=True):
            assert node.shape in (x.shape, (UNBOUNDED, *x.shape[1:]))
        for _ in range(repeat):
            outputs, after = interpret(graph, inputs)
            for node, old, new in zip(graph.inputs, inputs, after, strict=True):
                if node in graph.updates:
                    old[...] = new
        return outputs


def interpret(graph, inputs):
    """The outputs, and the inputs' contents afterwards."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    with np.errstate(all="ignore"):
        _run(nested(graph.live()), values)
    after = [values[graph.updates.get(node, node)].copy() for node in graph.inputs]
    return [values[node].copy() for node in graph.outputs], after


def _run(items, values):
    for node in items:
        if isinstance(node, Loop):
            _run_loop(node, values)
        elif node.op is not p.INPUT:
            values[node] = np.asarray(node.op.run(*(values[arg] for arg in node.args), **node.attrs))
            assert (values[node].shape, values[node].dtype) == (node.shape, node.dtype)


def _run_loop(loop, values):
    # Rows past the count hold anything, so here they hold what shows.
    stacks = {
        node: np.full(node.shape, np.nan if node.dtype.kind == "f" else 99, node.dtype)
        for node in loop.results
        if node.op is STACK
    }
    values.update({carry: values[carry.args[1]] for carry in loop.carries})
    assert 0 <= values[loop.count] <= loop.step.attrs["length"]
    for step in range(values[loop.count])[:: -1 if loop.step.attrs["reverse"] else 1]:
        values[loop.step] = np.array(step)
        _run(loop.body, values)
        for node, rows in stacks.items():
            rows[step] = values[node.args[1]]
        values.update({carry: values[new] for carry, new in loop.carries.items()})
    values.update({node: stacks[node] if node in stacks else values[node.args[1]] for node in loop.results})
