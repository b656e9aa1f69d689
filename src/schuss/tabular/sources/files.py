"""Files to tables: delimited text, workbooks and Parquet."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from schuss.tabular.sources import parquet
from schuss.tabular.sources.text import read_text
from schuss.tabular.sources.workbooks import read_workbook
from schuss.tabular.table import Conventions, Table, TableError

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_table(
    path: Path,
    expected: Sequence[str],
    conventions: Conventions | None = None,
    sheet: str | None = None,
    *,
    header: bool = True,
    encoding: str | None = None,
) -> Table:
    """The names that the header is `expected` to hold tell it from a title, and tell the separator.

    Without a `header`, the columns are named 1, 2 and so on.
    """
    conventions = replace(conventions or Conventions(), home=path.parent)
    suffix, names = path.suffix.lower(), expected if header else None
    if suffix in _WORKBOOKS and not path.is_dir():
        return read_workbook(path, names, conventions, sheet)
    if sheet is not None:
        raise TableError(f"{path} is not a workbook, so it has no sheet {sheet!r}.")
    if suffix in parquet.SUFFIXES or path.is_dir():
        return parquet.read_parquet(path, conventions)
    return read_text(path, names, conventions, encoding)
