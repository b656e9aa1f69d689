"""From a table in a file to a trained model, and from a model to predictions."""

from schuss.tabular.columns import Kind
from schuss.tabular.model import TableModel
from schuss.tabular.reading import read_table
from schuss.tabular.table import Conventions, Table, TableError
from schuss.tabular.targets import Task
from schuss.tabular.training import Report, train_model

__all__ = [
    "Conventions",
    "Kind",
    "Report",
    "Table",
    "TableError",
    "TableModel",
    "Task",
    "read_table",
    "train_model",
]
