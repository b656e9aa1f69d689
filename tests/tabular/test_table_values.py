"""What the cells of a column mean, and that a model reads them later as it did in training."""

import datetime
import math

import numpy as np
import pytest

from schuss.tabular import Conventions, Kind, TableError, read_table
from schuss.tabular.columns import Labels, interpret
from schuss.tabular.features import LabelFeature, QuantityFeature


@pytest.fixture
def column(tmp_path):
    def column(*cells):
        rows = ["x\tn\tm", *(f"{cell}\t1\t2" for cell in cells)]
        (tmp_path / "a.tsv").write_text("\n".join(rows), "utf-8")
        return read_table(tmp_path / "a.tsv", ["x"], Conventions())["x"]

    return column


def listed(numbers):
    return [None if math.isnan(number) else number for number in numbers]


def fitted(column):
    kind, read = interpret(column)
    rows = np.arange(len(column))
    if isinstance(read, Labels):
        return LabelFeature.fit("x", kind, read, rows)
    return QuantityFeature.fit(read, rows)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["74.5 bhp", "103 BHP", "null bhp", "bhp", "0"], [74.5, 103, None, None, 0]),
        (["1,248.5 CC", "998 cc"], [1248.5, 998]),
        (["-3°C", "12.5°C", "4 °C"], [-3, 12.5, 4]),
        (["80 m²", "1 m2"], [80, 1]),
        (["1200 sq ft", "900 sq ft"], [1200, 900]),
        (["50 km/h", "7km/h"], [50, 7]),
        (["1 year", "2 years"], [1, 2]),
        (["90 min", "45 min"], [90, 45]),
        (["07:45", "7:45:30", "23:59"], [27900, 27930, 86340]),
        (["12:05 AM", "12:05 pm", "7:45 p.m."], [300, 43500, 71100]),
        (["59:30", "1:02:10", "24:00"], [3570, 3730, 1440]),
        (["1:23.5", "0:59.25"], [83.5, 59.25]),
        (["2h 50m", "19h", "5m", "1 hour 2 minutes", "1d2h"], [10200, 68400, 300, 3720, 93600]),
        (["PT2H50M", "P1DT1S", "PT0.5S"], [10200, 86401, 0.5]),
        (
            ["0 days 02:50:00", "-1 days +23:00:00", "2 days, 0:00:01", "-01:30:00"],
            [10200, -3600, 172801, -5400],
        ),
        (["1", "***", "---", "*", ":", "..", "2"], [1, None, None, None, None, None, 2]),
    ],
)
def test_quantities(column, cells, expected):
    kind, read = interpret(column(*cells))
    assert (kind, listed(read.values())) == (Kind.NUMBER, expected)


@pytest.mark.parametrize(
    "cells",
    [
        ["4WD", "2WD"] * 3,
        ["21st", "31st", "41st"],
        ["1 Jan", "2 Jan", "3 Jan"],
        ["12A", "14B", "3C"],
        ["5 kg", "500 g", "7 kg", "20 g"],
        ["1.2k", "3.4k", "500", "20"],
        ["P1M", "P2M"],
        ["True", "False"],
        ["*", "**", "***"],
    ],
)
def test_labels_that_hold_digits_or_marks(column, cells):
    _, read = interpret(column(*cells))
    assert isinstance(read, Labels)
    assert not read.gaps.any()


def test_stars_among_words_are_a_gap(column):
    _, read = interpret(column("red", "***", "blue"))
    assert (read.names, read.gaps.tolist()) == (["red", "blue"], [False, True, False])


def test_one_cell_in_another_unit_is_a_slip(column):
    with pytest.raises(TableError, match="'500 g' on line 62, but otherwise holds numbers in kg"):
        interpret(column(*(f"{n} kg" for n in range(60)), "500 g"))


@pytest.mark.parametrize(
    ("training", "later", "expected"),
    [
        (["2h 50m", "19h"], ["45m"], [2700]),
        (["90 min", "45 min"], ["2h", "30 min"], [120, 30]),
        (["59:30", "1:02:10"], ["20:00"], [1200]),
        (["74 bhp", "90 bhp"], ["80"], [80]),
        (["74 bhp", "90 bhp"], ["55 kW"], None),
        (["74", "90"], ["55 kW"], None),
        (["7.5", "8"], ["07:30"], None),
        (["07:45", "09:00"], ["745"], None),
        (["0", "1"], ["True", "FALSE", ""], [1, 0, None]),
        (["0", "1"], ["no"], [0]),
    ],
)
def test_a_model_keeps_the_unit_of_its_training(column, training, later, expected):
    feature = fitted(column(*training))
    if expected is None:
        with pytest.raises(TableError, match="where the model needs a number"):
            feature.read(column(*later), [])
    else:
        assert listed(feature.read(column(*later), [])) == expected


@pytest.mark.parametrize("later", [("1", "0"), ("1.0", "0.0"), ("TRUE", "false"), ("Yes", "No")])
@pytest.mark.parametrize("training", [("True", "False"), ("yes", "no")])
def test_flags_match_however_they_are_spelled(column, training, later):
    feature, notes = fitted(column(*training * 3)), []
    assert feature.read(column(*later), notes).tolist() == [
        feature.names.index(each) + 1 for each in training
    ]
    assert not notes


@pytest.mark.parametrize(
    ("cell", "moment"),
    [
        ("20140624T060000", "2014-06-24 06:00"),
        ("20140624T060000Z", "2014-06-24 06:00"),
        ("20140624 06:00", "2014-06-24 06:00"),
        ("1981 Q1", "1981-01-01"),
        ("1981Q4", "1981-10-01"),
        ("Q2-1981", "1981-04-01"),
        ("1960 Apr", "1960-04-01"),
        ("1960-April", "1960-04-01"),
        ("1960M04", "1960-04-01"),
        ("1960-Apr-05", "1960-04-05"),
        ("2020 W01", "2019-12-30"),
        ("9999-12-31", "9999-12-31"),
    ],
)
def test_dates(column, cell, moment):
    kind, read = interpret(column(cell))
    since = datetime.datetime.fromisoformat(moment) - datetime.datetime(1970, 1, 1)
    assert (kind, read.values()[0]) == (Kind.DATE, since / datetime.timedelta(1))


@pytest.mark.parametrize(
    ("kind", "cells"),
    [
        (Kind.DATE, ["1981 Q5", "1981 W60"]),
        (Kind.DATE, ["spring 81", "fall 81", "2020-01-01"]),
        (Kind.DATE, ["1981.5", "1982"]),
        (Kind.NUMBER, ["tall", "short"]),
    ],
)
def test_a_kind_that_the_cells_do_not_have_shows_one(column, kind, cells):
    with pytest.raises(TableError, match=f"'{cells[0]}' on line 2.* cannot be read as a {kind}"):
        interpret(column(*cells), kind)
