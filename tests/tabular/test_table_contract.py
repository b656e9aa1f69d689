"""scikit-learn's checks of an estimator."""

from sklearn.utils.estimator_checks import parametrize_with_checks

from schuss.tabular import TabularClassifier, TabularRegressor

QUICK = {"folds": 2, "max_epochs": 8}


RANDOM_TRAINING = {
    f"check_sample_weight_equivalence_on_{kind}_data": "Repeated rows fall into other folds and batches."
    for kind in ("dense", "sparse")
}


@parametrize_with_checks(
    [TabularClassifier(**QUICK), TabularRegressor(**QUICK)], expected_failed_checks=lambda _: RANDOM_TRAINING
)
def test_estimator_checks(estimator, check, narrow_networks):
    check(estimator)
