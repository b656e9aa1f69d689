"""The table is the block of rows that have the header's shape. What surrounds it is skipped and reported."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from schuss.tabular.sources.header import is_rule
from schuss.tabular.sources.rows import SAMPLE_ROWS, Row, Shape, Unit
from schuss.tabular.table import TableError, counted, listed

_BATCH_ROWS = 4096  # that are held as Python strings at a time
_MOST_NOTES = 20
_EXCEL_RUN = 16  # Excel decides for so many rows at a time whether to write empty last cells


class _Tally:
    def __init__(self) -> None:
        self.count, self.first = 0, Row(0, [])

    def add(self, row: Row) -> None:
        self.first = self.first if self.count else row
        self.count += 1


def skipped(rows: list[Row], unit: Unit, where: str) -> list[str]:
    """A note on the rows, if there are any."""
    texts = [" ".join(row.filled) for row in rows]
    return [f"Skipped {counted(len(rows), unit)} {where}: {listed(texts)}."] if rows else []


@dataclass
class Block:
    """One pass over the rows below a header."""

    header: Row
    shape: Shape
    unit: Unit
    may_omit_cells: bool  # only a separator shows which cells a short row lacks

    def __post_init__(self) -> None:
        self._blank, self._repeats, self._short = _Tally(), _Tally(), _Tally()
        self._heading = self.header.cells if self.header.number else []  # a made-up header cannot repeat
        self._under: list[Row] = []
        self._between: list[Row] = []
        self._remarks: list[tuple[Row, bool]] = []  # since the last row of data, and whether each stood apart
        self._below: list[Row] = []
        self._at_top, self._apart = True, False
        self._rows = self._ending_empty = 0
        self._other_extent = 0  # of a second table's header

    @property
    def notes(self) -> list[str]:
        unit = self.unit
        tallies = [
            ("Skipped", "blank row", self._blank),
            ("Skipped", "repeated header", self._repeats),
            ("Took the missing last cells as gaps in", "row", self._short),
        ]
        return [
            *skipped(self._under, unit, "above the first row of data"),
            *skipped(self._between, unit, "between rows of data"),
            *skipped(self._below, unit, "below the table"),
            *(
                f"{action} {counted(tally.count, noun)}, starting on {unit} {tally.first.number}."
                for action, noun, tally in tallies
                if tally.count
            ),
        ]

    def batches(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """The rows of data, each as wide as the header."""
        width, heading = self.shape.width, self._heading
        most_gaps = max(width - 2, 0)  # a row with one cell may be a title
        batch: list[Row] = []
        is_calm = False
        for row in rows:
            _, cells, has_open_quote = row
            is_full = len(cells) == width and cells.count("") <= most_gaps and not "".join(cells).isspace()
            if is_calm and is_full and cells != heading and not has_open_quote:
                batch.append(row)
            else:
                batch += self._sort(row)
                is_calm = self._is_calm
            if len(batch) >= _BATCH_ROWS + _MOST_NOTES:  # the last rows may yet turn out to be notes
                yield self._counted(batch[:-_MOST_NOTES])
                del batch[:-_MOST_NOTES]
        self._check_cut()
        self._below = self._pop_notes(batch) + [row for row, _ in self._remarks]
        if not batch:
            raise TableError(f"There are no rows of data below the header. {' '.join(self.notes)}".rstrip())
        yield self._counted(batch)
        self._check_short_rows()

    @property
    def _is_calm(self) -> bool:
        """Whether the row before was data."""
        return not (self._at_top or self._apart or self._remarks)

    def _pop_notes(self, batch: list[Row]) -> list[Row]:
        """The last rows, if they are notes that happen to be as wide as the table. A long run is data."""
        for count in range(min(_MOST_NOTES, len(batch))):
            if not self.shape.is_remark(batch[-1 - count], apart=bool(count or self._remarks)):
                return [batch.pop() for _ in range(count)][::-1]
        return []

    def _counted(self, batch: list[Row]) -> list[Row]:
        last = self.shape.named - 1
        self._rows += len(batch)
        self._ending_empty += [row.cells[last].strip() for row in batch].count("")
        return batch

    def _sort(self, row: Row) -> list[Row]:
        """The rows that this one shows to be data."""
        shape, filled = self.shape, row.filled
        if not filled and not (shape.width == 1 and row.cells == [""]):  # a lone gap is written `""`
            self._blank.add(row)
            self._apart = self._blank.count < SAMPLE_ROWS  # beyond that, blank rows set nothing apart
            return []
        if shape.width > 1 and self._heading and filled == self.header.filled:
            self._repeats.add(row)
            self._between += [remark for remark, _ in self._remarks]
            self._remarks, self._at_top, self._other_extent = [], True, 0
            return []
        holds, apart = shape.holds(row), self._apart
        if not (self._is_calm and holds and len(filled) > 1) and self._is_outside(row, holds):
            if self._at_top:
                self._under.append(row)
            else:
                self._remarks.append((row, apart))
            return []
        data = [*self._settle_remarks(), row]
        self._at_top = self._apart = False
        return list(map(self._fitted, data))

    def _is_outside(self, row: Row, holds: bool) -> bool:
        shape = self.shape
        if self._at_top and shape.named > 1 and is_rule(row):
            return True
        if self._other_extent and (not holds or row.extent <= self._other_extent < shape.named):
            return True
        follows_break = bool(self._under) if self._at_top else self._apart or bool(self._remarks)
        if not shape.is_remark(row, follows_break):
            return False
        if self._apart and not self._at_top and len(row.filled) > 1:
            self._other_extent = row.extent
        return True

    def _settle_remarks(self) -> list[Row]:
        """More data follows them, so each is a title, a row of data after all, or broken."""
        data = []
        for row, apart in self._remarks:
            if self.shape.is_title(row, apart):
                self._between.append(row)
            elif apart and self.shape.holds(row) and self.shape.compare(row).unlike > 1:
                raise TableError(
                    f"{self._place(row)} ({listed(row.filled, 3)}) seems to be the header of a second table. "
                    "Give each table a file of its own, or give both the same header."
                )
            else:
                data.append(row)
        self._remarks, self._other_extent = [], 0
        return data

    def _fitted(self, row: Row) -> Row:
        shape, cells = self.shape, row.cells
        if not shape.holds(row):
            is_short = self.may_omit_cells and len(cells) < shape.named and not row.has_open_quote
            found = shape.compare(row)
            # A cell of the wrong kind shows a shift, until it is clear that many rows are short.
            is_shifted = found.unlike > (self._short.count >= _EXCEL_RUN)
            if not is_short or is_shifted or (len(row.filled) == 1 and not found.like):
                raise self._broken(row)
            self._short.add(row)
        return Row(row.number, (cells + [""] * shape.width)[: shape.width])

    def _check_cut(self) -> None:
        """A last line of a word or two that could start a row is one, in a file that was cut short."""
        if len(self._remarks) == 1:
            row, apart = self._remarks[0]
            found, words = self.shape.compare(row), re.findall(r"\w\S*", " ".join(row.cells))
            if not (apart or self.shape.holds(row) or found.unlike or found.is_marked) and 0 < len(words) < 3:
                raise self._broken(row)

    def _check_short_rows(self) -> None:
        """They are whole if the file makes a habit of leaving out empty last cells."""
        habit = _EXCEL_RUN if self._ending_empty > self._short.count else 2
        if self._short.count and not habit <= self._short.count < self._rows:
            raise self._broken(self._short.first)

    def _broken(self, row: Row) -> TableError:
        if row.has_open_quote:
            return TableError(
                f"The row that starts on line {row.number} cannot be split into cells. A quote may be "
                'left open. Write a value that holds quotes like this: "a 5"" nail".'
            )
        cure = (
            "Put quotes around a value that holds the separator, as a number with a decimal comma may."
            if len(row.cells) > self.shape.width
            else "It may be cut short or lack a cell. Complete the line or delete it."
        )
        others = f"the header on {self.unit} {self.header.number} has" if self.header.number else "most have"
        return TableError(
            f"{self._place(row)} has {counted(len(row.cells), 'cell')} ({listed(row.cells, 3)}), "
            f"but {others} {self.shape.named}. {cure}"
        )

    def _place(self, row: Row) -> str:
        return f"{self.unit.capitalize()} {row.number}"
