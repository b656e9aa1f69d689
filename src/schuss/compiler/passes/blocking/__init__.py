"""Blocking: computes values that are far larger than their sources and their uses a block at a time, so that
they never reach memory whole. A later use, as in the backward pass, computes its blocks again.

    s = q @ k.T                    for each block of rows i:
    e = exp(s - max(s))                s = q[i] @ k.T;  m[i] = max(s);  y[i] = exp(s - m[i]) @ v
    y = e @ v                →     ...
    ...                            for each block of rows i:
    dv = e.T @ dy                      dv += exp(q[i] @ k.T - m[i]).T @ dy[i]

Attention, a wide layer with its loss, and pairwise distances all have this form. The blocks depend on shapes
alone, so the number of threads changes no bit.
"""

from graphlib import CycleError

from schuss.compiler.cost_model import BlockingCosts
from schuss.compiler.passes.blocking.order import Dependences, in_order
from schuss.compiler.passes.blocking.plans import Plan, is_seed, plan_regions
from schuss.compiler.passes.blocking.reassociate import reassociate
from schuss.compiler.passes.blocking.regions import Sweep, expands, shifted_exponent, size
from schuss.compiler.passes.blocking.sweeps import Totals, emit_sweep, finished
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import OpKind


def block_regions(graph: Graph, costs: BlockingCosts) -> Graph:
    """Independent problems are first taken a few at a time. Within that loop, another cuts each of them."""
    if not any(is_seed(node, costs) for node in graph.nodes):
        return graph
    graph = reassociate(graph, lambda node: size(node) >= costs.min_region)
    order = Dependences(graph)
    while (blocked := _blocked(graph, order, plan_regions(order, costs, batch=True))) is not graph:
        graph, order = blocked, Dependences(blocked)
    return _blocked(graph, order, plan_regions(order, costs, batch=False))


def recomputed(graph: Graph, costs: BlockingCosts) -> set[Node]:
    """The values that blocking would never store. Whoever cuts the graph in two should not either."""
    if not any(is_seed(node, costs) for node in graph.nodes):
        return set()
    order = Dependences(graph)
    plans = plan_regions(order, costs, batch=True) + plan_regions(order, costs, batch=False)
    return {node for plan in plans for sweep in plan.sweeps for node in sweep.unstored}


def is_vast(node: Node, costs: BlockingCosts) -> bool:
    """Whether a loop should stack the far smaller values that `node` grows out of, and not `node` itself."""
    if size(node) < costs.min_region:
        return False
    waiting, seen = [node], {node}
    while waiting:
        each = waiting.pop()
        if expands(each, costs.min_growth):
            continue
        if each.op.kind not in (OpKind.ELEMENTWISE, OpKind.VIEW):
            return False
        large = {x for x in each.args if x.step is node.step and size(x) * costs.min_growth > size(node)}
        waiting += large - seen
        seen |= large
    return True


def _blocked(graph: Graph, order: Dependences, plans: list[Plan]) -> Graph:
    while plans:
        try:
            return _rewritten(graph, _schedule(order, plans), plans)
        except CycleError as error:  # two regions' sweeps wait for each other
            plans.remove(next(plan for plan in plans[::-1] if any(s in error.args[1] for s in plan.sweeps)))
    return graph


def _schedule(order: Dependences, plans: list[Plan]) -> list[Node | Sweep]:
    needs: dict[Node | Sweep, list[Node | Sweep]] = {node: [*own] for node, own in order.needs.items()}
    ranks: dict[Node | Sweep, float] = dict(order.positions.items())
    for plan in plans:
        for sweep in plan.sweeps:
            needs[sweep] = [*(piece.node for piece in sweep.read), *filter(None, [plan.seed.step])]
            ranks[sweep] = min(ranks[sink] for sink in sweep.sinks) - 0.5
            for sink in sweep.sinks:
                exponent = shifted_exponent(sink) if sink in sweep.accumulated else None
                needs[sink] = [sweep, exponent[1]] if exponent else [sweep]
    return list(in_order(needs, ranks.__getitem__))


def _rewritten(graph: Graph, schedule: list[Node | Sweep], plans: list[Plan]) -> Graph:
    """Only the sinks are replaced. What led to them is left without a use."""
    result, plan_of = Graph(), {sweep: plan for plan in plans for sweep in plan.sweeps}
    copies = {node: result.argument(node.shape, node.dtype) for node in graph.inputs}
    totals: Totals = {}
    for item in schedule:
        result.origin = (item.sinks[0] if isinstance(item, Sweep) else item).origin
        if isinstance(item, Sweep):
            totals |= emit_sweep(result, plan_of[item], item, copies)
        elif item in totals:
            copies[item] = finished(result, item, totals[item], copies)
        elif item.op is not p.INPUT:
            copies[item] = result.apply(item.op, *(copies[arg] for arg in item.args), **item.attrs)
    result.outputs = [copies[node] for node in graph.outputs]
    result.updates = {copies[old]: copies[new] for old, new in graph.updates.items()}
    return result
