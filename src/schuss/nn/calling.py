"""What training, prediction, summaries and export need to know to call a model."""

import itertools
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from schuss import core
from schuss.ir.primitives import DType
from schuss.nn import options
from schuss.nn.module import Module


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(
            f"The model must be a schuss.nn.Module, not {type(model).__module__}.{type(model).__name__}."
        )


def as_module(model: Any) -> Module:
    """For a use that changes nothing. A module of PyTorch's gives one of schuss's on the same memory."""
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from schuss.pytorch.modules import view_of

        return view_of(model)
    check_model(model)
    module: Module = model
    return module


class ByKeyword(Module):
    """Passes its inputs to a model under `names`."""

    def __init__(self, model: Module, names: tuple[str, ...]) -> None:
        self.model, self.names = model, names

    def forward(self, *inputs: Any) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)))


def keywords_of(x: Any) -> tuple[str, ...]:
    """If the inputs are a dictionary, its keys in the order of `by_position`."""
    return tuple(sorted(x)) if isinstance(x, Mapping) else ()


def by_position(x: Any) -> Any:
    return tuple(x[name] for name in keywords_of(x)) if isinstance(x, Mapping) else x


def taking(model: Module, keywords: tuple[str, ...]) -> Module:
    return ByKeyword(model, keywords) if keywords else model


def float_type(model: Module) -> DType:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((tensor.dtype for tensor in tensors if tensor.dtype.kind == "f"), core.float32)


def checked_precision(caller: str, precision: str, model: Module) -> str:
    is_lower = options.choice(caller, "precision", precision, ("float32", "bfloat16")) == "bfloat16"
    if is_lower and float_type(model) != core.float32:
        raise ValueError('precision="bfloat16" is for float32 weights. Call model.float() first.')
    return precision


def device_of(model: Module) -> str:
    """A model runs on the GPU if any of its tensors is there."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return "cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu"


@contextmanager
def in_mode(model: Module, training: bool) -> Iterator[None]:
    """Set the mode for a block. Each module gets its own flag back afterwards."""
    before = [(module, module.training, "training" in vars(module)) for module in model.modules()]
    try:
        model.train(training)
        yield
    finally:
        for module, flag, _ in before:
            if module.training != flag:
                module.train(flag)  # which a layer may have overridden, to drop a cache or to merge weights
        for module, flag, was_set in before:
            if not was_set and "training" in vars(module) and type(module).training == flag:
                del module.training  # exactly as it was, or compiled functions would trace again
