"""Lines to rows of cells: at a separator, at spaces, or at the positions of aligned columns."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import pairwise

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular.sources.rows import Row, is_quantity

_COMMENT = ("# ", "##", "#\n")
_BACKSLASHED = re.compile(r'\\([\\"])')
_TWO_NUMBERS = re.compile(r"[-+\d.,e]*\d +[-+.]*\d[-+\d.,e ]*")


class Delimited:
    """Files differ in how they quote, so each row is read in the first way that gives it the right width."""

    def __init__(self, separator: str) -> None:
        self.separator = separator
        self._splits_at = None if separator == " " else separator  # any run of white space
        self._space_after_quote = re.compile(rf'" +(?=[{separator}\n]|$)')
        quoted = "" if separator in "\t|" else f'"(?:[^"]*"[^"]*")*?[^"]*"(?=[{separator}])|'
        self._cell = re.compile(f" *({quoted}[^{separator}]*)[{separator}]")
        self._dialect = csv.reader((), delimiter=separator, skipinitialspace=True, strict=True).dialect

    def rows(self, lines: Iterator[str], first: int = 1, width: int | None = None) -> Iterator[Row]:
        ahead: deque[str] = deque()  # lines that a quote took in, and then gave back
        one: list[str] = []
        reader, splits_at, number = csv.reader(iter(one.pop, None), self._dialect), self._splits_at, first
        while line := ahead.popleft() if ahead else next(lines, ""):
            if splits_at is None and line.startswith(_COMMENT):
                cells = [line.strip()]
            elif '"' not in line:
                cells = line.rstrip("\n").split(splits_at) if line != "\n" else []
            else:
                one.append(self._tidied(line))
                try:
                    cells = next(reader)
                except (csv.Error, IndexError):  # the second if it asks for another line
                    cells = []
                if len(cells) != width:
                    ahead.appendleft(line)
                    row, count = self._quoted_row(number, ahead, lines, width)
                    yield row
                    for _ in range(count):
                        ahead.popleft()
                    number += count
                    continue
            yield Row(number, cells)
            number += 1

    def _tidied(self, line: str) -> str:
        if self._splits_at is None:
            return line.replace("\t", " ").strip() + "\n"
        return self._space_after_quote.sub('"', line) if '" ' in line else line

    def _quoted_row(
        self, number: int, ahead: deque[str], lines: Iterator[str], width: int | None
    ) -> tuple[Row, int]:
        """The row that starts with the first line `ahead`, and the number of its lines."""

        def feed(prepare: Callable[[str], str]) -> Iterator[str]:
            yield from map(prepare, ahead)
            for line in lines:
                ahead.append(line)
                yield prepare(line)

        readings = []
        for prepare in (self._tidied, self._unescaped):
            reader = csv.reader(feed(prepare), self._dialect)
            with suppress(csv.Error):
                cells = next(reader)
                if not self._are_rows([ahead[at] for at in range(reader.line_num)], width):
                    readings.append((Row(number, cells), reader.line_num))
                    if width in (None, len(cells)):
                        return readings[-1]
        literal = self._literal(number, ahead[0])
        fits = len(literal.cells) == width and not literal.has_open_quote
        return readings[0] if readings and not fits else (literal, 1)

    def _unescaped(self, line: str) -> str:
        return self._tidied(_BACKSLASHED.sub(lambda match: '""' if match[1] == '"' else "\\", line))

    def _literal(self, number: int, line: str) -> Row:
        """Quotes are letters like any other, but for a pair around a whole cell."""
        cells = [
            cell.strip() for cell in self._cell.findall(self._tidied(line).rstrip("\n") + self.separator)
        ]
        # Tabs and bars are chosen so that nothing needs quoting. Commas are not.
        is_open = self.separator not in "\t|" and any(
            cell[:1] == '"' and cell.count('"') % 2 for cell in cells
        )
        return Row(number, [re.sub(r'^"(.*)"$', r"\1", cell) for cell in cells], is_open)

    def _are_rows(self, lines: list[str], width: int | None) -> bool:
        """Whether the lines that a pair of quotes has joined are each a row like the first."""
        rows = [line.split(self._splits_at) for line in lines if line.strip()]
        if len(rows) < 2 or len(rows[0]) < 2 or any(len(row) != (width or len(rows[0])) for row in rows):
            return False
        columns = zip(*rows, strict=True)
        return self.separator == "\t" or any(
            all(is_quantity(cell.strip()) for cell in each) for each in columns
        )


class Aligned:
    """Columns that are told by their position, so that a cell may be empty or hold a space."""

    separator = " "

    def __init__(self, cuts: list[int]) -> None:
        self._cuts = cuts
        self._slices = [slice(*ends) for ends in pairwise([0, *cuts, None])]

    @classmethod
    def under(cls, header: str, lines: list[str]) -> "Aligned | None":
        """Cuts between the header's words, where nearly all the lines have a space."""
        header, filled = (
            header.expandtabs().rstrip(),
            [line.expandtabs().rstrip() for line in lines if line.strip()],
        )
        lines = [line for line in filled if "  " in line]  # which leaves out most prose
        if 2 * len(lines) < len(filled) or not lines or '"' in header:
            return None
        ink = np.zeros(max(map(len, [header, *lines])) + 1)
        for line in lines:
            ink[: len(line)] += np.array([letter != " " for letter in line], bool)
        noise = len(lines) // 10
        cuts: list[int] = []
        gaps = [gap.span() for gap in re.finditer(" +", header)]
        for (start, end), (following, _) in pairwise([*gaps, (len(header), 0)]):
            cut = start + _middle_of_gutter(ink[start:end])
            has_left = ink[cuts[-1] if cuts else 0 : cut].any()
            if start == 0:
                row_names = {line[:cut].strip() for line in lines} - {""}
                cuts += [cut] * bool(ink[cut] <= noise and len(row_names) >= len(lines) - noise)
            elif end - start == 1:  # this may be a space within a name
                cuts += [cut] * bool(ink[cut] <= noise and has_left and ink[cut:following].any())
            elif ink[cut] <= noise:
                cuts.append(cut)
            else:
                return None
        aligned = cls(cuts)
        rows = map(aligned._by_position, lines)
        misfits = sum(cells is None or any("  " in cell for cell in cells) for cells in rows)
        return aligned if cuts and misfits <= noise else None

    def rows(self, lines: Iterable[str], first: int = 1, width: int | None = None) -> Iterator[Row]:
        for number, line in enumerate(lines, first):
            yield Row(number, self._by_position(line.expandtabs()) or line.split())

    def _by_position(self, line: str) -> list[str] | None:
        if any(line[cut : cut + 1].strip() and line[cut - 1].strip() for cut in self._cuts):
            return None
        cells = [line[part].strip() for part in self._slices]
        return None if any(map(_TWO_NUMBERS.fullmatch, cells)) else cells


def _middle_of_gutter(ink: Array) -> int:
    """Of the widest run of positions that have the least ink."""
    runs = re.finditer(b"\1+", (ink == ink.min()).tobytes())
    return sum(max(runs, key=lambda run: len(run[0])).span()) // 2
