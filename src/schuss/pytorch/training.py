"""The parts of a run that are PyTorch's, as schuss's for as long as `fit` lasts."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from schuss import core, nn
from schuss.core import Tensor
from schuss.ir.primitives import Array
from schuss.pytorch.modules import Pairs, Source, TorchFunction, TorchModule, mirrored
from schuss.pytorch.optimizers import as_optimizer, as_schedule, give_rates, take_settings
from schuss.pytorch.proxies import array_of
from schuss.pytorch.settings import is_pytorch_code

_LEAST_SHARED = 1 << 17  # elements


@contextmanager
def adopted(
    model: Any, loss: Any, optimizer: Any, schedule: Any, metrics: Any, transform: Any, callbacks: Any
) -> Iterator[tuple[Any, ...]]:
    """The same arguments. The user's own objects get the results before each callback, and at any end."""
    pairs: Pairs = []

    def adopt(part: Any) -> Any:
        if (same := _same_loss(part)) is not None:
            return same
        if isinstance(part, torch.nn.Module):
            return mirrored(part, pairs, _shared_if_large)
        layers = model.modules() if isinstance(model, nn.Module) else ()
        mirror = next((each for each in layers if isinstance(each, TorchModule)), None)
        if mirror is not None and callable(part) and is_pytorch_code(part):
            return TorchFunction(Source(part, pairs), mirror)
        return part

    model = adopt(model)
    loss, transform = adopt(loss), adopt(transform)
    if isinstance(metrics, Mapping):
        metrics = {name: adopt(metric) for name, metric in metrics.items()}
    else:
        metrics = [*map(adopt, metrics)] if isinstance(metrics, list | tuple) else adopt(metrics)
    with ExitStack() as stack:
        stack.callback(_give_tensors, pairs)
        theirs = optimizer if isinstance(optimizer, torch.optim.Optimizer) else None
        if theirs is not None:
            optimizer = stack.enter_context(as_optimizer(theirs, {id(x): twin for x, twin in pairs}))
        if isinstance(schedule, torch.optim.lr_scheduler.LRScheduler):
            if schedule.optimizer is not theirs:
                raise ValueError("The schedule was made for another optimiser.")
            schedule = stack.enter_context(as_schedule(schedule, optimizer))
        if pairs and callbacks:
            listed = [callbacks] if callable(callbacks) else callbacks
            callbacks = [partial(_in_step, each, pairs, optimizer, theirs) for each in listed]
        yield model, loss, optimizer, schedule, metrics, transform, callbacks


def _shared_if_large(array: Array) -> Tensor:
    """Weights gain from the compiler's own layout, but a large matrix is packed anyway."""
    is_shared = array.ndim == 2 and array.size >= _LEAST_SHARED and array.flags.carray
    return core.from_numpy(array) if is_shared else core.tensor(array)


def _same_loss(theirs: Any) -> Any:
    """schuss's loss of that name, of which `fit` knows more: how to weigh its rows, say."""
    name = getattr(theirs, "__name__", type(theirs).__name__)
    if inspect.isroutine(theirs) and theirs is getattr(torch.nn.functional, name, None):
        return getattr(nn.functional, name, None)
    if not (name.endswith("Loss") and type(theirs) is getattr(torch.nn, name, None) and hasattr(nn, name)):
        return None
    if theirs._forward_hooks or theirs._forward_pre_hooks or theirs._modules or theirs._parameters:
        return None
    if name in ("CrossEntropyLoss", "NLLLoss") and theirs.weight is not None:
        return None  # PyTorch scales class weights in each batch, where `fit` would over all rows
    options = {
        key: getattr(theirs, key)
        for key in inspect.signature(type(theirs)).parameters
        if hasattr(theirs, key)
    }
    converted = {key: core.tensor(array_of(x)) for key, x in options.items() if isinstance(x, torch.Tensor)}
    return getattr(nn, name)(**options | converted)


def _give_tensors(pairs: Pairs) -> None:
    for theirs, ours in pairs:
        theirs.data.copy_(torch.from_numpy(ours.numpy(force=True)))


def _in_step(callback: Callable[[Any], Any], pairs: Pairs, ours: Any, theirs: Any, history: Any) -> Any:
    """A callback works on the user's own objects: it may save them, freeze a layer or set a rate."""
    _give_tensors(pairs)
    if theirs is not None:
        give_rates(ours, theirs)
    answer = callback(history)
    with core.no_grad():
        for original, twin in pairs:
            twin.copy_(array_of(original))
            if twin.requires_grad != original.requires_grad:
                twin.requires_grad_(original.requires_grad)
    if theirs is not None:
        take_settings(ours, theirs)
    return answer
