"""The same seed gives scikit-learn's starting weights, so without shuffling whole runs must agree with it."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import neural_network

import schuss

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

random = np.random.default_rng(0)
X = random.normal(size=(60, 4))
SIGNAL = X @ random.normal(size=(4, 3))
WEIGHTS = random.uniform(0, 3, len(X))
TASKS = {
    "binary": ("MLPClassifier", np.where(SIGNAL[:, 0] > 0, "yes", "no"), {}),
    "classes": ("MLPClassifier", SIGNAL.argmax(1) * 10, {"activation": "tanh"}),
    "labels": ("MLPClassifier", (SIGNAL > 0).astype(int), {"activation": "logistic"}),
    "number": ("MLPRegressor", SIGNAL[:, 0], {}),
    "numbers": ("MLPRegressor", SIGNAL, {"hidden_layer_sizes": (6, 5)}),
    "counts": ("MLPRegressor", random.poisson(np.exp(SIGNAL / 3)), {"loss": "poisson"}),
}


def pair(task, **settings):
    name, y, own = TASKS[task]
    common = {"hidden_layer_sizes": 6, "alpha": 0.1, "max_iter": 15, "random_state": 0}
    settings = {**common, "learning_rate_init": 0.02, **own, **settings}
    return getattr(schuss.sklearn, name)(**settings), getattr(neural_network, name)(**settings), y


def assert_agree(ours, theirs):
    fitted = [{name for name in vars(each) if name.endswith("_")} for each in (ours, theirs)]
    assert fitted[0] == fitted[1]
    for name in fitted[1]:
        mine, wanted = getattr(ours, name), getattr(theirs, name)
        if name in ("coefs_", "intercepts_"):
            mine, wanted = (np.concatenate(each, axis=None) for each in (mine, wanted))
        if np.asarray(wanted).dtype.kind == "f":
            assert_allclose(mine, wanted, rtol=1e-7, atol=1e-10, err_msg=name)
        else:
            assert np.array_equal(mine, wanted), name
    if hasattr(theirs, "predict_proba"):
        assert np.array_equal(ours.predict(X), theirs.predict(X))
        assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), rtol=1e-6)
    else:
        assert_allclose(ours.predict(X), theirs.predict(X), rtol=1e-6)


@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
def test_parameters_have_the_same_order_and_defaults(name):
    ours, theirs = (
        [(each.name, each.kind, each.default) for each in inspect.signature(estimator).parameters.values()]
        for estimator in (getattr(schuss.sklearn, name), getattr(neural_network, name))
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_adam(task, weights):
    ours, theirs, y = pair(task)
    assert_agree(ours.fit(X, y, weights), theirs.fit(X, y, weights))


def test_lbfgs_reports_the_mean_over_outputs():
    ours, _, y = pair("numbers", solver="lbfgs")
    errors = np.average(np.square(ours.fit(X, y, WEIGHTS).predict(X) - y), 0, WEIGHTS).mean()
    penalty = ours.alpha * sum(np.square(coef).sum() for coef in ours.coefs_) / WEIGHTS.sum()
    assert ours.loss_ == pytest.approx((errors + penalty) / 2)


def test_batches_in_order_with_a_short_last_one():
    ours, theirs, y = pair("number", batch_size=25, shuffle=False)
    assert_agree(ours.set_params(precision="float64").fit(X, y), theirs.fit(X, y))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"momentum": 0},
        {"momentum": 1, "nesterovs_momentum": False},
        {"learning_rate": "invscaling", "power_t": 0.25},
        {"learning_rate": "adaptive", "tol": 0.02, "n_iter_no_change": 2, "max_iter": 500},
    ],
    ids=str,
)
def test_sgd_and_its_schedules_through_a_warm_start(settings):
    ours, theirs, y = pair("number", solver="sgd", warm_start=True, **settings)
    for _ in range(2):
        assert_agree(ours.fit(X, y), theirs.fit(X, y))


@pytest.mark.parametrize("settings", [{}, {"solver": "sgd", "learning_rate": "invscaling"}], ids=str)
def test_partial_fit_carries_on_from_fit(settings):
    ours, theirs, y = pair("number", **settings)
    for model in (ours, theirs):
        model.fit(X, y).partial_fit(X[:40], y[:40]).partial_fit(X[20:], y[20:])
    assert_agree(ours, theirs)


@pytest.mark.parametrize("task", ["binary", "number"])
def test_early_stopping(task):
    ours, theirs, y = pair(task, early_stopping=True, validation_fraction=0.3, tol=0.01, max_iter=200)
    assert_agree(ours.fit(X, y), theirs.fit(X, y))
    assert ours.n_iter_ < 200


@pytest.mark.parametrize("task", ["binary", "classes", "labels", "number", "counts"])
def test_lbfgs_sets_out_on_the_same_path(task):
    ours, theirs, y = pair(task, solver="lbfgs", max_iter=1)
    assert_agree(ours.fit(X, y), theirs.fit(X, y))


def test_lbfgs_reaches_the_same_minimum_over_many_batches():
    x, weights = np.tile(X, (5, 1)), np.tile(WEIGHTS, 5)
    ours, theirs, y = pair("binary", solver="lbfgs", hidden_layer_sizes=(), alpha=5, tol=1e-9, max_iter=200)
    ours.fit(x, np.tile(y, 5), weights)
    theirs.fit(x, np.tile(y, 5), weights)
    assert ours.loss_ == pytest.approx(theirs.loss_, rel=1e-7)
    assert_allclose(ours.coefs_[0], theirs.coefs_[0], atol=1e-3)
