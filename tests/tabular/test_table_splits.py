"""Ids, groups, time and intervals: all that decides whether a score holds. Nothing is trained here."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from schuss.tabular import TableError, folds
from schuss.tabular.answers import read_answers
from schuss.tabular.dependence import find_time, giveaways
from schuss.tabular.intervals import intervals
from schuss.tabular.ranking import Ranking
from schuss.tabular.sources.frames import as_table
from schuss.tabular.splits import hold_out
from schuss.tabular.survey import survey
from schuss.tabular.table import Table
from schuss.tabular.targets import ClassTarget, MeanTarget

ROWS = 600
RANDOM = np.random.default_rng(0)
X, NOISE = RANDOM.normal(size=(2, ROWS))
PATIENT, VISIT = np.divmod(RANDOM.permutation(ROWS), 6)
EFFECT = RANDOM.normal(size=100)[PATIENT]
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(RANDOM.permutation(ROWS), "D")
ELAPSED = (DAYS - DAYS.min()).days.to_numpy() / ROWS


class Study:
    """What the command does before it trains."""

    def __init__(self, columns, y=NOISE, kinds=None, group=None, time=None):
        *inputs, target = as_table(pd.DataFrame({**columns, "x": X, "y": y})).columns
        self.table, self.answers = Table(inputs), read_answers(target, None, None, [])
        self.found = survey(self.table, self.answers, kinds or {}, group)
        self.time = find_time(self.table, self.found.features, self.answers, time)
        self.sets = {
            each.split: each.rows for each in hold_out(self.answers, self.found.groups, self.time, 0)
        }
        self.kind = self.found.reports[0].kind


@pytest.mark.parametrize(
    "name",
    ["CustomerID", "IDpol", "ID_CODE", "patid", "rownames", "Unnamed: 0", "Invoice No.", "Policy #", "UUID"],
)
def test_a_unique_id_is_told_by_its_name(name):
    study = Study({name: RANDOM.choice(10**9, ROWS, replace=False)})
    assert (study.kind, list(study.sets)) == ("ignore", ["random"])


@pytest.mark.parametrize("share", [1, 0.75, 0.2])
def test_a_row_number_is_told_by_its_values_after_a_shuffle_and_a_split(share):
    assert Study({"Lfd": RANDOM.permutation(round(ROWS / share))[:ROWS] + 5000}).kind == "ignore"


@pytest.mark.parametrize(
    "columns",
    [
        {"medicaid": PATIENT},
        {"humid": PATIENT},
        {"school": RANDOM.integers(0, 19, ROWS)},
        {"education_num": RANDOM.integers(1, 17, ROWS)},
        {"heat_index": PATIENT},
        {"residents": RANDOM.choice(10**7, ROWS, replace=False)},
        {"voltage": np.arange(ROWS) * 5},
        {"age": np.arange(ROWS)},
        {judge: RANDOM.permutation(ROWS) + 1 for judge in "abcd"},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_quantities_that_resemble_ids_stay_quantities(columns):
    study = Study(columns)
    assert (study.kind, list(study.sets)) == ("number", ["random"])


@pytest.mark.parametrize(
    "columns",
    [
        {"patient_id": PATIENT},
        {"Subject": [f"S{each}" for each in PATIENT]},
        {"customerNo": np.where(PATIENT == 3, "C3", PATIENT.astype(str))},
        {"Chick": PATIENT, "week": VISIT},
        {"Litter": PATIENT, "dam": PATIENT % 7, "room": PATIENT % 3},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_an_id_that_predicts_is_a_label_and_is_scored_on_new_and_known_groups(columns):
    study = Study(columns, EFFECT + NOISE)
    assert (study.kind, list(study.sets)) == ("category", ["new_groups", "known_groups"])
    trained = set(np.delete(PATIENT, np.concatenate(list(study.sets.values()))))
    assert len(new := set(PATIENT[study.sets["new_groups"]])) == 20
    assert not new & trained
    assert set(PATIENT[study.sets["known_groups"]]) <= trained


@pytest.mark.parametrize(
    ("y", "kinds"),
    [(NOISE, {}), (EFFECT > 0, {}), (EFFECT + NOISE, {"id": "ignore"})],
    ids=["noise", "fixed", "asked"],
)
def test_an_id_that_is_no_input_still_makes_groups(y, kinds):
    study = Study({"id": PATIENT}, y, kinds)
    assert (study.kind, list(study.sets)) == ("ignore", ["new_groups"])


def test_a_number_that_may_be_an_id_makes_groups_and_stays_a_number():
    study = Study({"Pig": PATIENT**2, "week": VISIT}, EFFECT + NOISE)
    assert (study.kind, list(study.sets)) == ("number", ["new_groups"])


@pytest.mark.parametrize("columns", [{"StoreID": PATIENT % 5}, {"category_id": PATIENT}])
def test_ids_of_a_closed_set_are_plain_categories(columns):
    study = Study(columns)
    assert (study.kind, list(study.sets)) == ("category", ["random"])


def test_of_several_ids_the_one_that_would_leak_most_makes_the_groups():
    columns = {"item_id": RANDOM.integers(0, 50, ROWS), "user_id": PATIENT, "user_key": PATIENT + 7}
    study = Study(columns, EFFECT + NOISE)
    assert study.found.groups.column == "user_id"
    assert study.found.reports[2].details == "an id that says the same as 'user_id'"


def test_the_user_overrides_the_guesses():
    columns = {"id": PATIENT, "ward": PATIENT % 5, "step": ELAPSED}
    study = Study(columns, group="Ward", time="step")
    assert len(set(PATIENT[study.sets["new_groups"]] % 5)) == 2
    assert ELAPSED[study.sets["latest"]].min() == 0.8
    assert list(Study({"id": PATIENT, "date": DAYS}, ELAPSED, group="", time="").sets) == ["random"]
    assert Study(columns, kinds={"id": "number"}).found.groups is None
    with pytest.raises(TableError, match="2 groups to train and score on"):
        Study({"ward": PATIENT % 2}, group="ward")
    with pytest.raises(TableError, match="neither dates nor numbers"):
        Study({"ward": ["a", "b"] * 300}, time="ward")


@pytest.mark.parametrize(
    ("columns", "y"),
    [
        ({"sold": DAYS}, NOISE + 2 * ELAPSED),
        ({"sold": DAYS}, NOISE + 2 * ELAPSED > 1),
        ({"sold": DAYS}, X * (ELAPSED - 0.5)),
        ({"sold": DAYS}, np.sin(ELAPSED * 100 * np.pi)),
        ({"Year": 2000 + ELAPSED * 20 // 1}, NOISE + 2 * ELAPSED),
        ({"timestamp": 1.6e9 + ELAPSED * 1e7}, NOISE + 2 * ELAPSED),
    ],
    ids=["level", "classes", "slope", "cycle", "years", "unix"],
)
def test_a_target_that_drifts_is_scored_on_the_latest_rows_too(columns, y):
    sets = Study(columns, y).sets
    assert list(sets) == ["latest", "random"]
    assert set(sets["latest"]) == set(np.flatnonzero(ELAPSED >= 0.8))


@pytest.mark.parametrize(
    ("name", "y"), [("sold", X + NOISE), ("date_of_birth", ELAPSED)], ids=["steady", "birth"]
)
def test_other_dates_keep_the_random_split(name, y):
    assert list(Study({name: DAYS}, y).sets) == ["random"]


def test_a_date_that_is_no_input_is_still_the_time():
    assert "latest" in Study({"order_date": DAYS.astype(str)}, ELAPSED, {"order_date": "ignore"}).sets


def test_a_column_that_gives_the_answer_away_is_found():
    def found(columns, y):
        study = Study(columns, y)
        return giveaways(study.table, study.found.features, study.answers, study.found.groups)

    assert found({"log": NOISE, "close": NOISE + X / 2}, np.exp(NOISE)) == ["log"]
    assert found({"refund": np.where(NOISE > 1, X, np.nan)}, NOISE > 1) == ["refund"]
    assert found({"id": PATIENT // 3, "height": PATIENT // 3 / 7}, PATIENT // 3 % 2) == []


@pytest.mark.parametrize(
    "groups", [PATIENT, PATIENT % 3, np.minimum(PATIENT, 20)], ids=["many", "few", "uneven"]
)
def test_no_fold_validates_on_a_group_that_it_trains_on(groups):
    dealt = folds.deal(NOISE, 5, ROWS, True, np.random.default_rng(0), groups)
    assert set(dealt.training.flat) == set(range(ROWS))
    for training, validation in zip(dealt.training.T, dealt.validation.T, strict=True):
        assert not set(groups[training]) & set(groups[validation])


@pytest.mark.parametrize("size", [1, 10], ids=["rows", "groups"])
def test_an_interval_holds_the_score_on_new_rows_19_times_in_20(size):
    random, units = np.random.default_rng(0), np.arange(150) // size

    def score(errors):
        return {"rmse": np.sqrt(np.mean(errors**2)), "accuracy": np.mean(errors < 1)}

    held = []
    for _ in range(200):
        errors, later = random.normal(size=(2, 150))[:, units] + random.normal(size=(2, 150)) / 2
        found = intervals(lambda rows, errors=errors: score(errors[rows]), units, lambda _: 150)
        held.append([low <= score(later)[name] <= high for name, (low, high) in found.items()])
    assert np.mean(held, axis=0) == pytest.approx([0.95, 0.95], abs=0.04)


def test_a_perfect_score_has_an_interval_too():
    ((low, high),) = intervals(lambda _: {"accuracy": 1.0}, np.arange(100), lambda _: 100).values()
    assert (0.9 < low < 0.97, high) == (True, 1)


def test_the_scores_agree_with_scikit_learn():
    truth, chances = (NOISE + X > 2).astype(np.int64), (1 / (1 + np.exp(2 - X))).round(2)
    predictions = np.column_stack([1 - chances, chances])
    target = ClassTarget.fit("y", [0, 1], truth).calibrated(np.log(predictions), truth)
    predictions = np.exp(np.log(predictions) / target.temperature)
    predictions /= predictions.sum(axis=1, keepdims=True)
    score, flagged = target.score(predictions, truth), predictions[:, 1] >= target.threshold
    assert score["auc"] == pytest.approx(metrics.roc_auc_score(truth, chances))
    assert score["precision"] == metrics.precision_score(truth, flagged)
    assert score["recall"] == metrics.recall_score(truth, flagged)
    best = max(metrics.f1_score(truth, chances >= cut) for cut in np.unique(chances))
    assert metrics.f1_score(truth, flagged) == best
    assert Ranking.of(np.ones(ROWS), truth == 1).auc == 0.5
    assert MeanTarget.fit("y", X).score(NOISE[:, None], X)["r2"] == pytest.approx(metrics.r2_score(X, NOISE))


@pytest.mark.parametrize(
    ("name", "values", "is_count"),
    [
        ("y", RANDOM.poisson(0.1, 5000), True),
        ("y", RANDOM.poisson(1.2, 5000), True),
        ("NumClaims", RANDOM.integers(0, 4, 500), True),
        ("y", RANDOM.integers(0, 4, 500), False),
        ("y", RANDOM.choice(3, 500, p=[0.7, 0.2, 0.1]), False),
        ("y", RANDOM.choice(5, 5000, p=[0.83, 0.02, 0.07, 0.01, 0.07]), False),
        ("y", 1 + RANDOM.poisson(0.3, 5000), False),
        ("fault_type", RANDOM.poisson(0.3, 5000), False),
    ],
)
def test_counts_are_told_from_class_codes(name, values, is_count):
    answers = read_answers(as_table(pd.DataFrame({name: values})).columns[0], None, None, [])
    assert (answers.classes is None) == is_count
    assert ("--task" in answers.reason) == (name != "fault_type")
