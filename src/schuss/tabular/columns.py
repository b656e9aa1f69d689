"""What a whole column holds. Its cells settle each other's ambiguities."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from schuss.ir.locks import cached_property
from schuss.ir.primitives import Array
from schuss.tabular import spellings, units
from schuss.tabular.spellings import folded
from schuss.tabular.table import SPELLED_KINDS, Column, Kind, TableError, factorize

FEW_VALUES = 12  # so few different numbers may as well be categories
_SAMPLE_TEXTS = 500  # that show a column's unit
_DATE_NAME = re.compile(r"(?<![a-z])((birth|start|end)?date|datum|born|dob)(?![a-z])")


@dataclass(frozen=True)
class Quantities:
    """A column read as numbers, or as dates in days since 1970."""

    column: Column
    kind: Kind
    readings: Array  # (2, rows), as in `spellings`
    gaps: Array
    unit: str = ""

    @cached_property
    def understood(self) -> Array:
        return np.asarray(~np.isnan(self.readings).all(axis=0))

    @property
    def strays(self) -> Array:
        """The rows that hold something of another kind."""
        return ~(self.understood | self.gaps)

    @property
    def wanted(self) -> str:
        """What the cells should be, in words."""
        return f"{self.kind}s in {self.unit}" if self.unit else f"{self.kind}s"

    @cached_property
    def convention(self) -> str | None:
        """The one that the cells show if they agree, or else the file's."""
        impossible = (np.isnan(self.readings) & self.understood).any(axis=1)
        if impossible.sum() == 1:
            return _CONVENTIONS[self.kind][int(impossible.argmin())]
        return self.column.conventions.dates if self.kind is Kind.DATE else self.column.conventions.decimal

    def values(self, fallback: str | None = None) -> Array:
        """NaN for gaps and strays. Refuses to guess a convention."""
        choices, convention = _CONVENTIONS[self.kind], self.convention or fallback
        chosen, other = self.readings[::-1] if convention == choices[1] else self.readings
        if convention is None and (ambiguous := abs(chosen - other) > 0).any():
            option = "--dates" if self.kind is Kind.DATE else "--decimal"
            cure = (
                f"Say which with {option} {choices[0]} or {option} {choices[1]}."
                if self.column.conventions.in_file
                else f"Convert the column to a type of {self.kind}s first."
            )
            raise TableError(
                f"{self.column.cite(ambiguous)}, a {self.kind} that can be read in two ways. {cure}"
            )
        return np.asarray(np.where(np.isnan(chosen), other, chosen))


_CONVENTIONS = {Kind.NUMBER: ("point", "comma"), Kind.DATE: ("month-first", "day-first")}


def read_quantities(column: Column, kind: Kind, unit: str | None = None) -> Quantities:
    """Numbers are read in `unit`, or else in the one that most of them have."""
    if column.codes is None and (kind is Kind.DATE) == (column.declared is Kind.DATE):
        values = column.values.astype(np.float64)
        if column.is_duration:
            unit = unit or units.CLOCK
            values /= units.SECONDS_IN.get(unit, 1)
        gaps = np.isnan(values)
        values[abs(values) >= spellings.LARGEST] = np.nan
        return _bare(column, kind, values, gaps, unit)
    texts, codes = column.distinct()
    if kind is Kind.NUMBER:
        plain = spellings.plain_numbers(texts, column.conventions.decimal)
        if plain is not None or (plain := _flags(texts)) is not None:
            return _bare(column, kind, plain[codes], np.isnan(plain)[codes], unit)
    texts = list(map(folded, texts))
    if kind is Kind.DATE:
        readings, unit = _each(spellings.date_readings, texts), ""
    else:
        readings, unit = _numbers(texts, codes, unit)
    gaps = np.array([units.is_gap_in(unit, text) for text in texts])
    return Quantities(column, kind, readings.T.take(codes, axis=1), gaps[codes], unit)


def read_amounts(column: Column, role: str, unit: str | None = None, rows: Array | None = None) -> Array:
    """A column in which each row, or each that the mask `rows` selects, needs a number from 0."""
    values = read_quantities(column, Kind.NUMBER, unit).values()
    if (wrong := ~(values >= 0) & (True if rows is None else rows)).any():
        raise TableError(f"{column.cite(wrong)}, but {role} is a number, and at least 0.")
    return np.nan_to_num(values)


