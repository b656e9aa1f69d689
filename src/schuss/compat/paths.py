"""PyTorch's import paths, as modules that pass on the names of others."""

import re
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from schuss.compat import cures

_LAYER_FILES = (
    "activation|batchnorm|container|conv|distance|dropout|flatten|instancenorm|linear|loss|module|"
    "normalization|padding|pixelshuffle|pooling|rnn|sparse|transformer|upsampling|utils"
)
_DISTRIBUTION_FILES = (
    "bernoulli|beta|binomial|categorical|cauchy|dirichlet|distribution|exponential|gamma|gumbel|independent|kl|"
    "laplace|log_normal|mixture_same_family|multinomial|multivariate_normal|normal|one_hot_categorical|"
    "poisson|studentT|transformed_distribution|uniform"
)
_AUTOGRAD = "schuss.core.autograd schuss.compat.autograd schuss.core.modes"

# Patterns of paths under `schuss`, each with the modules or objects that its names come from.
_SOURCES = {
    "accelerator": "schuss.compat.hardware:accelerator",
    "amp": "schuss.compat.amp",
    r"autograd|autograd\.(function|variable|grad_mode)": _AUTOGRAD,
    r"autograd\.functional": "schuss.core.autograd.functional",
    r"(autograd\.)?profiler": "schuss.compat.tools:profiler",
    "backends": "",
    r"backends\.cuda": "schuss.compat.hardware:cuda_backend",
    r"backends\.cudnn": "schuss.compat.hardware:cudnn",
    r"backends\.(mkl|mkldnn|mps|openmp)|mps|xpu": "schuss.compat.hardware:absent",
    "cuda": "schuss.compat.cuda",
    r"cuda\.amp(\.(autocast_mode|grad_scaler))?": "schuss.compat.amp:for_cuda",
    "distributed": "schuss.compat.parallel:distributed",
    rf"distributions\.({_DISTRIBUTION_FILES})": "schuss.distributions",
    "_dynamo": "schuss.compat.tools:dynamo",
    "fx": "schuss.compat.tools:fx",
    "jit": "schuss.compat.tools:jit",
    "multiprocessing": "schuss.compat.parallel:multiprocessing multiprocessing",
    rf"nn\.parameter|nn\.modules(\.({_LAYER_FILES}))?": "schuss.compat.layers schuss.nn",
    r"nn\.parallel(\.distributed)?": "schuss.compat.parallel",
    r"nn\.utils\.(clip_grad|convert_parameters)": "schuss.nn.utils",
    r"optim\.(adadelta|adagrad|adam|adamw|lbfgs|rmsprop|sgd)": "schuss.optim",
    "random": "schuss.core.random schuss.compat.toplevel",
    "serialization": "schuss.compat.tools:serialization",
    r"utils\.checkpoint": "schuss.compat.tools:checkpointing",
    r"utils\.data\.(dataloader|dataset|distributed|sampler)": "schuss.utils.data",
    r"utils\.hooks": "schuss.compat.layers",
    r"utils\.tensorboard(\.writer)?": "schuss.compat.tensorboard",
    "version": "schuss.compat.hardware:version",
}
# Scripts import these without using them. Each name in them raises.
_EMPTY = r"export|fft|hub|onnx|quantization|testing|utils\.(cpp_extension|model_zoo)"
# Real modules that get further names from here.
_ADDITIONS = {
    "schuss": "schuss.compat.toplevel",
    "schuss.nn": "schuss.compat.layers",
    "schuss.nn.attention": "schuss.compat.hardware:attention",
}

_ABSENT = object()


def _sources(path: str) -> str | None:
    inner = path.removeprefix("schuss.")
    return next((found for pattern, found in _SOURCES.items() if re.fullmatch(pattern, inner)), None)


def _offered(source: str, name: str) -> Any:
    """What a module exports under this name, or what the object after the colon has."""
    path, _, member = source.partition(":")
    module = import_module(path)
    if member:
        return getattr(getattr(module, member), name, _ABSENT)
    private = path.startswith("schuss.compat") and name not in (*module.__all__, "__all__")
    return _ABSENT if private else getattr(module, name, _ABSENT)


def look_up(module: str, name: str) -> Any:
    """The value of a name that `module` does not hold itself."""
    if _sources(f"{module}.{name}") is not None:
        return import_module(f"{module}.{name}")
    for source in (_ADDITIONS.get(module) or _sources(module) or "").split():
        if (value := _offered(source, name)) is not _ABSENT:
            return value
    raise AttributeError(cures.explain(module, name))


class Facade(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__all__":
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return vars(self).setdefault(name, look_up(self.__name__, name))


class Finder:
    """Finds and loads the facades. It is asked only for paths that have no real module."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("schuss."):
            return None
        if _sources(name) is not None or re.fullmatch(_EMPTY, name.removeprefix("schuss.")):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        parent, _, last = name.rpartition(".")
        if parent in sys.modules and cures.cure_for(name):  # `from ... import` drops an AttributeError's text
            raise ImportError(cures.explain(parent, last), name=name)
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Facade(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A facade has no code."""
