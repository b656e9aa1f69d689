"""Kernels: loop nests over scalar expressions, whose every address is linear in the loops' axes."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple

from schuss.ir import primitives as p
from schuss.ir.locks import cached_property
from schuss.ir.primitives import DType, OpKind, Primitive, Region, Shape
from schuss.ir.profiling import Origin

_numbers = count()  # for a repeatable order: sets of axes and buffers are ordered by address


@dataclass(eq=False, slots=True)
class Axis:
    extent: int
    number: int = field(default_factory=_numbers.__next__)

    def __repr__(self) -> str:
        return f"i{self.number}"


class Unrolled(Axis):
    """A short axis with no loop of its own: each point of a kernel does its work for all of it."""

    def __repr__(self) -> str:
        return f"u{-self.number}"


@cache
def unrolled_axis(number: int, extent: int) -> Unrolled:
    """A kernel's `number`th. Kernels share these, so that equal ones need no renaming."""
    return Unrolled(extent, -1 - number)


def copies(axes: Iterable[Axis]) -> int:
    """How often each point computes something that varies with `axes`."""
    product = 1
    for axis in axes:
        if axis.number < 0:
            product *= axis.extent
    return product


def extents(axes: Iterable[Axis]) -> Shape:
    return tuple([axis.extent for axis in axes])


class Indirect(NamedTuple):
    """A term of an index that is known only at run time, and lies in [0, extent)."""

    expr: "Expr"
    extent: int

    @property
    def number(self) -> int:
        return self.expr.number

    def __repr__(self) -> str:
        return f"e{self.number}"


@dataclass(eq=False, slots=True)
class LoopIndex:
    """The step of a loop around whole kernels. To each of them it is a constant, in [0, extent)."""

    extent: int
    reverse: bool = False
    count: "Buffer | None" = None  # holds the number of steps, if that may be less than `extent`
    outer: "LoopIndex | None" = None
    setup: bool = False  # later runs of the program may skip it, and read what it has left
    number: int = field(default_factory=_numbers.__next__)

    @property
    def nest(self) -> list["LoopIndex"]:
        """The loops around it, outermost first, and itself."""
        return [*(self.outer.nest if self.outer else ()), self]

    @property
    def header(self) -> str:
        return f"loop {self}<{self.count or self.extent}" + ", backward" * self.reverse

    def __repr__(self) -> str:
        return f"t{self.number}"


Term = Axis | Indirect | LoopIndex


