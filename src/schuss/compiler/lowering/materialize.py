"""Materialisation: decides which nodes get a buffer. Any other is computed inside each kernel that needs it.

Here `a` is cheap, so both its readers compute it. `b` is not, so it is stored, as every reduction is:

    a = x + 1; b = exp(a); c = sum(b); return a * b / c    materialises    x, b, c
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from schuss.compiler.cost_model import SHARED_COSTS
from schuss.compiler.passes.forms import TRANSFORM
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node, loops_around
from schuss.ir.loops import STEP
from schuss.ir.primitives import OpKind


class _Remat(NamedTuple):
    """Rematerialisation: what it takes to compute a node from values that are in memory anyway."""

    cost: float
    arrays: frozenset[Node]  # that it loads, scalars apart


def materialized(graph: Graph) -> set[Node]:
    nodes = graph.live()
    stored = _forced(nodes)
    remats = _remats(nodes, stored)

    # A use site is one place in one kernel, with one indexing, that needs a node's value.
    use_sites: dict[Node, set[Hashable]] = {node: set() for node in nodes}
    depths = dict.fromkeys(nodes, 0)
    repeated: set[Node] = set()  # some site reads each of its elements many times
    for number, node in enumerate(graph.results()):
        use_sites[node].add(number)

    for node in reversed(nodes):
        if _computes(node) and not _cheap_enough(node, remats[node], len(use_sites[node]), node in repeated):
            stored.add(node)
        if depths[node] > SHARED_COSTS.max_depth and node.args and node.op not in (p.BROADCAST, STEP):
            stored.add(node)
        own, depth = ({node}, 0) if node in stored else (use_sites[node], depths[node])
        for number, arg in enumerate(node.args):
            same_index = node.op.kind is OpKind.ELEMENTWISE
            use_sites[arg] |= own if same_index else {(site, node, number) for site in own}
            depths[arg] = max(depths[arg], depth + 1)
            if (node in repeated and node not in stored) or _repeats(node, arg):
                repeated.add(arg)
    return stored | _finished_early(nodes, stored, graph.results())


def _finished_early(nodes: list[Node], stored: set[Node], results: list[Node]) -> set[Node]:
    """What later kernels want from a product's epilogue, where that takes fewer arrays than its steps do.

    A GELU then keeps its slope for the backward pass, and neither its input nor its gate.
    """
    latest: dict[Node, Node] = {}  # the last reduction that a value waits for
    epilogues: dict[Node, set[Node]] = defaultdict(set)
    for node in nodes:
        if node.op.kind is OpKind.REDUCTION:
            latest[node] = node
        elif waits := [latest[arg] for arg in node.args if arg in latest]:
            latest[node] = max(waits, key=lambda each: each.number)
        source = latest.get(node)
        if source and source.op is p.CONTRACT and _size(source) >= SHARED_COSTS.min_finished_early:
            own = epilogues[source]
            follows = node.op.kind is OpKind.ELEMENTWISE or node.op is p.RESHAPE
            inside = all(arg in own for arg in node.args if latest.get(arg) is source)
            if node.step is None and (node is source or (follows and inside)):
                own.add(node)
    home = {node: source for source, own in epilogues.items() for node in own}
    wanted = {arg for node in nodes for arg in node.args if arg in home and home.get(node) is not home[arg]}
    wanted = set(map(_base_of, wanted.union(results)))
    fewer = (own & wanted for own in epilogues.values() if len(own & wanted) < len(own & stored))
    return set[Node]().union(*fewer)


def _size(node: Node) -> int:
    return math.prod(node.shape)


def _computes(node: Node) -> bool:
    return node.op.kind is OpKind.ELEMENTWISE or (node.op is p.GATHER and not _is_row(node))


def _is_row(node: Node) -> bool:
    """Whether it is the part of an array for one step of a loop, which is a view."""
    return node.op is p.GATHER and all(index.op is STEP for index in node.args[1:])


def _base_of(node: Node) -> Node:
    while node.op.kind is OpKind.VIEW or _is_row(node):
        node = node.args[0]
    return node


def _repeats(node: Node, arg: Node) -> bool:
    if node.step is not arg.step:  # each step reads it again, unless that takes another row
        entered = set(loops_around(node)) - set(loops_around(arg))
        if entered.difference(node.args[1:] if _is_row(node) else ()):
            return True
    return node.op in (p.BROADCAST, p.UNFOLD, p.GATHER, p.SCATTER) and _size(node) > _size(arg)


def _forced(nodes: list[Node]) -> set[Node]:
    stored = set()
    for node in nodes:
        moves = node.op.kind is OpKind.MOVEMENT and node.op is not p.GATHER
        if moves or node.op in (p.INPUT, p.CHECK) or node.op.kind is OpKind.REDUCTION:
            stored.add(node)
        if node.op.kind is OpKind.LOOP and node.op is not STEP:
            stored.add(node)
        elif node.op in (p.CONTRACT, TRANSFORM):
            stored.update(map(_base_of, node.args))
        elif node.op is p.GATHER and not _is_row(node):
            stored.add(_base_of(node.args[0]))
        if node.op is p.PLACE:  # its parts are written anyway, so their other readers can find them there
            stored.update(part for part in node.args if part.op.kind is OpKind.ELEMENTWISE)
    return {node for node in stored if node.op is not STEP}


def _remats(nodes: list[Node], stored: set[Node]) -> dict[Node, _Remat]:
    uses = Counter(arg for node in nodes for arg in node.args)
    remats: dict[Node, _Remat] = {}

    def operand(arg: Node) -> _Remat:
        base = _base_of(arg)
        if base not in stored and (base not in remats or _recomputable(base, remats[base])):
            return remats.get(base, _Remat(0, frozenset()))
        if _size(arg) == 1 or _size(base) == 1:
            return _Remat(0, frozenset())
        # Storing a value only to recompute its one reader from it would gain nothing.
        worthwhile = base in stored or uses[base] > 1 or _size(base) < _size(arg)
        return _Remat(0 if worthwhile else math.inf, frozenset([base]))

    for node in filter(_computes, nodes):
        parts = [operand(arg) for arg in node.args]
        costs = [part.cost for part, arg in zip(parts, node.args, strict=True) if _size(_base_of(arg)) > 1]
        cost = _price(node) + sum(costs if _size(node) > 1 else [part.cost for part in parts])
        remats[node] = _Remat(cost, frozenset().union(*(part.arrays for part in parts)))
    return remats


def _price(node: Node) -> int:
    """Many rows of a smaller table, as for a graph's edges, come sooner from there than from a copy."""
    takes_rows = node.op is p.GATHER and len(node.args[0].shape) >= len(node.args)
    is_cheap = takes_rows and _size(node) >= max(SHARED_COSTS.min_regathered, 2 * _size(node.args[0]))
    return 1 if is_cheap else SHARED_COSTS.of(node.op)


def _recomputable(node: Node, remat: _Remat) -> bool:
    if _size(node) == 1:
        return node.op not in SHARED_COSTS.operations and remat.cost <= SHARED_COSTS.max_recomputed_scalar
    large = sum(_size(array) >= _size(node) for array in remat.arrays)
    return remat.cost <= SHARED_COSTS.max_recomputed and large <= 1


def _cheap_enough(node: Node, remat: _Remat, use_sites: int, repeated: bool) -> bool:
    """Whether to compute it afresh at each of its use sites."""
    if use_sites <= 1 and not repeated:
        return True
    too_often = repeated or use_sites > SHARED_COSTS.max_copies
    return _recomputable(node, remat) and not (remat.arrays and too_often)
