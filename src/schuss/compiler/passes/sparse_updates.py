"""Works out only those rows of a large array that a few indices can have changed, and writes them in place.

    g = scatter(x, i)             slot = for each index, one number that all equal indices share
    w <- w - g * rate        →    t = gather(scatter(x, slot), slot)    # g[i], from as few rows as i has
                                  w <- scatter_onto(w, gather(w, i) - t * rate, i)

The same serves `w[i] = x`, a few rows of `g`, and the sum of all of `g * g`.
"""

import math
from functools import cache, cached_property

from schuss.compiler.cost_model import SHARED_COSTS
from schuss.compiler.passes.builders import constant_of, joined, permuted, sliced, spread
from schuss.compiler.passes.forms import UNDEFINED
from schuss.compiler.passes.simplify import rewrite
from schuss.compiler.passes.sparsity import Indices, Sparse, kept_axes, sparsity
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.loops import CARRY
from schuss.ir.primitives import INT64, OpKind, Shape


def update_rows_in_place(graph: Graph) -> Graph:
    if not any(node.op is p.SCATTER and _is_large(node) for node in graph.nodes):
        return graph
    known: dict[Node, Sparse] = {}
    terms: dict[Node, list[Node]] = {}  # of each scatter that stands for a sum of several
    states = {old.attrs["slot"] for old in graph.updates}
    rows_of = cache(_Rows)

    def is_state(node: Node) -> bool:
        node = _unpatched(node)
        return node.op is p.INPUT and node.attrs["slot"] in states

    def visit(result: Graph, _: Node, node: Node) -> Node:
        if node.op is p.PERMUTE and node.args[0].op is p.PERMUTE:
            node = permuted(result, node.args[0], node.attrs["order"])
        node = _one_scatter(result, node, terms) or node
        if (found := sparsity(node, known)) is None:
            return _from_few_rows(result, node, known) or node
        if not isinstance(base := found.rest, Node):
            known[node] = found
            return node
        # Elsewhere a whole new array is made anyway, and arithmetic is better left to fuse.
        in_place = is_state(base) or (found.exact and (node.op is p.WHERE or _unpatched(base).op is CARRY))
        if not (in_place and _are_few(found, node)):
            return node
        rows = rows_of(result, found.lookups, tuple(node.shape[axis] for axis in found.axes))
        return rows.written(node, base, found.axes)

    return rewrite(graph, visit)


def _is_large(node: Node) -> bool:
    return math.prod(node.shape) >= SHARED_COSTS.min_sparse_elements


def _are_few(found: Sparse, array: Node) -> bool:
    rows = math.prod(array.shape[axis] for axis in found.axes)
    count = sum(math.prod(indices[0].shape) for indices in found.lookups)
    return _is_large(array) and count * SHARED_COSTS.min_rows_per_index <= rows


def _unpatched(node: Node) -> Node:
    while node.op in (p.SCATTER_ONTO, p.PERMUTE):
        node = node.args[0]
    return node


def _one_scatter(graph: Graph, node: Node, terms: dict[Node, list[Node]]) -> Node | None:
    """The gradients of several small look-ups in one table need only one pass over it."""
    if node.op is not p.ADD or not all(x.op is p.SCATTER and x.attrs["add"] for x in node.args):
        return None
    scatters = [scatter for x in node.args for scatter in terms.get(x, [x])]
    axes = tuple(range(len(scatters[0].args) - 1))
    if any(len(x.args) != len(axes) + 1 or x.step is not node.step for x in scatters):
        return None
    if not _are_few(Sparse(0, axes, tuple(x.args[1:] for x in scatters)), node):
        return None
    values, *indices = zip(*(x.args for x in scatters), strict=True)
    operands = joined(graph, values, node.shape[len(axes) :]), *(joined(graph, own) for own in indices)
    terms[merged := graph.apply(p.SCATTER, *operands, shape=node.shape, add=True)] = scatters
    return merged


def _from_few_rows(graph: Graph, node: Node, known: dict[Node, Sparse]) -> Node | None:
    """A gather from a sparse array, or a reduction over its rows."""
    if node.op not in (p.GATHER, p.SUM, p.MAX) or (found := known.get(array := node.args[0])) is None:
        return None
    lengths = tuple(array.shape[axis] for axis in found.axes)
    if node.op is p.GATHER:
        wanted = Sparse(0, tuple(range(len(node.args) - 1)), (node.args[1:],))
        if found.axes != wanted.axes or not _are_few(wanted, array):
            return None
        return graph.reshape(_Rows(graph, wanted.lookups, lengths).of(array, found.axes), node.shape)
    if not (
        found.exact and found.rest == 0 and _are_few(found, array) and {*found.axes} <= {*node.attrs["axes"]}
    ):
        return None
    rows, zero = _Rows(graph, found.lookups, lengths), graph.constant(0, node.dtype)
    values, others = rows.of(array, found.axes), _others(array, found.axes)
    once = spread(graph, graph.apply(p.EQUAL, rows.slots, rows.numbers), values.shape, 0)
    axes = (0, *(1 + place for place, axis in enumerate(others) if axis in node.attrs["axes"]))
    total = graph.apply(node.op, graph.apply(p.WHERE, once, values, zero), axes=axes)
    return graph.apply(p.MAXIMUM, total, zero) if node.op is p.MAX else total


def _others(node: Node, axes: Shape) -> list[int]:
    return [axis for axis in range(len(node.shape)) if axis not in axes]


