"""Weights, exposures, several targets and reasons, through the command."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, mean_poisson_deviance

pytestmark = pytest.mark.usefixtures("narrow_networks")

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame({"=size<b>": RANDOM.normal(size=200).round(2), "years": RANDOM.integers(0, 5, 200)})
ROWS["claims"] = RANDOM.poisson(np.exp(ROWS["=size<b>"]) * ROWS.years)
ROWS["kind"] = np.where(ROWS["=size<b>"] > 0.3, "big", "small")


def saved(frame):
    frame.to_csv("rows.csv", index=False)
    return "rows.csv"


def predicted(run, *options):
    result = run("predict", "model", "rows.csv", *options)
    assert result.code == 0, result.err
    return pd.DataFrame(csv.DictReader(io.StringIO(result.out)))


def test_an_exposure(run, train):
    frame = ROWS.drop(columns="kind")
    frame.loc[(frame.years == 0).idxmax(), "claims"] = 1
    result = train(saved(frame), "--exposure", "years", target="claims")
    assert (result["loss"], result["exposure"]) == ("poisson", "years")
    assert "though 'claims' is not 0 there" in result["notes"][0]
    assert result["score"]["deviance"] < result["baseline"]["deviance"]
    counts, exposed = predicted(run).prediction.astype(float), frame.years > 0
    assert counts.sum() == pytest.approx(frame.claims[exposed].sum(), rel=1e-4)
    score = json.loads(run("evaluate", "model", "rows.csv", "--json").out)["score"]
    assert score["deviance"] == pytest.approx(mean_poisson_deviance(frame.claims[exposed], counts[exposed]))


def test_weighted_targets_of_both_tasks_with_gaps_and_reasons(run, train):
    frame = ROWS.assign(claims=(5 * ROWS["=size<b>"]).where(ROWS.index % 5 > 0))
    options = "--target", "claims", "--weight", "years", "--class-weight", "big=2", "--report", "page.html"
    result = train(saved(frame), *options, target="kind")
    assert [each["name"] for each in result["columns"]] == ["=size<b>"]
    classes, numbers = result["targets"]
    assert min(classes["score"]["accuracy"], numbers["score"]["r2"]) > 0.9
    page = Path("page.html").read_text(encoding="utf-8")
    assert (page.count("<h1>"), page.count("<b>")) == (2, 0)

    columns = predicted(run, "--reasons", "2")
    assert [*columns][:3] == ["prediction_kind", "probability_kind_big", "probability_kind_small"]
    assert set(columns.reason_claims_1) == {"'=size<b>"}
    assert np.corrcoef(columns.effect_claims_1.astype(float), frame["=size<b>"])[0, 1] > 0.95
    score = json.loads(run("evaluate", "model", "rows.csv", "--weight", "years", "--json").out)["score"]
    expected = accuracy_score(frame.kind, columns.prediction_kind, sample_weight=frame.years)
    assert score["accuracy"] == pytest.approx(expected)


def test_text_beside_a_number(run, train):
    rooms, tones = RANDOM.integers(1, 6, 200), RANDOM.choice(["a sunny", "a damp"], 200)
    adverts = [f'{tone} flat, "number" {row}\nto let' for row, tone in enumerate(tones)]
    frame = pd.DataFrame({"advert": adverts, "rooms": rooms, "y": 10.5 * rooms + 20 * (tones == "a sunny")})
    result = train(saved(frame), "--task", "regression", "--report", "page.html")
    assert result["columns"][0]["kind"] == "text"
    assert result["score"]["r2"] > 0.95
    columns = predicted(run, "--reasons", "1")
    assert set(columns.reason_1[rooms == 3]) == {"advert"}
    refusal = run("export", "model")
    assert (refusal.code, "free text" in refusal.err) == (1, True)


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--weight", "=size<b>"], 1, "but a weight is a number, and at least 0"),
        (["--weight", "kind"], 1, "on line 2"),
        (["--weight", "claims"], 2, "cannot be the target"),
        (["--class-weight", "big"], 2, "CLASS=W"),
        (["--class-weight", "balanced"], 2, "has no classes"),
        (["--exposure", "years", "--quantile", "0.5"], 2, "not for classes or quantiles"),
        (["--tweedie-power", "2"], 2, "between 1 and 2"),
    ],
)
def test_bad_input_is_refused(run, options, code, message):
    result = run("train", saved(ROWS), "--target", "claims", *options)
    assert result.code == code
    assert message in result.err
