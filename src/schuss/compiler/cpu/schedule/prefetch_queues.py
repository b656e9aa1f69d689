"""Has each contraction in a fusion group prefetch the rows that the kernels after it will touch first.

    for each strip:
        t = a @ w              # meanwhile prefetches this strip of r and y, and the next one of a
        y = relu(t + r)

A contraction leaves memory idle, and the kernels between contractions would do little but wait for it.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from schuss.compiler.cpu.cost_model import CpuCostModel
from schuss.compiler.cpu.schedule.barriers import Superstep
from schuss.compiler.cpu.schedule.dedup import Calls
from schuss.compiler.cpu.schedule.loop_nest import LoopNest, Nests
from schuss.compiler.cpu.schedule.partition import PartitionedKernel
from schuss.compiler.cpu.schedule.tile_fusion import FusionGroup
from schuss.compiler.intmath import ceil_div
from schuss.compiler.loopir.access import address
from schuss.compiler.loopir.kernel import Buffer, Kernel
from schuss.ir.storage import CACHE_LINE


class Span(NamedTuple):
    """A strip's part of a buffer, in bytes."""

    buffer: Buffer
    start: int  # for the first strip
    stride: int  # from strip to strip
    size: int
    of_next_strip: bool = False


Queues = dict[Kernel, list[Span]]


def plan_queues(
    supersteps: list[Superstep], calls: Calls, nests: Nests, costs: CpuCostModel
) -> tuple[Queues, Nests]:
    """Also gives each nest the number of lines that a tile prefetches."""
    queues, nests = Queues(), dict(nests)
    for group in (group for superstep in supersteps for group in superstep.groups if group.partition):
        queues |= _by_contraction(group, costs)
    for kernel, spans in queues.items():
        for canonical, *_ in calls[kernel]:
            nest = nests[canonical]
            lines = min(ceil_div(tile_bytes(spans, nest), CACHE_LINE), costs.max_queued_lines)
            nests[canonical] = replace(nest, queued_lines=max(lines, nest.queued_lines))
    return queues, nests


def tile_bytes(spans: list[Span], nest: LoopNest) -> int:
    """Each tile's share of the spans."""
    lengths = nest.lengths(len(nest.levels))
    tiles = math.prod(ceil_div(axis.extent, length) for axis, length in lengths.items())
    return ceil_div(sum(span.size for span in spans), max(1, tiles - len(spans)))


def _by_contraction(group: FusionGroup, costs: CpuCostModel) -> Queues:
    """The last one serves the next strip's first kernels."""
    queues, touched = Queues(), set[tuple[Buffer, int]]()
    spans = leading = list[Span]()
    for member in group.members:
        for span in _spans(member, costs):
            block = span.buffer, span.start // (span.stride * member.partitions)
            if block not in touched and span.buffer not in group.private:
                touched.add(block)
                spans.append(span)
        if member.kernel.contraction and member.cycles >= costs.min_queue_cycles:
            spans = queues[member.kernel] = []
    spans += [span._replace(of_next_strip=True) for span in leading]
    return {kernel: spans for kernel, spans in queues.items() if spans}


def _spans(member: PartitionedKernel, costs: CpuCostModel) -> Iterator[Span]:
    """Of the large accesses in which a strip lies together, and touches most lines."""
    axis, length = member.splits[0]
    for access in member.kernel.accesses:
        if access.indirects or access.loop_indices or access.bytes < costs.min_prefetched_bytes:
            continue
        index, itemsize = address(access), access.buffer.dtype.itemsize
        step, (least, greatest) = index.factor(axis), index.bounds
        row = greatest + 1 - least - step * (axis.extent - 1)
        if row <= step and step * axis.extent * itemsize <= costs.max_queue_waste * access.bytes:
            sizes = least, step * length, step * (length - 1) + row
            start, stride, size = (each * itemsize for each in sizes)
            yield Span(access.buffer, start, stride, size)
