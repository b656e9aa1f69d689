"""Rows of cells, and what tells a row of data from a remark about the table."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from schuss.tabular.spellings import GAPS_AMONG_VALUES

Unit = Literal["line", "row"]

SAMPLE_ROWS = 100  # that a guess about the whole file rests on

# A number, date or time in any spelling, roughly: digits with at most two short words among them.
_QUANTITY = re.compile(r"(?!1/[^\W\d])\W*+\d[\W\d]*+(?:[^\W\d]{1,5}+(?:[\W\d]++|$)){0,2}")
# `# comment`, `* estimate`, `Source: a survey`, or a database's `(12 rows)`
_MARKED = re.compile(r"#+( |$)|[#*†©]+ ?\w|//|[^\d:]{2,30}:( |$)|\(\d+ row")


class Row(NamedTuple):
    number: int
    cells: list[str]
    has_open_quote: bool = False

    @property
    def filled(self) -> list[str]:
        return [text for cell in self.cells if (text := cell.strip())]

    @property
    def extent(self) -> int:
        """The number of cells, less the empty ones at the end."""
        end = len(self.cells)
        while end and not self.cells[end - 1].strip():
            end -= 1
        return end


def is_quantity(text: str) -> bool:
    return bool(_QUANTITY.fullmatch(text))


def _is_value(text: str) -> bool:
    return text.lower() not in GAPS_AMONG_VALUES and text != "."


class _Profile:
    """What a column's first cells are like."""

    def __init__(self, rows: Collection[tuple[str, ...]], at: int, named: int, holds_labels: bool) -> None:
        texts = [row[at] for row in rows if at < len(row) and _is_value(row[at])]
        # The cells of a short row may be shifted.
        certain = Counter(row[at] for row in rows if max(at + 1, named) <= len(row))
        quantities = sum(map(is_quantity, texts))
        self._has_quantities = not holds_labels and 0 < len(texts) <= 2 * quantities
        self._has_words = not holds_labels and 10 * quantities < len(texts)
        self.recurring = {text for text, count in certain.items() if count > 1}
        self._usual_length = sorted(map(len, texts))[len(texts) * 9 // 10] if texts else 0
        self._is_marked = sum(bool(_MARKED.match(text)) for text in texts) > len(texts) / 10 + 1

    def likeness(self, text: str) -> int:
        """1 if the cell is like the column's, -1 if it is unlike them, and 0 if nothing tells."""
        if text in self.recurring:
            return 1
        if self.is_marked(text):
            return -self._has_quantities
        if is_quantity(text):
            return self._has_quantities - self._has_words
        is_sentence = text.count(" ") > 1 and len(text) > 2 * self._usual_length
        return -(self._has_quantities or is_sentence)

    def is_marked(self, text: str) -> bool:
        return not self._is_marked and bool(_MARKED.match(text))


class Likeness(NamedTuple):
    """How a row's cells, other than gaps, compare with their columns."""

    cells: int
    like: int
    unlike: int
    first: int  # the likeness of the first
    is_marked: bool  # as a comment or a note


class Shape:
    """The width of a header, and the kinds of cell in the first rows below it."""

    def __init__(self, header: Row, sample: Sequence[Row], label_places: Collection[int] = ()) -> None:
        self.width, self.named = len(header.cells), header.extent
        rows = dict.fromkeys(  # a row that repeats, as one of units may, is no evidence for itself
            tuple(map(str.strip, row.cells))
            for row in sample
            if row.extent <= self.width
            and min(2, self.width) <= len(row.filled)
            and row.filled != header.filled
        )
        self._profiles = [_Profile(rows, at, self.named, at in label_places) for at in range(self.width)]
        self._recurring = {text for profile in self._profiles for text in profile.recurring}

    def holds(self, row: Row) -> bool:
        """Whether the row has a cell for each name, and nothing beyond the header."""
        return self.named <= len(row.cells) and row.extent <= self.width and not row.has_open_quote

    def compare(self, row: Row) -> Likeness:
        pairs = zip(self._profiles, map(str.strip, row.cells), strict=False)
        cells = [(profile, text) for profile, text in pairs if _is_value(text)]
        if not cells:
            return Likeness(0, 0, 0, 0, False)
        each, (profile, first) = [profile.likeness(text) for profile, text in cells], cells[0]
        return Likeness(len(cells), each.count(1), each.count(-1), each[0], profile.is_marked(first))

    def is_remark(self, row: Row, apart: bool) -> bool:
        """A title, a note or a row of units, unlike a broken row. It stands `apart` after a blank one."""
        found, filled = self.compare(row), row.filled
        is_full = self.holds(row) and len(filled) == self.named
        runs_on = all(cell.startswith(" ") for cell in row.cells[1:])  # as prose does after a comma
        if found.is_marked and self.named > 1 and found.like < (1 if is_full and not runs_on else 3):
            return True
        if found.first > 0 and len(filled) > 1:
            return False
        if not self.holds(row):
            # The cells of a broken row are shifted, so any column's values count.
            values = sum(
                is_quantity(text) or text in self._recurring or not _is_value(text) for text in filled
            )
            is_sentence = found.first < 0 and filled[0].count(" ") > 1
            is_wordy = 2 * values < len(filled) + is_sentence and (found.unlike > 0 or len(filled) < 3)
            return found.unlike >= found.like and (apart or is_wordy)
        if self.named == 1:
            return False
        if len(filled) == 1:
            return found.first < 0 or (apart and self.named > 2)
        # One odd cell in a full row is a slip, which must be reported as one.
        return found.unlike > found.like and (found.unlike > 1 or found.cells < self.named)

    def is_title(self, row: Row, apart: bool) -> bool:
        """Whether a remark may stand between rows of data."""
        found = self.compare(row)
        if row.has_open_quote or (self.holds(row) and len(row.filled) > 1 and not found.is_marked):
            return False
        has_few_numbers = len(re.findall(r"\d+", " ".join(row.cells))) < 3
        return found.is_marked or (not found.like and (apart or (found.first < 0 and has_few_numbers)))
