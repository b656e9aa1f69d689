"""A column of bags, and its scores."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse

from schuss.ir.primitives import Array
from schuss.tabular.bags import ngrams
from schuss.tabular.scoring.feature import ScoredFeature
from schuss.tabular.table import Column, Kind

_BLOCK_CHARACTERS, _BLOCK_ROWS = 1 << 18, 1 << 14
_MOST_WEIGHTS = 1 << 22  # of a scorer


class Scorer(NamedTuple):
    entries: Array  # that training knew, rising
    scales: Array  # of each
    weights: Array  # (entries, outputs)
    offsets: Array  # (outputs,)


@dataclass(frozen=True)
class BagFeature(ScoredFeature):
    column: str
    kind: Kind
    size: int  # how many entries there could be
    width: int = 1
    scorer: Scorer | None = field(default=None, compare=False)

    held_apart: ClassVar = ("scorer",)

    @property
    def is_sound(self) -> bool:
        if self.scorer is None or not all(np.isfinite(each).all() for each in self.scorer):
            return False
        count = self.scorer.entries.size
        return [each.shape for each in self.scorer] == [
            (count,),
            (count,),
            (count, self.width),
            (self.width,),
        ]

    @property
    def shares(self) -> Array:
        """Of each possible entry in the scorer's weights."""
        assert self.scorer is not None
        sizes = np.bincount(self.scorer.entries, np.square(self.scorer.weights).sum(axis=1), self.size)
        return np.asarray(sizes / (sizes.sum() or 1))

    def blocks(self, column: Column, rows: Array) -> Iterator[sparse.csr_array]:
        """The bags of these rows, some at a time."""
        if self.kind is Kind.SPARSE:
            yield from (
                column.values[each] for each in np.split(rows, range(_BLOCK_ROWS, len(rows), _BLOCK_ROWS))
            )
            return
        texts = column.written()[rows] if column.codes is None else column.values[column.codes[rows]]
        turns = np.cumsum(np.strings.str_len(texts.astype(np.dtypes.StringDType(), copy=False)) + 1)
        for each in np.split(texts, np.flatnonzero(np.diff(turns // _BLOCK_CHARACTERS)) + 1):
            yield ngrams.counts(each.tolist())

    def scaled(self, bags: sparse.csr_array, entries: Array, scales: Array) -> sparse.csr_array:
        """With a column for each of the `entries`. A text's words have length 1, and so have its runs."""
        places = np.searchsorted(entries, bags.indices).astype(np.int32)
        known = np.flatnonzero(np.append(entries, -1)[places] == bags.indices)
        starts, places, values = np.searchsorted(known, bags.indptr), places[known], bags.data[known]
        if self.kind is Kind.SPARSE:
            values = values * scales[places]
        else:
            values = (1 + np.log(values)) * scales[places]
            halves = np.repeat(2 * np.arange(bags.shape[0]), np.diff(starts)) + (
                entries[places] >= ngrams.BUCKETS
            )
            values /= np.sqrt(np.bincount(halves, np.square(values)))[halves]
        parts = values.astype(np.float32), places, starts.astype(np.int32)
        return sparse.csr_array(parts, shape=(bags.shape[0], len(entries)))

    def as_matrix(self, column: Column, rows: Array, outputs: int) -> tuple[Self, sparse.csr_array]:
        """It has a column for each of the commonest entries."""
        blocks, spread, peaks = (
            list(self.blocks(column, rows)),
            np.zeros(self.size, np.int64),
            np.ones(self.size),
        )
        for each in blocks:
            np.add.at(spread, each.indices, 1)
        recurring = np.flatnonzero(spread > 1)  # nothing of a single row is kept
        entries = np.sort(
            recurring[np.argsort(-spread[recurring], kind="stable")[: _MOST_WEIGHTS // outputs]]
        )
        if self.kind is Kind.TEXT:
            scales = 1 + np.log((1 + len(rows)) / (1 + spread[entries]))  # the inverse document frequency
        else:  # no column may drown the others, and the mean row has length 1
            for each in blocks:
                np.maximum.at(peaks, each.indices, abs(each.data))
            squares = sum(np.square(each.data / peaks[each.indices]).sum() for each in blocks)
            scales = 1 / peaks[entries] / (np.sqrt(squares / len(rows)) or 1)
        vocabulary = entries.astype(np.int32), scales.astype(np.float32)
        for index, each in enumerate(blocks):  # in place, which frees the counts as it goes
            blocks[index] = self.scaled(each, *vocabulary)
        blank = np.zeros(0, np.float32)
        return replace(self, scorer=Scorer(*vocabulary, blank, blank)), sparse.vstack(blocks, "csr")

    def weighing(self, weights: Array, offsets: Array) -> Self:
        assert self.scorer is not None
        return replace(
            self, width=len(offsets), scorer=self.scorer._replace(weights=weights, offsets=offsets)
        )

    def arrays(self) -> dict[str, Array]:
        assert self.scorer is not None
        return self.scorer._asdict()

    def holding(self, arrays: Mapping[str, Array]) -> Self:
        return replace(self, scorer=Scorer(**arrays))

    def scores(self, column: Column, rows: Array, notes: list[str]) -> Array:
        assert self.scorer is not None
        entries, scales, weights, offsets = self.scorer
        return np.concatenate(
            [self.scaled(each, entries, scales) @ weights + offsets for each in self.blocks(column, rows)]
        )
