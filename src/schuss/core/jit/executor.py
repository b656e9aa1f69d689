"""One traced call of a compiled function: its program, and the effects that a run must repeat."""

import copy
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

from schuss.compiler import Program
from schuss.core.autograd.engine import tape_of
from schuss.core.base import DISCARDED, ErrorNode, GradEdge, TapeNode, grad_edge, wrap
from schuss.core.dispatch import COPY, placed
from schuss.core.jit import pytree
from schuss.core.jit.guards.backstop import Computation
from schuss.core.jit.guards.checks import PLAIN, all_alike, fingerprint
from schuss.core.jit.guards.variables import Variable
from schuss.core.jit.layouts import Strides, with_strides
from schuss.core.jit.pullback import Pullback, Replay, TracedGradients
from schuss.core.jit.records import opened
from schuss.core.jit.versioned import clock
from schuss.core.memory.buffers import Pinned, TensorStorage, TraceError
from schuss.core.modes import GradMode
from schuss.core.tensors import Tensor
from schuss.core.tracing import LocatedGraph, Trace, refuse_overlap
from schuss.ir import profiling
from schuss.ir.arrays import is_array, on_cuda
from schuss.ir.graph import Node
from schuss.ir.primitives import Array, Shape
from schuss.ir.sizes import Formula, is_symbolic
from schuss.ir.storage import Storage

Kept = Callable[[Trace], list[Variable]]  # finds where a call that has returned has left tensors

_CUT_OFF = (
    "The backward pass reached an argument of the compiled function that was computed outside it. "
    "Compute it inside, or pass it with `detach()`."
)
_FREED = (
    "The compiled function that made this tensor has freed its graph, in a backward pass of its own. "
    "Pass `retain_graph=True` to that one, or `detach()` the tensor."
)
_NEEDS_PYTHON = (
    "A compiled function that has gradient hooks wrote to this argument. Return the value instead."
)


class CallTrace(Trace):
    """A trace in which gradients left by earlier calls are arguments, since each call brings new ones."""

    def __init__(self, kept: Kept = lambda _: []) -> None:
        super().__init__()
        self.kept, self._since = kept, ErrorNode(_CUT_OFF).serial
        self.keeps_layouts = False  # of the state that it writes, since other programs do the heavy work
        self.histories: dict[GradEdge, int] = {}  # of the arguments that have one, each with its place
        self.placeholders: list[tuple[Tensor, Node]] = []
        self.earlier: dict[Tensor, Tensor | None] = {}
        self.assigned: dict[Tensor, Node] = {}
        self.arrays: dict[TensorStorage, object] = {}

    def placeholder(self, x: Tensor, shape: Shape | None = None) -> Tensor:
        traced = self.argument(shape or x.shape, x.dtype, x.device)
        self.placeholders.append((traced, self.read(traced.storage)))
        if x.requires_grad:
            traced._grad_fn = ErrorNode(_CUT_OFF)
            self.histories[traced._grad_fn] = len(self.placeholders) - 1
        return traced

    def behind(self, outputs: Iterable[Tensor]) -> list[TapeNode]:
        """The nodes that lead to `outputs`, and that the call has made itself."""
        return [node for node in tape_of(outputs, self._since) if node not in self.histories]

    def earlier_grad(self, tensor: Tensor) -> Tensor | None:
        gradient = super().earlier_grad(tensor)
        self.earlier[tensor] = None if gradient is None else self.placeholder(gradient.detach())
        return self.earlier[tensor]

    def assign(self, tensor: Tensor, value: Node) -> None:
        self.assigned[tensor] = value  # until `Executor.link` knows whether the old memory may be used

    def carry(self, namespace: dict[str, Any], name: str, value: Tensor) -> None:
        """The caller may hold the old tensor, so the assignment stands, as a change to Python state."""

    def borrow(self, storage: TensorStorage) -> TensorStorage:
        storage = super().borrow(storage)
        contents = fingerprint(storage.array)
        if self.arrays.setdefault(storage, contents) != contents:
            raise TraceError(
                f"The compiled function changes a NumPy array of shape {storage.shape} after using it as a "
                "tensor, but the program reads it only when the function has returned. Use a copy each time."
            )
        return storage


class _Output(NamedTuple):
    place: int


