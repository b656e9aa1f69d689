"""Which columns say who or what a row is about, and not what it is like."""

from enum import Enum, auto

import numpy as np

from schuss.ir.locks import cached_property
from schuss.ir.primitives import Array
from schuss.tabular import names
from schuss.tabular.columns import FEW_VALUES, Labels, Quantities, read_quantities
from schuss.tabular.table import Column, Kind, Table

_SAMPLED_ROWS, _MOST_PAIRS = 5000, 300
_MOST_UNEVEN = 2  # ties, over those among groups of one size. A measurement has its usual values
_TELLING_TIES = 8  # if chance would give so many and there is none, that is by design: e⁻⁸ is 0.0003


class Verdict(Enum):
    NO = auto()
    ID = auto()
    ID_OR_ATTRIBUTE = auto()  # it marks out groups, but may be a quantity of theirs


def codes_of(read: Quantities | Labels) -> Array:
    """A code from 0 for each different value, and -1 for a gap."""
    values, known = (read.codes, ~read.gaps) if isinstance(read, Labels) else (read.values(), read.understood)
    codes = np.full(len(values), -1)
    codes[known] = np.unique(values[known], return_inverse=True)[1]
    return codes


def are_rounded(values: Array) -> bool:
    """Whether some are whole numbers too long for floating point."""
    return values.dtype.kind == "f" and bool((abs(values) >= 2**53).any())


class IdFinder:
    """Tells an id by its name, or by values that no measurement would have. Row order plays no part."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._rows = np.random.default_rng(0).permutation(len(table))[:_SAMPLED_ROWS]

    def verdict(self, column: Column, read: Quantities | Labels) -> Verdict:
        name = column.name
        if isinstance(read, Labels):
            count = len(read.names)
            is_id = count > 2 if names.is_id(name) else self.has_repeated_measures(column, count)
            return Verdict.ID if is_id else Verdict.NO
        distinct, rows = _whole_numbers(read)
        if len(distinct) <= 2 or (names.is_quantity(name) and not names.is_id(name)):
            return Verdict.NO
        numbered = names.is_numbering(name) or names.is_row_number(name)
        if names.is_id(name) or (numbered and len(distinct) == rows):
            return Verdict.ID
        if names.is_row_number(name) and len(distinct) >= max(rows / 4, 2 * FEW_VALUES):
            return Verdict.ID  # of files that were joined
        if _is_serial(distinct, rows):
            return Verdict.NO if self._has_ranks else Verdict.ID
        if not self.has_repeated_measures(column, len(distinct)):
            return Verdict.NO
        return Verdict.ID if numbered or np.ptp(distinct) < 1.5 * len(distinct) else Verdict.ID_OR_ATTRIBUTE

    def has_repeated_measures(self, column: Column, distinct: int) -> bool:
        """There are many values, and each comes once on an occasion or brings attributes of its own."""
        if not max(FEW_VALUES, len(column) ** 0.5 / 2) < distinct <= len(column) / 2:
            return False
        if names.is_quantity(column.name) or names.is_closed_set(column.name):
            return False
        own = self._sample[[each is column for each in self._table.columns].index(True)]
        if _tie_chance(own) * distinct > _MOST_UNEVEN:
            return False
        return self._is_once_an_occasion(own) or self._attributes(own) >= 2

    def _is_once_an_occasion(self, own: Array) -> bool:
        pairs = len(own) * (len(own) - 1) / 2
        return any(
            pairs * _tie_chance(own) * _tie_chance(occasion) >= 2 * _TELLING_TIES
            and len(np.unique(own * len(own) + occasion)) == len(own)
            for occasion in self._occasions
        )

    def _attributes(self, own: Array) -> int:
        """How many columns are fixed by the value, and are not just other names for it."""
        order = np.argsort(own, kind="stable")
        tied = np.flatnonzero(np.diff(own[order]) == 0)
        tied = tied[:: len(tied) // _MOST_PAIRS + 1]
        constant = (self._sample[:, order[tied]] == self._sample[:, order[tied + 1]]).all(axis=1)
        return sum(
            other.max() < own.max() and len(tied) * (1 - _tie_chance(other)) >= 2 * _TELLING_TIES
            for other in self._sample[constant]
        )

    @cached_property
    def _has_ranks(self) -> bool:
        """No table numbers its rows four times over."""
        pairs = zip(self._table.columns, self._sample, strict=True)
        varied = (each for each, own in pairs if own.max() > len(own) / 2 and not names.is_id(each.name))
        numbers = (_whole_numbers(read_quantities(each, Kind.NUMBER)) for each in varied)
        return sum(len(distinct) > 2 and _is_serial(distinct, rows) for distinct, rows in numbers) > 3

    @cached_property
    def _sample(self) -> Array:
        """Codes for the cells of some rows: (columns, rows)."""
        cells = (each.values if each.codes is None else each.codes for each in self._table.columns)
        return np.array([np.unique(each[self._rows], return_inverse=True)[1] for each in cells])

    @cached_property
    def _occasions(self) -> Array:
        timed = [each.declared is Kind.DATE or names.is_occasion(each.name) for each in self._table.columns]
        return self._sample[timed]


def _whole_numbers(read: Quantities) -> tuple[Array, int]:
    """The different values, if all are whole numbers, and how many rows have one."""
    values = read.values("point")[read.understood] if read.kind is Kind.NUMBER else np.empty(0)
    if (values != np.floor(values)).any():
        return np.empty(0), 0
    return np.unique(values), len(values)


def _tie_chance(codes: Array) -> float:
    """That two rows, drawn at random, have the same code."""
    counts = np.bincount(codes)
    return float((counts * (counts - 1)).sum() / (len(codes) * (len(codes) - 1)))


def _is_serial(distinct: Array, rows: int) -> bool:
    """Whether whole numbers repeat far less than chance would have them, and lie on no coarser grid."""
    steps, ties = np.diff(distinct), rows - len(distinct)
    counts_rows = not ties and distinct[0] in (0, 1) and (steps == 1).all()
    low, high = np.quantile(distinct, [0.25, 0.75])
    expected_ties = (len(distinct) / 2) ** 2 / (high - low)
    return bool(counts_rows or (expected_ties >= _TELLING_TIES * (1 + ties) and steps.min() == 1))
