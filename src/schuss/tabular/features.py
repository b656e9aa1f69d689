"""Columns to a network's inputs. A feature is plain data, so that a model file can hold it as JSON."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.ir.primitives import Array
from schuss.tabular.columns import Labels, Quantities, interpret, key_of, read_labels, read_quantities
from schuss.tabular.spellings import LARGEST, folded
from schuss.tabular.table import Column, Kind, Table, TableError, counted, listed

BOUND = 3.0  # no number's input gets as far from zero
GAP = 4.0  # the input for a gap
_MAX_CATEGORIES = 1000
_CYCLES = (365.2425, 7.0, 1.0)  # in days
_ID_NAME = re.compile(r"(.*[ _.-])?id|index|row|unnamed.*|__index_level_0__")


@dataclass(frozen=True)
class QuantityFeature:
    """A number or a date, centred on its median, scaled by its spread, and with outliers squashed smoothly.

    A date also brings its place in the year, the week and the day.
    """

    column: str
    kind: Kind
    centres: list[float]
    scales: list[float]  # zero for what never varied in training
    knows_gaps: bool  # if not, a gap becomes the median
    date_order: str | None
    strays_are_gaps: bool
    unit: str | None = None  # None in a file of version 1

    @classmethod
    def fit(cls, read: Quantities, rows: Array) -> Self:
        values = read.values()[rows]
        gaps = np.isnan(values)
        parts = _parts(core.from_numpy(values[~gaps]), read.kind)
        centres, scales = map(list, zip(*(_centre_and_scale(part.numpy()) for part in parts), strict=True))
        if not scales[0] and 0 < gaps.sum() < len(rows):  # a tick or a gap
            scales[0] = 1 / LARGEST
        order = read.convention if read.kind is Kind.DATE else None
        strays = bool(read.strays.any())
        return cls(read.column.name, read.kind, centres, scales, bool(gaps.any()), order, strays, read.unit)

    @property
    def width(self) -> int:
        return int(np.count_nonzero(self.scales))

    def read(self, column: Column, notes: list[str]) -> Array:
        read = read_quantities(self._as_trained(column), self.kind, self.unit or "")
        if read.strays.any() and not self.strays_are_gaps:
            needed = f"a {self.kind} in {self.unit}" if self.unit else f"a {self.kind}"
            column.object_to(read.strays, f"where the model needs {needed}", "Correct the cell, or empty it.")
        if gaps := int((~read.understood).sum()):
            notes.append(f"Filled {counted(gaps, 'gap')} in column {column.name!r}.")
        return read.values(self.date_order)

    def _as_trained(self, column: Column) -> Column:
        """Version 1 learned a duration in seconds from a dataframe, but in ticks from Parquet."""
        if self.unit is None and column.ticks:
            learned = abs(self.centres[0]) + 1 / self.scales[0]
            if learned > np.nanmax(abs(column.values), initial=1) * column.ticks**0.5:
                return replace(column, values=column.values * column.ticks)
        return column

    def inputs(self, values: Tensor) -> list[Tensor]:
        known = values == values
        parts = _parts(core.where(known, values, 0.0), self.kind)
        return [
            core.where(known, _squashed((part - centre) * scale), GAP if self.knows_gaps else 0.0)
            for part, centre, scale in zip(parts, self.centres, self.scales, strict=True)
            if scale
        ]


def _parts(values: Tensor, kind: Kind) -> list[Tensor]:
    cycles = _CYCLES if kind is Kind.DATE else ()
    return [values, *(values - (values / cycle).floor() * cycle for cycle in cycles)]


def _squashed(scaled: Tensor) -> Tensor:
    scaled = scaled.clamp(-1e6, 1e6).float()
    return scaled / (1 + (scaled / BOUND).square()).sqrt()


def _centre_and_scale(values: Array) -> tuple[float, float]:
    if not len(values):
        return 0.0, 0.0
    least, low, median, high, most = np.quantile(values, [0, 0.25, 0.5, 0.75, 1]).tolist()
    spreads = high - low, (most - least) / 2
    return median, next((1 / spread for spread in spreads if spread > 1 / LARGEST), 0.0)


@dataclass(frozen=True)
class LabelFeature:
    """A code from 1 for each category that recurs, a gap being one of them. 0 is the code for any other."""

    column: str
    kind: Kind
    names: list[str]

    @classmethod
    def fit(cls, column: str, kind: Kind, read: Labels, rows: Array) -> Self:
        counts = np.bincount(read.codes[rows], minlength=len(read.keys))
        recurring = np.flatnonzero((counts > 1) & (counts < len(rows)))
        commonest = sorted(recurring, key=lambda code: (-counts[code], read.keys[code]))[:_MAX_CATEGORIES]
        return cls(column, kind, [read.keys[code] and read.spellings[code][0] for code in commonest])

    @property
    def width(self) -> int:
        return 1 if self.names else 0

    @property
    def keys(self) -> list[str]:
        return [key_of(name, self.kind) for name in self.names]

    def read(self, column: Column, notes: list[str]) -> Array:
        read = read_labels(column, self.kind)
        codes = read.indices(self.keys) + 1
        if (unknown := (codes == 0) & ~read.gaps).any():
            notes.append(
                f"Column {column.name!r} has {counted(int(unknown.sum()), 'row')} with an unknown value, one "
                f"that was rare or absent in training: {listed(column.texts(unknown))}."
            )
        return codes

    def inputs(self, codes: Tensor) -> list[Tensor]:
        return [codes.float()]


Feature = QuantityFeature | LabelFeature


@dataclass(frozen=True)
class ColumnReport:
    """How a column was read, for its user to check."""

    name: str
    kind: Kind
    gaps: int
    details: str


def _describe(column: Column, kind: Kind, read: Quantities | Labels) -> ColumnReport:
    if isinstance(read, Labels):
        details = [listed(read.names, 4), *read.merges()]
        return ColumnReport(column.name, kind, int(read.gaps.sum()), "; ".join(details))
    details = []
    if read.understood.any():
        ends = np.nanmin(values := read.values()), np.nanmax(values)
        texts = (
            str(np.datetime64(math.floor(end), "D")) if kind is Kind.DATE else f"{end:.7g}" for end in ends
        )
        details.append(" to ".join(texts))
    if read.strays.any():
        details.append(f"{listed(column.texts(read.strays), 3)} read as gaps")
    return ColumnReport(column.name, kind, int((~read.understood).sum()), "; ".join(details))


def fit_features(
    table: Table, kinds: Mapping[str, str], rows: Array, target: str
) -> tuple[list[ColumnReport], list[Feature]]:
    """Learns from `rows` alone. A column's kind is guessed unless `kinds` names it."""
    if unknown := [kind for kind in kinds.values() if kind not in list(Kind)]:
        raise ValueError(f"A column's kind is one of {listed(list(map(str, Kind)))}, not {unknown[0]!r}.")
    asked = {table[str(name)].name: Kind(kind) for name, kind in kinds.items()}
    columns = [table[column.name] for column in table.columns]  # refuses twins
    results = [_fit_feature(column, asked.get(column.name), rows, len(columns) == 1) for column in columns]
    reports, features = [report for report, _ in results], [feature for _, feature in results if feature]
    if not features:
        reasons = "".join(f" {report.name!r} is left out: {report.details}." for report in reports[:5])
        raise TableError(f"There is no column to predict {target!r} from.{reasons}")
    # Numbers go first, and the order of the table's columns does not change the model.
    return reports, sorted(features, key=lambda each: (isinstance(each, LabelFeature), folded(each.column)))


