"""A function that is traced once, and stands for every step of a loop or every sample of a batch.

Whatever a gradient rule later reads from the finished body is stacked on demand, and the rule, which runs in
the body's mirror, gets its row.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, NamedTuple

from schuss.core.autograd.joint import result_node
from schuss.core.base import ErrorNode, GradEdge, TapeNode, grad_edge, wrap
from schuss.core.dispatch import COPY, move
from schuss.core.loops.deferred import DeferredTrace
from schuss.core.loops.gradient import BodyTape, Function, Input, Passage, Results
from schuss.core.memory.buffers import TensorStorage, TraceError
from schuss.core.modes import modes
from schuss.core.tracing import LEAKED, Scope, Trace
from schuss.ir import primitives as p
from schuss.ir.graph import Node
from schuss.ir.loops import CARRY

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

_BEYOND_THE_STEP = (
    "A backward pass within the function of `scan` or `vmap` has reached the carry or a row of the input, "
    "and cannot follow them any further. `detach()` them first, or use `schuss.grad`."
)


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
        outputs = [output for group in self.outputs for output in group if output is not None]
        joint = self._joint(outputs) if modes.grad else None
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

    def _joint(self, outputs: list[_Output]) -> TapeNode | None:
        sources = [(source.tape, joint) for source, joint in self.sources]
        self.tape.capture([(y.edge, y.storage) for y in outputs], sources, self.length)
        return self.tape.joint(self.name, self._run_mirror)

    def _run_mirror(
        self, joint: TapeNode, function: Function, carries: list[Tensor], xs: list[Tensor]
    ) -> Results:
        mirror = self.mirror()
        mirror.sources = [(self, joint), *self.sources]
        return mirror(function, carries, xs)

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
        """A new body of this kind, whose steps go the other way."""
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
        inputs: list[Input] = []
        self._recalled: dict[Node, Node] = {}
        beyond, first = ErrorNode(_BEYOND_THE_STEP), len(trace.tape)

        def enter(passage: Passage, x: Tensor, node: Node) -> Tensor:
            inner, outer = wrap(trace.tracer(node, x.storage.device)), edges[len(inputs)]
            # A carry that starts without a history may gain one.
            if outer is not None or (passage is Passage.CARRIED and modes.grad and x.dtype.kind == "f"):
                inner._grad_fn = TapeNode(COPY, {}, [inner.storage], [beyond], inner.storage)
            inputs.append(Input(passage, inner._grad_fn, outer, x.storage))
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

        self.tape = BodyTape(trace.tape[first:], inputs, [y.edge for y in self.outputs.carries])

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
