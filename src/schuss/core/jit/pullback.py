"""A backward pass that starts outside a compiled call and goes on through it, as a second program."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from schuss.compiler import Program
from schuss.core.autograd.engine import propagate
from schuss.core.autograd.joint import SOLE, JointOp, joint_node, result_node
from schuss.core.base import GradEdge, TapeNode, grad_edge, wrap
from schuss.core.dispatch import placed
from schuss.core.jit import pytree
from schuss.core.jit.layouts import Strides, fed, strides_of, with_strides
from schuss.core.jit.split import Split
from schuss.core.memory.buffers import Overwritten, TensorStorage, TraceError
from schuss.core.modes import modes, no_grad
from schuss.core.tensors import Tensor
from schuss.core.tracing import Trace
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import Array
from schuss.ir.sizes import Binding

NAME = "compiled"  # of its tape nodes

_ONCE_ONLY = (
    "`create_graph=True` and `vmap` cannot pass through a compiled function from outside. Compile the code "
    "that takes this gradient as well, or call the function as it was before (a module's `_orig_mod`)."
)

# From a call's arguments and its results' gradients, by place, to the arguments' gradients, with history.
Replay = Callable[[list[Tensor], dict[int, Tensor]], Sequence[Tensor | None]]


class _Gradient(NamedTuple):
    source: int | Callable[[], Any]  # an argument's place, or what gives the lasting edge that it goes to
    nodes: list[Node]  # a sparse one has its coordinates before its values
    structure: pytree.Structure
    outline: TensorStorage  # its shape, type and device


class TracedGradients:
    """The backward pass from `outputs`, given by their places among the results, added to the end of a trace.

    `arguments` has the place of each argument that requires a gradient.
    """

    def __init__(
        self, trace: Trace, tape: list[TapeNode], outputs: Mapping[int, Tensor], arguments: Mapping[Any, int]
    ) -> None:
        self.places, self.boundary = list(outputs), len(trace.graph.nodes)
        read = {parent for node in tape for parent in node.parents}
        self.inner = {place for place, x in outputs.items() if grad_edge(x) in read}  # which others come from
        self.seeds: list[Node] = []
        self.gradients: list[_Gradient] = []
        self.failure: str | None = None  # which eager code raises only if a backward pass comes
        self.needs_python = any(node._hooks or node.retained for node in tape)
        written, grads = dict(trace.written), dict(trace.grads)
        try:
            with trace.undone_on_error(), no_grad():
                found = [] if self.needs_python else self._trace(trace, tape, outputs.values(), arguments)
                if trace.written != written or trace.grads.keys() != grads.keys():
                    raise TraceError
            self.gradients = found
        except TraceError:
            trace.grads, self.needs_python = grads, True
        except Exception as error:
            self.failure = str(error)
        self._end = len(trace.graph.nodes)

    def _trace(
        self, trace: Trace, tape: list[TapeNode], outputs: Collection[Tensor], arguments: Mapping[Any, int]
    ) -> list[_Gradient]:
        seeds = [trace.argument(x.storage.shape, x.dtype, x.storage.device) for x in outputs]
        self.seeds = [trace.read(seed.storage) for seed in seeds]
        starts: Any = zip(map(grad_edge, outputs), seeds, strict=True)
        inside, found = set(tape), []
        for edge, gradient in propagate(starts, tape, None, retain_graph=True):
            if edge not in inside:
                source = arguments[edge] if edge in arguments else _reference(edge)
                parts, structure = pytree.flatten(gradient)
                nodes = [trace.read(part.storage) for part in parts]
                found.append(_Gradient(source, nodes, structure, Overwritten(gradient.storage, NAME)))
        return found

    def owns(self, node: Node) -> bool:
        """Whether only the backward pass can compute it."""
        return self.boundary <= node.number < self._end


class _Call(NamedTuple):
    """What one run of the forward program leaves for the backward pass."""

    arrays: list[Array]  # the arguments, the results, and the residuals if it has saved them
    storages: list[TensorStorage]  # the arguments, the results and the state
    versions: list[int]
    binding: Binding | None  # of its symbolic sizes
    replay: Replay | None


class Pullback:
    """The programs of a call's forward and backward pass. `changed` are the arguments that it writes to.

    Nothing is compiled for a backward pass before one comes. Until then a call that writes to nothing saves
    nothing either, since it can be run again, unless it is known to be `training`.
    """

    def __init__(
        self,
        traced: TracedGradients,
        graph: Graph,
        changed: Collection[Node],
        device: str,
        training: bool,
        strides: Sequence[Strides],
    ) -> None:
        # A leaf that the call made for itself has gone by now.
        self._gradients = [g for g in traced.gradients if isinstance(g.source, int) or g.source() is not None]
        self._edges = [None if isinstance(g.source, int) else g.source() for g in self._gradients]
        self._outlines = [gradient.outline for gradient in self._gradients]
        self._arguments = [(n, g.source) for n, g in enumerate(self._gradients) if isinstance(g.source, int)]
        self._split = Split(graph, traced.boundary, traced.seeds, [g.nodes for g in self._gradients], changed)
        self._places, self._graph, self._changed, self._device = traced.places, graph, changed, device
        self._inner = traced.inner
        self._states: list[Any] = list(graph.states)
        self._strides = dict(zip(self._split.arguments, strides, strict=False))
        self._is_symbolic = Binding.present().symbols is not None
        self._backward: dict[object, tuple[Program, list[int]]] = {}
        self._saved: list[int] | None = None  # the places of what the backward program takes, in `arrays`
        if self._gradients and (training or changed or graph.updates):
            self._start_saving()
        else:
            self.forward = Program(with_strides(self._split.forward(saving=False), strides), device)

    def _start_saving(self) -> None:
        split, graph = self._split, self._graph
        forward = Program(with_strides(split.forward(saving=True), self._strides.values()), self._device)
        known = [*split.arguments, *graph.outputs]
        places = {node: place for place, node in reversed(list(enumerate(known)))}
        places.update((node, place) for place, node in enumerate(split.residuals, len(known)))
        self._relied_on = [
            n for n, node in enumerate([*known, *graph.states.values()]) if split.relies_on(node)
        ]
        self._array_count = len(known) + len(split.residuals)
        self.forward, self._saved = forward, [places[node] for node in split.saved]

    def record(
        self, arguments: list[Tensor], results: list[Tensor], arrays: list[Array], replay: Replay | None
    ) -> None:
        """Give the results their history. `arrays` are all that the forward program took and gave."""
        storages = [x.storage for x in arguments + results] + self._states
        binding = Binding.present() if self._is_symbolic else None
        call = _Call(arrays, storages, [(x.root or x).writes for x in storages], binding, replay)
        operands: list[Any] = [*self._outlines, call]
        parents: list[Any] = [*self._edges, None]
        for number, place in self._arguments:
            operands[number], parents[number] = storages[place], grad_edge(arguments[place])
        if len(self._places) == 1:  # one node serves
            result = results[self._places[0]]
            result._grad_fn = TapeNode(JointOp(NAME, self._rule), {}, operands, parents, result.storage)
            return
        joint = joint_node(NAME, self._rule, operands, parents)
        for place in self._places:
            results[place]._grad_fn = result_node(joint, place, results[place].storage, place in self._inner)

    def _rule(self, joint: TapeNode, seeds: dict[Any, Tensor], wanted: list[bool]) -> Any:
        call: Any = joint.saved[-1]
        if len(self._places) == 1:
            seeds = {self._places[0]: seeds[SOLE]}
        if modes.grad or modes.trace is not None:
            return self._replayed(call, joint, seeds)
        if call.binding is None:
            return self._run(call, seeds, wanted)
        with call.binding:
            return self._run(call, seeds, wanted)

    def _run(self, call: _Call, seeds: dict[int, Tensor], wanted: list[bool]) -> list[Tensor | None]:
        operands, seeded = self._saved_by(call), []
        for number, place in enumerate(self._places):
            if place in seeds:
                seed = seeds[place].storage.array
                strides = None if self._is_symbolic or self._device != "cpu" else strides_of(seed)
                operands.append(fed(seed, strides))
                seeded.append((number, strides))
        if (known := self._backward.get(key := (*seeded, *wanted))) is None:
            known = self._backward[key] = self._compile(dict(seeded), wanted)
        program, reached = known
        outputs, parts = iter(program(*operands)), list[Tensor | None]([None] * len(wanted))
        for number in reached:
            _, nodes, structure, outline = self._gradients[number]
            if structure is None and self._device == "cpu":
                parts[number] = wrap(storage := TensorStorage(next(outputs)))
                storage.fresh = True
            else:
                storages = [TensorStorage(placed(next(outputs), outline.device)) for _ in nodes]
                parts[number] = pytree.unflatten(structure, map(wrap, storages))
        return parts

    def _saved_by(self, call: _Call) -> list[Array]:
        if self._saved is None:
            self._start_saving()
        arrays, count = call.arrays, len(self._split.arguments)
        if len(arrays) < self._array_count:
            _check_versions(call, [*range(count), *range(len(arrays), len(call.storages))])
            arrays = [*arrays[:count], *self.forward(*arrays[:count])]
        else:
            _check_versions(call, self._relied_on)
        return [arrays[place] for place in self._saved or ()]

    def _compile(self, seeded: dict[int, Strides], wanted: list[bool]) -> tuple[Program, list[int]]:
        """The backward program for these seeds, each with its strides, and the gradients that it gives."""
        split = self._split
        graph, reached = split.backward(seeded, [number for number, flag in enumerate(wanted) if flag])
        strides = [self._strides.get(node) if split.relies_on(node) else None for node in split.saved]
        return Program(with_strides(graph, [*strides, *seeded.values()]), self._device), reached

    def _replayed(self, call: _Call, joint: TapeNode, seeds: dict[int, Tensor]) -> list[Tensor | None]:
        if call.replay is None:
            raise RuntimeError(_ONCE_ONLY)
        given = self._split.arguments
        _check_versions(call, [place for place, node in enumerate(given) if node not in self._changed])
        arguments: list[Any] = [wrap(storage) for storage in call.storages[: len(given)]]
        for number, place in self._arguments:
            parent = joint.parents[number]
            arguments[place] = wrap(call.storages[place], parent) if isinstance(parent, TapeNode) else parent
        found = call.replay(arguments, seeds)
        return [found[place] for _, place in self._arguments]


def _reference(edge: GradEdge) -> Callable[[], Any]:
    return (lambda: edge) if isinstance(edge, TapeNode) else weakref.ref(edge)


def _check_versions(call: _Call, places: Sequence[int]) -> None:
    for place in places:
        if ((storage := call.storages[place]).root or storage).writes != call.versions[place]:
            raise Overwritten(storage, NAME).error()
