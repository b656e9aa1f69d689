"""Recording tensor code as a graph instead of running it."""

from __future__ import annotations

import gc
import traceback
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike

from schuss.core.base import DISCARDED, TapeNode, wrap
from schuss.core.dtypes import as_dtype
from schuss.core.memory.buffers import TensorStorage, TraceError, Tracer, View
from schuss.core.modes import modes
from schuss.ir import profiling
from schuss.ir.arrays import overlap, to_cuda
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import Array

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

NOT_DIFFERENTIABLE = (
    "This tensor came out of a compiled function, which keeps nothing for a later backward pass. "
    "Compile the whole step, with `backward()` or `grad` inside it."
)

LEAKED = (
    "This tensor was made within the function of `scan` or `vmap`, which is traced once for all its steps, "
    "and has left it by a side effect. Return it instead, in the carry or as a result."
)


class Sealed(Tracer):
    """A tracer of a scope that has ended. It stood for a value at each `step`, and so has none by itself."""

    step: Node

    @property
    def array(self) -> Array:  # type: ignore[override]
        raise TraceError(LEAKED)


class Scope:
    """The body of a loop, as the trace sees it. `core/loops` has the rest."""

    name: str
    step: Node

    def __init__(self) -> None:
        self.writes: dict[
            TensorStorage, Node
        ] = {}  # to tensors from outside: what they held, then would hold

    def recall(self, step: Node, node: Node) -> Node:
        """The value of a node that the scope of `step` has made. Only one that differentiates it may ask."""
        raise NotImplementedError

    def for_this_sample(self, key: Tensor) -> Tensor:
        return key


class LocatedGraph(Graph):
    """Is traced within a profile, so its nodes know where they came from."""

    @property
    def origin(self) -> profiling.Origin | None:  # type: ignore[override]
        return None if profiling.session is None else profiling.session.locate()


