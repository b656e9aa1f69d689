"""A function that is traced once, and stands for every step of a loop or every sample of a batch.

The body keeps the tape of that one run. To the tape outside it is one joint node, whose rule traces a second
body, the *mirror*, that walks this tape. Whatever a rule reads there from the finished body is stacked on
demand, and the mirror gets its row. A mirror is a body like any other, so derivatives go to any order.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from schuss.core.autograd.engine import propagate
from schuss.core.autograd.joint import joint_node, joint_of, result_node
from schuss.core.base import ErrorNode, GradEdge, TapeNode, grad_edge, wrap
from schuss.core.creation import zeros, zeros_like
from schuss.core.dispatch import COPY, move
from schuss.core.loops.deferred import DeferredTrace
from schuss.core.memory.buffers import TensorStorage, TraceError
from schuss.core.modes import modes
from schuss.core.tracing import LEAKED, Scope, Sealed, Trace
from schuss.ir import primitives as p
from schuss.ir.graph import Node
from schuss.ir.loops import CARRY

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

_BEYOND_THE_STEP = (
    "A backward pass within the function of `scan` or `vmap` has reached the carry or a row of the input, "
    "and cannot follow them any further. `detach()` them first, or use `schuss.grad`."
)


class Results(NamedTuple):
    """What a body's function gives for one step, and what the body gives for them all."""

    carries: Sequence[Any] = ()
    stacks: Sequence[Any] = ()  # as in `sums`, None stays None
    sums: Sequence[Any] = ()


Function = Callable[[list["Tensor"], list["Tensor"]], Results]  # of the carries and the rows


class Passage(Enum):
    """How a value crosses the border of a body. Its gradient crosses in the same way, the other way round."""

    CARRIED = auto()
    BY_ROWS = auto()
    SHARED = auto()  # going in, the same for all steps; coming out, their sum


class _Rows(TensorStorage):
    """Stands for a value at every step, as far as its gradient must match it."""

    def __init__(self, row: TensorStorage, length: int) -> None:
        self.shape, self.dtype, self.device = (length, *row.shape), row.dtype, row.device


class _Input(NamedTuple):
    passage: Passage
    inner: GradEdge | None
    outer: GradEdge | None
    storage: TensorStorage


class _Output(NamedTuple):
    node: Node
    edge: GradEdge | None
    storage: TensorStorage


