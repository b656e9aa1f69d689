"""The estimators on dataframes. Tests share a few shapes, and so their compiled code."""

import datetime
import pickle
from decimal import Decimal
from functools import partial

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from scipy.special import expit
from scipy.stats import norm
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss, root_mean_squared_error

import schuss
from schuss.tabular import Kind, TabularClassifier, TabularRegressor, folds
from schuss.tabular.answers import Answers
from schuss.tabular.columns import interpret
from schuss.tabular.sources.frames import as_table
from schuss.tabular.survey import survey

pytestmark = pytest.mark.filterwarnings("ignore:The model leaves out")

QUICK = {"folds": 2, "max_epochs": 25, "random_state": 0}


def people(rows, seed=0):
    """A dataframe, and a value that depends on each kind of column in it."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "user_id": random.permutation(rows),
            "income": random.lognormal(10, 1, rows),
            "children": pd.array(random.integers(0, 4, rows), "Int64"),
            "joined": pd.Timestamp("2020-01-01", tz="UTC")
            + pd.to_timedelta(random.integers(0, 999, rows), "D"),
            "town": pd.Categorical(random.choice(["Oslo", "Bern", "Zürich"], rows)),
            "member": random.random(rows) < 0.5,
            "remark": [f"Secret {seed} {row}" for row in range(rows)],
        }
    )
    frame.loc[random.random(rows) < 0.2, "children"] = None
    frame.loc[random.random(rows) < 0.1, "town"] = None
    effects = [
        frame.income > 25_000,
        frame.children.isna(),
        frame.joined.dt.day_of_week > 4,
        frame.town == "Bern",
    ]
    return frame, (2 * np.sum(effects, axis=0) - 2 * frame.member.to_numpy() - 1.5)


def noisy(value, seed=0):
    return value + np.random.default_rng(seed).normal(0, 0.5, len(value))


def drawn(value, seed=0):
    return np.where(np.random.default_rng(seed).random(len(value)) < expit(value), "yes", "no")


X, VALUE = people(1200)
X_NEW, VALUE_NEW = people(4000, seed=1)


@pytest.fixture(scope="module")
def classifier():
    return TabularClassifier(**QUICK).fit(X, drawn(VALUE))


@pytest.fixture(scope="module")
def regressor():
    return TabularRegressor(**QUICK).fit(X, noisy(VALUE))


@pytest.fixture(scope="module")
def quantiles():
    return TabularRegressor(quantiles=[0.1, 0.5, 0.9], **QUICK).fit(X, noisy(VALUE))


def test_every_kind_of_column_is_read_and_learned_from(regressor):
    kinds = [column.kind for column in regressor.columns_]
    assert kinds == ["ignore", "number", "number", "date", "category", "category", "ignore"]

    def prepared(frame):
        return frame.drop(columns=["user_id", "remark"]).assign(joined=frame.joined.dt.day_of_week)

    boosting = HistGradientBoostingRegressor().fit(prepared(X), noisy(VALUE)).predict(prepared(X_NEW))
    ours, theirs = (root_mean_squared_error(VALUE_NEW, each) for each in (regressor.predict(X_NEW), boosting))
    assert ours < theirs < 0.3


def test_probabilities_are_calibrated(classifier):
    yes, truth = classifier.predict_proba(X_NEW)[:, 1], expit(VALUE_NEW)
    assert np.abs(yes - 0.5).mean() == pytest.approx(np.mean((truth - 0.5) * np.sign(yes - 0.5)), abs=0.03)
    assert log_loss(drawn(VALUE_NEW, 1), yes) < log_loss(drawn(VALUE_NEW, 1), truth) + 0.03


def test_the_temperature_undoes_overconfidence(classifier):
    logits = 3 * np.column_stack([np.zeros(len(VALUE_NEW)), VALUE_NEW])
    target = classifier.model_.target.calibrated(logits, (drawn(VALUE_NEW) == "yes").astype(np.int64))
    assert target.temperature == pytest.approx(3, rel=0.1)


def test_a_prediction_does_not_depend_on_the_other_rows(regressor):
    assert regressor.predict(X_NEW[130:131])[0] == regressor.predict(X_NEW)[130]


def test_quantiles_cover_their_share_and_never_cross(quantiles):
    predicted = quantiles.predict(X_NEW)
    covered = norm.cdf(predicted, VALUE_NEW[:, None], 0.5).mean(axis=0)
    assert covered == pytest.approx([0.1, 0.5, 0.9], abs=0.04)
    assert quantiles.score(X_NEW, VALUE_NEW) > 0.95
    crossed = quantiles.model_.target.decode(schuss.tensor([[9.0, -9.0, 3.0], [9.0, 3.0, -9.0]]))
    assert (np.diff(crossed.numpy()) > 0).all()


def test_a_validation_set_decides_when_to_stop(regressor):
    contrary = clone(regressor).fit(X, noisy(VALUE), X_val=X_NEW, y_val=-VALUE_NEW)
    assert contrary.history_.best_epoch == 0 < regressor.history_.best_epoch


def test_the_time_limit_ends_training_with_a_usable_model(regressor):
    hurried = clone(regressor).set_params(time_limit=1e-9).fit(X, noisy(VALUE))
    assert len(hurried.history_.loss) == 1
    assert hurried.score(X_NEW, VALUE_NEW) > 0.2


def test_polars_gives_the_model_of_pandas_and_the_global_generator_plays_no_part(regressor):
    def as_polars(frame):
        columns = frame.astype(object).where(frame.notna(), None).to_dict("list")
        return pl.DataFrame(columns | {"joined": frame.joined.dt.date.tolist()})

    state = schuss.core.random.current().state.numpy().copy()
    other = clone(regressor).fit(as_polars(X), pl.Series(noisy(VALUE)))
    assert np.array_equal(other.predict(as_polars(X_NEW)), regressor.predict(X_NEW))
    assert np.array_equal(schuss.core.random.current().state.numpy(), state)


def test_a_column_may_come_in_another_type(regressor):
    retyped = X_NEW.astype({"town": object, "children": float, "income": object, "member": "boolean"})
    retyped["joined"] = X_NEW.joined.dt.strftime("%d %b %Y")
    assert np.array_equal(regressor.predict(retyped), regressor.predict(X_NEW))


def test_columns_follow_scikit_learns_rule(regressor):
    with pytest.raises(ValueError, match="same order"):
        regressor.predict(X[X.columns[::-1]])
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        assert np.array_equal(regressor.predict(X.to_numpy()), regressor.predict(X))


def test_unknown_values_and_new_gaps_are_predicted_and_counted(regressor):
    strange = X.assign(town=["Lima"] * 7 + ["Oslo"] * 1193, income=np.nan)
    assert np.array_equal(
        regressor.predict(strange), regressor.predict(strange.assign(income=X.income.median()))
    )
    notes = " ".join(regressor.notes(strange))
    assert "'town' has 7 rows with an unknown value" in notes
    assert "Filled 1,200 gaps in column 'income'" in notes


@pytest.mark.parametrize("stray", [np.inf, "about 5"])
def test_strays_among_numbers_are_gaps_with_a_warning(regressor, stray):
    with pytest.warns(UserWarning, match=f"'income' has '{stray}' on row 0"):
        model = clone(regressor).set_params(max_epochs=1).fit(X.assign(income=[stray, *X.income[1:]]), VALUE)
    assert (model.columns_[1].kind, model.columns_[1].gaps) == ("number", 1)


@pytest.mark.parametrize("name", ["classifier", "regressor", "quantiles"])
def test_a_saved_model_predicts_the_same_and_holds_no_rows(request, tmp_path, name):
    model, path = request.getfixturevalue(name), tmp_path / "model.safetensors"
    model.save(path)
    for copy in (type(model).load(path), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(copy.predict(X_NEW), model.predict(X_NEW))
        assert copy.get_params() == model.get_params()
    assert b"secret" not in path.read_bytes().lower() + pickle.dumps(model.model_).lower()
    with pytest.raises(TypeError, match=f"Use {type(model).__name__}.load"):
        (TabularRegressor if name == "classifier" else TabularClassifier).load(path)


@pytest.mark.parametrize("name", ["classifier", "regressor", "quantiles"])
def test_onnx_goes_from_raw_columns_to_predictions(request, tmp_path, name):
    model, frame = (
        request.getfixturevalue(name),
        X.assign(town=X.town.cat.rename_categories({"Oslo": "Lima"})),
    )
    model.export_onnx(tmp_path / "model.onnx")
    columns = {
        "income": frame.income.to_numpy(),
        "children": frame.children.to_numpy(float, na_value=np.nan),
        "joined": (frame.joined - pd.Timestamp(0, tz="UTC")).dt.days.to_numpy(float),
        "town": frame.town.astype(object).fillna("").to_numpy(),
        "member": frame.member.astype(str).to_numpy(object),
    }
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, columns)
    expected = (
        model.predict_proba(frame) if name == "classifier" else model.predict(frame).reshape(len(X), -1)
    )
    np.testing.assert_allclose(outputs[-1], expected, atol=1e-4)
    assert name != "classifier" or np.array_equal(outputs[0], model.predict(frame))


def test_a_table_of_categories_alone_with_a_class_of_one_row():
    frame = pd.DataFrame({0: ["a", "b"] * 20, 1: [datetime.time(1), None] * 20})
    model = TabularClassifier(**QUICK).fit(frame, [3, 10] * 19 + [3, 7])
    assert model.classes_.tolist() == [3, 7, 10]
    assert model.predict(frame).tolist() == [3, 10] * 20


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (TabularClassifier(), {"y": ["a", None] * 600}, "no class in row 1"),
        (TabularClassifier(), {"y": ["a"] * 1200}, "one class"),
        (TabularClassifier(), {"y": [0, 1] * 600, "X_val": X, "y_val": [2] * 1200}, "class 2, which y lacks"),
        (TabularRegressor(), {"X_val": X}, "both X_val and y_val"),
        (TabularRegressor(), {"y": VALUE[1:]}, "inconsistent numbers"),
        (TabularRegressor(), {"X": X.assign(joined="01/02/2024")}, "Convert the column to a type of dates"),
        (TabularRegressor(quantiles=[0.9, 0.1]), {}, "must rise"),
        (TabularRegressor(quantiles=1), {}, "between 0 and 1"),
        (TabularRegressor(time_limit=0), {}, "time_limit"),
        (TabularRegressor(kinds={"twon": "code"}), {}, "Did you mean 'town'"),
        (TabularRegressor(kinds={"town": "prose"}), {}, "not 'prose'"),
    ],
)
def test_bad_input_is_refused(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": X, "y": VALUE} | arguments)
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.parametrize(("rows", "most"), [(2, 9), (7, 9), (1003, 9999), (1003, 201)])
def test_folds_keep_their_validation_rows_unseen_and_train_on_every_row(rows, most):
    labels = np.arange(rows) % 3
    dealt = folds.deal(labels, 5, most, True, np.random.default_rng(0))
    assert set(dealt.training.flat) == set(range(rows))
    for training, validation in zip(dealt.training.T, dealt.validation.T, strict=True):
        assert not set(training) & set(validation)
        assert np.ptp(np.bincount(labels[validation], minlength=3)) <= 2


def labels_of(data, kind=None):
    _, read = interpret(as_table(data).columns[0], kind)
    return [read.keys[code] for code in read.codes]


@pytest.mark.parametrize("dtype", [object, "str", "string", "category"])
def test_symbols_stay_apart_in_any_type_of_text(dtype):
    frame = pd.DataFrame({"gene": pd.Series(["AA", "Aa", "aa"] * 2 + [None], dtype=dtype)})
    assert labels_of(frame) == labels_of(frame.to_numpy()) == ["AA", "Aa", "aa"] * 2 + [""]


@pytest.mark.parametrize("series", [partial(pd.Series, dtype="Int64"), pl.Series], ids=["pandas", "polars"])
def test_long_whole_numbers_beside_a_gap_keep_their_digits(series):
    frame = series([10**18, 10**18 + 1, None]).to_frame()
    assert labels_of(frame, Kind.CATEGORY) == [str(10**18), str(10**18 + 1), ""]
    np.testing.assert_array_equal(interpret(as_table(frame).columns[0])[1].values(), [1e18, 1e18, np.nan])


@pytest.mark.parametrize("library", [pd, pl])
def test_rarer_types_keep_their_values_and_gaps(library):
    cells = {
        "moment": [datetime.datetime(1970, 1, 2, 6), None],
        "day": [datetime.date(1970, 1, 3), None],
        "wait": [datetime.timedelta(minutes=2), None],
        "price": [Decimal("1.125"), None],
        "count": [7, None],
    }
    read = [interpret(column)[1].values() for column in as_table(library.DataFrame(cells)).columns]
    np.testing.assert_array_equal(read, [[value, np.nan] for value in (1.25, 2, 120, 1.125, 7)])


def test_onnx_reads_labels_in_any_spacing_and_case_as_the_estimator_does(regressor, tmp_path):
    towns = [
        "Oslo ",
        "  oslo",
        "BERN\t",
        "Bern\xa0\r\n",
        "ZÜRICH",
        "zürich ",
        "NA",
        " ",
        "Os lo",
        "Bern Oslo",
    ]
    frame = X[: len(towns)].assign(town=towns, member=["TRUE ", "0"] * 5, children=1.0, joined=X.joined[0])
    regressor.export_onnx(tmp_path / "model.onnx")
    columns = {name: frame[name].to_numpy(float) for name in ("income", "children")}
    columns |= {name: frame[name].to_numpy(object) for name in ("town", "member")}
    columns["joined"] = np.full(len(towns), X.joined[0].timestamp() / 86400)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    np.testing.assert_allclose(session.run(None, columns)[0][:, 0], regressor.predict(frame), atol=1e-4)


def test_columns_share_a_vocabulary_of_thousands():
    sizes = {"item": 14_000, "shop": 3000}
    table = as_table(
        pd.DataFrame({name: [f"k{row % size}" for row in range(28_000)] for name, size in sizes.items()})
    )
    found = survey(table, Answers("y", np.zeros(28_000), np.ones(28_000, bool), None), {})
    assert [len(each.names) for each in found.features] == [9000, 3000]
    assert found.reports[0].details.endswith("all but the 9,000 commonest read as one")
