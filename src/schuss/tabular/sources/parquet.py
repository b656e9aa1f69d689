"""Tables in a Parquet file, or in a folder of them."""

import base64
import glob
import json
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from schuss.ir.primitives import Array
from schuss.tabular.sources.cells import gathered
from schuss.tabular.table import Column, Conventions, Kind, Places, Table, TableError, counted, listed

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection, DuckDBPyRelation
    from nanoarrow import Schema

SUFFIXES = (".parquet", ".pq")
_NUMBER = re.compile(r"(?P<whole>U?(TINY|SMALL|BIG)?INT(EGER)?|DECIMAL\(\d+,0\))|DOUBLE|DECIMAL\([\d,]+\)")
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    # Each column is read once, so nothing is worth holding on to.
    "enable_external_file_cache": False,
    "allocator_bulk_deallocation_flush_threshold": "1MB",
}
_PERIOD_UNITS: dict[str, Any] = {"Y-DEC": "Y", "A-DEC": "Y", "Q-DEC": "Q", "M": "M", "D": "D"}
_TICKS = {"SECOND": 1, "MILLI": 10**3, "MICRO": 10**6, "NANO": 10**9}


def read_parquet(path: Path, conventions: Conventions) -> Table:
    import duckdb

    parts = parts_of(path) if path.is_dir() else [path]
    if not parts:
        raise TableError(f"The folder {path} holds no Parquet file. Name a file in it.")
    patterns = [glob.escape(str(part.resolve())) for part in parts]
    # Spark and Arrow keep a column in the names of sub-folders, such as `year=2024`.
    is_partitioned = path.is_dir() and "=" in str(parts[0].parent.relative_to(path))
    try:
        with duckdb.connect(config=_SETTINGS) as database:
            database.execute("SET TimeZone = 'UTC'")
            _require_same_columns(database, parts, patterns)
            file = database.read_parquet(patterns, hive_partitioning=is_partitioned, union_by_name=True)
            if not len(file):
                raise TableError("The file has no rows of data.")
            places, types = Places("row", range(1, len(file) + 1)), _arrow_types(database, patterns)
            columns = [
                _column(file, at, places, conventions, types.get(name))
                for at, name in enumerate(file.columns)
            ]
    except duckdb.Error as error:
        raise TableError(f"{path} cannot be read as Parquet: {str(error).splitlines()[0]}") from None
    return Table(
        columns, [f"Read {counted(len(parts), 'Parquet file')}, in the order of their names."] * path.is_dir()
    )


def parts_of(folder: Path) -> list[Path]:
    """In the order that people count in. Names that start with `_` or `.` are a writer's own records."""

    def is_part(path: Path) -> bool:
        is_hidden = any(name.startswith(("_", ".")) for name in path.relative_to(folder).parts)
        return path.suffix.lower() in SUFFIXES and path.is_file() and not is_hidden

    parts = filter(is_part, folder.rglob("*"))
    return sorted(parts, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.as_posix()))


def _require_same_columns(database: "DuckDBPyConnection", parts: list[Path], patterns: list[str]) -> None:
    names = [set(database.read_parquet(pattern, hive_partitioning=False).columns) for pattern in patterns]
    for part, own in zip(parts, names, strict=True):
        if differing := sorted(own ^ names[0]):
            raise TableError(f"{parts[0]} and {part} are not one table: only one has {listed(differing)}.")


def _arrow_types(database: "DuckDBPyConnection", patterns: list[str]) -> "dict[str, Schema]":
    """Parquet has no durations and no categoricals, so Arrow's writers note each column's type beside it."""
    from nanoarrow import ArrayStream, Type

    query = "SELECT DISTINCT value FROM parquet_kv_metadata(?) WHERE key = 'ARROW:schema'"
    types: dict[str, Schema] = {}
    for (encoded,) in database.execute(query, [patterns]).fetchall():
        try:
            fields = ArrayStream.from_readable(base64.b64decode(encoded)).schema.fields
        except (RuntimeError, ValueError) as error:
            raise TableError(
                "The file's note of its types cannot be read, so a duration would pass for a number. "
                f"If it has 128-bit integers from Polars, cast those to Int64 and save it again. ({error})"
            ) from None
        for field in fields:
            first = types.setdefault(field.name, field)
            if field.type == first.type == Type.DURATION and field.unit != first.unit:
                raise TableError(
                    f"The files count the durations of column {field.name!r} in different units."
                )
    return types


def _column(
    file: "DuckDBPyRelation", index: int, places: Places, conventions: Conventions, arrow: "Schema | None"
) -> Column:
    def fetch(expression: str) -> Array:  # by position, so that no name enters the query
        return np.asarray(file.select(f"{expression.format(f'#{index + 1}')} AS cells").fetchnumpy()["cells"])

    name, dtype = file.columns[index].strip(), str(file.types[index])
    column = partial(Column, name, places=places, conventions=conventions)
    declared = Kind.CATEGORY if arrow and arrow.type.name == "DICTIONARY" else None
    number, as_text = _NUMBER.fullmatch(dtype), declared or conventions.holds_labels(name)
    if arrow and number and not as_text:
        if arrow.type.name == "DURATION":
            stored = fetch("coalesce({}::DOUBLE, 'nan')")
            seconds = stored / _TICKS[arrow.unit.name]
            return column(seconds, None, declared=Kind.NUMBER, is_duration=True, stored=stored)
        if frequency := _period(arrow):
            stored = fetch("coalesce({}::DOUBLE, 'nan')")
            return column(*gathered(_periods(stored, frequency)), stored=stored)
    if dtype == "FLOAT":
        return column(fetch("coalesce({}, 'nan'::FLOAT)"), None, declared=declared)
    if re.fullmatch(r"DATE|TIMESTAMP[\w ]*", dtype):
        return column(fetch("coalesce(epoch({}) / 86400, 'nan')"), None, declared=Kind.DATE)
    if number and not (number["whole"] and as_text):
        values = fetch("coalesce({}::DOUBLE, 'nan')")
        if not (
            number["whole"] and ((values >= 2**53) | (values <= -(2**53))).any()
        ):  # a double has only 16 digits
            return column(values, None, declared=declared)
    return column(*gathered(fetch("coalesce({}::VARCHAR, '')").tolist()), declared=declared)


def _period(arrow: "Schema") -> str | None:
    """The frequency, if the column holds pandas' periods of the calendar."""
    notes = dict(arrow.metadata.items())
    if notes.get(b"ARROW:extension:name") != b"pandas.period":
        return None
    frequency = json.loads(notes[b"ARROW:extension:metadata"])["freq"]
    return frequency if frequency in _PERIOD_UNITS else None


def _periods(counts: Array, frequency: str) -> list[str]:
    """As pandas writes them. They are counted from 1970."""

    def written(count: int) -> str:
        if frequency == "Q-DEC":
            return f"{1970 + count // 4}Q{count % 4 + 1}"
        return str(np.datetime64(count, _PERIOD_UNITS[frequency]))

    return ["" if np.isnan(count) else written(int(count)) for count in counts]
