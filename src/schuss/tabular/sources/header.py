"""Finds the header among a file's first rows."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from schuss.tabular.sources.rows import SAMPLE_ROWS, Row, Shape, Unit
from schuss.tabular.spellings import folded, is_read, number_readings
from schuss.tabular.table import TableError, listed, no_such

TOP_ROWS = 400  # among which the header is sought
_RULE = re.compile(r"[-=+_: ]+")


class Score(NamedTuple):
    """The evidence that a row is the header, the weightiest first."""

    names: int  # of those that are expected
    fits: bool  # most rows below are as wide
    is_wide: bool  # it has more than one cell
    words: float  # cells with a letter in them; without a header, the share of numbers among the cells


class Header(NamedTuple):
    score: Score
    row: Row
    above: list[Row]
    below: list[Row]  # the first ones


_NONE = Header(Score(-1, False, False, 0), Row(0, []), [], [])


def find_header(top: list[Row], expected: Sequence[str] | None, may_omit_cells: bool = False) -> Header:
    """Where no header is `expected`, one is made up that numbers the columns."""
    rows = [row for row in top if row.filled]
    if not rows:
        return _NONE
    if expected is None:
        return _numbered([row for row in rows if not row.cells[0].startswith("# ")][:SAMPLE_ROWS] or rows)
    extents, keys = [row.extent for row in rows], set(map(folded, expected))
    names = [len(keys.intersection(map(folded, row.cells))) for row in rows[:SAMPLE_ROWS]]
    if not any(names):  # the preamble may be long
        names += [len(keys.intersection(map(folded, row.cells))) for row in rows[SAMPLE_ROWS:]]

    def score(index: int) -> Score:
        cells, below = rows[index].cells, range(index + 1, min(index + SAMPLE_ROWS, len(rows)))
        room = len(cells) + (len(cells) > 1)  # R writes no name over its row names
        least = extents[index] // 2 + 1 if may_omit_cells else extents[index]
        fitting = sum(extents[i] <= room and least <= len(rows[i].cells) for i in below)
        words = sum(any(map(str.isalpha, cell)) for cell in cells)
        return Score(names[index], 2 * fitting > len(below), len(cells) > 1, words)

    most = max(names)
    best = max((index for index, count in enumerate(names) if count == most), key=score)
    return Header(score(best), rows[best], rows[:best], rows[best + 1 :][:SAMPLE_ROWS])


def _numbered(rows: list[Row]) -> Header:
    widths = Counter(len(row.cells) for row in rows)
    common = [width for width, count in widths.items() if 5 * count > len(rows)]
    width = max(common or widths)
    cells = [cell for row in rows[-10:] for cell in row.filled]
    numbers = sum(is_read(number_readings(cell)) for cell in cells) / len(cells)
    fits = width > 1 and 2 * widths[width] > len(rows)
    return Header(Score(0, fits, width > 1, numbers), Row(0, [str(n + 1) for n in range(width)]), [], rows)


def is_rule(row: Row) -> bool:
    """Such as `----  -----` drawn under a header, or a dash for each column that has no unit."""
    filled = row.filled
    is_drawn = len(filled) < len(row.cells) or any(len(text) > 2 for text in filled)
    return is_drawn and bool(filled) and all(map(_RULE.fullmatch, filled))


def check_header(header: Header, expected: Sequence[str] | None, unit: Unit) -> None:
    """Refuses a row that may as well be data."""
    row, names = header.row, header.row.filled
    if not names:
        raise TableError("The file is empty.")
    if not expected:
        return
    shape, cure = (
        Shape(row, header.below),
        "If the file has no header, pass --no-header to number its columns from 1.",
    )
    own = shape.compare(row)
    if not header.score.names:
        if re.search(r"[\x01-\x08\x0e-\x1a]", "".join(names)):
            raise TableError(
                "The file does not hold text. A workbook, Parquet or a compressed file needs its extension."
            )
        raise TableError(no_such("column", list(expected), names) + f" {cure}" * (own.like >= own.unlike))
    is_data = own.like > own.unlike
    for rival in header.above:
        other = shape.compare(rival)
        if (
            len(rival.filled) >= max(len(names), 2)
            and shape.holds(rival)
            and (is_data or other.like > other.unlike)
        ):
            raise TableError(
                f"The header may be {unit} {rival.number} ({listed(rival.filled, 20)}) or {unit} "
                f"{row.number} ({listed(names)}). If it is the first, use a column name from there. "
                f"Otherwise delete what stands above {unit} {row.number}. {cure}"
            )
    if header.score.names == 1 and own.like == len(names) > 1 and not _are_in_order(names):
        raise TableError(f"{unit.capitalize()} {row.number} ({listed(names)}) looks like data. {cure}")


def _are_in_order(names: list[str]) -> bool:
    """As years, wavelengths and positions are, when they name columns."""
    numbers = [number_readings(name)[0] for name in names]
    return all(a < b for a, b in pairwise(numbers)) or all(a > b for a, b in pairwise(numbers))
