"""Chooses which regions to block, along which axis, and in blocks of what length."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from schuss.compiler.cost_model import SHARED_COSTS, BlockingCosts
from schuss.compiler.intmath import ceil_div
from schuss.compiler.passes.blocking.cuts import Cut, pieces, varies
from schuss.compiler.passes.blocking.order import Dependences
from schuss.compiler.passes.blocking.regions import Region, Sweep, expands, footprint, points, size
from schuss.ir import primitives as p
from schuss.ir.graph import Node
from schuss.ir.primitives import OpKind

_GRANULES = (16, 8)  # a block is best a whole number of vectors


class Plan(NamedTuple):
    seed: Node
    length: int  # of the axis
    block: int
    sweeps: list[Sweep]
    cost: float


def is_seed(node: Node, costs: BlockingCosts) -> bool:
    least = 2 * costs.block if node.step else costs.min_region  # within a loop, blocks are for the cache
    return size(node) >= least and expands(node, costs.min_growth)


def plan_regions(graph: Dependences, costs: BlockingCosts, batch: bool) -> list[Plan]:
    """Along `batch` axes, which separate independent problems, or else along the others."""
    plans, taken = [], set[Node]()
    seeds = [node for node in graph.nodes if is_seed(node, costs)]
    # Of a product and a mask of one size, the product knows more of the region's axes.
    for seed in sorted(seeds, key=lambda node: (-size(node), -max(map(footprint, node.args)))):
        if seed in taken:
            continue
        candidates = _plans(graph, seed, costs, batch)
        best = next(candidates, None) if batch else min(candidates, key=lambda plan: plan.cost, default=None)
        if best and all(taken.isdisjoint(sweep.sinks) for sweep in best.sweeps):
            plans.append(best)
            taken.update(node for sweep in best.sweeps for node in _operations(sweep))
    return plans


def _plans(graph: Dependences, seed: Node, costs: BlockingCosts, batch: bool) -> Iterator[Plan]:
    shared = [axis for axis in range(len(seed.shape)) if _is_batch_axis(seed, axis)]
    problems = math.prod(seed.shape[axis] for axis in shared)
    for axis, length in enumerate(seed.shape):
        if length == 1 or (axis in shared) != batch or (batch and problems < 2 * costs.problems):
            continue
        region = Region(graph, seed, axis, costs.min_growth)
        if not _saves_memory(region) or (batch and any(map(region.is_large, region.accumulated))):
            continue
        sweeps, largest = region.sweeps(), max(map(size, region.members))
        traffic = [_traffic(sweep) for sweep in sweeps]
        least = costs.problems / problems if batch else max(traffic) / costs.max_traffic / largest
        block = _block(length, max(least, costs.block / largest) * length)
        operations = [node for sweep in sweeps for node in _operations(sweep)]
        work, once = sum(map(_work, operations)), sum(map(_work, set(operations)))
        affordable = costs.cheap_recomputation * largest * largest / costs.min_region
        if 2 * block <= length and work <= min(costs.max_recomputation * once, once + affordable):
            moved = sum(each * ceil_div(length, block) + costs.passes * largest for each in traffic)
            cached = largest * block / length <= costs.max_cached * costs.block
            yield Plan(seed, length, block, sweeps, work + moved * (costs.near if cached else costs.far))


def _is_batch_axis(seed: Node, axis: int) -> bool:
    found = pieces(seed, Cut(axis))
    return bool(found and all(cut and varies(node, cut.axis) for node, cut in found[1]))


def _saves_memory(region: Region) -> bool:
    """It does not if much of it must be kept, or if lowering would fuse it all into one reduction."""
    sinks, members = region.sinks, region.members
    if not sinks or region.seed not in members:
        return False
    fuses = len(sinks) == 1 and sinks[0].op is not p.CONTRACT
    if fuses and all(node.op.kind is not OpKind.REDUCTION for node in members):
        return False
    return 2 * sum(size(node) for node in sinks if region.is_large(node)) <= max(map(size, members))


def _operations(sweep: Sweep) -> list[Node]:
    return [*(piece.node for piece in sweep.computed), *sweep.accumulated]


def _work(node: Node) -> int:
    return points(node) * SHARED_COSTS.of(node.op)


def _traffic(sweep: Sweep) -> int:
    """The elements that every step reads or writes again."""
    read = sum(footprint(node) for node, cut in sweep.read if cut is None)
    return read + 2 * sum(map(size, sweep.accumulated))


def _block(length: int, wanted: float) -> int:
    """If possible one that divides `length`, since the rest would need code of its own."""
    wanted = max(wanted, 1)
    granules = _GRANULES if wanted >= _GRANULES[0] else (1,)
    for granule in granules:
        near = range(math.ceil(wanted / 2), min(math.floor(wanted * 2), length // 2) + 1)
        if divisors := [n for n in near if n % granule == 0 and length % n == 0]:
            return min(divisors, key=lambda n: abs(math.log(n / wanted)))
    return round(wanted / granules[0]) * granules[0]