class Index(NamedTuple):
    """`constant` plus each term times its factor."""

    terms: tuple[tuple[Term, int], ...] = ()
    constant: int = 0

    @staticmethod
    def of(term: Term) -> "Index":
        return Index(((term, 1),) if term.extent > 1 else ())

    @staticmethod
    def sum(parts: Iterable[tuple["Index", int]], constant: int = 0) -> "Index":
        factors: dict[Term, int] = {}
        for index, scale in parts:
            constant += index.constant * scale
            for term, factor in index.terms:
                factors[term] = factors.get(term, 0) + factor * scale
        terms = [item for item in factors.items() if item[1]]
        if len(terms) > 1:
            terms.sort(key=_number_of_term)
        return Index(tuple(terms), constant)

    @property
    def indirects(self) -> list[tuple["Expr", int]]:
        return [(term.expr, factor) for term, factor in self.terms if isinstance(term, Indirect)]

    @property
    def axes(self) -> frozenset[Axis]:
        return _axes_of([self])

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest value."""
        least = greatest = self.constant
        for term, factor in self.terms:
            if factor < 0:
                least += factor * (term.extent - 1)
            else:
                greatest += factor * (term.extent - 1)
        return least, greatest

    def factor(self, axis: Term | None) -> int:
        for term, factor in self.terms:
            if term is axis:
                return factor
        return 0

    def __repr__(self) -> str:
        terms = [f"{term}" if factor == 1 else f"{factor}*{term}" for term, factor in self.terms]
        return "+".join([*terms, str(self.constant)] if self.constant or not terms else terms)


def _number_of_term(item: tuple[Term, int]) -> int:
    return item[0].number


def _axes_of(indices: Iterable[Index]) -> frozenset[Axis]:
    axes = set()
    for index in indices:
        for term, _ in index.terms:
            if isinstance(term, Axis):
                axes.add(term)
            elif isinstance(term, Indirect):
                axes.update(term.expr.axes)
    return frozenset(axes)


def within(region: Region, index: tuple[Index, ...]) -> tuple[Index, ...]:
    """From an index into a block to the index into the array that holds it."""
    return tuple(Index.sum([(i, step)], start) for i, start, step in zip(index, *region, strict=True))


@dataclass(eq=False)
class Buffer:
    """An array in memory. Layout gives strides to those that have none."""

    shape: Shape
    dtype: DType
    slot: int | None = None  # among the program's inputs and outputs; the others are temporaries
    strides: Shape | None = None
    padded: bool = False  # rows end on whole vectors, and a load may run past the last element
    state: bool = False  # an input that the program updates
    carried: bool = False  # a temporary that a loop updates
    reused: bool = False  # a temporary in which a later array, that differs in parts, takes its place
    copy_of: "Buffer | None" = None  # one kernel copies that into it, and a second overwrites some parts
    written_regions: Hashable = None  # set if kernels write only some regions: the rest must stay zero
    in_parts: bool = False  # the kernels that fill it write different elements
    # The buffer in whose memory it lies, and the function from its own indices to that buffer's.
    alias_of: tuple["Buffer", Callable[[tuple[Index, ...]], tuple[Index, ...]]] | None = None
    size: int = 0  # in elements, padding included
    number: int = field(default_factory=_numbers.__next__)

    @property
    def overwritten(self) -> bool:
        return self.state or self.carried or self.reused

    @property
    def holders(self) -> list["Buffer"]:
        """Those in whose memory it lies, the nearest first."""
        return [self.alias_of[0], *self.alias_of[0].holders] if self.alias_of else []

    @property
    def innermost(self) -> int | None:
        """The dimension whose elements are adjacent."""
        candidates = [d for d, stride in enumerate(self.strides or ()) if stride == 1]
        return max(candidates, key=self.shape.__getitem__, default=None)

    def __repr__(self) -> str:
        return f"b{self.number}" if self.slot is None else f"slot{self.slot}"


class _Access(NamedTuple):
    buffer: Buffer
    indices: tuple[Index, ...]
    flat: bool = False  # it has one index, the address, in place of one for each dimension


class Access(_Access):
    """A subclass, since a named tuple itself has no room for cached properties."""

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return _axes_of(self.indices)

    @property
    def elements(self) -> int:
        """How many it touches, at most."""
        return min(self._points, math.prod(self.buffer.shape))

    @cached_property
    def _points(self) -> int:
        return math.prod(extents(self.axes))

    @property
    def bytes(self) -> int:
        return self.elements * self.buffer.dtype.itemsize

    @cached_property
    def indirects(self) -> list["Expr"]:
        return [term.expr for index in self.indices for term, _ in index.terms if isinstance(term, Indirect)]

    @property
    def loop_indices(self) -> list[LoopIndex]:
        return [term for index in self.indices for term, _ in index.terms if isinstance(term, LoopIndex)]

    def __repr__(self) -> str:
        return f"{self.buffer}{list(self.indices)}"


def _leaf(name: str) -> Primitive:
    return Primitive(name, OpKind.SOURCE, NotImplemented, NotImplemented)


LOAD = _leaf("load")  # its payload is an Access
IOTA = _leaf("iota")  # the value of an Index, which is its payload
MIX = _leaf("mix")  # a small matrix times its operand's values along an unrolled axis: see `Mixing`
PARAMETER = _leaf("parameter")  # its payload numbers an integer that the kernel's caller supplies
# A kernel's only work: it sums a whole buffer over the ranks, in place. Its operands are the first elements
# of that buffer and of MPI's handles, and its payload numbers the check that fails if another rank's has.
ALL_REDUCE_CALL = _leaf("all_reduce")


class Mixing(NamedTuple):
    source: Unrolled  # the matrix's columns
    target: Unrolled  # and its rows
    factors: tuple[tuple[tuple[float, ...], ...], ...]  # of the matrix, in the order in which they apply

    def __repr__(self) -> str:
        return f"{self.source}<{self.source.extent} to {self.target}<{self.target.extent}"


@dataclass(eq=False, slots=True, weakref_slot=True)
class Expr:
    """A scalar. Make one with `expression`, `load` or `iota`: equal ones are then the same object."""

    op: Primitive
    args: tuple["Expr", ...]
    dtype: DType
    payload: Any  # by `op`: a constant's value, a check's bounds and number, a load's Access, and so on
    axes: frozenset[Axis]  # those that it varies with
    reduced: bool  # it needs the result of a reduction
    number: int = field(default_factory=_numbers.__next__)

    def __repr__(self) -> str:
        operands = [] if self.op in (LOAD, IOTA) else [f"e{arg.number}" for arg in self.args]
        payload = [] if self.payload is None or self.op.kind is OpKind.REDUCTION else [str(self.payload)]
        return f"e{self.number} = {self.op}({', '.join(operands + payload)})"


# Not a WeakValueDictionary, whose callbacks are Python code: a Ctrl-C that lands in one is lost.
_known: dict[tuple[object, ...], Callable[[], Expr | None]] = {}
_forget = _known.pop
_NO_AXES: frozenset[Axis] = frozenset()
_REDUCTION = OpKind.REDUCTION  # an enum is slow to look up


def expression(op: Primitive, args: tuple[Expr, ...], dtype: DType, payload: Any = None) -> Expr:
    """A reduction's payload is the set of axes that it runs over."""
    key = (op, args, dtype, repr(payload) if op is p.CONSTANT else payload)
    known = _known.get(key)
    if (expr := known() if known else None) is None:
        axes = payload.axes if op is LOAD or op is IOTA else _NO_AXES
        reduced = reduces = op.kind is _REDUCTION
        for arg in args:
            axes = arg.axes if axes <= arg.axes else axes | arg.axes
            reduced |= arg.reduced
        if op is MIX:
            axes = axes - {payload.source} | {payload.target}
        expr = Expr(op, args, dtype, payload, axes - payload if reduces else axes, reduced)
        _known[key] = weakref.ref(expr, partial(_forget, key))
    return expr