class Trace:
    """Within `with Trace() as trace:`, this thread's tensor operations add nodes to `trace.graph`.

    A tensor that existed before becomes a state of the graph, and writing to it becomes an update. Its
    contents and its `.grad` stay as they were.
    """

    purpose = "compiled"

    def __init__(self) -> None:
        self.graph = Graph() if profiling.session is None else LocatedGraph()
        self.scopes: list[Scope] = []  # the open ones, outermost first
        self.uses_cuda = False  # whether an argument or a result is on the GPU
        self.tape: list[TapeNode] = []
        self.written: dict[TensorStorage, Node] = {}
        self.grads: dict[Tensor, Tensor | None] = {}  # tensors hash by identity
        self.discarded: list[Tensor] = []
        self.made: list[weakref.ref[Tracer]] = []
        self.unrepeatable: str | None = None  # what schuss's own code has done that a program would not
        self._rebound: dict[Tensor, TensorStorage] = {}
        self._carried: list[tuple[dict[str, Any], str, Tensor]] = []
        self._borrowed: dict[int, TensorStorage] = {}

    def __enter__(self) -> Self:
        self._outer, modes.trace = modes.trace, self
        return self

    def __exit__(self, *_: object) -> None:
        modes.trace = self._outer
        for node in self.tape:
            node.release(NOT_DIFFERENTIABLE)
        self.tape.clear()
        self._restore_storages()

    def argument(self, shape: Iterable[int], dtype: DTypeLike, device: str = "cpu") -> Tensor:
        """A tensor that each call of the program supplies."""
        return wrap(self.tracer(self.graph.argument(tuple(shape), as_dtype(dtype)), device))

    def finish(self, outputs: Iterable[Tensor] = ()) -> Graph:
        graph = self.graph
        graph.outputs = [self.read(output.storage) for output in outputs]
        self._restore_storages()
        graph.updates = {
            old: new for storage, new in self.written.items() if (old := graph.state(storage)) is not new
        }
        self._refuse_overlaps()
        return graph

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """If the block fails, what it wrote to lasting tensors is taken back."""
        written, rebound, carried = dict(self.written), dict(self._rebound), len(self._carried)
        storages = {tensor: tensor.storage for tensor in rebound}
        try:
            yield
        except Exception:
            for tensor, storage in (self._rebound | storages).items():
                tensor.storage = storage
            for namespace, name, kept in self._carried[carried:]:
                namespace[name] = kept
            self.written, self._rebound, self._carried = written, rebound, self._carried[:carried]
            raise

    @contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        """Afterwards the block's tracers are sealed, and its writes to others are in `scope.writes`."""
        first, grads, scope.writes = len(self.made), dict(self.grads), {}
        self.scopes.append(scope)
        try:
            yield
        finally:
            self.scopes.pop()
            own = {tracer for ref in self.made[first:] if (tracer := ref()) is not None}
            before = {root: node for root, node in scope.writes.items() if root not in own}
            scope.writes = {root: self.read(root) for root in before}
            for root, node in before.items():
                self._write(root, node)
            for tracer in own:
                tracer.__class__, tracer.step = Sealed, scope.step  # type: ignore[attr-defined]
            del self.made[first:]  # a sealed tracer is never given a value
            grads, self.grads = self.grads, grads
        for x, gradient in grads.items():
            if gradient is not self.grads.get(x, x._grad) and (x.storage.root or x.storage) not in own:
                raise refusal(
                    f"Leaving `.grad` changed at the end of the function of `{scope.name}`",
                    "Call `zero_grad()` last there, or use `schuss.grad`.",
                )

    def for_this_sample(self, key: Tensor) -> Tensor:
        """The key of a random draw, which `vmap` may change from sample to sample."""
        for scope in self.scopes:
            key = scope.for_this_sample(key)
        return key

    def tracer(self, node: Node, device: str = "cpu") -> Tracer:
        tracer = Tracer(self.graph, node, device)
        self.uses_cuda |= device == "cuda"
        self.made.append(weakref.ref(tracer))
        return tracer

    def escaped(self) -> list[Tracer]:
        """The traced values that something still holds."""
        return [tracer for ref in self.made if (tracer := ref()) is not None]

    def forget_garbage(self, expected: int = 0) -> None:
        """Have `escaped` leave out what only garbage holds. That is slow, so only if it has too many."""
        for generation in (1, 2):
            if len(self.escaped()) > expected:
                gc.collect(generation)

    def keep_escaped(self) -> dict[Tracer, Array]:
        """Have the program write each escaped value to an array. Fill the tracer with it once that runs."""
        arrays = {}
        for tracer in self.escaped():
            zeros = np.zeros(tracer.shape, tracer.dtype)
            arrays[tracer] = to_cuda(zeros) if tracer.device == "cuda" else zeros
            self.write(TensorStorage(arrays[tracer]), tracer.node)
        return arrays

    def borrow(self, storage: TensorStorage) -> TensorStorage:
        """One storage for each of the user's arrays, however often the traced code wraps it."""
        return self._borrowed.setdefault(id(storage.array), storage)

    def read(self, storage: TensorStorage) -> Node:
        if type(storage) is Tracer and storage.graph is self.graph:
            return storage.node
        if type(root := storage.root or storage) is Sealed:
            if not self.scopes:
                raise TraceError(LEAKED)
            return self.scopes[-1].recall(root.step, _viewed(root.graph, root.node, storage))
        if isinstance(storage, View):
            return _viewed(self.graph, self.read(root), storage)
        return self.written.get(storage) or self.graph.state(storage)

    def write(self, root: TensorStorage, node: Node) -> None:
        if type(root) is Sealed:
            raise TraceError(LEAKED)
        if self.scopes and root not in self.scopes[-1].writes:
            self.scopes[-1].writes[root] = self.read(root)
        self._write(root, node)

    def _write(self, root: TensorStorage, node: Node) -> None:
        if type(root) is Tracer and root.graph is self.graph:
            root.node = node
        else:
            self.written[root], root.updated = node, True

    def rebind(self, tensor: Tensor, storage: TensorStorage) -> None:
        """`tensor.data = ...` with a traced value: the tensor's lasting storage receives it at the end."""
        old = self._rebound.setdefault(tensor, tensor.storage)
        _check_replacement(old, storage, "Assigning to `.data`")
        tensor.storage = storage

    def carry(self, namespace: dict[str, Any], name: str, value: Tensor) -> None:
        """`namespace[name]` is about to become `value`. The tensor that it holds receives that at the end."""
        old = namespace[name]
        if is_traced(value.storage) and not is_traced(old.storage):
            _check_replacement(old.storage, value.storage, f"Assigning to `{name}`")
            self._carried.append((namespace, name, old))

    def grad_of(self, tensor: Tensor) -> Tensor | None:
        if tensor not in self.grads:
            self.grads[tensor] = self.earlier_grad(tensor)
        return self.grads[tensor]

    def finds_discarded(self, tensor: Tensor) -> bool:
        """Whether the gradient is one that an earlier compiled step did not store."""
        if found := tensor._grad is DISCARDED and tensor not in self.grads:
            self.discarded.append(tensor)
        return found

    def earlier_grad(self, tensor: Tensor) -> Tensor | None:
        """The gradient that `tensor` had before the trace."""
        with suspended():
            return tensor.grad

    def assign(self, tensor: Tensor, value: Node) -> None:
        """Settle a `rebind` or a `carry`."""
        self.write(tensor.storage, value)

    def _restore_storages(self) -> None:
        values = {}
        for tensor, old in self._rebound.items():
            values[tensor], tensor.storage = self.read(tensor.storage), old
        for namespace, name, kept in self._carried:
            values[kept], namespace[name] = self.read(namespace[name].storage), kept
        self._rebound.clear()
        self._carried.clear()
        for tensor, value in values.items():
            self.assign(tensor, value)

    def _refuse_overlaps(self) -> None:
        states = [storage for storage in self.graph.states if isinstance(storage, TensorStorage)]
        borrowed = [storage for storage in states if storage.borrowed]
        for storage in self.written:
            others = states if storage.borrowed else borrowed
            refuse_overlap(storage.array, (other.array for other in others if other is not storage))


