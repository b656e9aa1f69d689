"""Training and prediction on compiled code."""

from schuss.train.divergence import DivergenceError
from schuss.train.fit import fit
from schuss.train.history import History
from schuss.train.predict import predict

__all__ = ["DivergenceError", "History", "fit", "predict"]
