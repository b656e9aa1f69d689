"""Which buckets get a program. Counts decide and times do not, so that runs repeat bit for bit."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Sequence

from schuss.compiler.passes.builders import replaced
from schuss.compiler.program import Program
from schuss.ir import primitives as p
from schuss.ir.graph import Node
from schuss.ir.lru import LruCache
from schuss.ir.primitives import OpKind
from schuss.ir.sizes import Symbols, is_symbolic

Bucket = tuple[int, ...]  # a capacity for each symbol

# Work is counted in elementwise operations, of which a core does some ten in a nanosecond.
_PRODUCTS_PER_OPERATION, _COPYING = 6, 10
_NEGLIGIBLE = 50_000  # about what a call costs anyway
_CHEAP, _CHEAP_BATCH = 1_000_000, 8_000_000  # by which a bucket may be too large, so that fewer are compiled
_HEAVY = 40_000_000  # from here on, a bucket between two powers of two soon repays its compiling
_PRICE = 8_000_000  # of compiling a node. Calls must have wasted that before a closer bucket gets a program
_SOON_OUTGROWN, _FINEST_DOUBLING, _LARGEST_ROOMY = 32, 64, 1024
_MOST_SHARED, _MOST_REMEMBERED = 32, 1024


def _edge(size: int, per_doubling: int) -> int:
    """The least capacity that holds `size`: a power of two, or one of a few steps between two of those."""
    power = 1 << max(size - 1, 0).bit_length()
    step = min(power, max(power // 2, _FINEST_DOUBLING) // per_doubling)
    return -(-max(size, 1) // step) * step


@functools.lru_cache(_MOST_REMEMBERED)
def _closest(sizes: tuple[int, ...], are_lengths: tuple[bool, ...]) -> Bucket:
    return tuple([_edge(n, 4) if is_length else 1 for n, is_length in zip(sizes, are_lengths, strict=True)])


def _estimate_work(nodes: Sequence[Node], results: Container[Node], symbols: Symbols) -> Callable[..., float]:
    """The part of one run's that depends on the symbols, as a function of them."""
    terms: dict[str, float] = defaultdict(float)
    for node in nodes:
        weight, lengths = 1.0, node.args[0].shape if node.op.kind is OpKind.REDUCTION else node.shape
        if node.op is p.CONTRACT:
            labels = node.attrs["left"] + node.attrs["right"]
            by_label = dict(zip(labels, lengths + node.args[1].shape, strict=True))
            weight, lengths = 1 / _PRODUCTS_PER_OPERATION, tuple(by_label.values())
        elif node.op is p.INPUT or node in results:
            weight = _COPYING
        if node.op.kind is not OpKind.VIEW or node in results:
            # A loop stops at its count. Only products are taken out of it, and done for all its capacity.
            steps = [node.step.attrs["length"]] if node.step and node.op is p.CONTRACT else []
            symbolic = [n.source for n in (*lengths, *steps) if is_symbolic(n)]
            fixed = math.prod(n for n in (*lengths, *steps) if not is_symbolic(n))
            terms[" * ".join(symbolic) or "1"] += weight * fixed
    terms.pop("1", None)
    return symbols.function(f"sum([{', '.join(f'{count} * abs({term})' for term, count in terms.items())}])")


class Pool(LruCache[object, Program]):
    """How the traces of one function are padded, and the programs that they share.

    Unless it `learns`, sizes alone decide their bucket, and with it the last bits of their results.
    """

    def __init__(self, learns: bool, room: int = 0) -> None:
        """Up to `room`, that is the first symbol's capacity: a short batch then runs as the full ones do."""
        super().__init__(_MOST_SHARED)
        self.learns, self.room = learns, room
        self.made = 0  # programs, shared or not


class Ladder:
    """Sizes take the closest bucket that has a program, until their waste has earned a closer one."""

    def __init__(
        self,
        nodes: Sequence[Node],
        results: Container[Node],
        symbols: Symbols,
        padded: Container[int],
        pool: Pool,
    ) -> None:
        """`padded` has the numbers of the symbols that need a capacity."""
        self._estimate = _estimate_work(nodes, results, symbols)
        self._price, self._pool = _PRICE * len(nodes), pool
        self._lengths = tuple(number in padded for number in range(len(symbols.values)))
        self._fixed: LruCache[object, Bucket] = LruCache(_MOST_REMEMBERED)
        self._open: list[Bucket] = []
        self._choices: dict[Bucket, tuple[Bucket, float]] = {}  # by the closest bucket, with the waste
        self._wasted: dict[Bucket, float] = defaultdict(float)

    def choose(self, sizes: tuple[int, ...]) -> Bucket:
        closest = _closest(sizes, self._lengths)
        if sizes[0] <= (room := self._pool.room):
            return self._fixed.fetch((room, closest), lambda: self._unlearned(closest, room))
        if not self._pool.learns:
            return self._fixed.fetch(closest, lambda: self._unlearned(closest, 0))
        bucket, waste = self._choices.get(closest) or self._choose(closest)
        if waste > _NEGLIGIBLE:
            self._wasted[closest] += waste
            if self._wasted[closest] > self._price:
                return self._opened(closest)
        return bucket

    def _choose(self, closest: Bucket) -> tuple[Bucket, float]:
        holding = [each for each in self._open if all(map(operator.ge, each, closest))]
        bucket = min(holding, key=self._work) if holding else self._opened(self._roomy(closest, 2))
        self._choices[closest] = bucket, self._work(bucket) - self._work(closest)
        return self._choices[closest]

    def _unlearned(self, closest: Bucket, room: int) -> Bucket:
        bucket = self._roomy(closest, 1, room)
        return bucket if self._work(bucket) < _HEAVY else self._roomy(closest, 2, room)

    def _roomy(self, closest: Bucket, per_doubling: int, room: int = 0) -> Bucket:
        """The next on a coarser ladder, and then on up to a round amount of work."""
        bucket = tuple(_edge(n, per_doubling) for n in closest)
        bucket = replaced(bucket, 0, room or bucket[0])
        spare = _CHEAP_BATCH if room else _CHEAP
        allowed = math.ceil(self._work(bucket) / spare) * spare
        places = [place for place, is_length in enumerate(self._lengths) if is_length and (place or not room)]
        while places:
            place = min(places, key=bucket.__getitem__)
            larger = replaced(bucket, place, _edge(bucket[place] + 1, per_doubling))
            limit = max(allowed, _CHEAP_BATCH) if larger[place] <= _SOON_OUTGROWN else allowed
            if larger[place] <= _LARGEST_ROOMY and self._work(larger) <= limit:
                bucket = larger
            else:
                places.remove(place)
        return bucket

    def _opened(self, bucket: Bucket) -> Bucket:
        self._open.append(bucket)
        self._choices.clear()
        return bucket

    def _work(self, bucket: Bucket) -> float:
        try:
            return self._estimate(*bucket)
        except ArithmeticError:  # a formula divides by what is zero just there
            return _NEGLIGIBLE
