"""PyTorch's ways to use several devices. With one they do nothing, and with several processes they raise."""

from enum import Enum
from types import SimpleNamespace
from typing import Any

from schuss import nn
from schuss.compat.cures import RANKS, ignored, refusing, unsupported

__all__ = ["DataParallel", "DistributedDataParallel", "data_parallel"]

_NEED_A_GROUP = (
    "all_gather all_gather_object all_reduce barrier broadcast destroy_process_group gather get_rank "
    "get_world_size init_process_group new_group recv reduce scatter send"
)


class DataParallel(nn.Module):
    """Calls `module`, whose keys get the prefix "module."."""

    def __init__(
        self, module: nn.Module, device_ids: object = None, output_device: object = None, dim: int = 0
    ) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def data_parallel(module: nn.Module, inputs: Any, device_ids: object = None) -> Any:
    return module(*inputs) if isinstance(inputs, tuple) else module(inputs)


class DistributedDataParallel(nn.Module):
    def __init__(self, *args: object, **kwargs: object) -> None:
        raise unsupported("`DistributedDataParallel`", RANKS)


distributed = SimpleNamespace(
    is_available=lambda: False,
    is_initialized=lambda: False,
    ReduceOp=Enum("ReduceOp", "SUM AVG PRODUCT MIN MAX"),
    **{name: refusing(f"`distributed.{name}`", RANKS) for name in _NEED_A_GROUP.split()},
)
multiprocessing = SimpleNamespace(
    set_sharing_strategy=ignored, spawn=refusing("`multiprocessing.spawn`", RANKS)
)