def _each(read: Callable[[str], spellings.Readings], texts: list[str]) -> Array:
    return np.fromiter(map(read, texts), np.dtype((np.float64, 2)), len(texts))


def _bare(column: Column, kind: Kind, values: Array, gaps: Array, unit: str | None) -> Quantities:
    """Numbers with no unit are taken to be in the one asked for. But `745` in a file is no time of day."""
    if unit in (units.CLOCK, units.STOPWATCH) and column.conventions.in_file and not column.is_duration:
        values[values != 0] = np.nan
    return Quantities(column, kind, np.broadcast_to(values, (2, len(values))), gaps, unit or "")


def _flags(texts: list[str]) -> Array | None:
    """Ones and zeros for a column that holds only `true` and `false`, or the like, and gaps."""
    if len(texts) > FEW_VALUES:
        return None
    keys = [key_of(text, Kind.CATEGORY) for text in texts]
    if not all(not key or key in spellings.FLAGS for key in keys):
        return None
    return np.array([spellings.FLAGS.get(key, np.nan) for key in keys], np.float64)


def _numbers(texts: list[str], codes: Array, unit: str | None) -> tuple[Array, str]:
    if unit is None:
        counts = np.bincount(codes, minlength=len(texts))
        step = -(-len(texts) // _SAMPLE_TEXTS)
        unit = units.shared_unit(texts[::step], counts[::step])
    read = partial(units.readings_in, unit) if unit else spellings.number_readings
    readings = _each(read, texts)
    if len(set(re.findall(spellings.CURRENCY, "".join(texts)))) > 1:
        readings[[bool(re.search(spellings.CURRENCY, text)) for text in texts]] = np.nan  # do not compare
    return readings, unit


@dataclass(frozen=True)
class Labels:
    """A column read as categories. The key of a gap is empty."""

    keys: list[str]
    spellings: list[list[str]]  # of each key, the commonest first
    codes: Array

    @cached_property
    def _gap_keys(self) -> set[str]:
        """`***` is one among words, but not among other marks, such as `*` and `**`."""
        marks = spellings.MARKS.intersection(self.keys)
        return {"", *marks} if len(marks) == 1 and min(map(len, marks)) > 2 else {""}

    @property
    def gaps(self) -> Array:
        return np.array([key in self._gap_keys for key in self.keys])[self.codes]

    @property
    def names(self) -> list[str]:
        pairs = zip(self.keys, self.spellings, strict=True)
        return [texts[0] for key, texts in pairs if key not in self._gap_keys]

    @property
    def recurring_names(self) -> list[str]:
        pairs = zip(self.keys, self.spellings, np.bincount(self.codes), strict=True)
        return [texts[0] for key, texts, rows in pairs if key not in self._gap_keys and rows > 1]

    @property
    def mostly_unique(self) -> bool:
        return len(self.names) > max(2 * FEW_VALUES, (~self.gaps).sum() / 2)

    def indices(self, keys: list[str]) -> Array:
        """Each row's position in `keys`, or -1. A flag or a gap finds its like, however either is spelled."""
        index = {key: position for position, key in enumerate(keys)}
        if all(not key or key in spellings.FLAGS for key in keys):
            by_truth = {spellings.FLAGS.get(key): position for key, position in index.items()}
            index = {key: by_truth.get(truth, -1) for key, truth in spellings.FLAGS.items()} | index
        index = dict.fromkeys(self._gap_keys, index.get("", -1)) | index
        return np.array([index.get(key, -1) for key in self.keys])[self.codes]

    def merges(self) -> list[str]:
        pairs = zip(self.keys, self.spellings, strict=True)
        merged = [(text, texts[0]) for key, texts in pairs if key for text in texts[1:]]
        more = [f"{len(merged) - 2:,} more spellings merged"] if len(merged) > 2 else []
        return [f"{text!r} read as {usual!r}" for text, usual in merged[:2]] + more


def key_of(text: str, kind: Kind) -> str:
    """The same for all spellings of one category."""
    if kind is Kind.CODE:
        return text
    return "" if (key := spellings.label(text)) in spellings.GAPS else key


def read_labels(column: Column, kind: Kind) -> Labels:
    texts, codes = column.distinct()
    keys, merged = factorize(key_of(text, kind) for text in texts)
    grouped: list[list[str]] = [[] for _ in keys]
    for index in np.argsort(-np.bincount(codes), kind="stable"):
        grouped[merged[index]].append(texts[index])
    return Labels(keys, grouped, merged[codes])


def interpret(column: Column, kind: Kind | None = None) -> tuple[Kind, Quantities | Labels]:
    """Reads a column as `kind`, or else as the kind that it seems to be."""
    kind = kind or (_kind_of_labels(column) if column.declared is Kind.CATEGORY else column.declared)
    if kind in SPELLED_KINDS:
        return kind, read_labels(column, kind)
    if kind is not None:
        return kind, _require_some(read_quantities(column, kind))
    if column.codes is not None and _has_flag_words(column):
        return interpret(column, _kind_of_labels(column))
    if _DATE_NAME.search(folded(column.name)):  # then 45323 and 20240201 are dates before they are numbers
        dates = read_quantities(column, Kind.DATE)
        if not dates.strays.any():
            return Kind.DATE, dates
    for kind in (Kind.NUMBER, Kind.DATE):
        quantities = read_quantities(column, kind)
        if quantities.understood.sum() > quantities.strays.sum():
            if _are_labels(quantities):
                break
            if quantities.strays.any():
                _object_to_slips(quantities)
            return kind, quantities
    return interpret(column, _kind_of_labels(column))


def _has_flag_words(column: Column) -> bool:
    texts = column.values[: FEW_VALUES + 1].tolist()
    return _flags(texts) is not None and spellings.plain_numbers(texts, "point") is None


def _require_some(quantities: Quantities) -> Quantities:
    """Text may stand for most numbers, as `<5` does. Among dates it is a form that is not understood."""
    kind, strays, understood = quantities.kind, quantities.strays, quantities.understood.sum()
    if (
        strays.sum() > understood
        and (kind is Kind.DATE or not understood)
        and quantities.column.declared is not kind
    ):
        example = "2024-01-31" if kind is Kind.DATE else "1234.5"
        raise TableError(
            f"{quantities.column.cite(strays)}, which cannot be read as a {kind}. "
            f"Write such cells like {example}, or read the column as a category."
        )
    return quantities


def _are_labels(quantities: Quantities) -> bool:
    """Other text among numbers is either a slip, or the sign of labels such as `3+` and ticket numbers."""
    column, strays, understood = quantities.column, quantities.strays, quantities.understood
    if quantities.unit and len(column.values) <= min(FEW_VALUES, len(column) / 2):
        texts = column.texts(understood)
        if not any(" " in text or ":" in text for text in texts):  # such as `4WD` and `5G`
            return quantities.unit != units.CLOCK
    if column.codes is None or strays.sum() <= max(1, understood.sum() / 50):
        return False
    return not len(column.texts(strays)) <= FEW_VALUES < len(column.texts(understood))


def _object_to_slips(quantities: Quantities) -> None:
    name, kind = quantities.column.name, quantities.kind
    cure = (
        f"Correct the file, or pass --column {f'{name}={kind}'!r} to read such cells as gaps, "
        f"or --column {f'{name}={Kind.CATEGORY}'!r} to read them all as labels."
    )
    quantities.column.object_to(quantities.strays, f"but otherwise holds {quantities.wanted}", cure)


def _kind_of_labels(column: Column) -> Kind:
    """Signs are codes, and so are symbols such as `AA` and `Aa` that are too common to be slips."""
    texts, codes = column.distinct()
    if any(len(text) > 2 and folded(text) not in spellings.GAPS for text in texts):
        return Kind.CATEGORY
    counts = dict(zip(texts, np.bincount(codes), strict=True))
    least = max(2, len(codes) / (4 * len(texts)))
    common = [text.lower() for text, count in counts.items() if count >= least and len(text) <= 2]
    has_signs, differ_in_case = {"+", "-"} <= counts.keys(), len(set(common)) < len(common)
    return Kind.CODE if has_signs or differ_in_case else Kind.CATEGORY
