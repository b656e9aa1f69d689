"""Which buckets get a program. Counts decide and times do not, so that runs repeat bit for bit."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from schuss.ir import primitives as p
from schuss.ir.graph import Node
from schuss.ir.primitives import OpKind
from schuss.ir.sizes import Symbols, source_of

Bucket = tuple[int, ...]  # a capacity for each symbol

# Work is counted in elementwise operations, of which a core does some ten in a nanosecond.
_PRODUCTS_PER_OPERATION = 6
_NEGLIGIBLE = 2_000_000  # to waste in each call
_PRICE = 500_000_000  # that calls must have wasted before a closer bucket gets a program
_VECTOR, _LARGEST_ROOMY = 16, 1024


def edge(size: int, per_doubling: int = 2) -> int:
    """The least capacity that holds `size`: a power of two, or whole vectors between two of those."""
    power = 1 << max(size - 1, 0).bit_length()
    step = min(power, max(power // 2 // per_doubling, _VECTOR))
    return -(-max(size, 1) // step) * step


def estimate_work(nodes: Sequence[Node], symbols: Symbols) -> Callable[..., float]:
    """Of one run, as a function of the symbols."""
    terms: dict[str, float] = defaultdict(float)
    for node in nodes:
        weight, lengths = 1.0, node.args[0].shape if node.op.kind is OpKind.REDUCTION else node.shape
        if node.op is p.CONTRACT:
            labels = node.attrs["left"] + node.attrs["right"]
            by_label = dict(zip(labels, lengths + node.args[1].shape, strict=True))
            weight, lengths = 1 / _PRODUCTS_PER_OPERATION, tuple(by_label.values())
        if node.op.kind is not OpKind.VIEW:
            steps = [node.step.attrs["length"]] if node.step else []
            terms[" * ".join(map(source_of, (*lengths, *steps))) or "1"] += weight
    return symbols.function(f"sum([{', '.join(f'{count} * abs({term})' for term, count in terms.items())}])")


class Ladder:
    """Sizes take the closest bucket that has a program, until they have wasted enough to earn a closer one.

    Unless it `learns`, sizes alone decide their bucket, and with it the last bits of their results.
    """

    def __init__(self, work: Callable[..., float], lengths: Sequence[bool], learns: bool) -> None:
        """`lengths` says which symbols bear on a shape. The others need no capacity."""
        self._estimate, self._lengths, self._learns = work, lengths, learns
        self._open: list[Bucket] = []
        self._choices: dict[Bucket, tuple[Bucket, float]] = {}  # by the closest bucket, with the waste
        self._wasted: dict[Bucket, float] = defaultdict(float)

    def choose(self, sizes: Sequence[int]) -> Bucket:
        closest = tuple([edge(n, 4) if counts else 1 for n, counts in zip(sizes, self._lengths, strict=True)])
        bucket, waste = self._choices.get(closest) or self._choose(closest)
        if waste:
            self._wasted[closest] += waste
            if self._wasted[closest] > _PRICE:
                return self._opened(closest)
        return bucket

    def _choose(self, closest: Bucket) -> tuple[Bucket, float]:
        holding = [each for each in self._open if all(map(int.__ge__, each, closest))]
        if not self._learns:
            choice = self._roomy(closest), 0.0
        else:
            bucket = min(holding, key=self._work) if holding else self._opened(self._roomy(closest))
            waste = self._work(bucket) - self._work(closest)
            choice = bucket, waste if waste > _NEGLIGIBLE else 0.0
        self._choices[closest] = choice
        return choice

    def _roomy(self, closest: Bucket) -> Bucket:
        """The next on a coarser ladder, and then on up to a round amount of negligible work."""
        bucket = tuple(map(edge, closest))
        for place in [place for place, counts in enumerate(self._lengths) if counts]:
            allowed = math.ceil(self._work(bucket) / _NEGLIGIBLE) * _NEGLIGIBLE
            while bucket[place] < _LARGEST_ROOMY:
                larger = (*bucket[:place], edge(bucket[place] + 1), *bucket[place + 1 :])
                if self._work(larger) > allowed:
                    break
                bucket = larger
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
