"""Training and prediction on compiled code."""

from schuss.train.checkpoint import CheckpointMismatchError
from schuss.train.curvature import curvature
from schuss.train.diagram import to_dot
from schuss.train.divergence import DivergenceError
from schuss.train.fit import fit
from schuss.train.history import History
from schuss.train.predict import predict
from schuss.train.report import layer_report

__all__ = [
    "CheckpointMismatchError",
    "DivergenceError",
    "History",
    "curvature",
    "fit",
    "layer_report",
    "predict",
    "to_dot",
]
