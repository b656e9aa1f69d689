"""Stable sorts of long rows of integers. Each gives the keys' positions in order, in the type `index`."""

import numpy as np

from schuss.compiler.intmath import ceil_div
from schuss.compiler.passes.builders import sliced
from schuss.compiler.passes.forms import FETCH_ADD, UNDEFINED
from schuss.compiler.passes.sorting.prefix_sums import prefix_sums
from schuss.compiler.passes.sorting.rows import RowBuilder
from schuss.ir import primitives as p
from schuss.ir.graph import Node
from schuss.ir.loops import CARRY, FINAL
from schuss.ir.primitives import INT64, DType

_WIDE_DIGITS = range(1 << 12, 1 << 18)  # rows that repay more counters, and whose buckets stay in cache


def radix_sort(b: RowBuilder, keys: Node, index: DType) -> Node:
    """For a CPU: a counting sort by each digit in turn, for as many digits as the keys differ in."""
    graph, (rows, length), unsigned = b.graph, keys.shape, np.dtype(f"u{keys.dtype.itemsize}")
    bits = 11 if length in _WIDE_DIGITS else 8
    least, greatest = (graph.apply(op, keys, axes=(0, 1)) for op in (p.MIN, p.MAX))
    offsets, span = (b.cast(b.do(p.SUB, x, least), unsigned) for x in (keys, greatest))
    most = ceil_div(8 * unsigned.itemsize, bits)
    needed = b.do(p.LESS, 0, b.do(p.SHIFT_RIGHT, span, b.do(p.MUL, b.positions(most, unsigned), bits)))

    step = graph.loop(graph.apply(p.SUM, b.cast(needed, INT64), axes=(0,)), most, within=keys.step)
    order = graph.broadcast(b.positions(length, index), keys.shape)
    offsets, order = (graph.apply(CARRY, step, x) for x in (offsets, order))
    shifted = b.do(p.SHIFT_RIGHT, offsets, b.do(p.MUL, b.cast(step, unsigned), bits))
    digits, ones = b.indices(b.do(p.AND, shifted, (1 << bits) - 1)), b.filled(1, keys.shape, index)
    counts = graph.apply(p.SCATTER, ones, *digits, shape=(rows, 1 << bits), add=True)
    places = b.indices(graph.apply(FETCH_ADD, prefix_sums(b, counts, inclusive=False), ones, *digits))

    def moved(x: Node) -> Node:
        empty = graph.apply(UNDEFINED, shape=x.shape, dtype=x.dtype)
        return graph.apply(p.SCATTER_ONTO, empty, x, *places, axes=(0, 1), combine=None)

    return graph.apply(FINAL, graph.close(step, {x: moved(x) for x in (offsets, order)}), order)


def bitonic_sort(b: RowBuilder, keys: Node, index: DType) -> Node:
    """For a GPU: Batcher's network, in each step of which every element meets one partner."""
    graph, length = b.graph, keys.shape[1]
    levels = (length - 1).bit_length()
    keys, own = b.padded(keys, 1 << levels, np.iinfo(keys.dtype).max), b.positions(1 << levels, index)

    step = graph.loop(None, levels * (levels + 1) // 2, within=keys.step)
    starts = keys, graph.broadcast(own, keys.shape), graph.constant(2, index), graph.constant(1, index)
    keys, order, run, distance = (graph.apply(CARRY, step, x) for x in starts)
    partner = graph.broadcast(b.do(p.XOR, own, distance), keys.shape)
    their_keys, their_order = b.taken(keys, partner), b.taken(order, partner)
    tied = b.do(p.EQUAL, their_keys, keys)
    before = b.do(p.WHERE, tied, b.do(p.LESS, their_order, order), b.do(p.LESS, their_keys, keys))
    is_upper, descends = (b.do(p.LESS, 0, b.do(p.AND, own, bit)) for bit in (distance, run))
    swaps, goes_on = b.do(p.XOR, before, b.do(p.XOR, is_upper, descends)), b.do(p.LESS, 1, distance)
    nexts = {
        keys: b.do(p.WHERE, swaps, their_keys, keys),
        order: b.do(p.WHERE, swaps, their_order, order),
        run: b.do(p.WHERE, goes_on, run, b.do(p.ADD, run, run)),
        distance: b.do(p.WHERE, goes_on, b.do(p.SHIFT_RIGHT, distance, 1), run),
    }
    return sliced(graph, graph.apply(FINAL, graph.close(step, nexts), order), {1: range(length)})
