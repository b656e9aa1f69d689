"""A graph with symbolic sizes, ready to run at any that pass its guards."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from schuss.compiler.buckets.bounds import Bounds
from schuss.compiler.buckets.builder import TABLE_TYPES
from schuss.compiler.buckets.ladder import Bucket, Ladder
from schuss.compiler.buckets.padding import pad_graph
from schuss.compiler.cache import collector_paused
from schuss.compiler.program import Program
from schuss.compiler.unit import UNBOUNDED, CompileUnit
from schuss.ir import locks
from schuss.ir import primitives as p
from schuss.ir.arrays import library
from schuss.ir.graph import Graph, Node
from schuss.ir.lru import LruCache
from schuss.ir.primitives import Array, Shape
from schuss.ir.sizes import Binding, Symbols, is_symbolic, source_of

_MOST_BUCKETS = 32  # whose programs are kept


class BucketedProgram(Program):
    """Runs at the sizes that are bound at each call. Bound without a pool, it is never compiled."""

    def __init__(
        self, graph: Graph, device: str | None = None, precision: str = "float32", in_series: bool = False
    ) -> None:
        symbols, self._pool = (binding := Binding.present()).symbols, binding.pool
        assert symbols is not None
        self._graph, self._symbols, self._options = graph, symbols, (device, precision, in_series)
        self._buckets: LruCache[object, _Padded] = LruCache(_MOST_BUCKETS)
        if self._pool is None:
            return
        nodes = graph.live()
        lengths = _padded_lengths(graph, nodes)
        self._unbounded = {n.source for x in graph.inputs for n in x.shape if is_symbolic(n)} - lengths.keys()
        named = set().union(*(n.numbers() for n in lengths.values()))
        bounded = [
            x for x in nodes if x.op is not p.INPUT or self._unbounded.isdisjoint(map(source_of, x.shape))
        ]
        self._ladder = Ladder(bounded, set(graph.results()), symbols, named, self._pool)
        self._choose(binding.values)

    def __call__(self, *arguments: Array, repeat: int = 1) -> list[Array]:
        sizes = Binding.present().values
        return self._choose(sizes).run(sizes, arguments, repeat)

    def explain(self, after: str = "schedule") -> str:
        """That of the last call's bucket."""
        return self._last[0].program.explain(after)

    def as_function(self) -> Callable[[Array], Array]:
        """At the sizes of the last call."""
        return self._last[0].as_function(self._last[1])

    def _choose(self, sizes: tuple[int, ...]) -> "_Padded":
        padded = self._padded(bucket := self._ladder.choose(sizes), bucket, sizes)
        if not padded.holds(*sizes):
            padded = self._padded((bucket, sizes), bucket, sizes)
        self._last = padded, sizes
        return padded

    def _padded(self, key: object, bucket: Bucket, sizes: Sequence[int]) -> "_Padded":
        if (padded := self._buckets.get(key)) is None:
            with locks.compiling, collector_paused():
                bounds = Bounds(self._symbols, sizes, bucket, self._unbounded)
                padded = self._buckets.put(key, _Padded(self._graph, self._symbols, bounds, self._compile))
        return padded

    def _compile(self, graph: Graph) -> Program:
        def make() -> Program:
            self._pool.made += 1
            return Program(graph, *self._options)

        with Binding(None):
            if not self._symbols.pinned:
                return make()
            # Traces that have pinned other sizes often come to the same graph.
            key = CompileUnit(graph).structure, *graph.states, self._options
            shared: Program = self._pool.fetch(key, make)
            return shared


def _padded_lengths(graph: Graph, nodes: list[Node]) -> dict[str, Any]:
    """By their source. The rows of an argument that is only gathered from need no padding, and no bucket."""
    read = {x for node in nodes for x in node.args[node.op is p.GATHER :]}.union(graph.results())
    lengths = [n for x in (*graph.inputs, *nodes) for n in x.shape[x.op is p.INPUT and x not in read :]]
    lengths += [step.attrs["length"] for step in graph.ends]
    return {n.source: n for n in lengths if is_symbolic(n)}


class _Padded:
    """The program of one bucket."""

    def __init__(
        self, graph: Graph, symbols: Symbols, bounds: Bounds, compile: Callable[[Graph], Program]
    ) -> None:
        built = pad_graph(graph, bounds, bool(symbols.pinned))
        self._symbols, self._reads_tables = symbols, any(built.tables.values())
        if not self._reads_tables:
            del built.graph.inputs[len(graph.inputs) :]
        states = set(built.graph.states.values())
        self._rooms = [node.shape for node in built.graph.inputs[: len(graph.inputs)] if node not in states]
        self._tables = symbols.function(_listed(map(_listed, built.tables.values())))
        self._shapes = symbols.function(_listed(_listed(map(source_of, x.shape)) for x in graph.outputs))
        self._buffers: dict[object, Array] = {}  # for the arguments, on the side where each comes
        self._staging = locks.lock()
        self.holds, self.program = bounds.test(), compile(built.graph)

    def run(self, sizes: Sequence[int], arguments: Sequence[Array], repeat: int) -> list[Array]:
        tables = map(np.array, self._tables(*sizes), TABLE_TYPES) if self._reads_tables else ()
        try:
            with self._staging:
                outputs = self.program(
                    *map(self._enlarged, itertools.count(), arguments), *tables, repeat=repeat
                )
        except IndexError as error:
            raise IndexError(self._symbols.filled_in(str(error), sizes)) from None
        return list(map(_cut, outputs, self._shapes(*sizes)))

    def as_function(self, sizes: Sequence[int]) -> Callable[[Array], Array]:
        if self._reads_tables:
            return lambda argument: self.run(sizes, [argument], 1)[0]
        inner, (shape,) = self.program.as_function(), self._shapes(*sizes)

        def function(argument: Array) -> Array:
            with self._staging:
                return _cut(inner(self._enlarged(0, argument)), shape)

        return function

    def _enlarged(self, place: int, array: Array) -> Array:
        if array.shape == (room := self._rooms[place]):
            return array
        if room[0] == UNBOUNDED:
            if array.shape[1:] == room[1:]:
                return array
            room = 1 << len(array).bit_length(), *room[1:]
        if (buffer := self._buffers.get(key := (place, room, type(array)))) is None:
            buffer = self._buffers[key] = _blank(array, room)
        buffer[_prefix(array.shape)] = array
        return buffer


def _listed(sources: Iterable[str]) -> str:
    return f"({''.join(source + ', ' for source in sources)})"


@functools.lru_cache(maxsize=1024)
def _prefix(shape: Shape) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _blank(like: Array, shape: Shape) -> Array:
    """Any contents would do, but denormal numbers are slow on some processors."""
    zeros: Array = library(like).zeros(shape, like.dtype)
    return zeros


def _cut(array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else array[_prefix(shape)].copy()
