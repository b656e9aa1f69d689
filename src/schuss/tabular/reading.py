"""Files to tables: delimited text, workbooks and Parquet."""

import csv
import glob
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from schuss.tabular.layout import Row, assemble, find_header
from schuss.tabular.spellings import folded, spell_number
from schuss.tabular.table import TEXT, Column, Conventions, Places, Table, TableError, listed, no_such

_SEPARATORS = ",;\t|"
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_table(
    path: Path, expected: Sequence[str], conventions: Conventions | None = None, sheet: str | None = None
) -> Table:
    """The names that the header is `expected` to hold tell it from a title, and tell the separator."""
    conventions, suffix = conventions or Conventions(), path.suffix.lower()
    if suffix in _WORKBOOKS:
        return _read_workbook(path, expected, conventions, sheet)
    if sheet is not None:
        raise TableError(f"{path} is not a workbook, so it has no sheet {sheet!r}.")
    if suffix in (".parquet", ".pq"):
        return _read_parquet(path, conventions)
    return _read_text(path, expected, conventions)


def _read_text(path: Path, expected: Sequence[str], conventions: Conventions) -> Table:
    from bs4 import UnicodeDammit

    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    data = text.replace("\0", "").encode()  # fixed-width exports pad with NUL
    del text
    headers = {separator: find_header(_split(data, separator), expected) for separator in _SEPARATORS}
    separator = max(headers, key=lambda separator: headers[separator].score)
    header = headers[separator]
    below = islice(_split(data, separator, header.row.number, strict=True), 1, None)
    # Semicolons are the sign of a country that writes 1.234 for a thousand and more.
    return assemble(header, below, "line", conventions, None if separator == ";" else "point")


def _split(data: bytes, separator: str, first_line: int = 1, strict: bool = False) -> Iterator[Row]:
    """Unless it is `strict`, a stray quote swallows lines, and the rows end early where they must."""
    space_after_quote = re.compile(rf'" +(?=[{separator}\n]|$)')
    lines = islice(io.TextIOWrapper(io.BytesIO(data), "utf-8"), max(first_line - 1, 0), None)
    tidy = (space_after_quote.sub('"', line) for line in lines)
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


def _read_workbook(path: Path, expected: Sequence[str], conventions: Conventions, sheet: str | None) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    def rows(name: str) -> Iterator[Row]:
        for number, cells in enumerate(grids[name], 1):
            yield Row(number, [spell_number(c) if isinstance(c, float) else str(c) for c in cells])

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
            names, types, columns = file.columns, file.types, []
            for position in range(1, len(names) + 1):  # by position, so that no name enters the query
                query = file.select(f"coalesce(#{position}::VARCHAR, '') AS cells")
                columns.append(np.strings.strip(np.asarray(query.fetchnumpy()["cells"], TEXT)))
    except duckdb.Error as error:
        raise TableError(f"{path} cannot be read as Parquet: {str(error).splitlines()[0]}") from None
    if not len(columns[0]):
        raise TableError("The file has no rows of data.")
    places = Places("row", np.arange(1, len(columns[0]) + 1))
    typed = Conventions("point", conventions.dates)
    return Table(
        [
            Column(name.strip(), cells, places, conventions if dtype == "VARCHAR" else typed)
            for name, dtype, cells in zip(names, types, columns, strict=True)
        ]
    )
