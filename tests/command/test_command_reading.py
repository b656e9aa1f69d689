"""The command's options for reading a table, and for carrying its columns to the output."""

import csv
import gzip
import io
import json
from datetime import date, datetime

import numpy as np
import polars as pl
import pytest

from schuss.command import main

pytestmark = pytest.mark.usefixtures("narrow_networks")

A, B = np.random.default_rng(0).uniform(1, 2, (2, 200)).round(2)
ROWS = [
    f"{a},{b},{('да', 'нет')[n % 2]},{'up' if a > b else 'down'}"
    for n, (a, b) in enumerate(zip(A, B, strict=True))
]
OPTIONS = "--no-header", "--encoding", "cp1251"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its columns are named 1, 2 and 3."""
    folder = tmp_path_factory.mktemp("model")
    (folder / "data.csv.gz").write_bytes(gzip.compress("\n".join(ROWS).encode("cp1251")))
    with pytest.raises(SystemExit, match="0"):
        main(
            ["train", str(folder / "data.csv.gz"), "--target", "4", "--out", str(folder / "model"), *OPTIONS]
        )
    return folder / "model"


@pytest.fixture
def run(capsys):
    def run(*arguments, code=0):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert ended.value.code == code, err
        return out, err

    return run


def test_no_header_and_an_encoding(model, run):
    data = model.with_name("data.csv.gz")
    result = json.loads(run("evaluate", model, data, "--json", *OPTIONS)[0])
    assert (result["rows"]["read"], result["notes"]) == (200, [])
    assert result["score"]["accuracy"] > 0.9
    assert "'да'" in run("info", model)[0]
    assert "--no-header" in run("predict", model, data, code=1)[1]


def test_kept_columns_are_spelled_as_they_were(model, run, tmp_path):
    ids = [*(f"{n}.50" for n in range(5000)), "1e3", "007", "NA", "", "-5"]
    (tmp_path / "a.csv").write_text("1,2,3,Id\n" + "".join(f"1.10,1.9,да,{each}\n" for each in ids), "utf-8")
    out, err = run("predict", model, tmp_path / "a.csv", "--keep", "id", "--keep", "1", "--keep", "id")
    head, *rows = csv.reader(io.StringIO(out))
    assert head[:3] == ["Id", "1", "prediction"]
    assert ([row[:3] for row in rows], err) == ([[each, "1.10", "down"] for each in ids], "")


def test_a_kept_formula_stays_text(model, run, tmp_path):
    (tmp_path / "a.csv").write_text("1,2,3,id,prediction\n1,2,да,=1+1,up\n", "utf-8")
    arguments = "predict", model, tmp_path / "a.csv", "--keep"
    out, err = run(*arguments, "id")
    assert out.splitlines()[1].startswith("'=1+1,down")
    assert "'id' has cells" in err
    assert json.loads(run(*arguments, "id", "--json")[0])["id"] == ["=1+1"]
    assert "'prediction' of its own" in run(*arguments, "prediction", code=2)[1]
    assert "no column 'key'" in run(*arguments, "key", code=1)[1]


def test_kept_columns_of_a_parquet_folder(model, run, tmp_path):
    kept = {
        "id": [2**62 + 1, None],
        "rows": [1.234, 7.0],
        "day": [date(2024, 1, 31), None],
        "at": [datetime(2024, 1, 31, 7, 45, 1), datetime(2024, 1, 31)],
    }
    pl.DataFrame({"1": [1, 2], "2": [2, 1], "3": ["да"] * 2, **kept}).write_parquet(tmp_path / "a.parquet")
    out, _ = run("predict", model, tmp_path, *(f"--keep={name}" for name in kept))
    assert [row[:5] for row in csv.reader(io.StringIO(out))][1:] == [
        [str(2**62 + 1), "1.234", "2024-01-31", "2024-01-31T07:45:01", "down"],
        ["", "7", "", "2024-01-31", "up"],
    ]
    assert "is an input" in run("predict", model, tmp_path, "--out", tmp_path / "a.parquet", code=2)[1]
    assert "'rows' of its own" in run("predict", model, tmp_path, "--keep", "rows", "--json", code=2)[1]


def test_every_faulty_column_is_named_on_a_line_of_its_own(model, run, tmp_path):
    (tmp_path / "a.csv").write_text("1,2,3\n1,2,да\ntall,2,да\n1,wide,да\n1,2,да\n", "utf-8")
    first, second = run("predict", model, tmp_path / "a.csv", code=1)[1].splitlines()
    assert "'tall' on line 3" in first
    assert "'wide' on line 4" in second
