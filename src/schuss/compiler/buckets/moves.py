"""Reshapes, slices and joins of padded arrays.

Those that keep the valid elements at the start of each axis stay what they are. The rest become gathers:

    reshape(x[2, n], 2·n)    becomes    x[i // n, i % n]  for i < 2·capacity
"""

import itertools
import math
import operator
from typing import Any

from schuss.compiler.buckets.builder import Builder
from schuss.compiler.passes.builders import padded, placed, sliced, spread
from schuss.ir import primitives as p
from schuss.ir.graph import Node
from schuss.ir.primitives import Region, Shape
from schuss.ir.sizes import any_symbolic, is_symbolic, same, source_of

Part = tuple[Node, Shape, Region]  # a padded array, its true shape, and where it goes


def groups(old: Shape, new: Shape) -> list[tuple[Shape, Shape]]:
    """Both shapes without their ones, cut into the shortest runs of axes that have the same elements."""
    old, new = (tuple(n for n in shape if not same(n, 1)) for shape in (old, new))
    if old and new and same(old[-1], new[-1]):
        return [*groups(old[:-1], new[:-1]), (old[-1:], new[-1:])]
    counts = [source_of(n) for n in itertools.accumulate(new, operator.mul)]
    for taken, count in enumerate(map(source_of, itertools.accumulate(old, operator.mul)), 1):
        if count in counts:
            given = counts.index(count) + 1
            return [(old[:taken], new[:given]), *groups(old[taken:], new[given:])]
    return [(old or (1,), new or (1,))] if old or new else []


def keeps_order(old: Shape, new: Shape) -> bool:
    """Whether the valid elements of a group lie before all of its padding, in both shapes."""
    return not any_symbolic(old[1:] + new[1:])


def reshape(b: Builder, x: Node, old: Shape, new: Shape) -> Node:
    runs = groups(old, new)
    x, axis = b.graph.reshape(x, b.room(sum((run for run, _ in runs), ()))), 0
    for before, after in runs:
        size, end = math.prod(b.room(after)), axis + len(before)
        if not keeps_order(before, after):
            rest, indices = b.flat_positions(after), []
            for length in reversed(before[1:]):
                quotient = b.compute(p.FLOOR_DIV, rest, length)
                indices.append(b.compute(p.SUB, rest, b.compute(p.MUL, quotient, length)))
                rest = quotient
            x, end = b.taken(x, axis, [rest, *reversed(indices)]), axis + len(after)
        elif (held := math.prod(x.shape[axis:end])) != size:
            x = b.graph.reshape(x, (*x.shape[:axis], held, *x.shape[end:]))
            x, end = b.resized_along(x, axis, size), axis + 1
        axis = end
    return b.graph.reshape(x, b.room(new))


def slice_of(b: Builder, x: Node, region: Region, shape: Shape) -> Node:
    picks = {}
    for axis, (start, step, room) in enumerate(zip(*region, b.room(shape), strict=True)):
        if _is_anchored(start, step, shape[axis]):
            picks[axis] = range(start, start + step * room, step)
        else:
            x = b.taken(x, axis, [b.compute(p.ADD, b.compute(p.MUL, b.positions(room), step), start)])
    ends = {axis: [range(max(pick[0], pick[-1]) + 1)] for axis, pick in picks.items()}
    return sliced(b.graph, padded(b.graph, x, ends)[0], picks)


def _is_anchored(start: Any, step: Any, length: Any) -> bool:
    """Whether a range's valid positions are the first of one range at all sizes."""
    return not any_symbolic((start, step)) and (step > 0 or not is_symbolic(length))


def partial_axes(part: Shape, region: Region, whole: Shape) -> list[int]:
    """Those along which the part may be less than the whole."""
    axes = enumerate(zip(*region, part, whole, strict=True))
    return [
        axis for axis, (start, step, n, m) in axes if not (same(start, 0) and same(step, 1) and same(n, m))
    ]


def place(b: Builder, parts: list[Part], shape: Shape) -> Node:
    room, fixed, moving = b.room(shape), [], []
    for x, own, region in parts:
        axes = partial_axes(own, region, shape)
        anchored = all(map(_is_anchored, *region, own))
        # The padding of one part may lie on another. That of a lone part only has to be zero.
        if anchored and (len(parts) == 1 or not any_symbolic(own[axis] for axis in axes)):
            fits = (
                len(range(start, n if step > 0 else -1, step))
                for start, step, n in zip(*region, room, strict=True)
            )
            x = b.resized(b.where(b.valid(own, axes), x, 0), tuple(map(min, x.shape, fits)))
            fixed.append((x, region))
        else:
            moving.append((x, own, region))
    result = placed(b.graph, fixed, room) if fixed else b.graph.broadcast(b.number(0, x.dtype), room)
    for x, own, region in moving:
        conditions = []
        for axis in partial_axes(own, region, shape):
            start, step = region.starts[axis], region.steps[axis]
            offset = index = b.compute(p.SUB, b.positions(room[axis]), start)
            tests = []
            if not same(step, 1):
                index = b.compute(p.FLOOR_DIV, offset, step)
                tests.append(b.compute(p.EQUAL, b.compute(p.MUL, index, step), offset))
            tests += b.compute(p.LESS_EQUAL, b.number(0), index), b.compute(p.LESS, index, own[axis])
            conditions += [spread(b.graph, test, room, axis) for test in tests]
            x = x if x.shape[axis] == 1 else b.taken(x, axis, [index])
        result = b.where(b.all_of(conditions), b.graph.broadcast(x, room), result)
    return result
