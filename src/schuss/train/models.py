"""What training and prediction need to know about a model."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from schuss import core
from schuss.core import Tensor, tracing
from schuss.ir.primitives import Array, DType
from schuss.nn import Module


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(
            f"The model must be a schuss.nn.Module, not {type(model).__module__}.{type(model).__name__}."
        )


def float_type(model: Module) -> DType:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((tensor.dtype for tensor in tensors if tensor.dtype.kind == "f"), core.float32)


@contextmanager
def in_mode(model: Module, training: bool) -> Iterator[None]:
    """Set the mode for a block. Each module gets its own flag back afterwards."""
    flags = [(module, vars(module).get("training")) for module in model.modules()]
    try:
        model.train(training)
        yield
    finally:
        for module, flag in flags:
            if flag is None and "training" in vars(module):
                del module.training  # exactly as it was, or compiled functions would trace again
            elif flag not in (None, module.training):
                module.training = bool(flag)


def input_types(model: Module, inputs: Sequence[Array | Tensor]) -> list[DType]:
    """The type in which the model gets each input: its float type, unless it refuses that for integers.

    So counts and pixels become floats, and what an embedding looks up stays whole. A trace finds out.
    """
    floats = float_type(model)
    choices = [[floats] if each.dtype.kind == "f" else [floats, _whole(each.dtype)] for each in inputs]
    *doubtful, last = sorted(map(list, itertools.product(*choices)), key=lambda types: -types.count(floats))
    for types in doubtful:
        try:
            with tracing.suspended(), tracing.Trace() as trace, core.no_grad():
                shapes = [(2, *each.shape[1:]) for each in inputs]
                model(*map(trace.argument, shapes, types))
        except (TypeError, IndexError):
            continue
        except ValueError:  # not about types: the real run will report it, with the real shapes
            pass
        return types
    return last


def _whole(dtype: DType) -> DType:
    return dtype if dtype.kind == "b" else core.int64
