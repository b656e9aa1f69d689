"""A column has the same values whether it comes from a dataframe, Parquet, CSV or a workbook."""

import base64
import datetime as dt
import io
import json
from dataclasses import replace
from decimal import Decimal

import duckdb
import nanoarrow as na
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from nanoarrow.ipc import StreamWriter

from schuss.tabular import Kind, TableError, read_table
from schuss.tabular.columns import Labels, interpret
from schuss.tabular.features import QuantityFeature
from schuss.tabular.sources.frames import as_table

DURATIONS = [dt.timedelta(hours=2, minutes=50), None, dt.timedelta(days=3, seconds=1.5)]
MOMENTS = [dt.datetime(1970, 1, 2, 6), None, dt.datetime(1969, 12, 31)]
SECONDS, DAYS = (Kind.NUMBER, [10200, None, 259201.5]), (Kind.DATE, [1.25, None, -1])
TYPES = {
    **{f"duration {unit}": (DURATIONS, pl.Duration(unit), SECONDS) for unit in ("ms", "us", "ns")},
    **{f"datetime {unit}": (MOMENTS, pl.Datetime(unit), DAYS) for unit in ("ms", "us", "ns")},
    "date": ([dt.date(9999, 12, 31), None, dt.date(1970, 1, 2)], pl.Date, (Kind.DATE, [2932896, None, 1])),
    "time": ([dt.time(7, 45), None, dt.time(0, 0, 1)], pl.Time, (Kind.NUMBER, [27900, None, 1])),
    "boolean": ([True, None, False], pl.Boolean, (Kind.CATEGORY, ["true", "", "false"])),
    "integer": ([7, None, -1], pl.Int8, (Kind.NUMBER, [7, None, -1])),
    "float": ([1.125, None, 2.5], pl.Float32, (Kind.NUMBER, [1.125, None, 2.5])),
    "decimal": ([Decimal("1.125"), None, Decimal(2)], pl.Decimal(9, 3), (Kind.NUMBER, [1.125, None, 2])),
    "categorical": (["red", None, "blue"], pl.Categorical, (Kind.CATEGORY, ["red", "", "blue"])),
    "enum": (["red", None, "blue"], pl.Enum(["red", "blue"]), (Kind.CATEGORY, ["red", "", "blue"])),
}


def reading(column):
    kind, read = interpret(column)
    if isinstance(read, Labels):
        return kind, [read.keys[code] for code in read.codes]
    return kind, [None if np.isnan(value) else round(value, 3) for value in read.values()]


@pytest.mark.parametrize("name", TYPES)
def test_every_way_in(tmp_path, name):
    cells, dtype, expected = TYPES[name]
    frame = pl.DataFrame({"x": pl.Series(cells, dtype=dtype), "n": [1, 2, 3]})
    other = pd.DataFrame({"x": cells, "n": [1, 2, 3]})
    frame.write_parquet(tmp_path / "a.parquet")
    other.to_csv(tmp_path / "a.csv", index=False)
    form = {"duration": "[h]:mm:ss", "time": "hh:mm:ss"}.get(name.split()[0], "yyyy-mm-dd hh:mm")
    with xlsxwriter.Workbook(tmp_path / "a.xlsx", {"default_date_format": form}) as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["x", *cells])
        sheet.write_column(0, 1, ["n", 1, 2, 3])
    tables = {path.suffix: read_table(path, ["x"]) for path in tmp_path.iterdir()}
    tables |= {"polars": as_table(frame), "pandas": as_table(other)}
    assert {way: reading(table["x"]) for way, table in tables.items()} == dict.fromkeys(tables, expected)


def test_a_categorical_of_digits_stays_one_in_parquet(tmp_path):
    frame = pl.DataFrame({"x": pl.Series(["10", "20"], dtype=pl.Categorical)})
    frame.write_parquet(tmp_path / "a.parquet")
    for table in (as_table(frame), read_table(tmp_path / "a.parquet", ["x"])):
        assert reading(table["x"]) == (Kind.CATEGORY, ["10", "20"])


@pytest.mark.parametrize("ticks", [1, 1000])
def test_a_model_of_version_1_gets_durations_as_it_learned_them(tmp_path, ticks):
    pl.DataFrame({"x": pl.Series(DURATIONS[::2], dtype=pl.Duration("ms"))}).write_parquet(tmp_path / "a.pq")
    learned = np.array([[10200], [259201.5]]) * ticks
    feature = QuantityFeature.fit(interpret(as_table(learned)["x0"])[1], np.arange(2))
    column = read_table(tmp_path / "a.pq", ["x"])["x"]
    assert replace(feature, unit=None).read(column, []).tolist() == learned[:, 0].tolist()


def test_a_parquet_file_whose_types_cannot_be_read_is_refused(tmp_path):
    pl.DataFrame({"x": DURATIONS, "wide": pl.Series([1] * len(DURATIONS), dtype=pl.Int128)}).write_parquet(
        tmp_path / "a.pq"
    )
    with pytest.raises(TableError, match="128-bit integers"):
        read_table(tmp_path / "a.pq", ["x"])


@pytest.mark.parametrize(
    ("frequency", "expected"), [("Y", "1971"), ("Q", "1971Q2"), ("M", "1971-05"), ("D", "1971-05-02")]
)
def test_periods_in_parquet(tmp_path, frequency, expected):
    periods = pd.period_range("1971-05-02", periods=2, freq=frequency)
    notes = {
        "ARROW:extension:name": "pandas.period",
        "ARROW:extension:metadata": json.dumps({"freq": periods.freqstr}),
    }
    with StreamWriter.from_writable(schema := io.BytesIO()) as writer:  # as pandas has pyarrow do
        writer.write_stream(na.c_array([], na.struct({"x": na.Schema(na.int64(), metadata=notes)})))
        encoded = base64.b64encode(schema.getvalue()).decode()
    pl.DataFrame({"x": periods.asi8}).write_parquet(tmp_path / "a.pq", metadata={"ARROW:schema": encoded})
    column = read_table(tmp_path / "a.pq", ["x"])["x"]
    assert column.written()[0] == expected
    assert reading(column) == reading(as_table(pd.DataFrame({"x": periods}))["x"])
    learned = QuantityFeature.fit(interpret(as_table(periods.asi8[:, None])["x0"])[1], np.arange(2))
    assert replace(learned, unit=None).read(column, []).tolist() == periods.asi8.tolist()


def test_a_folder_of_parquet_files(tmp_path):
    for part, value in ((2, 1), (10, 2.5)):
        pl.DataFrame({"x": [value]}).write_parquet(tmp_path / f"part-{part}.parquet")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "._part-2.parquet").touch()
    assert reading(read_table(tmp_path, ["x"])["x"]) == (Kind.NUMBER, [1, 2.5])
    pl.DataFrame({"x": [1], "y": [2]}).write_parquet(tmp_path / "scores.parquet")
    with pytest.raises(TableError, match="not one table: only one has 'y'"):
        read_table(tmp_path, ["x"])


def test_partitions_give_their_column(tmp_path):
    with pytest.raises(TableError, match="holds no Parquet file"):
        read_table(tmp_path, ["x"])
    with duckdb.connect() as database:
        rows = database.sql("SELECT * FROM (VALUES (1, 'New York'), (2, 'Oslo'), (3, NULL)) AS t(x, city)")
        rows.write_parquet(str(tmp_path / "data"), partition_by=["city"])
    table = read_table(tmp_path / "data", ["x"])
    assert dict(zip(table["x"].written(), table["city"].written(), strict=True)) == {
        "1": "New York",
        "2": "Oslo",
        "3": "",
    }
