"""A column of bags, and its scores."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import sparse

from schuss.ir.primitives import Array
from schuss.tabular.bags import ngrams
from schuss.tabular.table import Column, Kind

_BLOCK_CHARACTERS, _BLOCK_ROWS = 1 << 18, 1 << 14


class Scorer(NamedTuple):
    entries: Array  # that training knew, rising
    scales: Array  # of each
    weights: Array  # (entries, outputs)
    offsets: Array  # (outputs,)


@dataclass(frozen=True)
class BagFeature:
    column: str
    kind: Kind
    size: int  # how many entries there could be
    width: int = 1  # once trained, the networks' outputs
    scorer: Scorer | None = field(default=None, compare=False)  # a file holds it among the weights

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

    def scores(self, column: Column, rows: Array) -> Array:
        assert self.scorer is not None
        entries, scales, weights, offsets = self.scorer
        return np.concatenate(
            [self.scaled(each, entries, scales) @ weights + offsets for each in self.blocks(column, rows)]
        )
