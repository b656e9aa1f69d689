"""scikit-learn's checks of an estimator."""

from sklearn.utils.estimator_checks import parametrize_with_checks

from schuss.tabular import TabularClassifier, TabularRegressor

QUICK = {"folds": 2, "max_epochs": 8}


@parametrize_with_checks([TabularClassifier(**QUICK), TabularRegressor(**QUICK)])
def test_estimator_checks(estimator, check):
    check(estimator)
