"""Tables in workbooks."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import count, dropwhile, islice, product
from pathlib import Path
from string import ascii_uppercase
from typing import TYPE_CHECKING

from schuss.tabular.sources.header import TOP_ROWS, check_header, find_header
from schuss.tabular.sources.layout import Grid, assemble
from schuss.tabular.sources.rows import Row
from schuss.tabular.spellings import folded, spell
from schuss.tabular.table import Conventions, Table, TableError, doubting, listed, no_such

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

_SHEET_PART = re.compile(r"xl/worksheets/[^/]+\.xml")
_COLUMN, _ROW = re.compile(rb' r="([A-Z]{1,3})\d'), re.compile(rb'row r="(\d+)"')
_REFERENCE = re.compile(rb' r="([A-Z]{0,3})(\d+)"')
_SMALL_AREA = 2**20  # in cells


def read_workbook(
    path: Path, expected: Sequence[str] | None, conventions: Conventions, sheet: str | None
) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        packed, numbers = _packed(path) or (None, None)
        with CalamineWorkbook.from_object(packed or path) as book:
            if sheet is None:
                names = [
                    each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible
                ]
            else:
                names = [name for name in book.sheet_names if folded(name) == folded(sheet)]
            if not names:
                raise TableError(no_such("sheet", [sheet or ""], book.sheet_names))
            hidden = [name for name in book.sheet_names if sheet is None and name not in names]
            sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
    except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise TableError(f"{path} cannot be read as a workbook: {error}") from None
    headers = {
        name: find_header(list(islice(_rows(each, numbers), TOP_ROWS)), expected)
        for name, each in sheets.items()
    }
    chosen = max(headers, key=lambda name: headers[name].score.names)
    header, others = headers[chosen], [name for name in names if name != chosen and headers[name].row.cells]
    unread = [listed(others)] * bool(others) + [f"the hidden {listed(hidden)}"] * bool(hidden)
    note = (
        f"Read the sheet {chosen!r} and not {' or '.join(unread)}. --sheet chooses another." if unread else ""
    )

    def below() -> Iterator[Row]:
        return dropwhile(lambda row: row.number <= header.row.number, _rows(sheets[chosen], numbers))

    with doubting(note):
        check_header(header, expected, "row")
        table = assemble(Grid(header, below, "row"), conventions)
    return Table(table.columns, table.notes + [note] * bool(note), doubt=note)


def _rows(sheet: "CalamineSheet", numbers: list[int] | None) -> Iterator[Row]:
    margin = [""] * (sheet.start[1] if sheet.start else 0)
    for number, cells in zip(numbers or count(1), sheet.iter_rows() if sheet.start else (), strict=False):
        yield Row(number, [*margin, *map(spell, cells)])


def _packed(path: Path) -> tuple[io.BytesIO, list[int]] | None:
    """A copy with no long runs of empty rows and no empty columns, and the true number of each of its rows.

    The reader holds a sheet as one rectangle, which a single stray cell can stretch to billions of cells.
    So a copy is made if some sheet's rectangle has more cells than its XML has bytes.
    """
    if path.suffix.lower() not in (".xlsx", ".xlsm"):
        return None
    with zipfile.ZipFile(path) as archive:
        parts = list(filter(_SHEET_PART.fullmatch, archive.namelist()))
        if not any(_is_stretched(archive.read(part)) for part in parts):
            return None
        contents = {name: archive.read(name) for name in archive.namelist()}
    used = {int(row) for part in parts for _, row in _REFERENCE.findall(contents[part])}
    numbers = sorted(used | {row + 1 for row in used})  # one blank row stands for each run
    rows = {number: at for at, number in enumerate(numbers, 1)}
    for part in parts:
        letters = sorted({b"", *_COLUMN.findall(contents[part])}, key=_position)
        columns = dict(zip(letters, _column_names(), strict=False))
        contents[part] = _renumbered(contents[part], columns, rows)
    copy = io.BytesIO()
    with zipfile.ZipFile(copy, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    copy.seek(0)
    return copy, numbers


def _is_stretched(xml: bytes) -> bool:
    height = max(map(int, _ROW.findall(xml)), default=0)
    width = max(map(_position, set(_COLUMN.findall(xml))), default=0)
    return height * width > max(len(xml), _SMALL_AREA)


def _renumbered(xml: bytes, columns: dict[bytes, bytes], rows: dict[int, int]) -> bytes:
    return _REFERENCE.sub(lambda match: b' r="%s%d"' % (columns[match[1]], rows[int(match[2])]), xml)


def _position(letters: bytes) -> int:
    return sum((letter - ord("@")) * 26**place for place, letter in enumerate(reversed(letters)))


def _column_names() -> Iterator[bytes]:
    """None, and then A to ZZZ."""
    return (bytes(name) for length in range(4) for name in product(ascii_uppercase.encode(), repeat=length))
