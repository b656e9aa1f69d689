"""Loop fusion: merges kernels that run over the same points, so that values pass between them in registers.

for i reduce j: s[i] = sum(x[i, j])    becomes    for i reduce j: out[i] = sqrt(sum(x[i, j]))
for i: out[i] = sqrt(s[i])
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

from schuss.compiler.cost_model import SHARED_COSTS
from schuss.compiler.loopir.dependences import DependenceGraph, reads, writes
from schuss.compiler.loopir.kernel import (
    Access,
    Axis,
    Buffer,
    Index,
    Kernel,
    LoopIndex,
    copies,
    extents,
    load,
)
from schuss.compiler.loopir.loops import Repeated

Renaming = dict[Axis, Index]


def fuse(kernels: list[Kernel], kept: Iterable[Buffer]) -> list[Kernel]:
    """The `kept` temporaries are written although none of these kernels reads them."""
    merged: list[Kernel] = []  # a kernel is known by its position here; merging leaves aliases behind
    order, most_siblings = DependenceGraph(), SHARED_COSTS.max_siblings
    reducers: dict[Buffer, list[int]] = defaultdict(list)
    for me, kernel in enumerate(kernels):
        merged.append(kernel)
        producers = order.add_kernel(me, kernel)
        siblings = []
        for buffer in reads(kernel) if kernel.reduced else ():
            siblings += reducers[buffer][-most_siblings:]
            if not kernel.contraction:
                reducers[buffer].append(me)

        # A contraction's epilogue is the best home: its arithmetic hides behind the main loop's.
        candidates = sorted(set(producers), key=lambda k: (merged[order.find(k)].contraction, k))[::-1]
        for candidate in dict.fromkeys(map(order.find, candidates + siblings)):
            first, second = order.find(candidate), order.find(me)
            renamings = _same_points(merged[first], merged[second]) if first != second else None
            if renamings and order.can_join(first, second):
                both = _joined(*map(_renamed, (merged[first], merged[second]), renamings))
                if both:
                    order.join(first, second)
                    merged[first] = both
    return _without_dead_stores([merged[k] for k in order.sorted()], set(kept))


def _same_points(first: Kernel, second: Kernel) -> tuple[Renaming, Renaming] | None:
    """Axes under which one kernel could do the work of both. `second` may read what `first` writes."""
    if isinstance(first, Repeated) or isinstance(second, Repeated):
        return None
    if first.checks or second.checks or len(first.exprs) + len(second.exprs) > SHARED_COSTS.max_expressions:
        return None
    if (
        second.segment
        or (first.segment and second.reduced)
        or any(b.copy_of for b in writes(second, own=True))
    ):
        return None
    # A scatter takes its points one at a time, which would leave a reduction no tiles or threads.
    scatters = any(store.access.indirects for store in second.stores)
    if second.contraction or (first.contraction and second.reduced) or (first.reduced and scatters):
        return None
    if second.unrolled or (first.unrolled and not _can_unroll(second, copies(first.unrolled))):
        return None
    # Either `second` is an epilogue of `first`, or they share all their loops.
    first_axes = first.free + first.reduced if second.reduced else first.free + first.unrolled
    second_axes = second.free + second.reduced
    if _size(first_axes) != _size(second_axes):
        return None
    if first.reduced and second.reduced and _size(first.free) != _size(second.free):
        return None
    for ours in [store.access for store in first.stores] + first.loads:
        for theirs in second.loads:
            renamings = _common_axes(ours, theirs) if ours.buffer is theirs.buffer else None
            if renamings and (set(renamings[0]), set(renamings[1])) == (set(first_axes), set(second_axes)):
                whole = all(renamings[0][axis] == Index.of(axis) for axis in first.unrolled)
                return renamings if whole else None
    return None


def _can_unroll(kernel: Kernel, times: int) -> bool:
    price = sum(SHARED_COSTS.of(expr.op) for expr in kernel.exprs if expr.axes)
    is_plain = not kernel.reduced and not any(map(kernel.conflicts, kernel.stores))
    return is_plain and price * times <= SHARED_COSTS.max_expressions


def _size(axes: tuple[Axis, ...]) -> int:
    return math.prod(extents(axes))


def _renamed(kernel: Kernel, renaming: Renaming) -> Kernel:
    unchanged = all(index == Index.of(axis) for axis, index in renaming.items())
    return kernel if unchanged else kernel.rewritten(renaming)


def _common_axes(first: Access, second: Access) -> tuple[Renaming, Renaming] | None:
    """New axes, as fine as either kernel's, under which the two accesses are the same."""
    renamings: tuple[Renaming, Renaming] = ({}, {})
    for pair in zip(first.indices, second.indices, strict=True):
        if pair[0] == pair[1] and len(pair[0].terms) < 2:  # the usual case, quickly
            if not pair[0].terms:
                continue
            ((axis, factor),) = pair[0].terms
            if (
                isinstance(axis, Axis)
                and factor > 0
                and axis not in renamings[0]
                and axis not in renamings[1]
            ):
                renamings[0][axis] = renamings[1][axis] = Index.of(axis)
                continue
        indices, origins = zip(*map(_from_origin, pair), strict=True)
        terms = [term for index in indices for term in index.terms]
        if origins[0] != origins[1] or any(index.indirects for index in indices):
            return None
        cuts = sorted({cut for term, factor in terms for cut in (factor, factor * term.extent)})
        if any(low < 1 or high % low for low, high in pairwise(cuts)):
            return None
        kept = {(f, f * term.extent): term for term, f in indices[0].terms if isinstance(term, Axis)}
        spans = reversed(list(pairwise(cuts)))
        digits = {low: kept.get((low, high)) or Axis(high // low) for low, high in spans}
        for index, renaming in zip(indices, renamings, strict=True):
            covered = []
            for axis, factor in index.terms:
                own = [low for low in digits if factor <= low < factor * axis.extent]
                if not isinstance(axis, Axis) or axis in renaming:
                    return None
                renaming[axis] = Index.sum((Index.of(digits[low]), low // factor) for low in own)
                covered += own
            if sorted(covered) != sorted(digits):
                return None
    return renamings


def _from_origin(index: Index) -> tuple[Index, Index]:
    """The part that varies within a kernel, and the rest."""
    fixed = tuple(term for term in index.terms if isinstance(term[0], LoopIndex))
    return Index(tuple(term for term in index.terms if term not in fixed)), Index(fixed, index.constant)


def _joined(first: Kernel, second: Kernel) -> Kernel | None:
    if first.reduced and second.reduced and set(first.reduced) != set(second.reduced):
        return None
    loops = first if first.reduced or not second.reduced else second
    if second.reduced and any(first.conflicts(store) for store in first.stores):
        return None
    if first.segment and any(_is_across(store.access, first.segment_axes) for store in second.stores):
        return None
    known = {store.access: store.value for store in first.stores if not first.conflicts(store)}
    written = set(writes(first))
    if any(access.buffer in written and access not in known for access in second.loads):
        return None
    if not written.isdisjoint(writes(second, own=True)):
        return None
    second = second.rewritten(
        exprs={load(access): known[access] for access in second.loads if access in known}
    )
    origins = tuple(dict.fromkeys(loops.origins + first.origins + second.origins))
    both = replace(loops, stores=first.stores + second.stores, origins=origins)
    if not both.reduced:
        return both
    inner = [expr.args[0] for expr in both.reductions] + [store.value for store in both.inner_stores]
    return None if any(expr.reduced for expr in inner) else both


def _is_across(access: Access, rows: list[Axis]) -> bool:
    """Whether `rows` are its columns. A copy of its own transposes far faster than stores lane by lane."""
    innermost = access.buffer.innermost
    return innermost is not None and not access.indices[innermost].axes.isdisjoint(rows)


def _without_dead_stores(kernels: list[Kernel], kept: set[Buffer]) -> list[Kernel]:
    needed, result = set(kept), []
    for kernel in reversed(kernels):
        counters = [
            s for s in kernel.stores if s.combine and s.access in kernel.loads
        ]  # that it reads itself
        stores = tuple(
            s for s in kernel.stores if kernel.checks or s in counters or _matters(s.access.buffer, needed)
        )
        if stores:
            pruned = kernel if len(stores) == len(kernel.stores) else replace(kernel, stores=stores)
            whole = isinstance(kernel, Repeated) or (kernel.reduced and not pruned.reductions)
            result.append(kernel if whole else pruned)
            needed.update(reads(result[-1]))
    return result[::-1]


def _matters(buffer: Buffer, needed: set[Buffer]) -> bool:
    if buffer.slot is not None or buffer in needed:
        return True
    return buffer.alias_of is not None and _matters(buffer.alias_of[0], needed)
