"""The passes that every back end starts with: from a graph to fused kernels."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from schuss.compiler.loopir.kernel import Buffer, Kernel
from schuss.compiler.loopir.view_indexing import dense_strides
from schuss.compiler.lowering.fuse import fuse
from schuss.compiler.lowering.inplace import update_in_place
from schuss.compiler.lowering.lower import lower
from schuss.compiler.program import Observer
from schuss.compiler.unit import CompileUnit, Layout
from schuss.ir.graph import Graph


class Kernels(NamedTuple):
    kernels: list[Kernel]  # in an order in which they can run
    movable: list[Buffer]  # the inputs whose strides the back end is to choose
    checks: list[str]


def to_kernels(
    unit: CompileUnit, layouts: Sequence[Layout | None], simplify: Callable[[Graph], Graph], observe: Observer
) -> Kernels:
    graph = unit.generalised()
    observe("trace", graph.__str__)
    graph = simplify(graph)
    observe("simplify", graph.__str__)

    inputs = []
    for slot, (node, layout) in enumerate(zip(graph.inputs, (*layouts, None), strict=True)):
        strides, padded = layout or Layout(dense_strides(node.shape))
        state, size = node in graph.updates, math.prod(node.shape)
        inputs.append(Buffer(node.shape, node.dtype, slot, strides, padded, state, size=size))
    kernels, updates, checks = lower(graph, inputs)
    observe("lower", lambda: listed(kernels))
    kernels = update_in_place(fuse(kernels, updates), updates)
    observe("fuse", lambda: listed(kernels))
    return Kernels(kernels, [buffer for buffer in inputs if buffer.strides is None], checks)


def listed(items: Iterable[object]) -> str:
    return "\n".join(map(str, items))
