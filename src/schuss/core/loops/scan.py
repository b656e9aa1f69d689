"""`scan`: a Python loop when it runs eagerly, and one loop of the graph when it is traced."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from schuss.core.creation import as_tensor, shape_of
from schuss.core.dispatch import clone, move
from schuss.core.jit import pytree
from schuss.core.jit.versioned import observing
from schuss.core.loops.body import Body
from schuss.core.loops.deferred import DeferredTrace
from schuss.core.loops.gradient import Function, Results
from schuss.core.loops.vmap import Map
from schuss.core.modes import modes
from schuss.core.shapes import stack
from schuss.core.tracing import refusal
from schuss.ir import primitives as p
from schuss.ir.arrays import to_host
from schuss.ir.graph import Graph, Node
from schuss.ir.loops import CARRY, FINAL, STACK
from schuss.ir.primitives import OpKind

if TYPE_CHECKING:
    from schuss.core.tensors import Tensor

_CHEAP = frozenset((p.NEG, p.ABS, p.ADD, p.SUB, p.MUL, p.MAXIMUM, p.MINIMUM, p.WHERE))
_MOST_RECOMPUTED = 4  # operations in a row
_UNSTEADY = (
    "A step of `scan` whose Python does something else each time that it runs",
    "Put counters in the carry and changing data in `xs`, and draw random numbers with schuss.",
)


class Loop(Body):
    name = "scan"

    def record(self, function: Function, carries: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
        """Only tracing shows which other tensors a step writes to, so a second trace carries them too.

        One more shows whether the step's Python does the same each time, as one trace for all assumes.
        """
        self.trace_step(function, carries, xs, ())
        self._changing = list(self.writes)
        if self._changing:
            self.trace_step(function, carries, xs, self._changing)
        if self.sources:  # a mirror, whose Python is ours
            return
        first = self._computed()
        self.trace_step(function, carries, xs, self._changing)
        if self.writes.keys() != set(self._changing) or not _alike(self.trace.graph, first, self._computed()):
            raise refusal(*_UNSTEADY)

    def _computed(self) -> list[Node]:
        return [*(y.node for group in self.outputs for y in group if y is not None), *self.writes.values()]

    def close(self) -> list[Node]:
        graph, outputs = self.trace.graph, self.outputs
        updates = [*(y.node for y in outputs.carries), *map(self.writes.__getitem__, self._changing)]
        nexts, totals = dict(zip(self.carries, updates, strict=True)), []
        for term in (y.node for y in outputs.sums if y is not None):  # the compiler may sum after the loop
            totals.append(
                graph.apply(CARRY, self.step, graph.broadcast(graph.constant(0, term.dtype), term.shape))
            )
            nexts[totals[-1]] = graph.apply(p.ADD, totals[-1], term)
        self._end = graph.close(self.step, nexts)
        finals = [graph.apply(FINAL, self._end, carry) for carry in nexts]
        count = len(outputs.carries)
        for storage, final in zip(self._changing, finals[count:], strict=False):
            self.trace.write(storage, final)
            storage.writes += 1  # so that no gradient rule takes this value for that of a step
        stacks = [self.stacked(y.node) for y in outputs.stacks if y is not None]
        return [*finals[:count], *stacks, *finals[len(self.carries) :]]

    def stacked(self, node: Node) -> Node:
        return self.trace.graph.apply(STACK, self._end, node)

    def is_recomputed(self, node: Node, depth: int = _MOST_RECOMPUTED) -> bool:
        """If that costs next to nothing, and stacks no more than the node itself would."""
        varying = {arg for arg in node.args if arg.step is self.step}
        if node.op is p.GATHER:
            return node.args[0] not in varying
        if node.op is p.SLICE:  # smaller than its operand, which is worth having only if it is there anyway
            return node.args[0].op is p.GATHER and self.is_recomputed(node.args[0])
        if node.op.kind is OpKind.VIEW:
            return True
        if node.op not in _CHEAP or len(varying) > 1 or not depth:
            return False
        (operand,) = varying
        return operand.op not in _CHEAP or self.is_recomputed(operand, depth - 1)

    def mirror(self) -> Body:
        return Loop(self.length, not self.reverse)


def _alike(graph: Graph, first: list[Node], second: list[Node]) -> bool:
    """Whether two traces of a step compute the same. Each may have made its own arrays of constants."""
    arrays = {node: storage.array for storage, node in graph.states.items()}
    waiting, seen = list(zip(first, second, strict=False)), set()
    while waiting:
        a, b = pair = waiting.pop()
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if a in arrays and b in arrays:
            if not np.array_equal(to_host(arrays[a]), to_host(arrays[b]), equal_nan=True):
                return False
        elif (a.op, a.attrs, len(a.args)) != (b.op, b.attrs, len(b.args)):
            return False
        waiting += zip(a.args, b.args, strict=True)
    return len(first) == len(second)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Call `carry, y = step(carry, x)` for each `x` along the first axis of `xs`.

    Gives the last carry and the stacked `y`. All may be tuples, lists or dictionaries of tensors, or None.
    `length` stands in for `xs`. With `reverse` the last `x` comes first, and each `y` keeps the place of its
    `x`. A compiled function traces one step, whatever their number.
    """
    start, rows = _Tree(carry), _Tree(xs)
    length = _length(rows.tensors, length)
    first: list[_Tree] = []  # the first `y`

    def function(carries: list[Tensor], xs: list[Tensor]) -> Results:
        result = step(start.holding(carries), rows.holding(xs))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("The step of `scan` must return a pair, (carry, y). Either may be None.")
        new, y = _Tree(result[0], like=start), _Tree(result[1])
        start.require_alike(new, "The carry")
        first[:] = first or [y]
        first[0].require_alike(y, "`y`")
        return Results([move(x, old.device) for x, old in zip(new.tensors, carries, strict=True)], y.tensors)

    def only_y(_: list[Tensor], xs: list[Tensor]) -> Results:
        return Results(stacks=function(list(map(clone, start.tensors)), xs).stacks)

    if length == 0:  # a batch of no samples gives `y` its shapes
        finals: Sequence[Tensor] = list(map(clone, start.tensors))
        stacks = Map(0, "same")(only_y, (), rows.tensors).stacks
    elif (
        modes.trace is None or isinstance(modes.trace, DeferredTrace) or (type(length) is int and length == 1)
    ):
        finals, stacks, _ = _unrolled(
            function, start.tensors, rows.tensors, range(length)[:: -1 if reverse else 1]
        )
    else:
        finals, stacks, _ = Loop(length, reverse)(_uncounted(function, step), start.tensors, rows.tensors)
    return start.holding(finals), first[0].holding(stacks)


