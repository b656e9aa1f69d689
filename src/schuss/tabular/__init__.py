"""From a table as it is to a good model, in one call."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from schuss.tabular.sources.files import read_table
from schuss.tabular.table import Conventions, Kind, TableError

if TYPE_CHECKING:
    from schuss.tabular.estimators import TabularClassifier, TabularEstimator, TabularRegressor

__all__ = [
    "Conventions",
    "Kind",
    "TableError",
    "TabularClassifier",
    "TabularEstimator",
    "TabularRegressor",
    "read_table",
]


def __getattr__(name: str) -> Any:
    """The estimators load on first use, so that only a command that trains waits for scikit-learn."""
    if name in __all__:
        return getattr(import_module("schuss.tabular.estimators"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
