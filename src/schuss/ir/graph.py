"""A recorded computation: typed nodes in the order in which they can run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from schuss.ir import primitives as p
from schuss.ir.collectives import ALL_REDUCE
from schuss.ir.loops import CARRY, EXITS, LOOP, STEP
from schuss.ir.primitives import DType, OpKind, Primitive, Shape, Spec
from schuss.ir.profiling import Origin
from schuss.ir.sizes import is_symbolic, source_of
from schuss.ir.storage import Storage

# Never merged with an earlier node: other ranks wait for each sum, and equal starts may lead anywhere.
_DISTINCT = frozenset((ALL_REDUCE, STEP, CARRY))
_ELEMENTWISE = OpKind.ELEMENTWISE


@dataclass(eq=False, slots=True)
class Node:
    number: int
    op: Primitive
    args: tuple["Node", ...]
    attrs: dict[str, Any]
    shape: Shape
    dtype: DType
    step: "Node | None" = None  # of the innermost loop that it varies with
    origin: Origin | None = None  # for a profile. No code depends on it

    def __repr__(self) -> str:
        operands = [f"%{arg.number}" for arg in self.args]
        attrs = [f"{name}={value}" for name, value in self.attrs.items() if name not in ("shape", "dtype")]
        return f"%{self.number}: {self.dtype}{list(self.shape)} = {self.op}({', '.join(operands + attrs)})"


class Graph:
    """Pure operations from inputs to `outputs`, and `updates` that replace inputs' contents at the end.

    An input is an argument, which each call supplies, or the state in a `Storage`. Asking twice for the
    same operation gives the same node.
    """

    origin: Origin | None = None  # that new nodes get. A pass sets it to that of the node that it is copying

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: list[Node] = []
        self.states: dict[Storage, Node] = {}
        self.outputs: list[Node] = []
        self.updates: dict[Node, Node] = {}
        self.ends: dict[Node, Node] = {}  # the LOOP of each STEP that has one
        self._known: dict[object, Node] = {}

    def argument(self, shape: Shape, dtype: DType) -> Node:
        self.inputs.append(self.apply(p.INPUT, slot=len(self.inputs), shape=shape, dtype=dtype))
        return self.inputs[-1]

    def state(self, storage: Storage) -> Node:
        """What `storage` holds when the program starts."""
        if storage not in self.states:
            self.states[storage] = self.argument(storage.array.shape, storage.array.dtype)
        return self.states[storage]

    def constant(self, value: float, dtype: DType) -> Node:
        value = value if is_symbolic(value) else dtype.type(value).item()
        key = (p.CONSTANT, source_of(value), dtype)  # as text, since 0.0 == -0.0 and nan != nan
        attrs = {"value": value, "dtype": dtype}
        return self._known.get(key) or self._add(key, p.CONSTANT, (), attrs, ((), dtype))

    def apply(self, op: Primitive, *args: Node, **attrs: Any) -> Node:
        """Operands of an elementwise operation are broadcast here, so that later passes see one shape."""
        if op is p.CONSTANT:
            return self.constant(**attrs)
        shape, _ = spec = op.infer(*args, **attrs)
        if op.kind is _ELEMENTWISE:
            args = tuple([arg if arg.shape is shape else self.broadcast(arg, shape) for arg in args])
        return self._node(op, args, attrs, spec)

    def copy(self, node: Node, args: tuple[Node, ...]) -> Node:
        """Of another graph's node, with operands of the same shapes and types as its own."""
        if node.op is p.CONSTANT:
            return self.constant(**node.attrs)
        return self._node(node.op, args, node.attrs, (node.shape, node.dtype))

    def loop(
        self, count: Node | None, length: int, reverse: bool = False, within: Node | None = None
    ) -> Node:
        """The step of a new loop. Without a `count`, it runs `length` times."""
        operands = [count or self.constant(length, p.INT64), *([within] if within else [])]
        return self.apply(STEP, *operands, length=length, reverse=reverse)

    def close(self, step: Node, carries: Mapping[Node, Node]) -> Node:
        """The end of a loop, given each carry's next value."""
        assert all(carry.dtype == new.dtype for carry, new in carries.items())
        return self.apply(LOOP, step, *carries, *carries.values())

    def broadcast(self, node: Node, shape: Shape) -> Node:
        if _are_equal(node.shape, shape):
            return node
        return self._node(p.BROADCAST, (node,), {"shape": shape}, (tuple(shape), node.dtype))

    def reshape(self, node: Node, shape: Shape) -> Node:
        return node if _are_equal(node.shape, shape) else self.apply(p.RESHAPE, node, shape=shape)

    def results(self) -> list[Node]:
        return [*self.outputs, *self.updates.values()]

    def live(self) -> list[Node]:
        """The nodes that matter, in order. So do checks and sums over ranks whose values nothing reads."""
        roots = self.results()
        for effect in (node for node in self.nodes if node.op in (p.CHECK, ALL_REDUCE)):
            steps = loops_around(effect)
            if all(step in self.ends for step in steps):  # otherwise an error cut the loop short
                roots += [effect, *map(self.ends.__getitem__, steps)]
        return ancestors(self.nodes, roots)

    def _node(self, op: Primitive, args: tuple[Node, ...], attrs: dict[str, Any], spec: Spec) -> Node:
        key = len(self.nodes) if op in _DISTINCT else (op, args, *attrs.items())
        return self._known.get(key) or self._add(key, op, args, attrs, spec)

    def _add(
        self, key: object, op: Primitive, args: tuple[Node, ...], attrs: dict[str, Any], spec: Spec
    ) -> Node:
        node = self._known[key] = Node(len(self.nodes), op, args, attrs, *spec)
        node.origin = self.origin
        self.nodes.append(node)
        if op is STEP:
            node.step = node
        elif op in EXITS:
            node.step = enclosing(step_of(node))
            if op is LOOP:
                self.ends[args[0]] = node
        else:
            for arg in args:
                if arg.step is not None and arg.step is not node.step:
                    node.step = _inner(node.step, arg.step)
        return node

    def __str__(self) -> str:
        updates = [f"%{old.number} <- %{new.number}" for old, new in self.updates.items()]
        outputs = "return " + ", ".join(f"%{node.number}" for node in self.outputs)
        return "\n".join([*map(repr, self.live()), *updates, outputs])


def _are_equal(first: Shape, second: Shape) -> bool:
    """Tuples compare their items before their lengths, which would guard a symbolic size for nothing."""
    return len(first) == len(second) and first == second


def enclosing(step: Node) -> Node | None:
    """The step of the loop around this one."""
    return step.args[1] if len(step.args) > 1 else None


def loops_around(node: Node) -> list[Node]:
    """Their steps, innermost first."""
    steps, step = [], node.step
    while step is not None:
        steps.append(step)
        step = enclosing(step)
    return steps


def step_of(exit: Node) -> Node:
    """Of the loop that a LOOP, FINAL or STACK node leaves."""
    return exit.args[0] if exit.op is LOOP else exit.args[0].args[0]


def _inner(first: Node | None, second: Node) -> Node:
    if first is None or first in loops_around(second):
        return second
    assert second in loops_around(first), "A value has left its loop by no FINAL or STACK."
    return first


def ancestors(nodes: Sequence[Node], roots: Iterable[Node]) -> list[Node]:
    """Those of `nodes` that are among `roots` or that a root depends on."""
    needed = set(roots)
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.args)
    return [node for node in nodes if node in needed]