def _uncounted(function: Function, step: Callable[..., Any]) -> Function:
    """Refuses a step that counts in Python. A count may tell only after the few runs that are traced."""
    earlier: dict[object, str] = {}

    def checked(carries: list[Tensor], xs: list[Tensor]) -> Results:
        results = function(carries, xs)
        cells, ledger = getattr(step, "__closure__", None) or (), observing.get(None)
        enclosed = [(id(cell), value) for cell in cells for value in gc.get_referents(cell)]  # if it has one
        for key, value in (*enclosed, *(ledger.inputs().items() if ledger else ())):
            if type(value) in (int, float) and earlier.setdefault(key, repr(value)) != repr(value):
                raise refusal(*_UNSTEADY)
        return results

    return checked


def _unrolled(function: Function, carries: list[Tensor], xs: list[Tensor], steps: range) -> Results:
    """Values go in and out as copies, as in a traced loop, so that a step may change them in place."""
    carries, ys = list(map(clone, carries)), {}
    for t in steps:
        results = function(carries, [clone(x[t]) for x in xs])
        carries, ys[t] = list(map(clone, results.carries)), list(map(clone, results.stacks))
    return Results(carries, list(map(stack, zip(*map(ys.__getitem__, sorted(ys)), strict=True))))


def _length(xs: list[Tensor], given: int | None) -> int:
    if any(not x.ndim for x in xs):
        raise ValueError("`scan` steps along the first axis of `xs`, but one of them has no axes.")
    lengths = [x.shape[0] for x in xs] + ([] if given is None else [*shape_of(given)])
    if not lengths:
        raise ValueError("`scan` needs `xs` or `length`, to know how many steps to take.")
    if any(length != lengths[0] for length in lengths):
        raise ValueError(f"`scan` needs one number of steps, but `xs` and `length` have {lengths}.")
    return lengths[0]


class _Tree:
    """A structure of tensors, in which None may stand for a leaf. It is laid out as `like`, if it can be."""

    def __init__(self, tree: Any, like: _Tree | None = None) -> None:
        leaves, self.structure = pytree.flatten_whole(tree)
        if like is not None and self.structure != like.structure:
            leaves, self.structure = pytree.flatten_whole(_rearranged(tree, like.structure))
        self.present = [leaf is not None for leaf in leaves]
        self.tensors = [as_tensor(leaf) for leaf in leaves if leaf is not None]

    def holding(self, tensors: Sequence[Any]) -> Any:
        given = iter(tensors)
        return pytree.unflatten(
            self.structure, [next(given) if present else None for present in self.present]
        )

    def require_alike(self, other: _Tree, subject: str) -> None:
        if (self.structure, self.present, self._types()) != (other.structure, other.present, other._types()):
            before, after = (tree.holding(list(map(_Described, tree.tensors))) for tree in (self, other))
            raise TypeError(
                f"{subject} of `scan` must keep its structure, shapes and types, but a step turns {before} "
                f"into {after}. Start with what the steps give, or convert that."
            )

    def _types(self) -> list[tuple[object, ...]]:
        return [(x.storage.shape, x.storage.dtype) for x in self.tensors]


class _Described:
    def __init__(self, x: Tensor) -> None:
        self.x = x

    def __repr__(self) -> str:
        return f"{self.x.dtype}{list(self.x.shape)}"


def _rearranged(tree: Any, structure: pytree.Structure) -> Any:
    """With the order of keys, and the kinds of sequences, that `structure` has, as far as the two agree."""
    kind, keys, parts = structure or (None, None, ())
    if keys is not None and isinstance(tree, dict) and tree.keys() == set(keys):
        return kind(zip(keys, map(_rearranged, map(tree.get, keys), parts), strict=True))  # type: ignore[misc]
    if kind is not None and keys is None and type(tree) in (tuple, list, kind) and len(tree) == len(parts):
        return getattr(kind, "_make", kind)(map(_rearranged, tree, parts))
    return tree
