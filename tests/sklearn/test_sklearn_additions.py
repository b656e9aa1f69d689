"""What the estimators do beyond scikit-learn's, and what they do in a way of their own."""

import pickle
import subprocess
import sys
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.utils import compute_sample_weight

from schuss.compiler.cpu import pipeline
from schuss.sklearn import MLPClassifier, MLPRegressor, solvers

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

random = np.random.default_rng(0)
X = random.normal(size=(500, 4))
Y = X @ [1.0, -2.0, 0.5, 0.0]
LABELS = np.where(Y > 2, "rare", "common")
SMALL = {"hidden_layer_sizes": 6, "max_iter": 10, "learning_rate_init": 0.02, "random_state": 0}


def regressor(**settings):
    return MLPRegressor(**SMALL | settings)


def classifier(**settings):
    return MLPClassifier(**SMALL | settings)


def test_importing_schuss_leaves_scikit_learn_until_it_is_used():
    script = "import schuss, sys; assert 'sklearn' not in sys.modules; schuss.sklearn.MLPRegressor()"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_a_grid_search_compiles_once(solver):
    grid = {"learning_rate_init": [1e-3, 0.02], "alpha": [0, 1e-4, 1]}
    # No other test has this width. The folds and the refit have three different numbers of rows.
    search = GridSearchCV(regressor(solver=solver, hidden_layer_sizes=11), grid, cv=3, error_score="raise")
    with mock.patch.object(pipeline, "compile_unit", wraps=pipeline.compile_unit) as compiler:
        search.fit(X, Y)
    assert compiler.call_count == 1
    assert len(set(search.cv_results_["mean_test_score"])) == 6


def test_filler_rows_count_for_nothing():
    model = regressor(learning_rate_init=1e-30, alpha=0, max_iter=1).fit(X, Y)
    assert model.loss_ == pytest.approx(np.mean((model.predict(X) - Y) ** 2) / 2, rel=1e-5)
    assert model.t_ == len(X)


def test_float64_data_is_trained_in_float32_only_on_mini_batches_of_ordinary_size():
    def fits_float32(model, scale=1):
        coefs = model.fit(X * scale, Y).coefs_[0]
        assert coefs.dtype == np.float64
        return np.array_equal(coefs, coefs.astype(np.float32))

    assert fits_float32(regressor())
    assert not fits_float32(regressor(), scale=1e12)
    assert not fits_float32(regressor(precision="float64"))
    assert not fits_float32(regressor(batch_size=len(X)))
    single, double = regressor().fit(X, Y), regressor(precision="float64").fit(X, Y)
    assert_allclose(single.predict(X), double.predict(X), atol=1e-4)


def test_bfloat16_reaches_the_compiler_and_trains_about_as_well():
    with mock.patch.object(solvers, "fit", wraps=solvers.fit) as fit:
        mixed = regressor(precision="bfloat16").fit(X, Y)
    assert fit.call_args.kwargs["precision"] == "bfloat16"
    assert mixed.coefs_[0].dtype == X.dtype
    assert_allclose(mixed.loss_, regressor().fit(X, Y).loss_, rtol=0.05)
    with pytest.raises(ValueError, match="bfloat16"):
        regressor(precision="bfloat16", solver="lbfgs").fit(X, Y)


def test_a_stream_may_change_its_size_and_with_it_the_precision():
    mixed, double = regressor(), regressor(precision="float64")
    for rows in (500, 50, 500, 50):
        for model in (mixed, double):
            model.partial_fit(X[:rows], Y[:rows])
    assert_allclose(mixed.predict(X), double.predict(X), atol=1e-4)


def test_dropout_is_seeded_noise_in_training_only():
    plain, model, again = (regressor(dropout=share).fit(X, Y) for share in (0, 0.5, 0.5))
    assert_array_equal(model.predict(X), again.predict(X))
    assert model.loss_ > 1.5 * plain.loss_
    hidden = np.maximum(X @ model.coefs_[0] + model.intercepts_[0], 0)
    assert_allclose(model.predict(X), (hidden @ model.coefs_[1] + model.intercepts_[1]).ravel())


def test_each_partial_fit_draws_its_own_masks():
    model = regressor(dropout=0.5, learning_rate_init=1e-30).partial_fit(X, Y).partial_fit(X, Y)
    assert abs(model.loss_curve_[0] - model.loss_curve_[1]) > 1e-3


@pytest.mark.parametrize("class_weight", ["balanced", {"rare": 7}], ids=str)
def test_class_weights_are_sample_weights(class_weight):
    weighted = classifier(class_weight=class_weight).fit(X, LABELS)
    by_row = classifier().fit(X, LABELS, compute_sample_weight(class_weight, LABELS))
    assert_allclose(weighted.predict_proba(X), by_row.predict_proba(X), atol=1e-5)
    assert (weighted.predict(X) == "rare").sum() > (classifier().fit(X, LABELS).predict(X) == "rare").sum()


@pytest.mark.parametrize(("build", "y"), [(regressor, Y), (classifier, LABELS)])
def test_an_own_validation_set_decides_the_best_epoch(build, y):
    held_y, weights = random.permutation(y[:50]), np.linspace(0, 1, 50)
    model = build(early_stopping=True, max_iter=100)
    model.fit(X, y, X_val=X[:50], y_val=held_y, sample_weight_val=weights)
    assert model.t_ == model.n_iter_ * len(X) < 100 * len(X)
    assert model.best_validation_score_ == max(model.validation_scores_) > model.validation_scores_[-1]
    assert model.score(X[:50], held_y, weights) == pytest.approx(model.best_validation_score_, abs=1e-6)


