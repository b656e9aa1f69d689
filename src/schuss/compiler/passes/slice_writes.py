"""Has a write to a small slice cost that slice. Tensor code spells it as a choice over the whole array:

    a = where(place(True, row 0), place(x, row 0), out)          a = place_onto(out, x, row 0)
    b = where(place(True, row 1), place(y, row 1), a)       →    b = place_onto(a, y, row 1)
    slice(b, row 0), slice(b, row 2)                             x, slice(out, row 2)

Reads go to the value that was written, so that they keep no old version of the array alive. Writes with no
read between them then become one, `b = place_onto(out, place(x, y), rows 0 and 1)`, as if by `stack`.
"""

import math
from collections import Counter
from typing import NamedTuple

from schuss.compiler.passes.builders import constant_of, placed
from schuss.compiler.passes.forms import PLACE_ONTO
from schuss.compiler.passes.simplify import rewrite
from schuss.ir import primitives as p
from schuss.ir.graph import Graph, Node
from schuss.ir.primitives import Region, Shape

Spans = list[list[int]]  # along each axis, the first and the last position


class _History(NamedTuple):
    """Of a chain of writes. With it a read of the next row skips all the earlier ones at once."""

    origin: Node
    hull: Spans


def write_slices_in_place(graph: Graph) -> Graph:
    return _joined_writes(_forwarded_reads(graph)) if any(map(_is_write, graph.nodes)) else graph


def _is_write(node: Node) -> bool:
    if node.op is not p.WHERE or (mask := node.args[0]).op is not p.PLACE or len(mask.args) > 1:
        return False
    return constant_of(mask.args[0]) == 1 and 2 * math.prod(mask.args[0].shape) <= math.prod(node.shape)


def _forwarded_reads(graph: Graph) -> Graph:
    histories: dict[Node, _History] = {}

    def read(graph: Graph, x: Node, region: Region, shape: Shape) -> Node:
        spans = region.spans(shape)
        while x.op is PLACE_ONTO:
            part, written = x.args[1], x.attrs["region"]
            if (written, part.shape) == (region, shape):
                return part
            if set(written.steps) == {1} and _hull(spans, _spans(x)) == _spans(x):
                return graph.apply(p.SLICE, part, region=_from(written.starts, region), shape=shape)
            if not _apart(spans, _spans(x)):
                break
            x = histories[x].origin if _apart(spans, histories[x].hull) else x.args[0]
        if x.op is p.PLACE and (x.attrs["regions"], x.args[0].shape) == ((region,), shape):
            return x.args[0]
        if (value := constant_of(x)) is not None:
            return graph.broadcast(graph.constant(value, x.dtype), shape)
        return graph.apply(p.SLICE, x, region=region, shape=shape)

    def visit(result: Graph, _: Node, node: Node) -> Node:
        if node.op is p.SLICE and node.args[0].op is PLACE_ONTO:
            return read(result, node.args[0], node.attrs["region"], node.shape)
        if not _is_write(node):
            return node
        mask, chosen, base = node.args
        (region,), shape = mask.attrs["regions"], mask.args[0].shape
        write = result.apply(PLACE_ONTO, base, read(result, chosen, region, shape), region=region)
        origin, hull = histories.get(base, _History(base, _spans(write)))
        histories[write] = _History(origin, _hull(hull, _spans(write)))
        return write

    return rewrite(graph, visit)


def _joined_writes(graph: Graph) -> Graph:
    nodes = graph.live()
    uses = Counter([*graph.results(), *(arg for node in nodes for arg in node.args)])
    runs: dict[Node, tuple[int, Spans]] = {}  # by its last write: the length of a run, and its hull
    for write in (node for node in nodes if node.op is PLACE_ONTO):
        base, runs[write] = write.args[0], (1, _spans(write))
        if (
            base in runs
            and uses[base] == 1
            and base.step is write.step
            and _apart(runs[base][1], _spans(write))
        ):
            length, hull = runs.pop(base)
            runs[write] = length + 1, _hull(hull, _spans(write))

    def visit(result: Graph, original: Node, node: Node) -> Node:
        if original not in runs:
            return node
        (length, hull), base, parts = runs[original], node, list[tuple[Node, Region]]()
        for _ in range(length):
            parts.append((base.args[1], base.attrs["region"]))
            base = base.args[0]
        starts, shape = tuple(first for first, _ in hull), tuple(last - first + 1 for first, last in hull)
        is_full = sum(math.prod(part.shape) for part, _ in parts) == math.prod(shape)
        if constant_of(base) == 0 or (is_full and shape == node.shape):
            return placed(result, parts[::-1], node.shape)
        if not is_full or length == 1:
            return node
        block = placed(result, [(part, _from(starts, region)) for part, region in reversed(parts)], shape)
        return result.apply(PLACE_ONTO, base, block, region=Region(starts, (1,) * len(shape)))

    return rewrite(graph, visit)


def _spans(write: Node) -> Spans:
    region: Region = write.attrs["region"]
    return region.spans(write.args[1].shape)


def _from(origin: Shape, region: Region) -> Region:
    return Region(
        tuple(start - first for start, first in zip(region.starts, origin, strict=True)), region.steps
    )


def _apart(first: Spans, second: Spans) -> bool:
    return any(a[1] < b[0] or b[1] < a[0] for a, b in zip(first, second, strict=True))


def _hull(first: Spans, second: Spans) -> Spans:
    return [[min(a[0], b[0]), max(a[1], b[1])] for a, b in zip(first, second, strict=True)]
