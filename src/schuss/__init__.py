"""schuss trains small and medium neural networks on compiled native code."""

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
