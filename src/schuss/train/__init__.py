"""Training and prediction on compiled code."""

from schuss.train.checkpoint.file import CheckpointMismatchError
from schuss.train.diagnostics.curvature import curvature
from schuss.train.diagnostics.graphviz import to_dot
from schuss.train.diagnostics.layer_report import layer_report
from schuss.train.diagnostics.profile import profile
from schuss.train.divergence import DivergenceError
from schuss.train.fit import fit
from schuss.train.history import History
from schuss.train.predict import predict

__all__ = [
    "CheckpointMismatchError",
    "DivergenceError",
    "History",
    "curvature",
    "fit",
    "layer_report",
    "predict",
    "profile",
    "to_dot",
]
