"""What training, prediction, summaries and export need to know to call a model."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from schuss import core
from schuss.ir.primitives import DType
from schuss.nn.module import Module


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(
            f"The model must be a schuss.nn.Module, not {type(model).__module__}.{type(model).__name__}."
        )


def float_type(model: Module) -> DType:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((tensor.dtype for tensor in tensors if tensor.dtype.kind == "f"), core.float32)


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