class Body(Scope):
    """Subclasses say how the steps follow each other, and so what the nodes of the results are."""

    def __init__(self, length: int, reverse: bool = False) -> None:
        super().__init__()
        self.length, self.reverse = length, reverse
        self.sources: list[tuple[Body, TapeNode]] = []  # what this one mirrors, each with its joint node

    def __call__(self, function: Function, carries: Sequence[Tensor], xs: Sequence[Tensor]) -> Results:
        deferred = DeferredTrace() if modes.trace is None else None
        with deferred or nullcontext(modes.trace) as trace:
            assert trace is not None
            self.trace: Trace = trace
            self.record(function, carries, xs)
            nodes = self.close()
        joint = self._joint() if modes.grad else None
        outputs = [output for group in self.outputs for output in group if output is not None]
        if deferred is None:
            values = [
                wrap(trace.tracer(node, y.storage.device)) for node, y in zip(nodes, outputs, strict=True)
            ]
        else:
            deferred.keeps = joint is not None
            values = [move(x, y.storage.device) for x, y in zip(deferred.run(nodes), outputs, strict=True)]

        def result(passage: Passage, place: int, output: _Output | None) -> Tensor | None:
            if output is None:
                return None
            value = values.pop(0)
            if joint is not None and output.edge is not None:
                key = passage, place if passage is Passage.CARRIED else output.edge
                value._grad_fn = result_node(joint, key, value.storage)
            return value

        pairs = zip(Passage, self.outputs, strict=True)
        return Results(*([result(passage, *each) for each in enumerate(group)] for passage, group in pairs))

    def close(self) -> list[Node]:
        """The nodes of the results that are not None, in order."""
        raise NotImplementedError

    def stacked(self, node: Node) -> Node:
        """Its value at every step of this finished body."""
        raise NotImplementedError

    def is_recomputed(self, node: Node) -> bool:
        """Whether a mirror computes it again from its operands, rather than have it stacked."""
        return False

    def mirror(self) -> Body:
        raise NotImplementedError

    # Tracing

    def record(self, function: Function, carries: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
        self.trace_step(function, carries, xs, ())

    def trace_step(
        self,
        function: Function,
        carries: Sequence[Tensor],
        xs: Sequence[Tensor],
        changing: Sequence[TensorStorage],
    ) -> None:
        """Trace `function`. What it writes to tensors from outside is taken back, and left in `writes`.

        Those that are `changing` are carried from step to step, as the `carries` are.
        """
        trace, graph = self.trace, self.trace.graph
        outer = trace.scopes[-1] if trace.scopes else None
        self.step = graph.loop(None, self.length, self.reverse, outer.step if outer else None)
        self.mirrors: dict[Node, tuple[Body, Node]] = {
            source.step: (source, self.step) for source, _ in self.sources
        }
        if isinstance(outer, Body):
            self.mirrors = outer.mirrors | self.mirrors
        storages = [*(x.storage for x in carries), *changing]
        self.carries = [graph.apply(CARRY, self.step, trace.read(storage)) for storage in storages]
        rows = [graph.apply(p.GATHER, trace.read(x.storage), self.step) for x in xs]
        edges = [grad_edge(x) if modes.grad else None for x in (*carries, *xs)]
        self.inputs: list[_Input] = []
        self._recalled: dict[Node, Node] = {}
        beyond, first = ErrorNode(_BEYOND_THE_STEP), len(trace.tape)

        def enter(passage: Passage, x: Tensor, node: Node) -> Tensor:
            inner, outer = wrap(trace.tracer(node, x.storage.device)), edges[len(self.inputs)]
            # A carry that starts without a history may gain one.
            if outer is not None or (passage is Passage.CARRIED and modes.grad and x.dtype.kind == "f"):
                inner._grad_fn = TapeNode(COPY, {}, [inner.storage], [beyond], inner.storage)
            self.inputs.append(_Input(passage, inner._grad_fn, outer, x.storage))
            return inner

        def leave(y: Tensor | None) -> _Output | None:
            return None if y is None else _Output(trace.read(y.storage), grad_edge(y), y.storage)

        with trace.within(self):
            for storage, node in zip(changing, self.carries[len(carries) :], strict=True):
                trace.write(storage, node)
            results = function(
                [enter(Passage.CARRIED, *pair) for pair in zip(carries, self.carries, strict=False)],
                [enter(Passage.BY_ROWS, *pair) for pair in zip(xs, rows, strict=True)],
            )
            self.outputs = Results(*(list(map(leave, group)) for group in results))

        # Inner bodies have sealed theirs. The result of an older operation belongs with its joint node.
        made = {node for node in trace.tape[first:] if node.error is None}
        self.tape = {node for node in made if (joint_of(node) or node) in made}
        self._set_error(LEAKED)

    def _set_error(self, error: str | None) -> None:
        for node in self.tape:
            node.error = error

    def recall(self, step: Node, node: Node) -> Node:
        if step not in self.mirrors:
            raise TraceError(LEAKED)
        return self._row_of(node, self.mirrors[step][0].trace)

    def _row_of(self, node: Node, origin: Trace) -> Node:
        """What stands in this mirror for a node of the graph of `origin`."""
        graph = self.trace.graph
        if node in self._recalled:
            return self._recalled[node]
        if node.step is None or node.step not in self.mirrors:
            if origin is self.trace:
                return node
            assert isinstance(origin, DeferredTrace)
            row = self.trace.read(origin.values([node])[0].storage)
        else:
            source, step = self.mirrors[node.step]
            if node is source.step:
                row = step
            elif source.is_recomputed(node):
                row = graph.apply(node.op, *(self._row_of(arg, origin) for arg in node.args), **node.attrs)
            else:
                row = graph.apply(p.GATHER, self._row_of(source.stacked(node), origin), step)
        self._recalled[node] = row
        return row

    # Gradients

    def owns(self, edge: GradEdge) -> bool:
        return isinstance(edge, TapeNode) and (joint_of(edge) or edge) in self.tape

    def _joint(self) -> TapeNode | None:
        """Finds what else the body has read that has a history, and makes the node that leads to it all."""
        starts = {each.inner for each in self.inputs}
        read: dict[GradEdge | None, TensorStorage] = {}
        for node in sorted(self.tape - starts, key=operator.attrgetter("serial")):
            read.update(zip(node.parents, node.saved[1:], strict=True))
        read.update((y.edge, y.storage) for group in self.outputs for y in group if y is not None)
        for edge, storage in read.items():
            if edge is None or self.owns(edge) or _is_inner_leaf(edge):
                continue
            if joint := next((joint for source, joint in self.sources if source.owns(edge)), None):
                rows = _Rows(storage, self.length)
                self.inputs.append(
                    _Input(Passage.BY_ROWS, edge, result_node(joint, (Passage.BY_ROWS, edge), rows), rows)
                )
            else:
                self.inputs.append(_Input(Passage.SHARED, edge, edge, storage))
        parents = [each.outer for each in self.inputs]
        if all(parent is None for parent in parents):
            return None
        return joint_node(self.name, self._backward, [each.storage for each in self.inputs], parents)

    def _backward(self, joint: TapeNode, gradients: dict[Any, Tensor], wanted: list[bool]) -> list[Any]:
        ends, stacks, sums = (
            {key: g for (kind, key), g in gradients.items() if kind is each} for each in Passage
        )
        reached, carried = self._reached([*stacks, *sums], list(ends))
        starts = {each.inner for each in self.inputs}
        tape = sorted(
            (edge for edge in reached - starts if self.owns(edge)), key=operator.attrgetter("serial")
        )
        asked = [place for place, each in enumerate(self.inputs) if wanted[place] and each.inner in reached]
        places = Results(
            carried, *([n for n in asked if self.inputs[n].passage is each] for each in list(Passage)[1:])
        )
        targets: set[Any] = {self.inputs[place].inner for group in places for place in group}

        def step(carries: list[Tensor], rows: list[Tensor]) -> Results:
            nexts = (self.outputs.carries[place].edge for place in carried)
            seeds = [*zip(nexts, carries, strict=True), *zip(stacks, rows, strict=True), *sums.items()]
            with self._unsealed():
                flow = propagate([seed for seed in seeds if seed[0] is not None], tape, targets, True)
                found = {edge: g for edge, g in flow if edge in targets}
            earlier, *others = ([found.get(self.inputs[place].inner) for place in group] for group in places)
            return Results(
                [zeros_like(c) if g is None else g for g, c in zip(earlier, carries, strict=True)], *others
            )

        mirror = self.mirror()
        mirror.sources = [(self, joint), *self.sources]
        last = [ends[place] if place in ends else _zeros(self.inputs[place].storage) for place in carried]
        results = mirror(step, last, list(stacks.values()))
        parts = {
            place: g for group in zip(places, results, strict=True) for place, g in zip(*group, strict=True)
        }
        return [
            parts.get(place) if self.inputs[place].inner in reached else None for place in range(len(wanted))
        ]

    def _reached(self, seeds: list[GradEdge], carried: list[int]) -> tuple[set[Any], list[int]]:
        """Where gradients go from `seeds` and from some carries' next values; and all carries on the way."""
        places = {each.inner: place for place, each in enumerate(self.inputs)}
        waiting = [*seeds, *(self.outputs.carries[place].edge for place in carried)]
        reached: set[Any] = set()
        while waiting:
            if (edge := waiting.pop()) is None or edge in reached:
                continue
            reached.add(edge)
            if edge not in places:
                waiting += edge.parents if isinstance(edge, TapeNode) and self.owns(edge) else ()
            elif self.inputs[place := places[edge]].passage is Passage.CARRIED and place not in carried:
                carried.append(place)
                waiting.append(self.outputs.carries[place].edge)
        return reached, sorted(carried)

    @contextmanager
    def _unsealed(self) -> Iterator[None]:
        self._set_error(None)
        try:
            yield
        finally:
            self._set_error(LEAKED)


def _is_inner_leaf(edge: GradEdge) -> bool:
    return not isinstance(edge, TapeNode) and isinstance(edge.storage.root or edge.storage, Sealed)


def _zeros(like: TensorStorage) -> Tensor:
    return zeros(like.shape, dtype=like.dtype, device=like.device)
