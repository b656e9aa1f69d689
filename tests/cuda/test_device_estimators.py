"""The estimators and the command train on the GPU, and what they have learned needs none."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

from schuss import sklearn, tabular
from schuss.ir import arrays

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).standard_normal((96, 3))
Y = (X[:, 0] > X[:, 1]).astype(int)
SMALL = {"hidden_layer_sizes": (5,), "max_iter": 3, "batch_size": 32, "random_state": 0}


def python_without_gpu(*arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("settings", "x"),
    [
        ({"early_stopping": True, "validation_fraction": 1 / 3}, X),
        ({"solver": "sgd", "learning_rate": "invscaling"}, sparse.csr_array(X)),
        ({"solver": "lbfgs"}, X),
    ],
    ids=["adam", "sgd", "lbfgs"],
)
def test_a_perceptron_learns_what_it_does_on_the_cpu(gpu, settings, x):
    here, there = (sklearn.MLPClassifier(**SMALL, **settings, device=d).fit(x, Y) for d in ("cpu", "cuda"))
    assert there.loss_ == pytest.approx(here.loss_, rel=1e-4)
    for expected, coef in zip(here.coefs_, there.coefs_, strict=True):
        assert type(coef) is np.ndarray
        np.testing.assert_allclose(coef, expected, atol=1e-4)


def test_a_stream_moves_from_the_gpu_to_a_machine_without_one(gpu, tmp_path):
    here, there = (sklearn.MLPRegressor(**SMALL, device=device) for device in ("cpu", "cuda"))
    for _ in range(2):
        here.partial_fit(X, Y), there.partial_fit(X, Y)
    assert there._solver.network.coefs[0].is_cuda
    (tmp_path / "model").write_bytes(pickle.dumps((there, X, Y)))
    script = (
        "import pickle, sys; model, x, y = pickle.load(open(sys.argv[1], 'rb'));"
        "print(model.set_params(device='cpu').partial_fit(x, y).score(x, y))"
    )
    elsewhere = python_without_gpu("-c", script, tmp_path / "model")
    assert elsewhere.returncode == 0, elsewhere.stderr
    assert float(elsewhere.stdout) == pytest.approx(here.partial_fit(X, Y).score(X, Y), abs=1e-4)


def test_a_table_model_trains_on_the_gpu_and_lives_on_the_cpu(gpu, narrow_networks, tmp_path):
    settings = {"folds": 2, "max_epochs": 2, "random_state": 0}
    here, there = (tabular.TabularClassifier(**settings, device=d).fit(X, Y) for d in ("cpu", "cuda"))
    np.testing.assert_allclose(there.history_.loss, here.history_.loss, rtol=1e-3)
    assert not any(weight.is_cuda for weight in there.model_.ensemble.parameters())
    there.save(tmp_path / "model")
    loaded = tabular.TabularClassifier.load(tmp_path / "model")
    assert loaded.device == "cpu"
    np.testing.assert_array_equal(loaded.predict_proba(X), there.predict_proba(X))


@pytest.mark.parametrize("kind", [sklearn.MLPClassifier, tabular.TabularClassifier])
def test_an_estimator_does_not_fall_back_to_the_cpu(kind, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(arrays.DeviceError, match=r"schuss\[cuda\]"):
        kind(device="cuda").fit(X, Y)


def test_the_command_says_that_there_is_no_gpu(tmp_path):
    pytest.importorskip("duckdb")
    (tmp_path / "t.csv").write_text("x,y\n1,2\n")
    ended = python_without_gpu(
        "-m", "schuss", "train", tmp_path / "t.csv", "--target", "y", "--device", "cuda"
    )
    assert (ended.returncode, ended.stdout) == (1, "")
    assert ended.stderr.startswith("Error: ") and 'device="cpu"' in ended.stderr