def _viewed(graph: Graph, node: Node, storage: TensorStorage) -> Node:
    """What `storage` shows, if its root holds `node`."""
    for view in storage.chain() if isinstance(storage, View) else ():
        node = graph.apply(view.op, node, **view.attrs)
    return node


def is_traced(storage: TensorStorage) -> bool:
    return isinstance(storage.root or storage, Tracer)


def _check_replacement(old: TensorStorage, new: TensorStorage, action: str) -> None:
    if modes.trace is not None and modes.trace.scopes:
        raise refusal(f"{action} within `{modes.trace.scopes[-1].name}`", "Write to the tensor with `copy_`.")
    if old.root is not None or (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        raise refusal(
            f"{action} in place of a view, or of a value of another shape, type or device,",
            "Give it its lasting shape, type and device beforehand, with memory of its own.",
        )


def refuse_overlap(array: Array, others: Iterable[Array]) -> None:
    if any(overlap(array, other) for other in others):
        raise TraceError(
            f"The compiled function reaches memory of shape {array.shape} both as a tensor that it writes "
            "to and through an argument or a NumPy array, and cannot keep the two in step. "
            "Pass a copy, or use the one tensor throughout."
        )


def active() -> Trace | None:
    """The trace that this thread is recording."""
    return modes.trace


@contextmanager
def suspended() -> Iterator[None]:
    """Run eagerly in the midst of a trace, to create state that outlasts it."""
    trace, modes.trace = modes.trace, None
    try:
        yield
    finally:
        modes.trace = trace


def refusal(action: str, advice: str) -> TraceError:
    """An error for what cannot be traced, which points at the user's line."""
    purpose = (modes.trace or Trace).purpose
    return TraceError(
        f"{action} cannot be {purpose}: the code is traced once, before any tensor has a value. {advice}\n"
        + users_line(np)
    )


def users_line(library: Any) -> str:
    """The innermost line on the stack that is neither schuss's nor `library`'s, as a traceback shows it."""
    folders = Path(__file__).parents[1], Path(library.__file__).parent
    stack = traceback.extract_stack()
    users = [frame for frame in stack if not any(map(Path(frame.filename).is_relative_to, folders))]
    frame = (users or stack)[-1]
    return f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {frame.line}'
