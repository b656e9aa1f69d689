"""The passes that every back end starts with: from a graph to fused kernels."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from schuss.compiler.loopir.kernel import Buffer, Kernel
from schuss.compiler.loopir.loops import Repeated, flattened_loops
from schuss.compiler.loopir.view_indexing import dense_strides
from schuss.compiler.lowering.fuse import fuse
from schuss.compiler.lowering.inplace import resolved, update_in_place
from schuss.compiler.lowering.lower import lower
from schuss.compiler.lowering.materialize import materialized
from schuss.compiler.passes.hoist import hoist
from schuss.compiler.passes.narrow import narrow
from schuss.compiler.passes.reroll import reroll
from schuss.compiler.passes.shorter_sums import shorten_sums
from schuss.compiler.passes.slice_writes import write_slices_in_place
from schuss.compiler.passes.sparse_updates import update_rows_in_place
from schuss.compiler.program import Observer
from schuss.compiler.unit import CompileUnit, Layout
from schuss.ir.graph import Graph

Rewrite = Callable[[Graph], Graph]


class Kernels(NamedTuple):
    kernels: list[Kernel]  # in an order in which they can run
    movable: list[Buffer]  # the inputs whose strides the back end is to choose
    checks: list[str]


def to_kernels(
    unit: CompileUnit,
    layouts: Sequence[Layout | None],
    simplify: Rewrite,
    observe: Observer,
    blocking: Rewrite = lambda graph: graph,
    **others: Rewrite,
) -> Kernels:
    """`others` are the back end's further rewrites of the graph, under their names for `explain`."""
    graph = unit.generalised()
    observe("trace", graph.__str__)

    def rerolled(graph: Graph) -> Graph:
        return graph if (rolled := reroll(graph)) is graph else simplify(hoist(rolled))

    shared = {
        "hoist": hoist,
        "narrow": narrow,
        "simplify": simplify,
        "slice_writes": write_slices_in_place,
        "shorter_sums": shorten_sums,
        "blocking": blocking,  # or rerolling would stack the very values that this spares
        "reroll": rerolled,
        "sparse_updates": update_rows_in_place,
    }
    for name, rewrite in (shared | others).items():
        graph = rewrite(graph)
        observe(name, graph.__str__)
    stored = materialized(graph)
    observe("materialize", lambda: listed(node for node in graph.live() if node in stored))

    inputs = []
    for slot, (node, layout) in enumerate(zip(graph.inputs, (*layouts, None), strict=True)):
        strides, padded = layout or Layout(dense_strides(node.shape))
        state, size = node in graph.updates, math.prod(node.shape)
        inputs.append(Buffer(node.shape, node.dtype, slot, strides, padded, state, size=size))
    kernels, updates, checks = lower(graph, inputs, stored)
    observe("lower", lambda: listed(kernels))
    kernels = _fused(kernels, updates.values())
    observe("fuse", lambda: listed(kernels))
    kernels = [each.rewritten(access=resolved) for each in flattened_loops(update_in_place(kernels, updates))]
    observe("inplace", lambda: listed(kernels))
    return Kernels(kernels, [buffer for buffer in inputs if buffer.strides is None], checks)


def _fused(kernels: list[Kernel], kept: Iterable[Buffer]) -> list[Kernel]:
    """A loop's body is a small program of its own, whose state is the carries."""

    def finished(loop: Repeated) -> Repeated:
        body = _fused(loop.body, [*loop.carries.values(), *loop.stacks])
        return loop.with_body(update_in_place(body, loop.carries))

    return fuse([finished(each) if isinstance(each, Repeated) else each for each in kernels], kept)


def listed(items: Iterable[object]) -> str:
    return "\n".join(map(str, items))
