"""Files to tables: delimited text, workbooks and Parquet."""

import codecs
import csv
import glob
import io
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular.sources.cells import gathered
from schuss.tabular.sources.layout import Row, assemble, find_header
from schuss.tabular.spellings import folded, spell
from schuss.tabular.table import Column, Conventions, Kind, Places, Table, TableError, listed, no_such

if TYPE_CHECKING:
    from duckdb import DuckDBPyRelation

_SEPARATORS = ",;\t|"
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_PARQUET_NUMBER = re.compile(
    r"(?P<whole>U?(TINY|SMALL|BIG)?INT(EGER)?|DECIMAL\(\d+,0\))|DOUBLE|DECIMAL\([\d,]+\)"
)


def read_table(
    path: Path,
    expected: Sequence[str],
    conventions: Conventions | None = None,
    sheet: str | None = None,
    *,
    header: bool = True,
    encoding: str | None = None,
) -> Table:
    """The names that the header is `expected` to hold tell it from a title, and tell the separator."""
    conventions, suffix = conventions or Conventions(), path.suffix.lower()
    if suffix in _WORKBOOKS:
        return _read_workbook(path, expected if header else None, conventions, sheet)
    if sheet is not None:
        raise TableError(f"{path} is not a workbook, so it has no sheet {sheet!r}.")
    if suffix in (".parquet", ".pq"):
        return _read_parquet(path, conventions)
    return _read_text(path, expected if header else None, conventions, encoding)


def _read_text(
    path: Path, expected: Sequence[str] | None, conventions: Conventions, encoding: str | None
) -> Table:
    # The text is read more than once, and a pipe gives it only once.
    piped = None if path.is_file() else path.read_bytes()

    def opened() -> BinaryIO:
        return path.open("rb") if piped is None else io.BytesIO(piped)

    if encoding:
        try:
            return _parse(partial(_lines, opened, encoding), expected, conventions)
        except (LookupError, UnicodeError) as error:
            raise TableError(f"{path} cannot be read as {encoding}: {error}.") from None
    with opened() as file:
        is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        return _parse(partial(_lines, opened, "utf-16" if is_wide else "utf-8-sig"), expected, conventions)
    except UnicodeDecodeError as error:
        if is_wide:
            raise TableError(f"{path} starts as UTF-16 text, but is damaged: {error.reason}.") from None
    return _parse(partial(_lines, opened, "cp1252", "replace"), expected, conventions)


def _lines(opened: Callable[[], BinaryIO], encoding: str, errors: str = "strict") -> Iterator[str]:
    with io.TextIOWrapper(opened(), encoding, errors) as text:
        for line in text:
            yield line.replace("\0", "")  # fixed-width exports pad with NUL


def _parse(
    lines: Callable[[], Iterator[str]], expected: Sequence[str] | None, conventions: Conventions
) -> Table:
    headers = {separator: find_header(_split(lines(), separator), expected) for separator in _SEPARATORS}
    separator = max(headers, key=lambda separator: headers[separator].score)
    header = headers[separator]
    below = islice(
        _split(lines(), separator, header.row.number or 1, strict=True), int(expected is not None), None
    )
    # Semicolons are the sign of a country that writes 1.234 for a thousand and more.
    return assemble(header, below, "line", conventions, None if separator == ";" else "point")


def _split(lines: Iterator[str], separator: str, first_line: int = 1, strict: bool = False) -> Iterator[Row]:
    """Unless it is `strict`, a stray quote swallows lines, and the rows end early where they must."""
    space_after_quote = re.compile(rf'" +(?=[{separator}\n]|$)')
    tidy = (space_after_quote.sub('"', line) for line in islice(lines, max(first_line - 1, 0), None))
    reader, line = csv.reader(tidy, delimiter=separator, skipinitialspace=True, strict=strict), first_line
    try:
        for cells in reader:
            yield Row(line, cells)
            line = first_line + reader.line_num
    except csv.Error as error:
        if strict:
            raise TableError(
                f"The row that starts on line {line} cannot be split into cells ({error}). A quote may be "
                'left open. Write a value that holds quotes like this: "a 5"" nail".'
            ) from None


def _read_workbook(
    path: Path, expected: Sequence[str] | None, conventions: Conventions, sheet: str | None
) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    def rows(name: str) -> Iterator[Row]:
        for number, cells in enumerate(grids[name], 1):
            yield Row(number, list(map(spell, cells)))

    try:
        with CalamineWorkbook.from_path(path) as book:
            names = book.sheet_names
            wanted = [name for name in names if sheet is None or folded(name) == folded(sheet)]
            sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in wanted)
            grids = {each.name: each.to_python(skip_empty_area=False) for each in sheets}
    except CalamineError as error:
        raise TableError(f"{path} cannot be read as a workbook: {error}") from None
    if not grids:
        raise TableError(no_such("sheet", sheet or "", names))
    headers = {name: find_header(rows(name), expected) for name in grids}
    chosen = max(headers, key=lambda name: headers[name].score.names)
    table = assemble(
        headers[chosen], islice(rows(chosen), headers[chosen].row.number, None), "row", conventions
    )
    if others := [name for name in headers if name != chosen and headers[name].row.cells]:
        table.notes.append(f"Read the sheet {chosen!r} and not {listed(others)}. --sheet chooses another.")
    return table


def _read_parquet(path: Path, conventions: Conventions) -> Table:
    import duckdb

    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            database.execute("SET TimeZone = 'UTC'")
            file = database.read_parquet(glob.escape(str(path.resolve())), hive_partitioning=False)
            if not len(file):
                raise TableError("The file has no rows of data.")
            places = Places("row", range(1, len(file) + 1))
            return Table(
                [_parquet_column(file, index, places, conventions) for index in range(len(file.columns))]
            )
    except duckdb.Error as error:
        raise TableError(f"{path} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def _parquet_column(file: "DuckDBPyRelation", index: int, places: Places, conventions: Conventions) -> Column:
    def fetch(expression: str) -> Array:  # by position, so that no name enters the query
        return np.asarray(file.select(f"{expression.format(f'#{index + 1}')} AS cells").fetchnumpy()["cells"])

    name, dtype = file.columns[index].strip(), str(file.types[index])
    if dtype == "FLOAT":
        return Column(name, fetch("coalesce({}, 'nan'::FLOAT)"), None, places, conventions)
    number = _PARQUET_NUMBER.fullmatch(dtype)
    if number and not (number["whole"] and conventions.holds_labels(name)):  # a double has only 16 digits
        return Column(name, fetch("coalesce({}::DOUBLE, 'nan')"), None, places, conventions)
    if re.fullmatch(r"DATE|TIMESTAMP[\w ]*", dtype):
        return Column(name, fetch("coalesce(epoch({}) / 86400, 'nan')"), None, places, conventions, Kind.DATE)
    return Column(name, *gathered(fetch("coalesce({}::VARCHAR, '')").tolist()), places, conventions)
