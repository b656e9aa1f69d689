"""Finds the table in a grid of cells: below any title, and without blank rows."""

import math
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from schuss.tabular.sources.cells import Cells
from schuss.tabular.spellings import DecimalMark, folded, is_ambiguous, number_readings
from schuss.tabular.table import Column, Conventions, Places, Table, TableError, counted, listed

SAMPLE_ROWS = 100  # that a guess about the whole file rests on
_BATCH_ROWS = 4096  # that are held as Python strings at a time
_TOTALS = re.compile(r"(grand |sub-?)?totals?:?|sum:?|summe:?|gesamt:?")


class Row(NamedTuple):
    number: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [text for cell in self.cells if (text := cell.strip())]

    @property
    def extent(self) -> int:
        """The number of cells, less the empty ones at the end."""
        return next((end for end in range(len(self.cells), 0, -1) if self.cells[end - 1].strip()), 0)


class Score(NamedTuple):
    """The evidence that a row is the header, the weightiest first."""

    names: int  # of those that are expected
    fits: bool  # most rows below are as wide
    words: int  # cells with a letter in them


class Header(NamedTuple):
    score: Score
    row: Row
    above: list[Row]


def find_header(rows: Iterable[Row], expected: Sequence[str] | None) -> Header:
    """Where no header is `expected`, the columns are numbered."""
    sample = list(islice((row for row in rows if row.filled), SAMPLE_ROWS))
    if expected is None:
        width = len(sample[0].cells) if sample else 0
        return Header(Score(1, True, width), Row(0, [str(number + 1) for number in range(width)]), [])
    extents, names = [row.extent for row in sample], set(map(folded, expected))

    def candidate(index: int) -> Header:
        row, below = sample[index], range(index + 1, len(sample))
        fitting = sum(extents[i] <= len(row.cells) and extents[index] <= len(sample[i].cells) for i in below)
        words = sum(any(map(str.isalpha, cell)) for cell in row.cells)
        score = Score(len(names.intersection(map(folded, row.cells))), 2 * fitting > len(below), words)
        return Header(score, row, sample[:index])

    nothing = Header(Score(-1, False, 0), Row(0, []), [])
    return max(map(candidate, range(len(sample))), key=lambda header: header.score, default=nothing)


def assemble(
    header: Header,
    below: Iterable[Row],
    unit: Literal["line", "row"],
    conventions: Conventions,
    likely_decimal: DecimalMark | None = "point",
) -> Table:
    notes = _check_header(header, unit)
    rows = _data_rows(header.row, below, unit, notes)
    if not (batch := list(islice(rows, _BATCH_ROWS))):
        raise TableError(f"There are no rows of data below the header on {unit} {header.row.number}.")
    sample = (cell for row in batch[:SAMPLE_ROWS] for cell in row.cells)
    conventions = replace(conventions, decimal=conventions.decimal or _decimal_mark(sample, likely_decimal))
    names = [cell.strip() or f"unnamed {position}" for position, cell in enumerate(header.row.cells, 1)]
    numbers, gatherers = array("q"), [Cells(conventions.decimal, conventions.holds_labels(n)) for n in names]
    while batch:
        numbers.extend(row.number for row in batch)
        for cells, texts in zip(gatherers, zip(*(row.cells for row in batch), strict=True), strict=True):
            cells.add(texts)
        batch = list(islice(rows, _BATCH_ROWS))
    places, columns = Places(unit, np.asarray(numbers)), []
    for name, heading in zip(names, header.row.cells, strict=True):
        values, codes = gatherers.pop(0).finish()
        if heading.strip() or codes is None or (values != "").any():
            columns.append(Column(name, values, codes, places, conventions))
    _refuse_totals(columns)
    return Table(columns, notes)


def _check_header(header: Header, unit: str) -> list[str]:
    """Refuses a doubtful header, and gives a note on the rows above a good one."""
    row, names = header.row, header.row.filled
    if not names:
        raise TableError("The file is empty.")
    if not header.score.names and re.search(r"[\x01-\x08\x0e-\x1a]", "".join(names)):
        raise TableError("The file does not hold text. schuss reads uncompressed CSV, TSV, Parquet and xlsx.")
    for rival in header.above:
        if len(rival.filled) >= max(len(names), 2):
            raise TableError(
                f"The header may be {unit} {rival.number} ({listed(rival.filled, 20)}) or {unit} "
                f"{row.number} ({listed(names)}). If it is the first, use a column name from there. "
                f"Otherwise delete what stands above {unit} {row.number}."
            )
    skipped = [" ".join(title.filled) for title in header.above]
    return [f"Skipped {counted(len(skipped), unit)} above the header: {listed(skipped)}."] if skipped else []


def _data_rows(header: Row, rows: Iterable[Row], unit: str, notes: list[str]) -> Iterator[Row]:
    """Rows as wide as the header. Those that hold no data are counted in `notes`."""
    width, named = len(header.cells), header.extent
    skipped: dict[str, list[int]] = {"blank row": [], "repeated header": []}
    for row in rows:
        is_lone_gap = width == 1 and row.cells == [""]  # which is written `""`, unlike a blank line
        if not any(map(str.strip, row.cells)) and not is_lone_gap:
            skipped["blank row"].append(row.number)
        elif width > 1 and row.cells == header.cells:
            skipped["repeated header"].append(row.number)
        elif len(row.cells) == width:
            yield row
        elif named <= len(row.cells) and row.extent <= width:
            yield Row(row.number, (row.cells + [""] * width)[:width])
        else:
            cause = (
                "Put quotes around a value that holds the separator, as a number with a decimal comma may."
                if len(row.cells) > width
                else "The file may be cut short or end with a footnote. Complete the line or delete it."
            )
            raise TableError(
                f"{unit.capitalize()} {row.number} has {counted(len(row.cells), 'cell')} "
                f"({listed(row.cells, 3)}), but the header on {unit} {header.number} has {named}. {cause}"
            )
    for noun, numbers in skipped.items():
        if numbers:
            notes.append(f"Skipped {counted(len(numbers), noun)}, starting on {unit} {numbers[0]}.")


def _decimal_mark(cells: Iterable[str], likely: DecimalMark | None) -> DecimalMark | None:
    """The mark that the cells show, if they agree. One that is only `likely` never settles `1,234`."""
    shown: set[DecimalMark] = set()
    for cell in cells:
        point, comma = readings = number_readings(cell)
        if math.isnan(point) != math.isnan(comma):
            shown.add("point" if math.isnan(comma) else "comma")
        elif is_ambiguous(readings) and "," in cell:
            likely = None
    if not shown:
        return likely
    return shown.pop() if len(shown) == 1 else None


def _refuse_totals(columns: list[Column]) -> None:
    for column in columns:
        if last := column.texts([-1])[0]:
            if not _TOTALS.fullmatch(folded(last)):
                return
            _, codes = column.distinct()
            if (rows := codes == codes[-1]).sum() == 1 < len(rows):
                raise TableError(
                    f"{column.cite(rows)}, so the last row seems to hold totals. "
                    "Delete it, or move it up if it is an ordinary row."
                )
            return
