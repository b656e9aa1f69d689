"""What training, prediction, summaries and export need to know to call a model."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from schuss import core
from schuss.core import Tensor, tracing
from schuss.ir.primitives import Array, DType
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
    """The type in which the model gets each input. A trace finds the first choice that it does not refuse.

    Counts and pixels become floats, and what an embedding looks up stays whole. Booleans stay booleans if
    they can, since a mask of floats means something else.
    """
    floats = float_type(model)
    preferences = {"f": [floats], "b": [core.bool, floats]}
    choices = [preferences.get(each.dtype.kind, [floats, core.int64]) for each in inputs]
    *doubtful, last = sorted(
        map(list, itertools.product(*choices)), key=lambda types: sum(map(list.index, choices, types))
    )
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


def evaluate(model: Module, *inputs: Tensor) -> Any:
    """The output in evaluation mode, without gradients."""
    with in_mode(model, training=False), core.no_grad():
        return model(*example_inputs(model, inputs))


def example_inputs(model: Module, example: Any) -> list[Tensor]:
    """A batch, or a tuple with one for each argument, as tensors of the types that the model takes."""
    inputs = [core.as_tensor(each) for each in (example if isinstance(example, tuple) else (example,))]
    return list(map(Tensor.to, inputs, input_types(model, inputs)))
