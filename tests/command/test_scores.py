"""The score that `schuss train` prints holds on rows that come later."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from schuss.tabular import TabularClassifier, TabularRegressor

pytestmark = pytest.mark.filterwarnings("ignore:Most of what column")


def saved(frame, name="data.csv"):
    frame.to_csv(name, index=False)
    return name


def visits(first_patient, seed):
    """A patient's height is as good as an id, and says nothing of the outcome."""
    random, patient = np.random.default_rng(seed), np.arange(480) // 6
    risk, height = random.normal(size=(2, 80))[:, patient]
    died = (risk + random.normal(size=80)[patient] > 0).astype(int)
    marker = risk + random.normal(size=480) / 2
    return pd.DataFrame(
        {"patient_id": first_patient + patient, "height": height, "marker": marker, "y": died}
    )


def test_the_score_on_visits_holds_for_new_patients(run, train):
    result = train(saved(visits(0, seed=0)))
    new = json.loads(run("evaluate", "model", saved(visits(100, seed=1)), "--json").out)
    assert (result["split"], result["group"]) == ("new_groups", "patient_id")
    for metric, (low, high) in result["interval"].items():
        assert low < new["score"][metric] < high
    assert new["score"]["log_loss"] < new["baseline"]["log_loss"]


def test_an_estimator_takes_groups_and_says_what_it_leaves_out():
    x = visits(0, seed=0)
    y = x.pop("y")
    with pytest.warns(UserWarning, match=r"leaves out 'patient_id' \(an id of 80 groups"):
        guessed = TabularClassifier(random_state=0).fit(x, y)
    patients = x.pop("patient_id")
    told = TabularClassifier(random_state=0).fit(x, y, groups=patients.map("{:02}".format))
    assert told.history_ == guessed.history_
    with pytest.raises(ValueError, match="inconsistent numbers"):
        told.fit(x, y, groups=patients[1:])


def test_known_ids_predict_and_new_ones_get_the_average(run, train):
    random, user = np.random.default_rng(0), np.arange(480) % 40
    taste, x = 2 * random.normal(size=40), random.normal(size=480)
    ids = 10**18 + user  # too long for floating point
    result = train(saved(pd.DataFrame({"userId": ids, "x": x, "y": taste[user] + x})))
    new, known = result["scores"]
    assert (new["split"], known["split"], result["score"]) == ("new_groups", "known_groups", new["score"])
    assert known["score"]["rmse"] < 0.5 < 1 < new["score"]["rmse"]

    model, rows = TabularRegressor.load("model"), pd.DataFrame({"userId": [*ids[:40], 7], "x": 0.0})
    *everybody, stranger = predicted = model.predict(rows)
    assert np.sqrt(np.mean((everybody - taste) ** 2)) < 0.35  # the held-out users too
    assert stranger == pytest.approx(taste.mean(), abs=0.5)
    with pytest.warns(UserWarning, match="Most of what column 'userId' holds"):
        model.predict(rows.assign(userId=range(41)))
    model.export_onnx("model.onnx")
    columns = {"userId": rows.userId.astype(str).to_numpy(object), "x": rows.x.to_numpy()}
    np.testing.assert_allclose(
        onnxruntime.InferenceSession("model.onnx").run(None, columns)[0][:, 0], predicted, atol=1e-4
    )


def test_the_latest_rows_are_scored_unseen_and_then_learned(run):
    days = pd.date_range("2020-01-01", periods=300)
    level = 10.0 * (np.arange(300) >= 250) + np.arange(300) / 100
    shown = run(
        "train", saved(pd.DataFrame({"day": days, "y": level})), "--target", "y", "--out", "model"
    ).out
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    at = lines.index("Score on 60 held-out rows with the latest 'day', from 2020-08-28 on:")
    assert lines[at + 2] == "RMSE MAE R²"
    assert float(lines[at + 3].split()[1]) > 8
    assert lines[at + 4].startswith("95% interval")
    assert "Less cautious score on 30 held-out rows drawn at random:" in lines
    assert np.array(run("predict", "model", "data.csv").predictions[-30:], float) == pytest.approx(
        level[-30:], abs=1
    )


def test_a_rare_class_gets_scores_of_its_own(train):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 1000))
    fraud = random.random(1000) < 0.3 * (a > 1)
    result = train(saved(pd.DataFrame({"a": a, "b": b, "y": np.where(fraud, "fraud", "fine")})))
    assert (result["rare_class"], result["score"]["auc"] > 0.85) == ("fraud", True)
    assert result["threshold"] < 0.5 <= result["score"]["recall"]
    assert "predicts only one class, 'fine'" in result["remarks"][0]


def test_a_count_is_predicted_as_its_expectation(run, train):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 1000))
    rates = 0.3 * np.exp(np.tanh(a))
    assert train(saved(pd.DataFrame({"a": a, "b": b, "y": random.poisson(rates)})))["task"] == "regression"
    predicted = np.array(run("predict", "model", "data.csv").predictions, float)
    assert predicted.min() > 0
    assert np.abs(predicted - rates).mean() < 0.7 * np.abs(rates.mean() - rates).mean()


def test_the_report_flags_a_column_that_gives_the_answer_away(train):
    frame = visits(0, seed=0)
    assert train(saved(frame.assign(height=frame.y + frame.height / 100)), "--report", "page.html")[
        "giveaways"
    ] == ["height"]
    assert "height <mark>gives the answer away</mark>" in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--time", "y"], "cannot be the target"), (["--group", "Y"], "cannot be the target")],
)
def test_options_that_contradict_the_target_are_refused(run, options, message):
    result = run("train", saved(visits(0, seed=0)), "--target", "y", *options)
    assert result.code == 2
    assert message in result.err
