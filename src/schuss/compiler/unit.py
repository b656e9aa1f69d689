"""The compilation unit: a graph, split into what its code depends on and what is only data to that code."""

from collections.abc import Collection
from copy import copy
from typing import NamedTuple

import numpy as np

from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import Region, Shape
from schuss.ir.sizes import Binding, mapped, source_of
from schuss.ir.storage import Storage, Strided

# The capacity of an argument's first axis if the graph only gathers from it. No address depends on that.
UNBOUNDED = 1 << 40

_FLOAT64 = np.dtype(np.float64)
_BUILT_IN = (0.0, 1.0, -1.0)  # these simplify the code, and are seldom hyperparameters


class Layout(NamedTuple):
    """Of an input. Without strides, the compiler chooses them."""

    strides: Shape | None
    padded: bool = False

    @staticmethod
    def of(storage: Storage, updated: bool) -> "Layout":
        if updated and storage.movable and storage.array.size > 1:
            return Layout(None)
        array = storage.array
        strides = (
            stride // array.itemsize * (n > 1) for stride, n in zip(array.strides, array.shape, strict=True)
        )
        return Layout(tuple(strides), storage.padded)


class CompileUnit:
    """Graphs that differ only in their floating-point constants have the same `structure`, and share code."""

    def __init__(self, graph: Graph, precision: str = "float32", in_series: bool = False) -> None:
        """`in_series`, it has one more constant, the last: whether a run has to prepare the weights."""
        self.graph, self.precision, self.in_series = graph, precision, in_series
        self._unmoved: Collection[int] = ()
        self.storages = {node.attrs["slot"]: storage for storage, node in graph.states.items()}
        nodes = graph.live()
        constants = [node for node in nodes if node.op is p.CONSTANT]
        self._lifted = {node: n for n, node in enumerate(filter(is_data, constants))}
        self.constants = np.array([node.attrs["value"] for node in self._lifted] + [1] * in_series, _FLOAT64)
        number = {node: n for n, node in enumerate(nodes)}.__getitem__
        literals = {node: self._literal(node) for node in constants}
        self.structure = (
            precision,
            in_series and tuple(self.fixed_slots()),
            tuple((node.shape, node.dtype) for node in graph.inputs),
            tuple(
                [
                    literals.get(node) or (node.op, *map(number, node.args), *node.attrs.items())
                    for node in nodes
                ]
            ),
            tuple(map(number, graph.results())),
            tuple(node.attrs["slot"] for node in graph.updates),
        )
        if Binding.present().symbols is not None:  # only to compare it with other traces
            self.structure = mapped(source_of, self.structure)

    def _literal(self, node: Node) -> tuple[object, ...]:
        return node.op, node.dtype, None if node in self._lifted else source_of(node.attrs["value"])

    def layouts(self) -> tuple[Layout | None, ...]:
        """By input; None for an argument, which is C-contiguous."""
        held = {
            node: Layout.of(storage, node in self.graph.updates)
            for storage, node in self.graph.states.items()
        }
        held |= {self.graph.inputs[slot]: Layout(None) for slot in self._unmoved}
        return tuple(map(held.get, self.graph.inputs))

    def fixed_slots(self) -> list[int]:
        """Of the state that it does not update, and of the constants."""
        updated = {node.attrs["slot"] for node in self.graph.updates}
        states = (slot for slot, storage in self.storages.items() if type(storage) is not Strided)
        return [*sorted(set(states) - updated), len(self.graph.inputs)]

    def before_moving(self, slots: Collection[int]) -> "CompileUnit":
        """As it was before these inputs took the layouts that its code chose for them."""
        unit = copy(self)
        unit._unmoved = slots
        return unit

    def generalised(self) -> Graph:
        """The graph with one more input, the last, from which it reads `constants`."""
        from schuss.compiler.passes.simplify import rewrite

        def visit(graph: Graph, original: Node, node: Node) -> Node:
            if original not in self._lifted:
                return node
            at = Region((self._lifted[original],), (1,))
            value = graph.reshape(graph.apply(p.SLICE, graph.inputs[-1], region=at, shape=(1,)), ())
            return graph.apply(p.CAST, value, dtype=node.dtype)

        return rewrite(self.graph, visit, [(self.constants.shape, _FLOAT64)])


def is_data(node: Node) -> bool:
    if node.op is not p.CONSTANT or node.dtype.kind != "f":
        return False
    return type(value := node.attrs["value"]) is float and value not in _BUILT_IN
