"""Finds the large values that grow out of small ones, and the fewest sweeps that reduce them again.

A region starts at a *seed*, a product that is much larger than its operands, and ends at *sinks*. A sink
that keeps the cut axis is stacked from its blocks, and can serve its own sweep. One that sums over the axis
is accumulated, and is known only after its sweep.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from schuss.compiler.passes.blocking.cuts import Cut, Piece, pieces, varies
from schuss.compiler.passes.blocking.order import Dependences
from schuss.compiler.passes.builders import base_of
from schuss.ir import primitives as p
from schuss.ir.graph import Node
from schuss.ir.primitives import OpKind

Recipes = dict[Piece, tuple[Piece, ...]]  # each with the pieces that it is computed from


@dataclass(eq=False)
class Sweep:
    """One loop over the blocks."""

    stacked: list[Piece] = field(default_factory=list)
    accumulated: dict[Node, tuple[Piece, ...]] = field(default_factory=dict)
    computed: Recipes = field(default_factory=dict)  # in an order in which they can run
    read: list[Piece] = field(default_factory=list)  # of values that are there before it starts
    unstored: set[Node] = field(default_factory=set)  # the large ones among those that it computes

    @property
    def sinks(self) -> list[Node]:
        return [*(piece.node for piece in self.stacked), *self.accumulated]


def size(node: Node) -> int:
    return math.prod(node.shape)


def footprint(node: Node) -> int:
    """The elements in memory behind a view."""
    return min(size(node), size(base_of(node)))


def expands(node: Node, growth: float) -> bool:
    """Whether it is a seed: a matrix product or an outer product, `growth` times as large as its operands."""
    if node.op is not p.CONTRACT and node.op.kind is not OpKind.ELEMENTWISE:
        return False
    return size(node) >= growth * max(map(footprint, node.args)) > 0


def points(node: Node) -> int:
    """How many times its operation is carried out."""
    if node.op is p.CONTRACT:
        labels, (a, b) = node.attrs["left"] + node.attrs["right"], node.args
        return math.prod(dict(zip(labels, a.shape + b.shape, strict=True)).values())
    return 0 if node.op.kind is OpKind.VIEW else max(map(size, (node, *node.args)))


def shifted_exponent(total: Node) -> tuple[Node, Node] | None:
    """`x` and `shift` of `Σ exp(x - shift)`. An online softmax sums it before the shift is known."""
    if total.op is not p.SUM or total.args[0].op is not p.EXP or total.args[0].args[0].op is not p.SUB:
        return None
    x, shift = total.args[0].args[0].args
    return None if any(varies(shift, axis) for axis in total.attrs["axes"]) else (x, shift)


class Region:
    """What follows from `seed` and stays large, if the seed is cut along `axis`."""

    def __init__(self, graph: Dependences, seed: Node, axis: int, growth: float) -> None:
        self.graph, self.seed, self.growth = graph, seed, growth
        self.length = seed.shape[axis]
        self._least = growth * max(map(footprint, seed.args))
        self.members = {seed: Cut(axis)}
        self.stacked: dict[Node, Cut] = {}
        self.accumulated: dict[Node, tuple[Piece, ...]] = {}
        self._grow()
        self._trim()

    @property
    def sinks(self) -> list[Node]:
        return [*self.stacked, *self.accumulated]

    def is_large(self, node: Node) -> bool:
        return size(node) >= self._least

    def _recomputable(self, node: Node) -> bool:
        """A product of large matrices is not: it costs far more than its memory does."""
        costly = node.op is p.CONTRACT and points(node) > max(map(size, node.args))
        return self.is_large(node) and (not costly or expands(node, self.growth))

    def _grow(self) -> None:
        waiting, seen = [self.graph.positions[self.seed]], {self.seed}
        while waiting:
            member = self.graph.nodes[heapq.heappop(waiting)]
            for user in self.graph.users[member]:
                found = pieces(user, self.members[member], user.args.index(member))
                if user in seen or not found or user.step is not self.seed.step:
                    continue
                seen.add(user)
                (_, cut), operands = found
                if cut is None:
                    exponent = shifted_exponent(user)
                    self.accumulated[user] = (Piece(exponent[0], operands[0].cut),) if exponent else operands
                elif self._recomputable(user):
                    self.members[user] = cut
                    heapq.heappush(waiting, self.graph.positions[user])
                else:
                    self.stacked[user] = cut

    def _trim(self) -> None:
        """Leaves out the members that nothing reduces, and stacks those that are needed outside."""
        inside = set(self.sinks)
        for node in sorted(self.members, key=self.graph.positions.__getitem__, reverse=True):
            users = self.graph.users[node]
            if inside.isdisjoint(users) and node.op.kind is not OpKind.REDUCTION:
                del self.members[node]
                continue
            inside.add(node)
            if node in self.graph.results or not inside.issuperset(users):
                self.stacked[node] = self.members[node]

    def sweeps(self) -> list[Sweep]:
        """Each sink joins the first sweep in which its blocks can be computed."""
        recipes = self._recipes()
        first, known = self._stages(recipes)
        sweeps: dict[int, Sweep] = defaultdict(Sweep)
        for piece in map(Piece._make, self.stacked.items()):
            sweeps[first[piece]].stacked.append(piece)
        for node, terms in self.accumulated.items():
            sweeps[max(first[piece] for piece in terms)].accumulated[node] = terms
        for stage, sweep in sweeps.items():
            needed = {*sweep.stacked, *(piece for own in sweep.accumulated.values() for piece in own)}
            for piece, operands in reversed(recipes.items()):
                again = self.is_large(piece.node) and piece.node not in self.stacked
                if piece in needed and operands is not None and (again or known[piece.node] > stage):
                    sweep.computed[piece] = operands
                    needed.update(operands)
                    if again:
                        sweep.unstored.add(piece.node)
                elif piece in needed:
                    sweep.read.append(piece)
            sweep.computed = dict(reversed(sweep.computed.items()))
        return list(sweeps.values())

    def _recipes(self) -> dict[Piece, tuple[Piece, ...] | None]:
        """In order, every piece that a sink may need, with its operands if a sweep can compute it."""
        recipes: dict[Piece, tuple[Piece, ...] | None] = {}
        waiting = [*map(Piece._make, self.stacked.items())]
        waiting += [piece for operands in self.accumulated.values() for piece in operands]
        start = self.graph.positions[self.seed]
        while waiting:
            if (piece := waiting.pop()) in recipes:
                continue
            node, cut = piece
            # Small operations link one sink to the next, as a reciprocal does in a softmax.
            link = node.op.kind in (OpKind.ELEMENTWISE, OpKind.VIEW) and self.graph.positions[node] > start
            possible = link or self._recomputable(node) or (cut and self.stacked.get(node) == cut)
            found = pieces(node, cut) if cut and possible else None
            recipes[piece] = found[1] if found else None
            waiting += recipes[piece] or ()
        return dict(sorted(recipes.items(), key=lambda item: self.graph.positions[item[0].node]))

    def _stages(
        self, recipes: dict[Piece, tuple[Piece, ...] | None]
    ) -> tuple[dict[Piece, int], dict[Node, int]]:
        """The first sweep that can have each piece, and the first before which each node is known whole."""
        first: dict[Piece, int] = defaultdict(int)
        known: dict[Node, int] = defaultdict(int)
        by_node = defaultdict(list)
        for piece in recipes:
            by_node[piece.node].append(piece)

        def latest(operands: Iterable[Piece]) -> int:
            return max((first[piece] for piece in operands), default=0)

        last = max(map(self.graph.positions.__getitem__, self.sinks))
        for node in self.graph.nodes[self.graph.positions[self.seed] : last + 1]:
            if node in self.stacked:
                known[node] = 1 + latest(recipes[Piece(node, self.stacked[node])] or ())
            elif node in self.accumulated:
                exponent = shifted_exponent(node)
                known[node] = max(1 + latest(self.accumulated[node]), known[exponent[1]] if exponent else 0)
            else:
                known[node] = max([known[other] for other in self.graph.needs[node]], default=0)
            for piece in by_node.get(node, ()):
                operands = recipes[piece]
                first[piece] = known[node] if operands is None else latest(operands)
        return first, known