def _fit_feature(
    column: Column, asked: Kind | None, rows: Array, alone: bool
) -> tuple[ColumnReport, Feature | None]:
    if asked is Kind.IGNORE:
        texts, codes = column.distinct()
        gaps = np.array([not text for text in texts])[codes]
        return ColumnReport(column.name, asked, int(gaps.sum()), "as asked"), None
    kind, read = interpret(column, asked)
    report, guessed = _describe(column, kind, read), asked is None and column.declared is None
    feature: Feature
    if isinstance(read, Labels):
        feature = LabelFeature.fit(column.name, kind, read, rows)
    else:
        feature = QuantityFeature.fit(read, rows)
    if report.gaps == len(column):
        reason = "it is empty"
    elif guessed and isinstance(read, Labels) and read.mostly_unique:
        reason = f"free text or an id, with {len(read.names):,} different values"
    elif guessed and isinstance(read, Quantities) and not alone and _is_id(read):
        reason = "an id or a row number"
    elif not feature.width:
        reason = "its training rows are all alike, or no category recurs in them"
    else:
        return report, feature
    return replace(report, kind=Kind.IGNORE, details=reason), None


def _is_id(read: Quantities) -> bool:
    """In a sorted file an id gives the target away, and the score would promise too much."""
    values, name = read.values(), folded(read.column.name)
    if read.kind is Kind.DATE or (values % 1 != 0).any() or len(np.unique(values)) < len(values):
        return False
    counts_rows = values[0] in (0, 1) and (np.diff(values) == 1).all()
    dense = np.ptp(values) < 2 * len(values)
    return bool(counts_rows or _ID_NAME.fullmatch(name) or (dense and name.endswith("id")))
