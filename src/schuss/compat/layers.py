"""The boilerplate in `torch.nn`, and the private names there that programs have come to rely on."""

from collections.abc import Callable, Iterable
from typing import Any

from schuss.compat.parallel import DataParallel
from schuss.core.autograd.hooks import HookHandle as RemovableHandle
from schuss.nn.convolution import Filters as _ConvNd
from schuss.nn.losses.base import Loss as _Loss
from schuss.nn.normalization import _BatchNorm, _InstanceNorm

__all__ = [
    "DataParallel",
    "RemovableHandle",
    "_BatchNorm",
    "_ConvNd",
    "_InstanceNorm",
    "_Loss",
    "_pair",
    "_single",
    "_triple",
]


def _repeated(count: int) -> Callable[[Any], tuple[Any, ...]]:
    return lambda value: tuple(value) if isinstance(value, Iterable) else (value,) * count


_single, _pair, _triple = map(_repeated, (1, 2, 3))
