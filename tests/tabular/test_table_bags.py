"""Free text and wide sparse matrices."""

import math
import pickle
from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge

from schuss.tabular import TableError, TabularClassifier
from schuss.tabular.answers import Answers
from schuss.tabular.bags import ngrams
from schuss.tabular.scoring import ridge
from schuss.tabular.sources.frames import as_table
from schuss.tabular.survey import survey

QUICK = {"folds": 2, "max_epochs": 8, "random_state": 0}


def reviews(rows, seed):
    """Each has one telling word, of a hundred, among seven that say nothing."""
    random = np.random.default_rng(0)
    words = np.array(["".join(each) for each in random.choice([*"abcdefghijklmnop"], (600, 5))])
    random = np.random.default_rng(seed)
    telling = random.integers(100, size=rows)
    chosen = random.permuted(np.column_stack([telling, random.integers(100, 600, (rows, 7))]), axis=1)
    return pd.DataFrame({"review": list(map(" ".join, words[chosen]))}), np.where(telling % 2, "good", "bad")


(X, Y), (X_NEW, Y_NEW) = reviews(800, 1), reviews(400, 2)


@pytest.fixture(scope="module")
def model():
    return TabularClassifier(**QUICK).fit(X, Y)


@pytest.fixture(scope="module")
def matrices():
    vectorizer = TfidfVectorizer().fit(X.review)
    return [vectorizer.transform(each.review) for each in (X, X_NEW)]


def test_a_table_of_text_alone_is_learned_as_well_as_by_tf_idf(model, matrices):
    assert model.columns_[0].kind == "text"
    assert (
        model.score(X_NEW, Y_NEW) >= LogisticRegression().fit(matrices[0], Y).score(matrices[1], Y_NEW) > 0.8
    )


def test_a_text_is_read_alike_alone_in_any_case_and_after_saving(model, tmp_path):
    expected = model.predict_proba(X_NEW)
    assert np.array_equal(model.predict_proba(X_NEW[5:6]), expected[5:6])
    assert np.array_equal(model.predict_proba(X_NEW.assign(review=X_NEW.review.str.upper())), expected)
    model.save(tmp_path / "model")
    assert np.array_equal(TabularClassifier.load(tmp_path / "model").predict_proba(X_NEW), expected)
    assert X.review[0].split()[0].encode() not in (tmp_path / "model").read_bytes() + pickle.dumps(model)


@pytest.mark.parametrize("cell", [None, np.nan, "", 7.5, "?", "\U0001f600\x00"])
def test_a_cell_with_no_known_word_leaves_the_class_open(model, cell):
    assert model.predict_proba(pd.DataFrame({"review": [cell]}))[0, 0] == pytest.approx(0.5, abs=0.3)


def test_onnx_refuses_text(model, tmp_path):
    with pytest.raises(TableError, match="the model reads 'review'"):
        model.export_onnx(tmp_path / "model.onnx")


def test_a_wide_matrix_stays_sparse(matrices, tmp_path):
    training, new = (sparse.hstack([each, sparse.csr_array((each.shape[0], 10**6))]) for each in matrices)
    TabularClassifier(**QUICK).fit(training, Y).save(tmp_path / "model")
    model = TabularClassifier.load(tmp_path / "model")
    assert model.score(new, Y_NEW) > 0.85
    importances = model.feature_importances_
    assert (len(importances), importances[:600].sum()) == (training.shape[1], pytest.approx(1))
    with pytest.raises(ValueError, match="features"):
        model.predict(matrices[1])


def test_ngrams_are_those_of_plain_slicing():
    texts = ["to be or not to be", "", "é 中 文 !"]
    for text, row in zip(texts, ngrams.counts(texts), strict=True):
        words, padded = text.split(), f" {text} " if text else " "
        runs = [padded[start : start + n] for n in range(2, 6) for start in range(len(padded) - n + 1)]
        expected = Counter([*zip(words), *pairwise(words), *runs])
        assert sorted(row.data) == sorted(expected.values())


def test_hashes_never_change():
    """Stored models depend on them."""
    assert ngrams.counts(["Hi!"]).indices[::4].tolist() == [745564, 1126458, 1277399, 1599006, 2012967]


def test_each_folds_ridge_is_scikit_learns(matrices, monkeypatch):
    monkeypatch.setattr(ridge, "_TOLERANCE", 1e-4)
    matrix, goals = sparse.csr_array(matrices[0], dtype=np.float32), np.float32(Y == "good")[:, None]
    weights, folds = np.resize([1.0, 2.0], 800), np.arange(800) % 3
    found = ridge.Ridge([matrix[:, :300], matrix[:, 300:].toarray()], weights, folds, math.inf).solved(
        goals, 2.0
    )
    rows = folds != 1
    expected = (
        Ridge(2.0, fit_intercept=False, tol=1e-8).fit(matrix[rows], goals[rows, 0], weights[rows]).coef_
    )
    np.testing.assert_allclose(found[:, 1, 0], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (X.review, "text"),
        (X.review[:100].tolist() + X.review[100:170].tolist() * 10, "text"),
        (X.review[:40].tolist() * 20, "category"),
        ([f"Ann {each[:5]}{row}" for row, each in enumerate(X.review)], "ignore"),
        (["".join(map(chr, range(0x4E00 + row, 0x4E0A + row))) for row in range(800)], "text"),
    ],
)
def test_text_is_told_from_categories_and_names(cells, kind):
    table = as_table(pd.DataFrame({"note": cells, "size": np.arange(800) % 7}))
    assert survey(table, Answers("y", np.zeros(800), np.ones(800, bool), None), {}).reports[0].kind == kind
