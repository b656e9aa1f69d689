"""Calls that differ only in numbers: the lengths of their tensors, and their integer arguments.

Those that have been seen to change become symbols, and those that change in step share one:

    (1, 4, 9, 24), 9, (1, 10)   then   (1, 4, 10, 24), 10, (1, 11)   give   (1, 4, n, 24), n, (1, n + 1)
"""

import operator
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

from schuss.compiler.buckets.ladder import Pool
from schuss.core import indexing, products, shapes
from schuss.core.autograd import engine
from schuss.core.jit.guards import Guards
from schuss.core.jit.guards.variables import Variable
from schuss.ir.lru import LruCache
from schuss.ir.sizes import Binding, Symbols, pin

Numbers = tuple[int, ...]
T = TypeVar("T")

MOST_VARIANTS = 8  # for one call: training and evaluation mode, say
_MOST_EXACT = 3  # a batch, the last one, and that of validation, say
_STEADY, _SHARE = 32, 8  # numbers earn a program of their own by so many calls, and one in so many of all
_MOST_OWN_PROGRAMS, _MOST_TRACES = 32, 512
_MOST_REMEMBERED = 4096


class Pattern(NamedTuple):
    places: tuple[int, ...]  # of each symbol's value among the numbers
    terms: tuple[tuple[int | None, int], ...]  # each number is a symbol, or none, plus a constant

    @staticmethod
    def of(numbers: Numbers, earlier: Sequence[Numbers]) -> "Pattern":
        """Zeros and ones stay as they are, since most code treats them apart."""
        changes = [tuple(other[place] - n for other in earlier) for place, n in enumerate(numbers)]
        free = [place for place, n in enumerate(numbers) if n > 1 and any(changes[place])]
        leaders: dict[Numbers, int] = {}
        for place in sorted(free, key=lambda place: -numbers[place]):
            leaders.setdefault(changes[place], place)
        places = tuple(sorted(leaders.values()))
        terms: list[tuple[int | None, int]] = [(None, n) for n in numbers]
        for place in free:
            leader = leaders[changes[place]]
            terms[place] = places.index(leader), numbers[place] - numbers[leader]
        return Pattern(places, tuple(terms))

    def sizes(self, numbers: Numbers) -> Numbers:
        return tuple([numbers[place] for place in self.places])

    def numbers(self, sizes: Any) -> Numbers:
        return tuple([n if symbol is None else sizes[symbol] + n for symbol, n in self.terms])


@contextmanager
def fresh_symbols(sizes: Numbers, pool: Pool | None = None) -> Iterator[Symbols]:
    """For one trace. What the operations have remembered of its shapes is of no use after it."""
    try:
        with Binding(symbols := Symbols(sizes), sizes, pool):
            yield symbols
    finally:
        for module in shapes, products, indexing, engine:
            for function in vars(module).values():
                if hasattr(function, "cache_clear") and function.__module__ == module.__name__:
                    function.cache_clear()


def refuse_type_tests(guards: Guards) -> None:
    """`type(n) is int` alone can tell a symbolic size. The caller then traces with plain ones."""
    if guards.asks_types:
        guards.undo()
        raise TypeError("The code may have looked at the type of a symbolic size.")


def settle(variables: Iterable[Variable]) -> None:
    """Make plain numbers of the symbolic ones that a trace has left in these."""
    for variable in variables:
        if (plain := _settled(value := variable.get(), set())) is not value:
            variable.set(plain)


def _settled(value: Any, seen: set[int]) -> Any:
    if isinstance(value, tuple):
        items = [_settled(item, seen) for item in value]
        return value if all(map(operator.is_, items, value)) else getattr(value, "_make", tuple)(items)
    if type(value) in (list, dict) and id(value) not in seen:
        seen.add(id(value))
        for key, item in enumerate(value) if type(value) is list else value.items():
            value[key] = _settled(item, seen)
    return pin(value)


class Member(NamedTuple, Generic[T]):
    """A trace with symbolic sizes."""

    pattern: Pattern
    symbols: Symbols
    variant: T


class Family(Generic[T]):
    """Counts decide how a call is served and times do not, so that runs repeat."""

    def __init__(self, pool: Pool | None = None) -> None:
        self.exact: set[Numbers] = set()  # those that get a program of their own
        self.pool = Pool(learns=True) if pool is None else pool
        self._members: tuple[Member[T], ...] = ()
        self._traced: deque[Numbers] = deque(maxlen=_MOST_EXACT + 1)
        self._fitting: LruCache[Numbers, list[tuple[Member[T], Numbers]]] = LruCache(_MOST_REMEMBERED)
        self._counts: LruCache[Numbers, int] = LruCache(_MOST_REMEMBERED)
        self._calls = 0
        self.own_programs = 0  # that sizes have needed, for want of a trace that takes them
        self.refusals = 0  # of symbolic sizes, by calls that took plain ones

    def is_exact(self, numbers: Numbers, has_repeated: bool) -> bool:
        """Count a call. `has_repeated` says whether any program of the function has run twice."""
        self._calls += 1
        count = self._counts.put(numbers, self._counts.get(numbers, 0) + 1)
        among_first = len(self._counts) <= (_MOST_EXACT if has_repeated and not self._members else 1)
        if among_first or count >= max(_STEADY, self._calls // _SHARE):
            self.exact.add(numbers)
        return numbers in self.exact

    def fitting(self, numbers: Numbers) -> list[tuple[Member[T], Numbers]]:
        """The traces that stand for these numbers, each with the values of its symbols."""
        if (found := self._fitting.get(numbers)) is None:
            tried = ((member, member.pattern.sizes(numbers)) for member in self._members)
            found = [
                (member, sizes)
                for member, sizes in tried
                if min(sizes) > 0 and member.symbols.admit(sizes) and member.pattern.numbers(sizes) == numbers
            ]
            self._fitting.put(numbers, found)
        return found

    def generalise(self, numbers: Numbers) -> Pattern | None:
        """What to trace these numbers with, if any of them can be a symbol."""
        if self.refusals >= _MOST_EXACT:
            return None
        if numbers not in self._traced:
            self._traced.append(numbers)
        pattern = Pattern.of(numbers, self.relatives(numbers))
        return pattern if pattern.places else None

    def relatives(self, numbers: Numbers) -> list[Numbers]:
        """Other calls, which show what can change."""
        return [*self._traced, *self.exact]

    def keep(self, member: Member[T]) -> None:
        """Older ones stay first, since they assume more and have their programs already."""
        alike = [each for each, _ in self.fitting(member.pattern.numbers(member.symbols.values))]
        oldest = alike[0] if len(alike) >= MOST_VARIANTS else None
        self._members = (*(each for each in self._members if each is not oldest), member)[-_MOST_TRACES:]
        self._fitting.clear()

    def is_rigid(self) -> bool:
        """Whether each size needs other code, as it does if Python loops over it."""
        return self.own_programs >= _MOST_OWN_PROGRAMS
