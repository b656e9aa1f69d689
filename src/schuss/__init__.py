"""schuss trains small and medium neural networks on compiled native code."""

import importlib as _importlib
import typing as _typing

from schuss import core, nn, optim, transforms
from schuss.compiler import get_num_threads, set_num_threads
from schuss.core import *  # noqa: F403
from schuss.files import export_onnx, load, save
from schuss.nn.summary import summary
from schuss.train import DivergenceError, History, curvature, fit, layer_report, predict, to_dot

__all__ = ["get_num_threads", "set_num_threads"]
__all__ += core.__all__
__all__ += ["DivergenceError", "History", "curvature", "fit", "layer_report", "predict", "to_dot"]
__all__ += ["optim", "transforms"]
__all__ += ["export_onnx", "load", "nn", "save", "summary"]


def __getattr__(name: str) -> _typing.Any:
    """The estimators load on first use, since scikit-learn takes far longer to import than all of schuss."""
    if name in ("sklearn", "tabular"):
        return _importlib.import_module(f"schuss.{name}")
    raise AttributeError(f"module 'schuss' has no attribute {name!r}")
