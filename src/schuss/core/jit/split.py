"""Cuts the graph of a forward and a backward pass in two. What the second takes from the first is *saved*.

    h = x @ w; y = exp(h + 1)              forward(x):         h = x @ w; return exp(h + 1)
    dh = seed * y; dw = x.T @ dh     →     backward(x, y, seed):          return x.T @ (seed * y)

A value that the compiler would not store within one program is not saved either, but computed again.
"""

import copy
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node, ancestors, step_of
from schuss.ir.loops import EXITS, LOOP
from schuss.ir.primitives import OpKind
from schuss.ir.sizes import Binding


class Split:
    """The first `boundary` nodes of `graph` are the forward pass, and `graph.outputs` are its results.

    The backward pass leads from the arguments `seeds` to `gradients`, each of which has its values last.
    Inputs and results may be written to before it runs, so it relies only on those that its rules name, as an
    eager one does. `changed` are the arguments that the forward pass writes to.
    """

    def __init__(
        self,
        graph: Graph,
        boundary: int,
        seeds: Sequence[Node],
        gradients: Sequence[Sequence[Node]],
        changed: Collection[Node] = (),
    ) -> None:
        self._graph, self._boundary, self._seeds, self._gradients = graph, boundary, seeds, gradients
        self._results = [node for parts in gradients for node in parts]
        self._changed = {*changed, *graph.updates}
        self._storages = {node: storage for storage, node in graph.states.items()}
        self.arguments = [n for n in graph.inputs if n.number < boundary and n not in self._storages]

    def forward(self, saving: bool) -> Graph:
        """With `saving`, the residuals follow the results."""
        outputs = [*self._graph.outputs, *(self.residuals if saving else ())]
        needed = set(ancestors(self._graph.nodes, [*outputs, *self._graph.updates]))
        nodes = [node for node in self._graph.nodes if node.number < self._boundary or node in needed]
        graph, copies = self._copy(nodes, self.arguments)
        graph.outputs = [copies[node] for node in outputs]
        graph.updates = {copies[old]: copies[new] for old, new in self._graph.updates.items()}
        return graph

    def backward(self, seeded: Collection[int], wanted: Iterable[int]) -> tuple[Graph, list[int]]:
        """From the saved values and these seeds. It gives those of the wanted gradients that they reach."""
        seeds = [self._seeds[number] for number in seeded]
        unreached = self._after(set(self._seeds).difference(seeds)) - self._after(seeds)
        zeros = {node for node in unreached if node.step is None and node.op is not LOOP}  # a carry may fill
        graph, copies = self._copy(self._plan[0], [*self.saved, *seeds], zeros)
        reached = [number for number in wanted if self._gradients[number][-1] not in zeros]
        graph.outputs = [copies[node] for number in reached for node in self._gradients[number]]
        return graph, reached

    @property
    def saved(self) -> list[Node]:
        """The arguments, results and residuals that the backward pass takes."""
        return self._plan[1]

    @property
    def residuals(self) -> list[Node]:
        """What the forward pass stores only for the backward pass."""
        return [node for node in self.saved if node not in self._given]

    def relies_on(self, node: Node) -> bool:
        """Whether this input or result must be unchanged when the backward pass comes."""
        return node in self._given

    @cached_property
    def _given(self) -> set[Node]:
        """The inputs and results that a gradient rule reads, as they are or through views."""
        named = {arg for node in self._late for arg in node.args}.union(self._results)
        for node in reversed(self._graph.nodes):
            if node in named and node.op.kind is OpKind.VIEW:
                named.add(node.args[0])
        return named.intersection((*self._graph.inputs, *self._graph.outputs)) - self._changed

    @cached_property
    def _joint(self) -> Graph:
        joint = copy.copy(self._graph)
        joint.outputs = [*joint.outputs, *self._results]
        return joint

    @cached_property
    def _late(self) -> set[Node]:
        """The nodes of the backward pass. What it adds to a loop of the forward pass belongs to that."""

        def is_late(node: Node) -> bool:
            step = step_of(node) if node.op in EXITS else node.step
            return min(node.number, (step or node).number) >= self._boundary

        return set(filter(is_late, self._joint.live()))

    @cached_property
    def _plan(self) -> tuple[list[Node], list[Node]]:
        """What the backward pass computes or reads in place, and what it is handed."""
        from schuss.compiler.cpu.cost_model import CpuCostModel
        from schuss.compiler.lowering.materialize import materialized
        from schuss.compiler.passes.blocking import recomputed

        with Binding(None):  # a choice that suits the traced sizes is right at any
            nodes, stored = self._joint.live(), materialized(self._joint)
            vast = recomputed(self._joint, CpuCostModel().blocking)  # as attention's scores are
        repeatable: set[Node] = set()  # from what is in memory anyway
        in_memory = {node for node in stored if node.op is not p.INPUT} | self._given
        for node in nodes:
            is_cheap = node.op.kind in (OpKind.ELEMENTWISE, OpKind.VIEW, OpKind.SOURCE) and node not in stored
            if is_cheap and all(arg in repeatable or arg in in_memory for arg in node.args):
                repeatable.add(node)

        needed = self._late.union(self._results)
        computed: list[Node] = []
        saved: list[Node] = []
        for node in reversed(nodes):
            if node not in needed or node in self._seeds:
                continue
            if node.op is p.INPUT:
                is_computed = node in self._storages and node not in self._changed
                is_computed &= node in self._given or node in self._late
            else:
                is_computed = node in self._late or node.op.kind is OpKind.VIEW
                is_computed |= (node in repeatable or node in vast) and node not in self._given
            (computed if is_computed else saved).append(node)
            needed.update(node.args if is_computed else ())
        return computed[::-1], saved[::-1]

    def _after(self, sources: Iterable[Node]) -> set[Node]:
        """These, and all that depends on them."""
        found = set(sources)
        for node in self._graph.nodes[self._boundary :]:
            if not found.isdisjoint(node.args):
                found.add(node)
        return found

    def _copy(
        self, nodes: Iterable[Node], arguments: Iterable[Node], zeros: Collection[Node] = ()
    ) -> tuple[Graph, dict[Node, Node]]:
        graph = Graph()
        copies = {node: graph.argument(node.shape, node.dtype) for node in arguments}

        def copy_of(node: Node) -> Node:
            if node in zeros:
                return graph.broadcast(graph.constant(0, node.dtype), node.shape)
            return copies[node]

        for node in nodes:
            if node in copies or node in zeros:
                continue
            graph.origin = node.origin
            if node in self._storages:
                copies[node] = graph.state(self._storages[node])
            else:
                copies[node] = graph.apply(node.op, *map(copy_of, node.args), **node.attrs)
        return graph, copies
