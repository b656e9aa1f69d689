"""Turns a graph into kernels: one for each materialised node and each result. Views become indices.

s = sum(exp(permute(x)), axis 1); return s    becomes    for i reduce j: s[i] = sum(exp(x[j, i]))
                                                         for i: out[i] = s[i]
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from schuss.compiler.loopir.kernel import (
    ALL_REDUCE_CALL,
    IOTA,
    MIX,
    Access,
    Axis,
    Buffer,
    Expr,
    Index,
    Indirect,
    Kernel,
    LoopIndex,
    Mixing,
    Store,
    expression,
    extents,
    iota,
    load,
    unrolled_axis,
    within,
)
from schuss.compiler.loopir.loops import Repeated
from schuss.compiler.loopir.view_indexing import (
    Indices,
    NeedsSplit,
    NotLinear,
    dense_strides,
    flattened,
    reshaped,
    through_view,
    through_windows,
)
from schuss.compiler.passes.builders import constant_of, parts_of
from schuss.compiler.passes.forms import FETCH_ADD, PLACE_ONTO, SEGMENT_SUM, TRANSFORM, UNDEFINED
from schuss.ir import primitives as p
from schuss.ir.collectives import ALL_REDUCE, FAILED_ELSEWHERE
from schuss.ir.graph import Graph, Node
from schuss.ir.loops import FINAL, STACK, STEP
from schuss.ir.nesting import Loop, nested
from schuss.ir.primitives import OpKind, Primitive, Shape
from schuss.ir.profiling import Origin

Body = Callable[[Indices, Indices], Store | list[Store]]  # from the indices of the free and the reduced loops


class Lowered(NamedTuple):
    kernels: list[Kernel]  # each after those whose results it reads
    updates: dict[Buffer, Buffer]  # from an input to the temporary with its new contents
    checks: list[str]  # the messages, by the number in a check's payload


def lower(graph: Graph, inputs: list[Buffer], stored: set[Node]) -> Lowered:
    joined = _joined_results(graph)
    lowering = _Lowering(graph, inputs, stored - joined)
    lowering.lower(nested(graph.live()))
    for slot, node in enumerate(graph.outputs, len(inputs)):
        output = Buffer(node.shape, node.dtype, slot, dense_strides(node.shape), in_parts=node in joined)
        for part, region in parts_of(node) if node in joined else ():
            lowering.copy(part, Buffer(part.shape, part.dtype, alias_of=(output, partial(within, region))))
        if node not in joined:
            lowering.copy(node, output)
    updates = {}
    for old, new in graph.updates.items():
        updates[lowering.buffers[old]] = lowering.copy(new, Buffer(new.shape, new.dtype))
    return Lowered(lowering.bodies[None], updates, lowering.checks)


def _joined_results(graph: Graph) -> set[Node]:
    """Concatenations that are only returned. Their parts are written straight into the output."""
    read = {arg for node in graph.live() for arg in node.args}.union(graph.updates.values())
    return {node for node in graph.outputs if node.op is p.PLACE and _is_covered(node) and node not in read}


def _is_covered(place: Node) -> bool:
    return sum(math.prod(part.shape) for part in place.args) == math.prod(place.shape)


def _new_axes(lengths: Shape) -> list[Axis]:
    return list(map(Axis, lengths))


def build_kernel(
    free: Shape,
    reduced: Shape,
    body: Body,
    contraction: bool = False,
    free_axes: Callable[[Shape], list[Axis]] = _new_axes,
) -> Kernel:
    """Loops are split as the reshapes in `body` need."""
    given = free_axes(tuple([n for n in free if n > 1]))
    unused = iter(given + [Axis(n) for n in reduced if n > 1])
    loops = [[next(unused)] if length > 1 else [] for length in free + reduced]
    indices = tuple([Index.of(axes[0]) if axes else Index() for axes in loops])
    while True:
        try:
            stores = body(indices[: len(free)], indices[len(free) :])
        except NeedsSplit as split:
            axes = next(axes for axes in loops if split.axis in axes)
            at = axes.index(split.axis)
            axes[at : at + 1] = Axis(split.axis.extent // split.inner), Axis(split.inner)
            indices = tuple(flattened(tuple(map(Index.of, axes)), extents(axes)) for axes in loops)
        else:
            outer, inner = loops[: len(free)], loops[len(free) :]
            groups = [tuple(axis for axes in group for axis in axes) for group in (outer, inner)]
            own = (stores,) if isinstance(stores, Store) else tuple(stores)
            return Kernel(groups[0], groups[1], own, contraction and bool(groups[1]))


class _Lowering:
    def __init__(self, graph: Graph, inputs: list[Buffer], stored: set[Node]) -> None:
        self.stored = stored
        self.buffers = dict(zip(graph.inputs, inputs, strict=True))
        self.bodies: dict[Node | None, list[Kernel]] = {None: []}  # by the step of their loop
        self.step: Node | None = None  # of the loop that is being lowered
        self.loop_indices: dict[Node | None, LoopIndex] = {}
        self.checks: list[str] = []
        self.origins: dict[Origin | None, None] = {}  # of the nodes that the next kernel computes
        self._turn = Buffer((), p.INT64)  # every all-reduce writes it, which keeps them in order
        self._values: dict[tuple[Node, Indices], Expr] = {}  # of the kernel that is being built
        self._flat_copies: dict[Node, Buffer] = {}
        self._free_axes = cache(_new_axes)  # kernels of one shape share them, and so fuse with no renaming

    def lower(self, items: list[Node | Loop]) -> None:
        for item in items:
            if isinstance(item, Loop):
                self._loop(item)
            elif item in self.stored and item.op is not p.INPUT:
                self.store(item)

    def copy(self, node: Node, buffer: Buffer, where: Callable[[Indices], Indices] = lambda at: at) -> Buffer:
        self._add(node.shape, (), lambda at, _: Store(Access(buffer, where(at)), self.value(node, at)))
        return buffer

    def store(self, node: Node) -> None:
        buffer = self.buffers[node] = Buffer(node.shape, node.dtype)
        self.origins = {node.origin: None}
        if node.op is p.PLACE:
            self._place(node, buffer)
        elif node.op in (p.COL2IM, p.SCATTER):
            self._accumulate(node, buffer)
        elif node.op in (p.SCATTER_ONTO, PLACE_ONTO):
            self._patch(node, buffer)
        elif node.op is FETCH_ADD:
            self._fetch_add(node, buffer)
        elif node.op is SEGMENT_SUM:
            self._segment_sum(node, buffer)
        elif node.op is TRANSFORM:
            self._transform(node, buffer)
        elif node.op is ALL_REDUCE:
            self._all_reduce(node, buffer)
        elif node.op is p.CONTRACT:
            self._contract(node, buffer)
        elif node.op.kind is OpKind.REDUCTION:
            self._reduce(node, buffer)
        else:
            if node.op is p.CHECK:
                self.checks.append(node.attrs["message"])
            self._add(node.shape, (), lambda at, _: Store(Access(buffer, at), self._computed(node, at)))

    def _loop(self, loop: Loop) -> None:
        length, reverse = loop.step.attrs["length"], loop.step.attrs["reverse"]
        count = None if loop.is_whole else self.copy(loop.count, Buffer((), p.INT64))
        index = self.loop_indices[loop.step] = LoopIndex(
            length, reverse, count, self.loop_indices.get(self.step)
        )
        for carry in loop.carries:
            self.buffers[carry] = self.copy(carry.args[1], Buffer(carry.shape, carry.dtype, carried=True))
        stacks = [node for node in loop.results if node.op is STACK]
        self.buffers |= {node: Buffer(node.shape, node.dtype, in_parts=True) for node in stacks}
        self.buffers |= {node: self.buffers[node.args[1]] for node in loop.results if node.op is FINAL}
        if not length:
            return
        with self._within(loop.step):
            self.lower(loop.body)
            for node in stacks:
                self._write_into(self.buffers[node], node.args[1], lambda at: (Index.of(index), *at))
            carries = {
                self.buffers[carry]: self.copy(new, Buffer(new.shape, new.dtype))
                for carry, new in loop.carries.items()
                if new is not carry
            }
        repeated = Repeated(
            (), (), (), index=index, body=[], carries=carries, stacks=[*map(self.buffers.__getitem__, stacks)]
        )
        self.bodies[self.step].append(repeated.with_body(self.bodies[loop.step]))

    @contextmanager
    def _within(self, step: Node | None) -> Iterator[None]:
        outer, self.step = self.step, step
        self.bodies.setdefault(step, [])
        yield
        self.step = outer

    def _add(self, free: Shape, reduced: Shape, body: Body, contraction: bool = False) -> None:
        if 0 not in free:
            kernel = build_kernel(free, reduced, body, contraction, self._free_axes)
            self._values.clear()
            origins, self.origins = tuple(filter(None, self.origins)), {}
            self.bodies[self.step].append(replace(kernel, origins=origins) if origins else kernel)

    def value(self, node: Node, at: Indices) -> Expr:
        if node in self.stored:
            return load(Access(self.buffers[node], at))
        if (expr := self._values.get((node, at))) is None:
            expr = self._values[node, at] = self._computed(node, at)
        return expr

    def _computed(self, node: Node, at: Indices) -> Expr:
        if node.op is p.CONSTANT:
            return expression(p.CONSTANT, (), node.dtype, node.attrs["value"])
        if node.op is p.ARANGE:
            return iota(at[0], node.dtype)
        if node.op is STEP:
            return iota(Index.of(self.loop_indices[node]), node.dtype)
        if node.op is p.GATHER:
            return self.value(node.args[0], self._indirect(node.args[1:], node.args[0].shape, at))
        if node.op.kind is OpKind.VIEW:
            try:
                source = through_view(node, at)
            except NotLinear:
                return load(Access(self._flat_copy(node.args[0]), (flattened(at, node.shape),)))
            return self.value(node.args[0], source)
        self.origins[node.origin] = None
        checks = node.op is p.CHECK
        payload = (node.attrs["low"], node.attrs["high"], len(self.checks) - 1) if checks else None
        return expression(node.op, tuple([self.value(arg, at) for arg in node.args]), node.dtype, payload)

    def _flat_copy(self, node: Node) -> Buffer:
        """Every reshape of a flat array is linear."""
        if node not in self._flat_copies:
            buffer = self._flat_copies[node] = Buffer((math.prod(node.shape),), node.dtype)
            with self._within(node.step):
                self.copy(node, buffer, lambda at: (flattened(at, node.shape),))
        return self._flat_copies[node]

    def _indirect(self, indices: Sequence[Node], shape: Shape, at: Indices) -> Indices:
        """The index into the array of `shape` that a gather reads or a scatter writes."""
        rank = len(indices[0].shape)
        exprs = [self.value(index, at[:rank]) for index in indices]
        leading = [
            expr.payload if expr.op is IOTA else Index.of(Indirect(expr, length))
            for expr, length in zip(exprs, shape, strict=False)
        ]
        return (*leading, *at[rank:])

    def _place(self, node: Node, buffer: Buffer) -> None:
        buffer.in_parts = True
        if not _is_covered(node):
            buffer.written_regions = frozenset((part.shape, region) for part, region in parts_of(node))
        for part, region in parts_of(node):
            self._write_into(buffer, part, partial(within, region))

    def _write_into(self, buffer: Buffer, part: Node, where: Callable[[Indices], Indices]) -> None:
        own = self.buffers.get(part)
        is_free = own and own.slot is None and not (own.alias_of or own.written_regions)
        has_kernel = part.step is self.step and part.op.kind is not OpKind.LOOP
        if own and is_free and has_kernel and part.op not in (p.SCATTER_ONTO, PLACE_ONTO, ALL_REDUCE):
            own.alias_of = (buffer, where)  # its kernel writes it here in the first place
            zeros_first = part.op in (p.COL2IM, p.SCATTER) or (part.op is p.PLACE and not own.in_parts)
            buffer.in_parts &= not zeros_first
        else:
            self.copy(part, Buffer(part.shape, part.dtype, alias_of=(buffer, where)))

    def _all_reduce(self, node: Node, message: Buffer) -> None:
        """Fusion has each part's producer write it straight into the message."""
        if self.step is not None:
            raise ValueError(
                "Ranks cannot add up their values within `scan`, as batch norm over ranks would."
            )
        start = 0
        for part in node.args[1:]:
            alias_of = message, partial(_laid, part.shape, start)
            self.copy(part, Buffer(part.shape, part.dtype, alias_of=alias_of))
            start += math.prod(part.shape)
        message.shape, message.in_parts = (start + 1,), True
        first = Access(message, (Index(),))
        operands = load(first), self.value(node.args[0], (Index(),))
        call = expression(ALL_REDUCE_CALL, operands, node.dtype, len(self.checks))
        self.checks.append(FAILED_ELSEWHERE)
        self.bodies[None].append(Kernel((), (), (Store(first, call), Store(Access(self._turn, ()), call))))

    def _accumulate(self, node: Node, buffer: Buffer) -> None:
        def body(at: Indices, _: Indices) -> Store:
            if node.op is p.COL2IM:
                where = through_windows(node.attrs["windows"], at)
            else:
                where = self._indirect(node.args[1:], node.shape, at)
            combine = p.ADD if node.attrs.get("add", True) else None
            return Store(Access(buffer, where), self.value(node.args[0], at), combine)

        zero = expression(p.CONSTANT, (), node.dtype, 0)
        self._add(node.shape, (), lambda at, _: Store(Access(buffer, at), zero))
        self._add(node.args[0].shape, (), body)

    def _patch(self, node: Node, buffer: Buffer) -> None:
        """A copy of the base, which `inplace` drops if it can, and a write to a part of that."""
        (base, x, *indices), combine, values = node.args, node.attrs.get("combine"), None
        if base in self.stored and not combine:
            buffer.copy_of = self.buffers[base]
            if constant_of(x) is None:  # it may read the base, so all of it is found before the first write
                values = self.copy(x, Buffer(x.shape, x.dtype))
        if base.op is not UNDEFINED:
            self.copy(base, buffer)

        def place(at: Indices) -> Indices:
            if node.op is PLACE_ONTO:
                return within(node.attrs["region"], at)
            order = [*node.attrs["axes"], *(a for a in range(len(node.shape)) if a not in node.attrs["axes"])]
            leading = self._indirect(indices, tuple(node.shape[axis] for axis in order), at)
            return tuple(leading[order.index(axis)] for axis in range(len(order)))

        def body(at: Indices, _: Indices) -> Store:
            value = load(Access(values, at)) if values else self.value(x, at)
            return Store(Access(buffer, place(at)), value, combine)

        self._add(x.shape, (), body)

    def _fetch_add(self, node: Node, buffer: Buffer) -> None:
        initial, x, *indices = node.args
        counters = self.copy(initial, Buffer(initial.shape, initial.dtype))

        def body(at: Indices, _: Indices) -> list[Store]:
            counter = Access(counters, self._indirect(indices, initial.shape, at))
            return [Store(Access(buffer, at), load(counter)), Store(counter, self.value(x, at), p.ADD)]

        self._add(node.shape, (), body)

    def _segment_sum(self, node: Node, buffer: Buffer) -> None:
        x, starts, ends, *order = node.args

        def body(at: Indices, over: Indices) -> Store:
            term = self.value(x, self._indirect(order, x.shape, over + at[1:]))
            operands = term, self.value(starts, at[:1]), self.value(ends, at[:1])
            return Store(Access(buffer, at), expression(p.SUM, operands, node.dtype, over[0].axes))

        self._add(node.shape, order[0].shape, body)

    def _transform(self, node: Node, buffer: Buffer) -> None:
        """Each point takes a whole tile, so that its results share their loads and partial sums."""
        (x,), mixings = node.args, {}
        for number, (axis, factors) in enumerate(node.attrs["along"]):
            source, target = (
                unrolled_axis(2 * number, x.shape[axis]),
                unrolled_axis(2 * number + 1, len(factors[-1])),
            )
            mixings[axis] = Mixing(source, target, factors)
        sources = {axis: Index.of(mixing.source) for axis, mixing in mixings.items()}
        targets = {axis: Index.of(mixing.target) for axis, mixing in mixings.items()}
        shape = tuple(mixings[axis].target.extent if axis in mixings else n for axis, n in enumerate(x.shape))

        def body(at: Indices, _: Indices) -> Store:
            read, written = (tuple(map(own.get, range(len(at)), at)) for own in (sources, targets))
            value = self.value(x, read)
            for mixing in mixings.values():
                value = expression(MIX, (value,), node.dtype, mixing)
            return Store(Access(buffer, reshaped(written, shape, node.shape)), value)

        self._add(tuple(1 if axis in mixings else n for axis, n in enumerate(x.shape)), (), body)

    def _reduce(self, node: Node, buffer: Buffer) -> None:
        (source,), axes = node.args, node.attrs["axes"]

        def body(at: Indices, over: Indices) -> Store:
            outer, inner = iter(at), iter(over)
            where = tuple(next(inner if axis in axes else outer) for axis in range(len(source.shape)))
            return Store(Access(buffer, at), _reduction(node.op, self.value(source, where), over))

        self._add(node.shape, tuple(source.shape[axis] for axis in axes), body)

    def _contract(self, node: Node, buffer: Buffer) -> None:
        left, right, out = node.attrs["left"], node.attrs["right"], node.attrs["out"]
        summed = {label: n for label, n in zip(left, node.args[0].shape, strict=True) if label not in out}

        def body(at: Indices, over: Indices) -> Store:
            index = dict(zip((*out, *summed), at + over, strict=True))
            factors = tuple(
                self.value(arg, tuple(index[label] for label in labels))
                for arg, labels in zip(node.args, (left, right), strict=True)
            )
            return Store(Access(buffer, at), _reduction(p.SUM, expression(p.MUL, factors, node.dtype), over))

        self._add(node.shape, tuple(summed.values()), body, contraction=True)


def _laid(shape: Shape, start: int, at: Indices) -> Indices:
    """The index into a flat array that holds one of `shape` from `start` on."""
    return (Index.sum([(flattened(at, shape), 1)], start),)


def _reduction(op: Primitive, term: Expr, over: Indices) -> Expr:
    axes = frozenset().union(*(index.axes for index in over))
    return expression(op, (term,), term.dtype, axes) if axes else term