class _Rows:
    """The rows that several look-ups name, one after another, with any repeats."""

    def __init__(self, graph: Graph, lookups: tuple[Indices, ...], lengths: Shape) -> None:
        self.graph, self.lengths, self.spans, self.count = graph, lengths, dict[Indices, range](), 0
        for indices in lookups:
            self.spans[indices] = range(self.count, self.count + math.prod(indices[0].shape))
            self.count = self.spans[indices].stop
        self.indices = tuple(joined(graph, parts) for parts in zip(*lookups, strict=True))
        self.numbers = graph.apply(p.ARANGE, length=self.count, dtype=INT64)
        self._known: dict[tuple[Node, Shape], Node] = {}

    @cached_property
    def slots(self) -> Node:
        """For each, the number of one that names the same row. The table that finds it is never cleared."""
        graph, axes = self.graph, tuple(range(len(self.lengths)))
        if self.count == 1:
            return self.numbers
        table = graph.apply(UNDEFINED, shape=self.lengths, dtype=INT64)
        table = graph.apply(p.SCATTER_ONTO, table, self.numbers, *self.indices, axes=axes, combine=None)
        return graph.apply(p.GATHER, table, *self.indices)

    def written(self, node: Node, base: Node, axes: Shape) -> Node:
        """`node`, as a write to `base`. One to a transpose, as in `x[:, i] = y`, goes to `x` itself."""
        graph, order = self.graph, tuple(range(len(node.shape)))
        if base.op is p.PERMUTE:
            base, order = base.args[0], base.attrs["order"]
            node = permuted(graph, node, tuple(order.index(axis) for axis in range(len(order))))
            axes = tuple(order[axis] for axis in axes)
        values, base = self.of(node, axes), base.args[0] if self._wrote(base, axes) else base
        write = graph.apply(p.SCATTER_ONTO, base, values, *self.indices, axes=axes, combine=None)
        return permuted(graph, write, order)

    def _wrote(self, node: Node, axes: Shape) -> bool:
        is_write = node.op is p.SCATTER_ONTO and node.attrs == {"axes": axes, "combine": None}
        return is_write and node.args[2:] == self.indices

    def of(self, node: Node, axes: Shape, depth: int = SHARED_COSTS.max_depth) -> Node:
        """These rows of `node` along `axes`, as the first axis, computed from those of its operands."""
        if (node, axes) not in self._known:
            shape = (self.count, *(node.shape[axis] for axis in _others(node, axes)))
            rows = self._computed(node, axes, shape, depth - 1) if depth else None
            leading = permuted(self.graph, node, (*axes, *_others(node, axes)))
            self._known[node, axes] = rows or self.graph.apply(p.GATHER, leading, *self.indices)
        return self._known[node, axes]

    def _computed(self, node: Node, axes: Shape, shape: Shape, depth: int) -> Node | None:
        graph = self.graph
        if self._wrote(node, axes):
            return node.args[1]
        if node.op is p.SCATTER:
            return self._scattered(node, shape) if axes == tuple(range(len(node.args) - 1)) else None
        if node.op.kind is OpKind.ELEMENTWISE and node.op is not p.CHECK:
            args = [self.of(arg, axes, depth) for arg in node.args]
            if node.op is p.WHERE and (condition := _truth(args[0])) is not None:
                return args[1 if condition else 2]
            return graph.apply(node.op, *args, **node.attrs)
        if node.op not in (p.BROADCAST, p.PERMUTE, p.RESHAPE, p.SUM, p.MAX, p.MIN):
            return None
        (source,), sources = node.args, {new: old for old, new in kept_axes(node).items()}
        if node.op is p.BROADCAST:
            lengths = (1,) * (len(node.shape) - len(source.shape)) + source.shape
            others = tuple(lengths[axis] for axis in _others(node, axes))
            if all(lengths[axis] == 1 for axis in axes):
                return graph.broadcast(graph.reshape(source, others), shape)
        if not all(axis in sources for axis in axes):
            return None
        own = tuple(sources[axis] for axis in axes)
        rows, rest = self.of(source, own, depth), _others(source, own)
        if node.op is p.BROADCAST:
            return graph.broadcast(graph.reshape(rows, (self.count, *others)), shape)
        if node.op is p.PERMUTE:
            return permuted(
                graph, rows, (0, *(1 + rest.index(sources[axis]) for axis in _others(node, axes)))
            )
        if node.op is p.RESHAPE:
            return graph.reshape(rows, shape)
        return graph.apply(node.op, rows, axes=tuple(1 + rest.index(axis) for axis in node.attrs["axes"]))

    def _scattered(self, node: Node, shape: Shape) -> Node | None:
        graph, x, indices, add = self.graph, node.args[0], node.args[1:], node.attrs["add"]
        if indices not in self.spans:
            axes = tuple(range(len(indices)))
            if not _are_few(Sparse(0, axes, lookups := (*self.spans, indices)), node):
                return None
            return sliced(graph, _Rows(graph, lookups, self.lengths).of(node, axes), {0: range(self.count)})
        if self.count == 1:
            return graph.reshape(x, shape)
        if not add and len(self.spans) == 1 and (value := constant_of(x)) is not None:
            return graph.broadcast(graph.constant(value, x.dtype), shape)
        slots = graph.reshape(sliced(graph, self.slots, {0: self.spans[indices]}), indices[0].shape)
        return graph.apply(p.GATHER, graph.apply(p.SCATTER, x, slots, shape=shape, add=add), self.slots)


def _truth(mask: Node) -> float | None:
    """Its value, if that is known. The mask of a write compares its marks with zero."""
    while mask.op.kind is OpKind.VIEW:
        mask = mask.args[0]
    if mask.op is not p.LESS:
        return None
    low, high = map(constant_of, mask.args)
    return None if low is None or high is None else low < high
