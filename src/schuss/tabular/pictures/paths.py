"""From a column's cells to files."""

import os
from collections.abc import Sequence
from pathlib import Path

from schuss.tabular.spellings import GAPS, folded
from schuss.tabular.table import Column

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff"),
    *(".pbm", ".pgm", ".pnm", ".ppm"),
}
_SAMPLED_CELLS = 100


def is_picture_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def names_pictures(column: Column) -> bool:
    """Whether most cells end as the names of pictures do."""
    cells = _sampled_cells(column)
    return 2 * sum(map(is_picture_name, cells)) > len(cells)


def homes(column: Column) -> list[Path]:
    """The folders from which a relative path may start."""
    return list(dict.fromkeys(each.absolute() for each in (column.conventions.home or Path(), Path())))


def home_of(column: Column) -> Path | None:
    """The one in which most of the files are, if any is. It serves the whole column, so none are mixed up."""
    cells = _sampled_cells(column)
    found = {home: sum(is_file(_located(cell, home)) for cell in cells) for home in homes(column)}
    return max(found, key=found.__getitem__) if any(found.values()) else None


def files_of(column: Column, cells: Sequence[str]) -> list[Path | None]:
    """For some of the column's cells. None is a gap."""
    home = home_of(column) or homes(column)[0]
    return [None if folded(cell) in GAPS else _located(cell, home) for cell in cells]


def is_file(path: Path) -> bool:
    """As `Path.is_file`, which however raises for a name that is too long."""
    return os.path.isfile(path)  # noqa: PTH113


def _sampled_cells(column: Column) -> list[str]:
    if column.codes is None:
        return []
    cells = column.values[:: len(column.values) // _SAMPLED_CELLS + 1]
    return [cell for cell in cells if folded(cell) not in GAPS]


def _located(cell: str, home: Path) -> Path:
    """A table from Windows has backslashes, which elsewhere may be part of a name."""
    if is_file(path := home / cell):
        return path
    return home / os.path.expanduser(cell.replace("\\", "/"))  # noqa: PTH111
