"""schuss trains small and medium neural networks on compiled native code."""

from schuss import core, nn, optim, transforms
from schuss.compiler import get_num_threads, set_num_threads
from schuss.core import *  # noqa: F403
from schuss.files import load, save
from schuss.train import DivergenceError, History, fit, predict

__all__ = ["get_num_threads", "set_num_threads"]
__all__ += core.__all__
__all__ += ["DivergenceError", "History", "fit", "optim", "predict", "transforms"]
__all__ += ["load", "nn", "save"]
