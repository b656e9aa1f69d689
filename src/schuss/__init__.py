"""schuss trains small and medium neural networks on compiled native code."""

import importlib as _importlib
import typing as _typing

from schuss import core
from schuss.compiler import get_num_threads, set_num_threads
from schuss.core import *  # noqa: F403
from schuss.core.distributed import abort_hook as _aborting  # noqa: F401

if _typing.TYPE_CHECKING:
    from schuss import nn, optim, transforms, utils
    from schuss.files import export_onnx, load, save
    from schuss.nn.summary import summary
    from schuss.train import DivergenceError, History, layer_report, to_dot
    from schuss.train.diagnostics.curvature import curvature
    from schuss.train.fit import fit
    from schuss.train.predict import predict

__all__ = ["get_num_threads", "nn", "optim", "set_num_threads", "transforms", "utils"]
__all__ += ["DivergenceError", "History", "curvature", "fit", "layer_report", "predict", "summary", "to_dot"]
__all__ += ["export_onnx", "load", "save"]
__all__ += core.__all__


def __getattr__(name: str) -> _typing.Any:
    """Everything above the tensors loads on first use, which keeps `import schuss` quick."""
    if name in ("files", "nn", "optim", "sklearn", "tabular", "train", "transforms", "utils"):
        return _importlib.import_module(f"schuss.{name}")
    for home in ("train", "files", "nn.summary") if name in __all__ else ():
        if hasattr(module := _importlib.import_module(f"schuss.{home}"), name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'schuss' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
