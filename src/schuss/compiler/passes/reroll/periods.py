"""Finds where a sequence repeats itself: `a b c b c b c d` has the period 2 from place 1 up to place 7."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Repetition(NamedTuple):
    start: int
    stop: int
    period: int


def repetitions(items: Sequence[Hashable], least_count: int, longest_period: int) -> list[Repetition]:
    """In order and apart. Where two would overlap, the one that repeats more items has its way."""
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(item, len(numbers)) for item in items], np.int32)
    periods = range(1, min(longest_period, len(codes) // least_count) + 1)
    found = [each for period in periods for each in _with_period(codes, period, least_count)]
    taken, chosen = np.zeros(len(codes), bool), []
    for start, stop, period in sorted(found, key=lambda each: each.start + each.period - each.stop):
        for first, end in _stretches(~taken[start:stop], least_count * period):
            taken[start + first : start + end] = True
            chosen.append(Repetition(start + first, start + end, period))
    return sorted(chosen)


def _with_period(codes: np.ndarray, period: int, least_count: int) -> Iterator[Repetition]:
    alike, shortest = codes[period:] == codes[:-period], (least_count - 1) * period
    if np.count_nonzero(alike) >= shortest:
        yield from (Repetition(start, stop + period, period) for start, stop in _stretches(alike, shortest))


def _stretches(flags: np.ndarray, shortest: int) -> list[list[int]]:
    """The start and the stop of each stretch of true flags that is long enough."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    stretches: list[list[int]] = edges[edges[:, 1] - edges[:, 0] >= shortest].tolist()
    return stretches
