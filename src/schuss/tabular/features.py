"""Columns to a network's inputs. A feature is plain data, so that a model file can hold it as JSON."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular.columns import Kind, Labels, Quantities, interpret, read_labels, read_quantities
from schuss.tabular.spellings import LARGEST, folded
from schuss.tabular.table import Column, TableError, counted, listed

MAX_CATEGORIES = 100
_CYCLES = np.array([365.2425, 7, 1])  # in days
_ID_NAME = re.compile(r"(.*[ _.-])?id|index|row|unnamed.*|__index_level_0__")


@dataclass(frozen=True)
class QuantityFeature:
    """A number or a date, centred on its median, scaled by its spread, and with outliers squashed smoothly.

    A gap becomes the median. A date also brings its place in the year, the week and the day.
    """

    column: str
    kind: Kind
    centres: list[float]
    scales: list[float]  # zero for what never varied in training
    date_order: str | None
    strays_are_gaps: bool

    @classmethod
    def fit(cls, read: Quantities, rows: Array) -> Self:
        parts = _parts(read.values(), read.kind)[rows].T
        centres, scales = zip(*map(_centre_and_scale, parts), strict=True)
        order = read.convention if read.kind is Kind.DATE else None
        return cls(read.column.name, read.kind, list(centres), list(scales), order, bool(read.strays.any()))

    @property
    def width(self) -> int:
        return int(np.count_nonzero(self.scales))

    def inputs(self, column: Column, notes: list[str]) -> Array:
        read = read_quantities(column, self.kind)
        if read.strays.any() and not self.strays_are_gaps:
            raise TableError(
                f"{column.cite(read.strays)}, where the model needs a {self.kind}. "
                "Correct the cell, or empty it."
            )
        if gaps := int((~read.understood).sum()):
            notes.append(f"Filled {counted(gaps, 'gap')} in column {column.name!r}.")
        return self.encode(read)

    def encode(self, read: Quantities) -> Array:
        scaled = (_parts(read.values(self.date_order), self.kind) - self.centres) * self.scales
        scaled = np.nan_to_num(scaled[:, np.flatnonzero(self.scales)])
        return np.asarray(scaled / np.hypot(1, scaled / 3), np.float32)


def _parts(values: Array, kind: Kind) -> Array:
    """(rows, parts): the value, whether it is a gap, and for a date its phases."""
    parts = [values, np.isnan(values)]
    if kind is Kind.DATE:
        phases = 2 * np.pi * values[:, None] / _CYCLES
        parts += [np.sin(phases).round(6), np.cos(phases).round(6)]  # so that noise is not scaled up
    return np.column_stack(parts)


def _centre_and_scale(values: Array) -> tuple[float, float]:
    values = values[~np.isnan(values)]
    if not len(values):
        return 0.0, 0.0
    least, low, median, high, most = np.quantile(values, [0, 0.25, 0.5, 0.75, 1]).tolist()
    return median, next((1 / spread for spread in (high - low, most - least) if spread > 1 / LARGEST), 0.0)


@dataclass(frozen=True)
class LabelFeature:
    """One input for each common category, a gap being one of them. All zeros is the code for any other."""

    column: str
    kind: Kind
    keys: list[str]

    @classmethod
    def fit(cls, column: str, kind: Kind, read: Labels, rows: Array) -> Self:
        counts = np.bincount(read.codes[rows])
        commonest = np.argsort(-counts, kind="stable")[:MAX_CATEGORIES]
        return cls(column, kind, [read.keys[code] for code in commonest if 1 < counts[code] < len(rows)])

    @property
    def width(self) -> int:
        return len(self.keys)

    def inputs(self, column: Column, notes: list[str]) -> Array:
        read = read_labels(column, self.kind)
        if (unknown := (read.indices(self.keys) < 0) & ~read.gaps).any():
            notes.append(
                f"Column {column.name!r} has {counted(int(unknown.sum()), 'row')} with an unknown value, one "
                f"that was rare or absent in training: {listed(list(dict.fromkeys(column.cells[unknown])))}."
            )
        return self.encode(read)

    def encode(self, read: Labels) -> Array:
        return np.equal.outer(read.indices(self.keys), np.arange(self.width)).astype(np.float32)


Feature = QuantityFeature | LabelFeature


@dataclass(frozen=True)
class ColumnReport:
    """How a column was read, for its user to check."""

    name: str
    kind: Kind
    gaps: int
    details: str


def describe(column: Column, kind: Kind, read: Quantities | Labels) -> ColumnReport:
    if isinstance(read, Labels):
        details = [listed(read.names, 4), *read.merges()]
        return ColumnReport(column.name, kind, int(read.gaps.sum()), "; ".join(details))
    details = []
    if read.understood.any():
        ends = np.array([np.nanmin(values := read.values()), np.nanmax(values)])
        texts = (
            ends.astype("datetime64[D]").astype(str) if kind is Kind.DATE else [f"{end:.7g}" for end in ends]
        )
        details.append(" to ".join(texts))
    if read.strays.any():
        details.append(f"{listed(list(dict.fromkeys(column.cells[read.strays])), 3)} read as gaps")
    return ColumnReport(column.name, kind, int((~read.understood).sum()), "; ".join(details))


def fit_feature(
    column: Column, asked: Kind | None, rows: Array, alone: bool
) -> tuple[ColumnReport, tuple[Feature, Array] | None]:
    """Learns from `rows` alone. Unless the column is useless, gives its feature and every row encoded."""
    if asked is Kind.IGNORE:
        return ColumnReport(column.name, asked, int((column.cells == "").sum()), "as asked"), None
    kind, read = interpret(column, asked)
    report, (feature, inputs) = describe(column, kind, read), _fit(column.name, kind, read, rows)
    if report.gaps == len(column.cells):
        reason = "it is empty"
    elif asked is None and isinstance(read, Labels) and read.mostly_unique:
        reason = f"free text or an id, with {len(read.names):,} different values"
    elif asked is None and isinstance(read, Quantities) and not alone and _is_id(read):
        reason = "an id or a row number"
    elif not feature.width:
        reason = "its training rows are all alike, or no category recurs in them"
    else:
        return report, (feature, inputs)
    return replace(report, kind=Kind.IGNORE, details=reason), None


def _fit(name: str, kind: Kind, read: Quantities | Labels, rows: Array) -> tuple[Feature, Array]:
    if isinstance(read, Labels):
        return (labels := LabelFeature.fit(name, kind, read, rows)), labels.encode(read)
    return (quantity := QuantityFeature.fit(read, rows)), quantity.encode(read)


def _is_id(read: Quantities) -> bool:
    """In a sorted file an id gives the target away, and the score would promise too much."""
    values, name = read.values(), folded(read.column.name)
    if read.kind is Kind.DATE or (values % 1 != 0).any() or len(np.unique(values)) < len(values):
        return False
    counts_rows = values[0] in (0, 1) and (np.diff(values) == 1).all()
    dense = np.ptp(values) < 2 * len(values)
    return bool(counts_rows or _ID_NAME.fullmatch(name) or (dense and name.endswith("id")))
