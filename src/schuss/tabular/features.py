"""Columns to a network's inputs. A feature is plain data, so that a model file can hold it as JSON."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

from schuss import core
from schuss.core import Tensor
from schuss.ir.locks import cached_property
from schuss.ir.primitives import Array
from schuss.tabular.bags.feature import BagFeature
from schuss.tabular.columns import Labels, Quantities, key_of, read_amounts, read_labels, read_quantities
from schuss.tabular.pictures.feature import PictureFeature
from schuss.tabular.sources.cells import gathered
from schuss.tabular.spellings import LARGEST
from schuss.tabular.table import LABEL_KINDS, Column, Conventions, Kind, Places, counted, listed

BOUND = 3.0  # no number's input gets as far from zero
GAP = 4.0  # the input for a gap
_CYCLES = (365.2425, 7.0, 1.0)  # in days
_LEADING_ZEROS = re.compile(r"^0+(?=\d+$)")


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

    @property
    def is_sound(self) -> bool:
        parts = 1 + len(_CYCLES) * (self.kind is Kind.DATE)
        return len(self.centres) == len(self.scales) == parts and self.scales[0] > 0

    def read(self, column: Column, notes: list[str]) -> Array:
        read = read_quantities(self._as_trained(column), self.kind, self.unit or "")
        if read.strays.any() and not self.strays_are_gaps:
            needed = f"a {self.kind} in {self.unit}" if self.unit else f"a {self.kind}"
            column.object_to(read.strays, f"where the model needs {needed}", "Correct the cell, or empty it.")
        if gaps := int((~read.understood).sum()):
            notes.append(f"Filled {counted(gaps, 'gap')} in column {column.name!r}.")
        return read.values(self.date_order)

    def _as_trained(self, column: Column) -> Column:
        """Version 1 learned Parquet's durations and periods as they are stored, unlike a dataframe's."""
        if self.unit is not None or self.kind is not Kind.NUMBER or column.stored is None:
            return column

        def distance(candidate: Column) -> float:
            size = np.nanmax(abs(read_quantities(candidate, self.kind).readings), initial=0)
            learned = abs(self.centres[0]) + 1 / self.scales[0]
            return float(abs(np.log(size / learned))) if size else np.inf

        return min(replace(column, values=column.stored, codes=None), column, key=distance)

    def inputs(self, values: Tensor) -> list[Tensor]:
        known = values == values
        parts = _parts(core.where(known, values, 0.0), self.kind)
        return [
            core.where(known, squashed((part - centre) * scale), GAP if self.knows_gaps else 0.0)
            for part, centre, scale in zip(parts, self.centres, self.scales, strict=True)
            if scale
        ]


def _parts(values: Tensor, kind: Kind) -> list[Tensor]:
    cycles = _CYCLES if kind is Kind.DATE else ()
    return [values, *(values - (values / cycle).floor() * cycle for cycle in cycles)]


def squashed(scaled: Tensor) -> Tensor:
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
    is_id: bool = False  # then new values are to be expected, and `007` is `7`
    variants: Sequence[str] = ()  # the other spellings that training saw

    @classmethod
    def fit(cls, column: str, kind: Kind, read: Labels, rows: Array) -> Self:
        counts = np.bincount(read.codes[rows], minlength=len(read.keys))
        recurring = np.flatnonzero((counts > 1) & (counts < len(rows)))
        commonest = sorted(recurring, key=lambda code: (-counts[code], read.keys[code]))
        names = [read.keys[code] and read.spellings[code][0] for code in commonest]
        return cls(
            column, kind, names, variants=[text for code in commonest for text in read.spellings[code][1:]]
        )

    @property
    def width(self) -> int:
        return 1 if self.names else 0

    @property
    def is_sound(self) -> bool:
        return self.kind in LABEL_KINDS and bool(self.names)

    @cached_property
    def keys(self) -> list[str]:
        return [key_of(name, self.kind) for name in self.names]

    def read(self, column: Column, notes: list[str]) -> Array:
        read, keys = read_labels(column, self.kind), self.keys
        if self.is_id:
            read, keys = replace(read, keys=_unpadded(read.keys)), _unpadded(keys)
        codes = read.indices(keys) + 1
        if (unknown := (codes == 0) & ~read.gaps).any():
            notes.append(
                f"Column {column.name!r} has {counted(int(unknown.sum()), 'row')} with an unknown value, one "
                f"that was rare or absent in training: {listed(column.texts(unknown))}."
            )
        return codes

    def codes_of(self, texts: list[str]) -> dict[str, int]:
        column = Column(self.column, *gathered(texts), Places("row", range(len(texts))), Conventions())
        return dict(zip(texts, self.read(column, []).tolist(), strict=True))

    def inputs(self, codes: Tensor) -> list[Tensor]:
        return [codes.float()]


def _unpadded(keys: list[str]) -> list[str]:
    return [_LEADING_ZEROS.sub("", key) for key in keys]


@dataclass(frozen=True)
class ExposureFeature:
    """It follows the networks' inputs, and multiplies the rate that they predict."""

    column: str
    kind: Kind = Kind.EXPOSURE
    unit: str = ""

    width = 1
    is_sound = True

    def read(self, column: Column, notes: list[str]) -> Array:
        return read_amounts(column, "an exposure", self.unit)

    def inputs(self, values: Tensor) -> list[Tensor]:
        return [values.float()]


Feature = QuantityFeature | BagFeature | PictureFeature | LabelFeature | ExposureFeature
FEATURES: dict[Kind, type[Feature]] = {
    Kind.NUMBER: QuantityFeature,
    Kind.DATE: QuantityFeature,
    Kind.TEXT: BagFeature,
    Kind.SPARSE: BagFeature,
    Kind.IMAGE: PictureFeature,
    Kind.CATEGORY: LabelFeature,
    Kind.CODE: LabelFeature,
    Kind.EXPOSURE: ExposureFeature,
}


def in_order(features: Sequence[Feature]) -> list[Feature]:
    """As the networks take their inputs."""
    return sorted(features, key=lambda each: list(FEATURES.values()).index(type(each)))


def exposure_among(features: Sequence[Feature]) -> ExposureFeature | None:
    return last if isinstance(last := features[-1], ExposureFeature) else None


def with_inputs(features: Sequence[Feature]) -> Iterator[tuple[Feature, slice]]:
    """Each with its part of a row of encoded inputs."""
    ends = pairwise(accumulate((each.width for each in features), initial=0))
    return zip(features, (slice(*each) for each in ends), strict=True)


@dataclass(frozen=True)
class ColumnReport:
    """How a column was read, for its user to check."""

    name: str
    kind: Kind
    gaps: int | None  # None from a file of version 1 or 2
    details: str  # after a semicolon it may quote cells

    def without_cells(self) -> Self:
        return replace(self, details=self.details.partition("; ")[0])


def shown(value: float, kind: Kind) -> str:
    if kind is Kind.DATE:
        return str(np.datetime64(math.floor(value), "D"))
    return f"{value:.7g}" if value % 1 else f"{value:.15g}"
