"""Reading the files of `torch.save`, through the loader of PyTorch's that runs none of their code."""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from schuss import core, nn
from schuss.core import Tensor
from schuss.core.base import Device, Size

_NUMPY_BUILDERS: list[Any] = [np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]]
# What scripts save beside their weights. Building one of these runs nothing that the file chooses.
_PLAIN = [
    argparse.Namespace,
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
    *_NUMPY_BUILDERS,
    *((builder, f"numpy.core.multiarray.{builder.__name__}") for builder in _NUMPY_BUILDERS),  # in NumPy 1
]


def load(path: Path, place: Callable[[Tensor], Tensor]) -> Any:
    """`place` moves each tensor to its device."""

    def converted(value: Any) -> Any:
        match value:
            case torch.Tensor():
                return place(_tensor(value))
            case torch.Size():
                return Size(value)
            case torch.device():
                return Device(str(value))
            case dict():
                twin = copy.copy(value)
                for key, item in value.items():
                    twin[key] = converted(item)
                return twin
            case list() | tuple():
                return type(value)(map(converted, value))
            case argparse.Namespace():
                return argparse.Namespace(**converted(vars(value)))
        return value

    with torch.serialization.safe_globals(_PLAIN):
        return converted(torch.load(path, map_location="cpu", weights_only=True))


def _tensor(theirs: Any) -> Tensor:
    narrow = theirs.is_floating_point() and theirs.element_size() < 4
    ours = core.tensor((theirs.float() if narrow else theirs).numpy(force=True))
    if isinstance(theirs, torch.nn.Parameter):
        return nn.Parameter(ours, theirs.requires_grad)
    return ours.requires_grad_(theirs.requires_grad)