class Executor:
    """A call's program, with the effects that each run repeats on Python's objects.

    Between `__init__` and `link` the caller drops its references to traced tensors. Whatever is alive after
    that has escaped into the user's objects, and gets its value from the first run.
    """

    def __init__(self, trace: CallTrace, result: Any, arguments: int) -> None:
        self._trace: CallTrace | None = trace
        self._nodes: list[Node] = []
        self._devices: list[str] = []  # where each output belongs
        self._moved: list[tuple[Tensor, int]] = []
        places = {x: place for place, (x, _) in enumerate(trace.placeholders[:arguments])}
        self._made_trainable = [place for x, place in places.items() if x._trainable]
        self._take_results(trace, result, {x: place for x, place in places.items() if x._trainable})
        self._tape, trace.tape = trace.tape, []
        self._changed_grads = [
            (
                places.get(x, weakref.ref(x)),
                None if g is None else trace.read(g.storage),
                x.device,
                x in trace.earlier,
            )
            for x, g in trace.grads.items()
            if x not in trace.earlier or g is not trace.earlier[x]
        ]
        self._read_grads = [
            (weakref.ref(x), g is not None) for x, g in trace.earlier.items() if x not in places
        ]
        for storage in trace.arrays:
            trace.borrow(storage)
        trace.placeholders.clear()
        trace.earlier.clear()
        trace.grads.clear()

    def _take_results(self, trace: CallTrace, result: Any, made_leaves: dict[Any, int]) -> None:
        """What the call has returned, kept in variables, or written to its arguments."""
        self.kept = trace.kept(trace)
        if self.kept:
            result = result, [variable.get() for variable in self.kept]
        for variable in self.kept:
            variable.set(())
        leaves, self._structure = pytree.flatten(opened(result))
        outputs: dict[Tensor, int] = {}
        for x in leaves:  # a parameter is returned as itself, since its gradient is its own
            if isinstance(x, Tensor) and not x._trainable and x not in outputs:
                outputs[x] = self._output(trace.read(x.storage), x.device)
        with_history = {place: x for x, place in outputs.items() if x.requires_grad}
        self._overwritten, self._changed = [], []
        for place, (x, given) in enumerate(trace.placeholders):
            if (node := trace.read(x.storage)) is not given:
                self._overwritten.append((place, output := self._output(node, x.device)))
                self._changed.append(given)
                if x._grad_fn is not None and not x._grad_fn.error:
                    with_history[output] = x

        # A backward pass from outside goes through those whose tape is still whole.
        whole = {place: x for place, x in with_history.items() if not any(n.error for n in trace.behind([x]))}
        self.dead_ends = {place: _FREED for place in with_history if place not in whole}
        self._gradients: TracedGradients | None = None
        if whole:
            arguments = trace.histories | made_leaves
            gradients = self._gradients = TracedGradients(
                trace, trace.behind(whole.values()), whole, arguments
            )
            if gradients.failure or gradients.needs_python:
                self.dead_ends |= dict.fromkeys(whole, gradients.failure or _NEEDS_PYTHON)
            if gradients.needs_python:  # the results escape with their tape, and the pass is an eager one
                trace.unrepeatable = "runs hooks or other Python in a backward pass that starts outside it"
                outputs = {x: place for x, place in outputs.items() if not x.requires_grad}
        self._leaves = [_stand_in(leaf, outputs) for leaf in leaves]

    def _release_tape(self) -> None:
        while self._tape:
            self._tape.pop().release(_FREED)

    def _output(self, node: Node, device: str) -> int:
        self._devices.append(device)
        self._nodes.append(node)
        return len(self._nodes) - 1

    def written_arguments(self) -> list[int]:
        return [place for place, _ in self._overwritten]

    def unrepeatable(self) -> str | None:
        """Why running the program again would not do all that the function does."""
        assert self._trace is not None
        if self._trace.unrepeatable:
            return self._trace.unrepeatable
        if not all(isinstance(leaf, (_Output, Tensor, *PLAIN)) for leaf in self._leaves):
            return "returns an object that cannot be made anew from tensors, numbers and containers"
        if not self._trace.written.keys().isdisjoint(self._trace.arrays):
            return "writes to a NumPy array"
        if any(x.storage.shared for x in self._trace.assigned):
            return "assigns to `.data` of a tensor whose old values may still be in use"
        self._release_tape()
        self._trace.forget_garbage()
        return "keeps a tensor that it has computed" if self._trace.escaped() else None

    def link(
        self, repeatable: bool, training: bool = False, strides: Sequence[Strides] = (), **options: Any
    ) -> Self:
        """Settle what the graph returns, and compile it. `training` and `strides` are as for `Pullback`.

        The `options` are those of `Program`. `x.data = value` gives `x` new memory. A program that is to run
        again writes to the old instead, which is the same for as long as nothing else stands for it.
        """
        trace = self._trace
        assert trace is not None
        if repeatable:
            self._release_tape()
        self._tape.clear()  # what the user's objects hold of it escapes, and becomes an eager tape
        self._histories = {} if repeatable else trace.histories
        self._discarded = trace.discarded
        self._strided = {place for place, own in enumerate(strides) if own}
        self._assigned = [x.storage for x in trace.assigned]
        updated = {*trace.written, *self._assigned}
        for tensor, value in trace.assigned.items():
            if repeatable:
                trace.write(tensor.storage, value)
            else:
                self._moved.append((tensor, self._output(value, tensor.device)))
        escaped = [x for x in trace.escaped() if not (self._gradients and self._gradients.owns(x.node))]
        self._escaped = [(storage, self._output(storage.node, storage.device)) for storage in escaped]
        self._needs = [(x, present) for ref, present in self._read_grads if (x := ref()) is not None]
        self._unstored: list[tuple[Tensor, object]] = []
        self._stored: list[tuple[Tensor | int, int]] = []
        for owner, node, device, was_read in self._changed_grads:
            target = owner if isinstance(owner, int) else owner()
            if target is None:
                continue
            if isinstance(target, Tensor) and node and not was_read and target.storage in updated:
                self._unstored.append((target, DISCARDED))
            elif node is not None:
                self._stored.append((target, self._output(node, device)))
            elif isinstance(target, Tensor):
                self._unstored.append((target, None))
        graph = self._graph = trace.finish()
        graph.outputs = self._nodes
        self._states, self._written = list(graph.states), list(trace.written)
        self._on_cuda = trace.uses_cuda or any(on_cuda(state.array) for state in self._states)
        if trace.keeps_layouts:
            graph = copy.copy(graph)
            graph.states = {Pinned(storage): node for storage, node in graph.states.items()}
        back_end = "cuda" if self._on_cuda else "cpu"
        self._pullback: Pullback | None = None
        if self._gradients is None:
            self._program = Program(with_strides(graph, strides), back_end, **options)
        else:
            self._pullback = Pullback(self._gradients, graph, self._changed, back_end, training, strides)
        self._owners = -1, set[int](), set[int]()  # of what is written, and of all state
        self._hands_over = any((self._stored, self._overwritten, self._escaped, self._moved))
        self._trace = None
        return self

    def agrees_with(self, other: "Executor") -> bool:
        same_result = self._structure == other._structure and all_alike(self._leaves, other._leaves)
        return same_result and Computation(self._graph) == Computation(other._graph)

    def fits(self) -> bool:
        """Whether assigned memory is still unshared, and gradients are present and absent as they were."""
        if profiling.session is not None and not isinstance(self._graph, LocatedGraph):
            return False
        if self._assigned and any(storage.shared for storage in self._assigned):
            return False
        if self._discarded and any(x._grad is not DISCARDED for x in self._discarded):
            return False
        for x, present in self._needs:
            if (x._grad is not None) != present or x._grad is DISCARDED:
                return False
        return True

    def bare_program(self) -> Program | None:
        """The program, if a call is no more than running it on the host and wrapping its one output."""
        effects = self._hands_over or self._written or self._unstored or self._needs or self._discarded
        is_one = self._structure is None and type(self._leaves[0]) is _Output
        if effects or self._pullback or self._made_trainable or not is_one:
            return None
        return None if self._on_cuda else self._program

    def __call__(self, arguments: list[Tensor], replay: Replay | None = None) -> Any:
        if self._needs:
            arguments += [x._grad for x, present in self._needs if present]
        if self._owners[0] != Storage.moves:
            written, read = (
                {id(_owner(array)) for array in _arrays(each)} for each in (self._written, self._states)
            )
            self._owners = Storage.moves, written, read
        arrays: list[Array] = []
        for x in arguments:
            array = x.storage.array
            if self._written and (array.base is not None or id(array) in self._owners[1]):
                self._refuse_alias(array)
            arrays.append(array if array.flags.c_contiguous or len(arrays) in self._strided else array.copy())
        if self._overwritten:
            self._refuse_shared_arguments(_arrays(x.storage for x in arguments))
        pullback = self._pullback
        outputs = (self._program if pullback is None else pullback.forward)(*arrays)
        results = []
        for array in map(placed, outputs, self._devices) if self._on_cuda else outputs[: len(self._nodes)]:
            results.append(wrap(TensorStorage(array)))
        for place in self._made_trainable:
            arguments[place].requires_grad_()
        if pullback is not None:
            pullback.record(arguments, results, arrays + outputs, replay)
        for place in self.dead_ends:
            results[place]._grad_fn = ErrorNode(self.dead_ends[place])

        for storage in self._written:
            storage.writes += 1
        for x, gradient in self._unstored:
            x._grad = gradient
        if self._hands_over:
            self._hand_over(arguments, results)
        if self._structure is None:
            return _result(self._leaves[0], results)
        result = pytree.unflatten(self._structure, [_result(leaf, results) for leaf in self._leaves])
        if self.kept:
            result, values = result
            for variable, value in zip(self.kept, values, strict=True):
                variable.set(value)
            clock.ticks += 1
        return result

    def _hand_over(self, arguments: list[Tensor], results: list[Tensor]) -> None:
        for tracer, output in self._escaped:
            array = results[output].storage.array  # the backward pass may rely on it, unaware of the tracer
            tracer.fill(array if self._pullback is None else array.copy())
        for node, place in self._histories.items() if self._escaped else ():
            _continue_with(node, arguments[place])
        for place, output in self._overwritten:
            storage, value = arguments[place].storage, results[output]
            has_history = value._grad_fn is not None
            if type(storage) is TensorStorage and not (storage.borrowed or self._on_cuda or has_history):
                storage.array[...] = value.storage.array  # as for every accumulated gradient: `copy_` is slow
                storage.writes += 1
            else:
                GradMode(has_history)(arguments[place].copy_)(value)
        for x, output in self._moved:
            x.storage = results[output].storage
            clock.ticks += 1
        for owner, output in self._stored:
            (arguments[owner] if isinstance(owner, int) else owner)._grad = results[output]

    def _refuse_alias(self, array: Array) -> None:
        """An argument may not show what the program writes to. Who owns its memory mostly settles that."""
        owner = _owner(array)
        if id(owner) in self._owners[1] or not is_array(owner) or owner.base is not None:
            refuse_overlap(array, _arrays(self._written))

    def _refuse_shared_arguments(self, arrays: Sequence[Array]) -> None:
        owners = {id(array) if array.base is None else None for array in arrays}
        if len(owners) == len(arrays) and None not in owners and owners.isdisjoint(self._owners[2]):
            return
        for place, _ in self._overwritten:
            refuse_overlap(arrays[place], [*arrays[:place], *arrays[place + 1 :], *_arrays(self._states)])


def _stand_in(leaf: Any, outputs: dict[Tensor, int]) -> Any:
    if isinstance(leaf, Tensor) and leaf in outputs:
        return _Output(outputs[leaf])
    return Formula(leaf.source) if is_symbolic(leaf) else leaf


def _result(leaf: Any, results: list[Tensor]) -> Any:
    if type(leaf) is _Output:
        return results[leaf.place]
    return leaf.value() if type(leaf) is Formula else leaf


def _continue_with(node: Any, argument: Tensor) -> None:
    """Lead an escaped tape on from the node at which it was cut off, into the argument's own history."""
    serial = node.serial
    TapeNode.__init__(node, COPY, {}, [argument.storage], [grad_edge(argument)], argument.storage)
    node.serial = serial


def _owner(array: Array) -> Any:
    return array if array.base is None else array.base


def _arrays(storages: Iterable[Storage]) -> list[Array]:
    return [storage.array for storage in storages]
