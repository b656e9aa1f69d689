"""A backward pass that starts outside a compiled call and goes on through it, as a second program."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from schuss.compiler import Program
from schuss.core.autograd.engine import propagate, tape_of
from schuss.core.autograd.joint import SOLE, JointOp, joint_node, result_node
from schuss.core.base import ErrorNode, GradEdge, TapeNode, grad_edge, wrap
from schuss.core.dispatch import placed
from schuss.core.jit.layouts import fed, strides_of, with_strides
from schuss.core.jit.split import Split
from schuss.core.memory.buffers import Overwritten, TensorStorage, TraceError
from schuss.core.modes import modes, no_grad
from schuss.core.tensors import Tensor
from schuss.core.tracing import Trace
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import Array, Shape
from schuss.ir.sizes import Binding

_ONCE_ONLY = (
    "`create_graph=True` cannot pass through a compiled function from outside. Compile the code that takes "
    "this gradient as well, or call the function as it was before `compile` (a module's `_orig_mod`)."
)
_NEEDS_PYTHON = (
    "A compiled function that has gradient hooks wrote to this argument. Return the new value instead."
)

# From a call's arguments and its results' gradients, by place, to the arguments' gradients, with history.
Replay = Callable[[list[Tensor], dict[int, Tensor]], Sequence[Tensor | None]]


class Call(NamedTuple):
    """What one run of the forward program leaves for the backward pass."""

    arrays: list[Array]  # the arguments, the results, and the residuals if it has saved them
    storages: list[TensorStorage]  # the arguments, the results and the state
    versions: list[int]
    binding: Binding | None  # of its symbolic sizes
    replay: Replay | None


def traced_tape(outputs: Sequence[Tensor], since: int, arguments: Collection[GradEdge]) -> list[TapeNode]:
    """The nodes behind `outputs` that the traced call has made itself."""
    return [node for node in tape_of(outputs, since) if node not in arguments]


class Pullback:
    """Traces the gradient of `outputs`, given by their places among the results, at the end of a trace.

    `arguments` has the place of each argument that requires a gradient. Nothing is compiled for the backward
    pass before one comes. Until then a call that writes to nothing saves nothing either: it can run again.
    """

    def __init__(
        self, trace: Trace, tape: list[TapeNode], outputs: Mapping[int, Tensor], arguments: Mapping[Any, int]
    ) -> None:
        self.places = list(outputs)
        self._boundary = self._end = len(trace.graph.nodes)
        self._seeds: list[Node] = []
        self._gradients: list[Node] = []
        self._sources: list[int | Callable[[], Any]] = []  # an argument's place, or what gives a lasting edge
        self._shapes: list[TensorStorage] = []
        self.failure: str | None = None
        self.needs_python = any(node._hooks or node.retained for node in tape)
        if self.needs_python:
            return
        grads = dict(trace.grads)
        try:
            with trace.undone_on_error(), no_grad():
                written = dict(trace.written)
                self._trace(trace, tape, outputs.values(), arguments)
                if trace.written != written or trace.grads.keys() != grads.keys():
                    raise TraceError
        except TraceError:
            trace.grads, self.needs_python = grads, True
        except Exception as error:  # which eager code raises only if a backward pass comes
            self.failure = str(error)
        self._end = len(trace.graph.nodes)

    def _trace(
        self, trace: Trace, tape: list[TapeNode], outputs: Collection[Tensor], arguments: Mapping[Any, int]
    ) -> None:
        seeds = [trace.argument(x.storage.shape, x.dtype, x.storage.device) for x in outputs]
        self._seeds = [trace.read(seed.storage) for seed in seeds]
        starts: Any = zip(map(grad_edge, outputs), seeds, strict=True)
        inside = set(tape)
        for edge, gradient in propagate(starts, tape, None, retain_graph=True):
            if edge not in inside:
                self._sources.append(arguments[edge] if edge in arguments else _reference(edge))
                self._gradients.append(trace.read(gradient.storage))
                self._shapes.append(Overwritten(gradient.storage, "compiled"))

    def link(
        self,
        graph: Graph,
        changed: Collection[Node],
        device: str,
        saving: bool,
        strides: Sequence[Shape | None],
    ) -> None:
        """`changed` are the arguments that the call writes to."""
        if self.failure or self.needs_python:
            self._sources, self._gradients, self._shapes = [], [], []
        # A leaf that the call made for itself has gone by now.
        kept = [n for n, each in enumerate(self._sources) if isinstance(each, int) or each() is not None]
        sources, self._shapes = [self._sources[n] for n in kept], [self._shapes[n] for n in kept]
        self._edges = [each if isinstance(each, int) else each() for each in sources]
        self._from_arguments = [(n, each) for n, each in enumerate(sources) if isinstance(each, int)]
        self._split = Split(graph, self._boundary, self._seeds, [self._gradients[n] for n in kept], changed)
        self._device, self._results, self._changed = device, graph.outputs, changed
        self._states: list[Any] = list(graph.states)
        self._inputs = list(graph.states.values())
        self._is_symbolic = Binding.present().symbols is not None
        self._takes_strides = device == "cpu" and not self._is_symbolic
        self._backward: dict[object, tuple[Program, list[int]]] = {}
        self._saving, self._strides = False, dict(zip(self._split.arguments, strides, strict=False))
        if kept and (saving or changed or graph.updates):
            self._start_saving()
        else:
            self.forward = Program(with_strides(self._split.forward(saving=False), strides), device)

    def _start_saving(self) -> None:
        split = self._split
        forward = Program(with_strides(split.forward(saving=True), self._strides.values()), self._device)
        known = [*split.arguments, *self._results]
        places = {node: place for place, node in enumerate(known)}
        places.update((node, place) for place, node in enumerate(split.residuals, len(known)))
        places.update((node, place) for place, node in enumerate(split.arguments) if split.relies_on(node))
        self._saved = [places[node] for node in split.saved]
        self._relied_on = [place for place, node in enumerate(known + self._inputs) if split.relies_on(node)]
        self._saves = len(known) + len(split.residuals)
        self.forward, self._saving = forward, True

    def owns(self, node: Node) -> bool:
        """Whether only the backward pass can compute it."""
        return self._boundary <= node.number < self._end

    def record(
        self, arguments: list[Tensor], results: list[Tensor], arrays: list[Array], replay: Replay | None
    ) -> None:
        """Give the results their history. `arrays` are all that the forward program took and gave."""
        if self.failure or self.needs_python:
            for place in self.places:
                results[place]._grad_fn = ErrorNode(self.failure or _NEEDS_PYTHON)
            return
        storages = [x.storage for x in arguments + results] + self._states
        binding = Binding.present() if self._is_symbolic else None
        call = Call(arrays, storages, [(x.root or x).writes for x in storages], binding, replay)
        operands: list[Any] = [*self._shapes, call]
        parents: list[Any] = [*self._edges, None]
        for number, place in self._from_arguments:
            operands[number], parents[number] = storages[place], grad_edge(arguments[place])
        if len(self.places) == 1:  # one node serves
            result = results[self.places[0]]
            result._grad_fn = TapeNode(JointOp("compiled", self._rule), {}, operands, parents, result.storage)
            return
        joint = joint_node("compiled", self._rule, operands, parents)
        for place in self.places:
            results[place]._grad_fn = result_node(joint, place, results[place].storage)

    def _rule(self, joint: TapeNode, gradients: dict[Any, Tensor], wanted: list[bool]) -> Any:
        call: Any = joint.saved[-1]
        if len(self.places) == 1:
            gradients = {self.places[0]: gradients[SOLE]}
        if modes.grad or modes.trace is not None:
            return self._replayed(call, joint, gradients)
        if call.binding is None:
            return self._run(call, gradients, wanted)
        with call.binding:
            return self._run(call, gradients, wanted)

    def _run(self, call: Call, gradients: dict[int, Tensor], wanted: list[bool]) -> list[Tensor | None]:
        if not self._saving:
            self._start_saving()
        arrays, count = call.arrays, len(self._split.arguments)
        if len(arrays) < self._saves:
            _check_versions(call, [*range(count), *range(len(arrays), len(call.storages))])
            arrays = [*arrays[:count], *self.forward(*arrays[:count])]
        else:
            _check_versions(call, self._relied_on)

        operands, seeded = [arrays[place] for place in self._saved], []
        for number, place in enumerate(self.places):
            if place in gradients:
                seed = gradients[place].storage.array
                seeded.append((number, strides := strides_of(seed) if self._takes_strides else None))
                operands.append(fed(seed, strides))
        if (known := self._backward.get(key := (*seeded, *wanted))) is None:
            known = self._backward[key] = self._compile(dict(seeded), wanted)
        parts: list[Tensor | None] = [None] * len(wanted)
        for number, array in zip(known[1], known[0](*operands), strict=True):
            if self._device != "cpu":
                array = placed(array, self._shapes[number].device)
            parts[number] = wrap(storage := TensorStorage(array))
            storage.fresh = True
        return parts

    def _compile(self, seeded: dict[int, Shape | None], wanted: list[bool]) -> tuple[Program, list[int]]:
        """The backward program for these seeds, each with its strides, and the gradients that it gives."""
        graph, reached = self._split.backward(seeded, [n for n, flag in enumerate(wanted) if flag])
        strides = [self._strides.get(x) if self._split.relies_on(x) else None for x in self._split.saved]
        return Program(with_strides(graph, [*strides, *seeded.values()]), self._device), reached

    def _replayed(self, call: Call, joint: TapeNode, gradients: dict[int, Tensor]) -> list[Tensor | None]:
        if call.replay is None:
            raise RuntimeError(_ONCE_ONLY)
        count = len(self._split.arguments)
        _check_versions(call, [n for n in range(count) if self._split.arguments[n] not in self._changed])
        arguments: list[Any] = [wrap(storage) for storage in call.storages[:count]]
        for place, parent in zip(self._edges, joint.parents, strict=False):
            arguments[place] = wrap(call.storages[place], parent) if isinstance(parent, TapeNode) else parent
        found = call.replay(arguments, gradients)
        return [found[place] for place in self._edges]


def _reference(edge: GradEdge) -> Callable[[], Any]:
    return (lambda: edge) if isinstance(edge, TapeNode) else weakref.ref(edge)


def _check_versions(call: Call, places: Sequence[int]) -> None:
    for place in places:
        if ((storage := call.storages[place]).root or storage).writes != call.versions[place]:
            raise Overwritten(storage, "compiled").error()
