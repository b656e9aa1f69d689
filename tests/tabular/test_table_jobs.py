"""Weights, exposures, several targets and reasons, against the laws that made the data."""

import copy
import pickle

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn import metrics

import schuss
from schuss.tabular import TabularClassifier, TabularRegressor
from schuss.tabular.aims import Aims
from schuss.tabular.answers import Answers
from schuss.tabular.targets import ClassTarget, CountTarget

QUICK = {"folds": 2, "max_epochs": 12, "random_state": 0}
RANDOM = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "size": RANDOM.normal(size=1200),
        "noise": RANDOM.normal(size=1200),
        "town": RANDOM.choice([*"ab"], 1200),
    }
)
VALUE = (3 * X["size"] + 2 * (X.town == "a")).to_numpy()
YEARS = RANDOM.uniform(0.05, 2, 1200)
RATE = np.exp(VALUE / 5 - 1)
CLAIMS = RANDOM.poisson(RATE * YEARS)


@pytest.fixture(scope="module")
def pair():
    return TabularRegressor(**QUICK).fit(X, pd.DataFrame({"value": VALUE, "other": 1000 * X.noise}))


@pytest.fixture(scope="module")
def claims():
    return TabularRegressor(exposure="years", **QUICK).fit(X.assign(years=YEARS), CLAIMS)


def through_onnx(model, frame, folder):
    model.export_onnx(folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    outputs = session.run(None, {name: column.to_numpy() for name, column in frame.items()})
    return dict(zip((each.name for each in session.get_outputs()), outputs, strict=True))


def test_weights_give_the_weighted_mean_and_zero_removes_a_row():
    shifts, weights = np.resize([0, 8, 1e6], 1200), np.resize([3, 1, 0], 1200)
    model = TabularRegressor(**QUICK).fit(X, VALUE + shifts, weights)
    assert np.mean(model.predict(X) - VALUE) == pytest.approx(2, abs=0.4)


def test_an_exposure_multiplies_a_rate_that_keeps_the_total(claims, tmp_path):
    predicted = claims.predict(frame := X.assign(years=YEARS))
    assert predicted.sum() == pytest.approx(CLAIMS.sum(), rel=1e-5)
    assert np.abs(np.log(predicted / (RATE * YEARS))).mean() < 0.3  # the mean alone: 0.5
    np.testing.assert_allclose(claims.predict(X.assign(years=3 * YEARS)), 3 * predicted, rtol=1e-6)
    np.testing.assert_allclose(
        through_onnx(claims, frame, tmp_path)["prediction"][:, 0], predicted, rtol=1e-4
    )
    with pytest.raises(ValueError, match=r"'years' has '' on row 0.*an exposure is a number"):
        claims.predict(X[:1].assign(years=np.nan))


@pytest.mark.parametrize(
    ("totals", "weights", "power"), [(CLAIMS, YEARS, 1), (CLAIMS * 812.5, YEARS, 1.5), (VALUE, YEARS, None)]
)
def test_a_weighted_rate_chooses_its_loss(totals, weights, power):
    answers = Answers("y", (totals / weights).round(4), np.ones(1200, bool), None).weighted(weights)
    (target,) = Aims().targets([answers], np.arange(1200), None)
    assert getattr(target, "power", None) == power


@pytest.mark.parametrize("power", [1, 1.3])
def test_scores_and_loss_are_scikit_learns(power):
    target = CountTarget("y", 1.0, 1.0, power)

    def deviance(means):
        return metrics.mean_tweedie_deviance(CLAIMS, means, sample_weight=YEARS, power=power)

    def loss(means):
        losses = target.losses(schuss.from_numpy(np.log(means)), schuss.from_numpy(CLAIMS * 1.0))
        return np.average(losses.numpy(), weights=YEARS)

    score = target.score(RATE[:, None], CLAIMS, YEARS)
    assert score["deviance"] == pytest.approx(deviance(RATE))
    assert score["r2"] == pytest.approx(metrics.r2_score(CLAIMS, RATE, sample_weight=YEARS))
    assert 2 * (loss(RATE) - loss(YEARS)) == pytest.approx(deviance(RATE) - deviance(YEARS))


def test_weighted_scores_of_classes_are_scikit_learns():
    truth, chances = (CLAIMS > 1).astype(int), RATE / (1 + RATE)
    target = ClassTarget("y", [0, 1], [0.9, 0.1], threshold=0.4)
    score = target.score(np.column_stack([1 - chances, chances]), truth, YEARS)
    assert score == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(truth, chances > 0.5, sample_weight=YEARS),
            "log_loss": metrics.log_loss(truth, chances, sample_weight=YEARS),
            "auc": metrics.roc_auc_score(truth, chances, sample_weight=YEARS),
            "precision": metrics.precision_score(truth, chances >= 0.4, sample_weight=YEARS),
            "recall": metrics.recall_score(truth, chances >= 0.4, sample_weight=YEARS),
        }
    )