def load(access: Access) -> Expr:
    return expression(LOAD, tuple(access.indirects), access.buffer.dtype, access)


def iota(index: Index, dtype: DType) -> Expr:
    return expression(IOTA, tuple(expr for expr, _ in index.indirects), dtype, index)


def walk(roots: Iterable[Expr], leaves: Iterable[Expr] = ()) -> list[Expr]:
    """Every expression under `roots`, each after its operands, but none that is only under `leaves`."""
    seen = dict.fromkeys(leaves)
    _visit(roots, seen)
    return list(seen)


def _visit(exprs: Iterable[Expr], seen: dict[Expr, None]) -> None:
    for expr in exprs:
        if expr not in seen:
            if expr.args:
                _visit(expr.args, seen)
            seen[expr] = None


class Store(NamedTuple):
    access: Access
    value: Expr
    combine: Primitive | None = None  # with what is there, as ADD does


@dataclass(frozen=True, eq=False)
class Kernel:
    """For every point of the `free` axes: an inner loop over the `reduced` ones, and then the epilogue.

    A store whose address varies with a reduced axis happens inside that inner loop, any other after it.
    """

    free: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    stores: tuple[Store, ...]
    contraction: bool = False  # its inner loop is the sum of products of two loads, and nothing else
    loop: LoopIndex | None = None  # the innermost that repeats it
    origins: tuple[Origin, ...] = ()  # for a profile: of its main operation, and of those fused into it

    @cached_property
    def exprs(self) -> list[Expr]:
        return walk([expr for store in self.stores for expr in (*store.access.indirects, store.value)])

    @cached_property
    def unrolled(self) -> tuple[Axis, ...]:
        """Those of its stores."""
        axes = {axis for store in self.stores for axis in store.access.axes if isinstance(axis, Unrolled)}
        return tuple(sorted(axes, key=lambda axis: -axis.number))

    @cached_property
    def reductions(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.reduced and expr.op.kind is _REDUCTION]

    @cached_property
    def loads(self) -> list[Access]:
        return [expr.payload for expr in self.exprs if expr.op is LOAD]

    @cached_property
    def accesses(self) -> list[Access]:
        return list(dict.fromkeys([*self.loads, *[store.access for store in self.stores]]))

    @cached_property
    def checks(self) -> bool:
        return not {p.CHECK, ALL_REDUCE_CALL}.isdisjoint([expr.op for expr in self.exprs])

    @cached_property
    def updates(self) -> bool:
        return any(store.access.buffer.state for store in self.stores)

    @property
    def all_reduce(self) -> Expr | None:
        return self.stores[0].value if self.stores[0].value.op is ALL_REDUCE_CALL else None

    @cached_property
    def inner_stores(self) -> list[Store]:
        return [store for store in self.stores if not store.access.axes.isdisjoint(self.reduced)]

    @cached_property
    def outer_stores(self) -> list[Store]:
        return [store for store in self.stores if store not in self.inner_stores]

    @cached_property
    def inner_exprs(self) -> list[Expr]:
        """Those that the inner loop computes."""
        terms = [reduction.args[0] for reduction in self.reductions]
        return walk(terms + [store.value for store in self.inner_stores])

    @cached_property
    def outer_exprs(self) -> list[Expr]:
        """Those of the epilogue, and the reductions' results."""
        return walk((store.value for store in self.outer_stores), leaves=self.reductions)

    @cached_property
    def has_doubles(self) -> bool:
        """Whether any value that varies is a float64."""
        return any(expr.axes and expr.dtype.char == "d" for expr in self.exprs)

    @cached_property
    def points(self) -> int:
        return math.prod(extents(self.free + self.reduced)) // math.prod(extents(self.segment_axes)) or 1

    @property
    def segment(self) -> tuple[Expr, ...]:
        """The start and the end, if each result sums only its own part of the one reduced axis."""
        return self.reductions[0].args[1:] if self.reductions else ()

    @cached_property
    def segment_axes(self) -> list[Axis]:
        """Those along which the segment changes. Neither vectors nor tiles can run along them."""
        bounds = self.segment
        return [axis for axis in self.free if any(axis in each.axes for each in bounds)] if bounds else []

    @property
    def repeats(self) -> int:
        """How often it runs, at most."""
        return math.prod(loop.extent for loop in self.loop.nest) if self.loop else 1

    def conflicts(self, store: Store) -> bool:
        """Whether several points may write one element."""
        return bool(store.combine or store.access.indirects) or not store.access.axes.issuperset(self.free)

    def rewritten(
        self,
        axes: Mapping[Any, Index] = {},
        access: Callable[[Access], Access] = lambda access: access,
        exprs: Mapping[Expr, Expr] = {},
    ) -> "Kernel":
        """Put indices in place of `axes` or loop indices, pass accesses through `access`, replace `exprs`."""

        def renamed(old: tuple[Axis, ...]) -> tuple[Axis, ...]:
            if not axes:
                return old
            indices = [axes.get(axis) or Index.of(axis) for axis in old]
            return tuple({t: None for index in indices for t, _ in index.terms if isinstance(t, Axis)})

        def new_term(term: Term) -> Index:
            if isinstance(term, Indirect):
                return Index.of(Indirect(done[term.expr], term.extent))
            return axes.get(term) or Index.of(term)

        def new_index(old: Index) -> Index:
            for term, _ in old.terms:
                if term in axes or isinstance(term, Indirect):
                    if len(old.terms) == 1 and old.terms[0][1] == 1 and not old.constant:
                        return new_term(term)
                    return Index.sum([(new_term(term), factor) for term, factor in old.terms], old.constant)
            return old

        def new_access(old: Access) -> Access:
            if axes or old.indirects:
                old = Access(old.buffer, tuple(map(new_index, old.indices)), old.flat)
            return access(old)

        reduced = renamed(self.reduced)
        done: dict[Expr, Expr] = {}
        for old in self.exprs:
            if old.op is LOAD:
                moved = new_access(old.payload)
                new = old if moved is old.payload else load(moved)
            elif old.op is IOTA:
                new = iota(new_index(old.payload), old.dtype)
            else:
                payload = frozenset(reduced) if old.op.kind is _REDUCTION else old.payload
                args = tuple([done[arg] for arg in old.args])
                unchanged = args == old.args and payload is old.payload
                new = old if unchanged else expression(old.op, args, old.dtype, payload)
            done[old] = exprs.get(old, new)
        stores = tuple(
            Store(new_access(store.access), done[store.value], store.combine) for store in self.stores
        )
        return replace(self, free=renamed(self.free), reduced=reduced, stores=stores)

    @property
    def loops(self) -> str:
        free, reduced = (", ".join(f"{a}<{a.extent}" for a in axes) for axes in (self.free, self.reduced))
        around = f"{self.loop.header}: " if self.loop else ""
        return f"{around}for {free or 'once'}" + (f" reduce {reduced}" if reduced else "")

    def __str__(self) -> str:
        signs = {None: "=", p.ADD: "+="}
        stores = [f"{at} {signs.get(op, f'{op}=')} e{value.number}" for at, value, op in self.stores]
        return "\n    ".join([f"{self.loops}:", *map(repr, self.exprs), *stores])