def test_a_seeded_warm_start_validates_on_the_same_rows():
    model = regressor(early_stopping=True, warm_start=True, max_iter=1).fit(X, Y)
    first, second = model.set_params(learning_rate_init=1e-30).fit(X, Y).validation_scores_
    assert first == pytest.approx(second)


def test_a_class_of_one_row_does_not_prevent_early_stopping():
    labels = np.array(["lone", *LABELS[1:]])
    assert "lone" in classifier(early_stopping=True).fit(X, labels).classes_


def test_sparse_rows_train_as_dense_ones_do():
    dense = np.where(X > 0.5, X, 0)  # some rows are empty
    assert_allclose(
        regressor().fit(sparse.csc_array(dense), Y).coefs_[0], regressor().fit(dense, Y).coefs_[0], atol=1e-5
    )


def test_a_sparse_matrix_with_repeated_entries_is_summed_and_left_alone():
    columns = np.tile([3, 0, 3, 1], len(X))
    x = sparse.csr_array((X.ravel().copy(), columns.copy(), np.arange(0, X.size + 1, 4)))
    model = regressor().fit(x, Y)
    assert_array_equal(x.indices, columns)
    assert_allclose(model.predict(x), regressor().fit(x.toarray(), Y).predict(x), atol=1e-4)


def test_a_sparse_matrix_is_never_made_dense():
    x = sparse.random_array((10_000, 10_000), density=1e-3, format="csr", rng=0)
    model = regressor(max_iter=1).fit(x, np.ones(10_000))  # compiles, which tracing would slow
    tracemalloc.start()
    model.fit(x, np.ones(10_000)).predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6  # a tenth of the matrix in float32


def test_a_pickled_model_trains_on_as_the_original_does():
    model = regressor().fit(X, Y)
    stored = pickle.dumps(model)
    assert len(stored) < X.nbytes / 2
    assert_array_equal(pickle.loads(stored).partial_fit(X, Y).predict(X), model.partial_fit(X, Y).predict(X))


def test_weights_and_rates_set_between_calls_are_used():
    model = regressor().partial_fit(X, Y)
    model.coefs_[0][:] = 0.25
    assert_allclose(model.set_params(learning_rate_init=1e-20).partial_fit(X, Y).coefs_[0], 0.25)


def test_an_interrupted_fit_keeps_what_it_has_learned():
    third_line = mock.patch("builtins.print", side_effect=[None, None, KeyboardInterrupt])
    with third_line, pytest.warns(UserWarning, match="interrupted"):
        model = regressor(verbose=True).fit(X, Y)
    assert_array_equal(model.predict(X), regressor(max_iter=3).fit(X, Y).predict(X))


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_a_failed_call_leaves_no_trace_in_the_next(solver):
    model, twin = (regressor(solver=solver, random_state=np.random.RandomState(0)) for _ in range(2))
    rate = model.partial_fit(X, Y).learning_rate_init
    for call in model.partial_fit, model.set_params(warm_start=True).fit:
        model.set_params(learning_rate_init=1e30)
        with pytest.raises(ValueError, match="non-finite"):
            call(X, Y)
    model.set_params(learning_rate_init=rate).partial_fit(X, Y)
    assert_array_equal(model.predict(X), twin.partial_fit(X, Y).partial_fit(X, Y).predict(X))
    assert model.loss_curve_ == twin.loss_curve_


def test_divergence_with_early_stopping_warns_and_keeps_the_best_weights():
    with pytest.warns(ConvergenceWarning, match="diverged"):
        model = regressor(solver="sgd", learning_rate_init=2, activation="identity", early_stopping=True)
        model.fit(X, Y)
    assert np.isfinite(model.predict(X)).all()


@pytest.mark.parametrize(
    ("settings", "call", "message"),
    [
        ({}, lambda m: m.fit(X[:, :2], Y), "Unknown label type"),
        ({}, lambda m: m.fit(X, LABELS, -np.ones(500)), "Negative values"),
        ({}, lambda m: m.fit(X, LABELS, X_val=X, y_val=LABELS), "early_stopping=True"),
        ({"early_stopping": True}, lambda m: m.fit(X, LABELS, X_val=X), "both X_val and y_val"),
        ({"early_stopping": True}, lambda m: m.fit(X, LABELS, X_val=X[:2], y_val=["a", "b"]), "not among"),
        ({}, lambda m: m.partial_fit(X, np.ones(500, int)), "not among"),
        ({}, lambda m: m.partial_fit(X, X > 0), "y has shape"),
        ({"class_weight": "balanced"}, lambda m: m.partial_fit(X, LABELS), "cannot balance"),
        ({"class_weight": {"rare": -1}}, lambda m: m.fit(X, LABELS), "at least 0"),
        ({"class_weight": {0: 2}}, lambda m: m.fit(X, X > 0), "one label per row"),
        ({"solver": "lbfgs", "dropout": 0.1}, lambda m: m.fit(X, LABELS), "dropout needs"),
        ({"hidden_layer_sizes": (3, 0)}, lambda m: m.fit(X, LABELS), "hidden_layer_sizes"),
        ({"hidden_layer_sizes": 7, "warm_start": True}, lambda m: m.fit(X, LABELS), "widths"),
        ({"dropout": 1}, lambda m: m.fit(X, LABELS), "dropout"),
    ],
)
def test_a_refused_call_leaves_the_model_as_it_was(settings, call, message):
    model = classifier().fit(X, LABELS)
    before = model.predict_proba(X)
    with pytest.raises(ValueError, match=message):
        call(model.set_params(**settings))
    assert_array_equal(model.predict_proba(X), before)


def test_poisson_refuses_a_negative_target():
    with pytest.raises(ValueError, match="counts"):
        regressor(loss="poisson").fit(X, Y)