@pytest.mark.parametrize(("class_weight", "odds"), [({"yes": 5}, 5), ("balanced", 3)])
def test_class_weights_multiply_the_odds(class_weight, odds):
    answers = Answers("y", np.array([0, 0, 0, 1]), np.ones(4, bool), ["no", "yes"])
    (target,) = Aims(class_weight).targets([answers], np.arange(4), None)
    no, yes = target.decode(schuss.zeros(1, 2).double())[0].tolist()
    assert yes / no == pytest.approx(odds)


def test_several_targets_of_any_scale_are_learned_saved_and_exported(pair, tmp_path):
    assert pair.score(X, np.column_stack([VALUE, 1000 * X.noise])) > 0.97
    pair.save(tmp_path / "model")
    loaded = TabularRegressor.load(tmp_path / "model")
    assert np.array_equal(loaded.predict(X), pair.predict(X))
    assert loaded.columns_ == pair.columns_
    assert np.array_equal(loaded.feature_importances_, pair.feature_importances_)
    assert loaded.reasons(X[:3]) == pair.reasons(X[:3])
    outputs = through_onnx(pair, X, tmp_path)
    np.testing.assert_allclose(outputs["prediction_other"][:, 0], pair.predict(X)[:, 1], atol=0.01)


def test_reasons_are_the_terms_of_a_sum(pair):
    effects = pd.DataFrame(pair.reasons(X[:200]))
    terms = pd.DataFrame({"size": 3 * X["size"], "noise": 0, "town": 2 * (X.town == "a")})
    assert (effects - (terms - terms.mean())[:200]).abs().mean().max() < 0.3
    assert np.ptp(pair.predict(X[:200])[:, 0] - effects.sum(axis=1)) < 0.05
    assert list(pair.reasons(X[X.noise > 1][:1], 1, target=1)[0]) == ["noise"]


def test_importances_are_shares_in_the_order_of_the_columns(claims):
    size, noise, town, years = claims.feature_importances_
    assert size > town > noise > years == 0
    assert size + noise + town == pytest.approx(1)


@pytest.mark.parametrize(
    "change", [{}, {"size": np.nan}, {"size": None}, {"size": "1.5"}, {"town": " A"}, {"noise": True}]
)
def test_a_few_rows_get_the_bits_that_they_get_among_many(pair, change):
    frame = X[:40].assign(**change)
    assert np.array_equal(pair.predict(frame[7:9]), pair.predict(frame)[7:9])


def test_a_pickle_from_before_several_targets_opens(claims):
    old, frame = copy.copy(claims.model_), X.assign(years=YEARS)
    vars(old)["target"] = vars(old).pop("targets")[0]
    restored = pickle.loads(pickle.dumps(old))
    assert np.array_equal(restored.predict(claims._encoded(frame, []))[:, 0], claims.predict(frame))


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (TabularRegressor(), {"sample_weight": -YEARS}, "Negative values"),
        (TabularRegressor(loss="poisson"), {}, "is for values from 0"),
        (TabularRegressor(exposure="size"), {"y": CLAIMS}, "an exposure is a number, and at least 0"),
        (TabularRegressor(loss="tweedie", quantiles=0.5), {}, "a loss of their own"),
        (TabularClassifier(class_weight={"c": 2}), {"y": X.town}, "the classes are 'a', 'b'"),
        (TabularClassifier(class_weight={"a": -2}), {"y": X.town}, "a number from 0"),
    ],
)
def test_bad_input_is_refused(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": X, "y": VALUE} | arguments)
