"""Replacements for scikit-learn's multi-layer perceptrons."""

from schuss.sklearn.classifier import MLPClassifier
from schuss.sklearn.regressor import MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]
