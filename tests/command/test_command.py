"""The command, from a table to a model to predictions."""

import csv
import io
import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np
import onnxruntime
import pandas as pd
import pytest

import schuss
from schuss.files import load_metadata
from schuss.tabular import TabularClassifier, recipe

pytestmark = pytest.mark.usefixtures("narrow_networks")

PENGUINS = Path(__file__).parents[2] / "examples" / "penguins.csv"


def write(columns, name="data.csv", **options):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows([columns, *zip(*columns.values(), strict=True)])
    return name


def sample(**changes):
    """Tests share these shapes, and so their compiled code."""
    random = np.random.default_rng(0)
    a, b = random.uniform(1, 2, (2, 200)).round(2)
    columns = {"a": a, "b": b, "colour": ["red", "blue"] * 100, "y": np.where(a > b, "up", "down")}
    return columns | changes


def test_the_demo_in_a_process_of_its_own(run):
    command = [sys.executable, "-m", "schuss", "train", PENGUINS, "--target", "species", "--out", "model"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert "bill_length_mm number 2 32.1 to 59.6" in lines
    assert "Task: classification of 'species' (it holds labels)." in lines
    model, baseline = (float(line.split()[-2]) for line in lines if line.startswith(("model ", "baseline")))
    assert model > 0.95
    assert baseline == pytest.approx(152 / 344, abs=0.01)

    assert run("predict", "model", PENGUINS, "--out", "out.csv").code == 0
    rows, truth = (
        list(csv.DictReader(path.read_text().splitlines())) for path in (Path("out.csv"), PENGUINS)
    )
    assert (
        np.mean([row["prediction"] == true["species"] for row, true in zip(rows, truth, strict=True)]) > 0.97
    )
    assert sum(map(float, list(rows[0].values())[1:])) == pytest.approx(1, abs=1e-6)


def test_regression_is_in_the_targets_units(run, train):
    data = sample()
    data["y"] = 1e9 + 1000 * (data["a"] - 2 * data["b"])
    report = train(write(data))
    assert report["task"] == "regression"
    assert report["baseline"]["rmse"] == pytest.approx(data["y"].std(), rel=0.25)
    assert report["score"]["rmse"] < 0.1 * report["baseline"]["rmse"]
    assert np.abs(np.array(run("predict", "model", "data.csv").predictions, float) - data["y"]).mean() < 50


def test_the_score_is_honest_about_noise(train):
    random = np.random.default_rng(1)
    sorted_labels = ["up"] * 100 + ["down"] * 100
    report = train(write({"PassengerId": range(1, 201), **sample(y=sorted_labels, a=random.random(200))}))
    assert report["columns"][0]["kind"] == "ignore"
    assert report["score"]["accuracy"] < 0.7
    assert report["rows"] == {"read": 200, "training": 160, "held_out": 40}


def test_the_seed_alone_decides_the_model(train):
    data = sample()
    messy = {name: np.char.replace(np.array(data[name], str), ".", ",") for name in data}
    train(write(data), out="clean")
    train(write(messy, delimiter=";"), out="messy")
    train(write(data), "--seed", 1, out="other")
    assert Path("clean").read_bytes() == Path("messy").read_bytes() != Path("other").read_bytes()


def test_prediction_matches_columns_by_name(run, train):
    data = sample(constant=[5] * 200)
    train(write(data))
    expected = run("predict", "model", "data.csv")
    assert np.mean(np.array(expected.predictions) == data["y"]) > 0.9
    other = {
        "COLOUR": data["colour"],
        "b": data["b"],
        "extra": ["x"] * 200,
        "a": data["a"],
        "constant": range(200),
    }
    assert run("predict", "model", write(other)).out == expected.out
    del other["b"]
    assert "There is no column 'b'" in run("predict", "model", write(other)).err


def test_prediction_fills_gaps_and_counts_unknown_values(run, train):
    train(write(sample()))
    result = run(
        "predict", "model", write({"a": [2, 1, ""], "b": [1, 2, 1], "colour": ["green", "pink", "RED"]})
    )
    assert result.predictions == ["up", "down", "up"]
    assert "'colour' has 2 rows with an unknown value" in result.err
    assert "Filled 1 gap in column 'a'" in result.err
    result = run("predict", "model", write({"a": ["tall"], "b": [1], "colour": ["red"]}))
    assert (result.code, result.out) == (1, "")
    assert "'tall' on line 2, where the model needs a number" in result.err


def test_the_task_is_guessed_and_can_be_overridden(train):
    ratings = write(sample(y=[1, 2, 3, "4.0"] * 49 + [4, 4, 5, "NA"]))
    report = train(ratings)
    assert (report["task"], report["classes"]) == ("classification", ["1", "2", "3", "4.0", "5"])
    assert "'NA' on line 201. Rows without a target are left out." in report["notes"][-1]
    assert train(ratings, "--task", "regression")["task"] == "regression"


def test_a_dozen_rows_of_different_numbers_are_a_regression(train):
    report = train(write({"x": range(12), "y": range(0, 24, 2)}))
    assert (report["task"], report["rows"]["held_out"]) == ("regression", 2)


def test_kinds_can_be_overridden(run, train):
    data = sample(leak=sample()["y"])
    data["a"] = ["about 2", *data["a"][1:]]
    assert "--column 'a=number'" in run("train", write(data), "--target", "y").err
    columns = train("data.csv", "--column", "a=number", "--column", "Leak=ignore")["columns"]
    assert [(column["kind"], column["gaps"]) for column in columns[::3]] == [("number", 1), ("ignore", 0)]
    assert len(run("predict", "model", "data.csv").predictions) == 200


def test_dates_are_learned_and_their_order_is_remembered(run, train):
    days = (np.datetime64("2024-01-01") + np.arange(200)).tolist()
    train(write({"day": [f"{day:%d/%m/%Y}" for day in days], "y": ["early"] * 100 + ["late"] * 100}))
    assert run("predict", "model", write({"day": ["07/01/2024", "01/07/2024"]})).predictions == [
        "early",
        "late",
    ]


def test_a_time_before_1970_is_shown_with_its_own_day(train):
    times = np.datetime64("1969-07-20T20:17") + np.arange(200) * np.timedelta64(1, "D")
    report = train(write({"day": times, "y": ["early"] * 100 + ["late"] * 100}))
    assert report["columns"][0]["details"] == "1969-07-20 to 1970-02-04"


@pytest.mark.parametrize(
    ("name", "kind", "spelling"),
    [
        ("data.csv", "code", lambda n: f"{n / 100:.2f}"),
        ("data.csv", "category", lambda n: f"{11_000 - n:05}"),
        ("data.csv", "category", lambda n: str(10**18 + n)),
        ("data.parquet", "category", lambda n: str(10**18 + n)),
    ],
    ids=["final zeros", "late leading zeros", "19 digits", "19 digits in Parquet"],
)
def test_labels_in_a_long_file_keep_their_spelling(run, train, name, kind, spelling):
    """Such a column is otherwise held as numbers. Two labels recur after many that do not."""
    up, down = spelling(2000), spelling(2010)
    items = [*map(spelling, range(1, 1001)), *[spelling(0)] * 3200, *[up, down] * 200]
    write({"item": items, "y": ["up", "down"] * 2300})
    with duckdb.connect() as database:
        database.read_csv("data.csv").write_parquet("data.parquet")
    train(name, "--column", f"Item={kind}", "--time-limit", 1)
    (column,) = json.loads(run("info", "model", "--json").out)["columns"]
    assert set(column["categories"]) == {spelling(0), up, down}
    for command in ("predict", "evaluate"):
        (note,) = json.loads(run(command, "model", name, "--json").out)["notes"]
        assert "has 1,000 rows with an unknown value" in note


def test_single_precision_labels_are_spelled_as_in_text(run, train):
    write(sample(y=[0.1, 1e6] * 100))
    with duckdb.connect() as database:
        database.read_csv("data.csv", dtype={"y": "FLOAT"}).write_parquet("data.parquet")
    assert sorted(train("data.parquet")["classes"]) == ["0.1", "1000000"]


def test_one_column_does_not_stand_in_for_two_that_differ_in_case(run, train):
    data = sample()
    data["A"] = data.pop("b")
    train(write(data))
    del data["A"]
    result = run("predict", "model", write(data))
    assert (result.code, result.out) == (1, "")
    assert "needs both 'a' and 'A', but the table has only 'a'" in result.err


def test_the_model_file_holds_no_rows(train):
    train(
        write(
            sample(name=[f"Secret {n}" for n in range(200)], colour=["Secret"] + ["red", "blue"] * 99 + [""])
        )
    )
    assert b"secret" not in Path("model").read_bytes().lower()
    assert load_metadata("model")["version"] == 3


def test_users_text_stays_text(run):
    data = sample()
    data["y"] = np.where(data["y"] == "up", "=1+1", "\x1b[2J[bold]")
    data["[/x]\x1b]0;title\x07\n"] = data.pop("colour")
    shown = run("train", write(data), "--target", "y", "--out", "model").out
    assert r"[/x]\x1b]0;title\x07" in shown
    assert "\x1b" not in shown
    assert set(run("predict", "model", "data.csv").predictions) == {"'=1+1", r"\x1b[2J[bold]"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts += [data.strip()] if data.strip() else []


def test_the_report_stands_alone_and_shows_users_text_as_text(train):
    data, name, label = sample(), "<script>alert(1)</script>", "<iframe src=x>{{ 7*7 }}$x^$"
    data[name], data["y"] = data.pop("colour"), np.where(data["y"] == "up", label, "down")
    result = train(write(data), "--report", "page.html")
    page = Page("page.html")
    assert not page.tags & {"script", "iframe", "link"}
    assert [link[:19] for link in page.links] == ["data:image/svg+xml;"] * 2
    start, end = page.texts.index("Confusion matrix"), page.texts.index("Column importances")
    assert page.texts[start + 2 : start + 4] == [label, "down"]
    assert sum(int(text) for text in page.texts[start:end] if text.isdigit()) == result["rows"]["held_out"]
    ranking = page.texts[end + 2 : end + 8 : 2]
    assert (set(ranking[:2]), ranking[2]) == ({"a", "b"}, name)


def test_evaluate_scores_what_predict_gives(run, train):
    train(write(sample()))
    truth = np.array(["", "sideways", *np.char.upper(sample()["y"][2:])])
    result = json.loads(run("evaluate", "model", write(sample(y=truth)), "--json").out)
    predicted = json.loads(run("predict", "model", "data.csv", "--json").out)["prediction"]
    assert result["rows"] == {"read": 200, "scored": 199}
    assert result["score"]["accuracy"] == np.mean(np.char.upper(predicted)[1:] == truth[1:])
    assert "'sideways' on line 3, a class that the model does not know" in result["notes"][0]
    assert "baseline (commonest class)" in run("evaluate", "model", "data.csv").out


def test_evaluate_leaves_out_the_targets_that_training_does(run, train):
    rows = train(write(sample(y=[0, 1] * 99 + ["unknown", "missing"])))["rows"]
    result = json.loads(run("evaluate", "model", "data.csv", "--json").out)
    assert result["rows"]["scored"] == rows["training"] + rows["held_out"] == 198


def test_quantiles_from_training_to_report(run, train):
    data = sample(y=sample()["a"] + np.random.default_rng(1).normal(0, 0.1, 200))
    train(write(data), "--quantile", 0.9, "--quantile", 0.1)
    predicted = pd.read_csv(io.StringIO(run("predict", "model", "data.csv").out))
    assert (
        0.7
        < np.mean((predicted["quantile_0.1"] < data["y"]) & (data["y"] < predicted["quantile_0.9"]))
        < 0.95
    )
    assert "pinball loss" in run("evaluate", "model", "data.csv", "--report", "page.html").out
    assert "Residuals" in Page("page.html").texts
    assert json.loads(run("info", "model", "--json").out)["quantiles"] == [0.1, 0.9]


def test_one_model_serves_the_command_python_and_onnx(run, train):
    frame = pd.DataFrame(sample())
    frame["y"] = 2 + 8 * (frame["y"] == "up")
    train(write(frame.to_dict("list")))
    expected = list(map(int, run("predict", "model", "data.csv").predictions))
    assert TabularClassifier.load("model").predict(frame.drop(columns="y")).tolist() == expected
    inputs = json.loads(run("export", "model", "--json").out)["inputs"]
    session = onnxruntime.InferenceSession("model.onnx")
    assert (
        session.run(["prediction"], {name: frame[name].to_numpy() for name in inputs})[0].tolist() == expected
    )
    lines = [" ".join(line.split()) for line in run("info", "model").out.splitlines()]
    assert {"Classes: '2', '10'.", "colour category 'blue', 'red'"} <= set(lines)


def test_an_output_never_overwrites_an_input(run, train):
    train(write(sample()))
    Path("link.csv").hardlink_to("data.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for arguments in [
        ("train", "data.csv", "--target", "y", "--out", "link.csv"),
        ("predict", "model", "data.csv", "--out", "./data.csv"),
        ("predict", "model", "data.csv", "--out", "model"),
        ("train", "data.csv", "--target", "y", "--report", "data.csv"),
        ("evaluate", "model", "data.csv", "--report", "model"),
        ("export", "model", "--out", "model"),
    ]:
        result = run(*arguments)
        assert result.code == 2
        assert "is an input" in result.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_failed_write_leaves_the_old_output(run, train, monkeypatch):
    def fail(columns, file):
        file.write(b"half")
        raise OSError("No space left on device")

    train(write(sample()))
    Path("out.csv").write_text("old")
    monkeypatch.setattr("schuss.command.predict._write_csv", fail)
    assert run("predict", "model", "data.csv", "--out", "out.csv") == (
        1,
        "",
        "Error: No space left on device\n",
    )
    assert Path("out.csv").read_text() == "old"


@pytest.mark.parametrize(
    ("data", "options", "code", "message"),
    [
        (sample(), ["--target", "color"], 1, "Did you mean 'colour'?"),
        (sample(), ["--task", "regression"], 1, "on line 2 (and 199 more), but regression needs numbers"),
        (sample(), ["--column", "a=float"], 2, "is not NAME=KIND"),
        (sample(), ["--column", "y=ignore"], 1, "cannot be ignored"),
        (sample(), ["--out", "missing/model"], 2, "missing or read-only"),
        (sample(), ["--out", "same", "--report", "./same"], 2, "the other output too"),
        (sample(), ["--quantile", "50"], 2, "between 0 and 1"),
        (sample(), ["--time-limit", "0"], 2, "above 0"),
        (sample(), ["--seed", "-1"], 2, "--seed"),
        (sample(y=["same"] * 200), [], 1, "same value in every row"),
        (sample(y=[""] * 200), [], 1, "is empty"),
        (sample(y=[f"text {n}" for n in range(200)]), [], 1, "200 different labels"),
        ({"a": [1, 2], "y": ["up", "down"]}, [], 1, "at least 10"),
        ({"a": [1] * 20, "y": ["up", "down"] * 10}, [], 1, "no column to predict 'y' from"),
    ],
)
def test_what_cannot_be_trained_is_refused(run, data, options, code, message):
    result = run("train", write(data), "--target", "y", *options)
    assert (result.code, result.out) == (code, "")
    assert message in result.err


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not how to read a table"),
        ({"format": "table model", "version": 4}, "Upgrade schuss"),
        ({"format": "table model", "version": 1}, "is damaged"),
    ],
)
def test_other_model_files_are_refused(run, metadata, message):
    schuss.save({"weight": np.zeros(2)}, "model", metadata)
    result = run("predict", "model", PENGUINS)
    assert result.code == 1
    assert message in result.err


def test_the_precision_reaches_the_training_and_the_file(train):
    with mock.patch.object(recipe, "fit", wraps=recipe.fit) as fit:
        result = train(PENGUINS, "--precision", "bfloat16", target="species")
    assert fit.call_args.kwargs["precision"] == TabularClassifier.load("model").precision == "bfloat16"
    assert result["score"]["accuracy"] > 0.9
