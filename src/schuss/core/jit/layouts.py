"""Arrays that are not contiguous, as a program's arguments. Large ones are read where they lie."""

from collections.abc import Iterable

from schuss.ir.graph import Graph
from schuss.ir.primitives import Array, Shape
from schuss.ir.storage import Strided

Strides = Shape | None  # None for an array that is contiguous, or is to be made so

_MOST_COPIED = 1 << 12  # elements. Copying costs less than a program for each layout.


def strides_of(array: Array) -> Strides:
    return None if array.flags.c_contiguous or array.size <= _MOST_COPIED else array.strides


def fed(array: Array, strides: Strides) -> Array:
    return array if strides or array.flags.c_contiguous else array.copy()


def with_strides(graph: Graph, strides: Iterable[Strides]) -> Graph:
    """Have the graph's arguments come with these strides."""
    states = set(graph.states.values())
    for node, own in zip([node for node in graph.inputs if node not in states], strides, strict=False):
        if own:
            graph.states[Strided(node.shape, node.dtype, own)] = node
    return graph
