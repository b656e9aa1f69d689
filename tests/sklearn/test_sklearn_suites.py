"""scikit-learn's own tests, run on our estimators from the installed package."""

import importlib
from unittest import mock

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from schuss.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

# test_sklearn_agreement.py covers what these would, through public names.
EXCLUDED = {
    "test_gradient": "calls _loss_grad_lbfgs",
    "test_learning_rate_warmstart": "reads _optimizer.learning_rate",
    "test_adaptive_learning_rate": "reads _optimizer.learning_rate",
}

with mock.patch.multiple("sklearn.neural_network", MLPClassifier=MLPClassifier, MLPRegressor=MLPRegressor):
    theirs = importlib.import_module("sklearn.neural_network.tests.test_mlp")
globals().update(
    {name: test for name, test in vars(theirs).items() if name.startswith("test_") and name not in EXCLUDED}
)


@pytest.fixture
def global_random_seed():
    """scikit-learn's conftest supplies this one by default."""
    return 42


def test_the_borrowed_tests_run_on_our_estimators():
    assert (theirs.MLPClassifier, theirs.MLPRegressor) == (MLPClassifier, MLPRegressor)
    assert set(EXCLUDED) < set(vars(theirs))


@parametrize_with_checks([MLPClassifier(), MLPRegressor()])
def test_estimator_checks(estimator, check):
    check(estimator)
