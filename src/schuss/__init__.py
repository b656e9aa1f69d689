"""schuss trains small and medium neural networks on compiled native code."""

import importlib as _importlib
import typing as _typing

from schuss import compat, core, namespaces
from schuss.compiler import get_num_threads, set_num_threads
from schuss.core import *  # noqa: F403
from schuss.core.base import Device
from schuss.core.distributed import abort_hook as _aborting  # noqa: F401

compat.install()

if _typing.TYPE_CHECKING:
    from schuss import nn, optim, transforms, utils
    from schuss.compat import cuda
    from schuss.files import export_onnx, load, save
    from schuss.nn.summary import summary
    from schuss.pytorch.modules import from_torch as from_torch
    from schuss.train import DivergenceError, History, layer_report, to_dot
    from schuss.train.diagnostics.curvature import curvature
    from schuss.train.diagnostics.profile import profile
    from schuss.train.fit import fit
    from schuss.train.predict import predict
else:
    autograd, cuda, random = (_importlib.import_module(f"schuss.{n}") for n in ("autograd", "cuda", "random"))

device = Device  # type: ignore[assignment]

# Everything above the tensors loads on first use, which keeps `import schuss` quick.
_HOMES = {
    **dict.fromkeys(("DivergenceError", "History", "curvature", "fit"), "train"),
    **dict.fromkeys(("layer_report", "predict", "profile", "to_dot"), "train"),
    **dict.fromkeys(("export_onnx", "load", "save"), "files"),
    "from_torch": "pytorch.modules",
    "summary": "nn.summary",
}
_fallback = namespaces.fallback(__name__)

__all__ = ["cuda", "get_num_threads", "nn", "optim", "set_num_threads", "transforms", "utils"]
__all__ += ["DivergenceError", "History", "curvature", "fit", "layer_report", "predict", "summary", "to_dot"]
__all__ += ["export_onnx", "load", "profile", "save"]  # not `from_torch`, or `import *` would need PyTorch
__all__ += vars(core)["__all__"]


def __getattr__(name: str) -> _typing.Any:
    if name in _HOMES:
        return globals().setdefault(name, getattr(_importlib.import_module(f"schuss.{_HOMES[name]}"), name))
    if name == "__version__":
        return _importlib.import_module("importlib.metadata").version("schuss")
    return _fallback(name)


def __dir__() -> list[str]:
    return __all__
